//! The conformance suite: one set of cases for every backend, cell and variant.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::cases::{Case, GradientTest, TestKind, TestVariation, select_cases};
use super::checks::optimizer::OptimizerInput;
use super::checks::pass::{PassInput, PassKind, PassOutput};
use super::checks::sampling_loop::SamplingLoop;
use super::checks::{PHASE_CYCLE_LEN, dropout, token_sampling};
use super::comparison::{INT8_TOLERANCE, get_tolerance, open_reference_backend};
use super::random_model::RandomModel;
use crate::backend::{Backend, BackendChoice, BackendKind, DeviceOptions, Precision, Variant};
use crate::error::{Error, Result};
use crate::model::{Layout, Shape, TensorRole};
use crate::ops::{Cell, Dtype, RnnDims};
use crate::runtime::KernelSelection;
use crate::runtime::device_filter::{list_allowed_backends, list_allowed_devices};

/// The time steps of each run that counts sampled tokens.
const FREQUENCY_SEQ_LEN: usize = 16;
/// Scales a bias to about 100, where a naive exponential overflows f32.
const SATURATION_FACTOR: f32 = 400.0;

/// Options of [`check`].
#[derive(Clone, Debug, Default)]
pub struct CheckOptions {
    /// Whether to run the large cases too.
    pub full: bool,
    /// The names of the cases to run. If empty, `full` decides.
    pub cases: Vec<String>,
    /// The devices to check. `Auto` means all but software drivers, and automatic precision means
    /// both precisions.
    pub device: DeviceOptions,
}

/// The result of one comparison.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct CheckRow {
    /// The device's backend.
    pub backend: BackendKind,
    /// The device's name.
    pub device: String,
    /// The type that matmul inputs are stored in.
    pub precision: String,
    /// The cell.
    pub cell: Cell,
    /// The recurrent variant; `update` for an optimizer; `fused` or `expanded` for sampling.
    pub variant: &'static str,
    /// The CPU kernel set that ran an optimizer or sampling case.
    pub kernel_set: Option<&'static str>,
    /// The case's name.
    pub case: &'static str,
    /// The relative error or, for sampled frequencies, the deviation in standard deviations.
    pub error: f64,
    /// The smallest error that fails.
    pub tolerance: f64,
    /// Whether `error` is below `tolerance`.
    pub passed: bool,
}

/// Compares each device's kernels with the reference, and calls `report` for each comparison. Returns
/// a notice for each device that was skipped, and fails if no device was checked.
pub fn check(options: &CheckOptions, mut report: impl FnMut(CheckRow)) -> Result<Vec<String>> {
    options.device.validate()?;
    let mut suite = Suite {
        cases: select_cases(&options.cases, options.full)?,
        references: HashMap::new(),
        checked_devices: Vec::new(),
        skip_notices: Vec::new(),
    };
    for kind in list_allowed_backends(&options.device) {
        for precision in [options.device.precision, Precision::F32] {
            let device = DeviceOptions {
                precision,
                ..options.device.clone()
            };
            suite.check_backend(kind, &device, &mut report)?;
        }
    }
    if suite.checked_devices.is_empty() {
        let causes = suite.skip_notices.join("\n");
        return Err(Error::device(format!("no device was checked\n{causes}")));
    }
    Ok(suite.skip_notices)
}

/// One variant's result in one case.
struct Measurement {
    variant: &'static str,
    kernel_set: Option<Variant>,
    error: f64,
}

struct Suite {
    cases: Vec<&'static Case>,
    /// The input and expected output of each gradient case and cell. burn is slow, so devices share them.
    references: HashMap<(&'static str, Cell), (PassInput, PassOutput)>,
    /// The backend, index and compute dtype of each device so far.
    checked_devices: Vec<(BackendKind, usize, Dtype)>,
    skip_notices: Vec<String>,
}

impl Suite {
    fn check_backend(
        &mut self,
        kind: BackendKind,
        options: &DeviceOptions,
        report: &mut dyn FnMut(CheckRow),
    ) -> Result<()> {
        let handles = match list_allowed_devices(kind, options) {
            Ok(handles) => handles,
            Err(error) => return self.skip_device(kind, options, error),
        };
        for handle in handles {
            match handle.open(options) {
                Ok(mut backend) => self.check_device(kind, &mut *backend, report)?,
                Err(error) => self.skip_device(kind, options, error)?,
            }
        }
        Ok(())
    }

    /// Records why a device cannot be checked, or returns `cause` if its backend was requested.
    fn skip_device(
        &mut self,
        kind: BackendKind,
        options: &DeviceOptions,
        cause: Error,
    ) -> Result<()> {
        if options.backend != BackendChoice::Auto {
            return Err(cause);
        }
        let notice = format!("{kind} was not checked: {cause}");
        if !self.skip_notices.contains(&notice) {
            self.skip_notices.push(notice);
        }
        Ok(())
    }

    fn check_device(
        &mut self,
        kind: BackendKind,
        backend: &mut dyn Backend,
        report: &mut dyn FnMut(CheckRow),
    ) -> Result<()> {
        let properties = backend.get_properties().clone();
        let dtype = properties.layout_rules.compute_dtype;
        // A device without a 16-bit dtype is the same at both precisions.
        let identity = (kind, properties.index, dtype);
        if self.checked_devices.contains(&identity) {
            return Ok(());
        }
        self.checked_devices.push(identity);

        for case in self.cases.clone() {
            let cells = match case.kind {
                // These do not depend on the cell.
                TestKind::Frequencies { .. } | TestKind::NgramUpdate(_) => &Cell::ALL[..1],
                _ => Cell::ALL,
            };
            for &cell in cells {
                for Measurement {
                    variant,
                    kernel_set,
                    error,
                } in self.run_case(case, cell, backend)?
                {
                    let tolerance = match case.kind {
                        TestKind::Frequencies { .. } => token_sampling::FREQUENCY_TOLERANCE,
                        TestKind::NgramUpdate(_) => get_tolerance(Dtype::F32),
                        TestKind::Gradient(_) if backend.uses_int8_matmul(variant) => {
                            INT8_TOLERANCE
                        }
                        _ => get_tolerance(dtype),
                    };
                    report(CheckRow {
                        backend: kind,
                        device: properties.name.clone(),
                        precision: format!("{dtype:?}").to_lowercase(),
                        cell,
                        variant,
                        kernel_set,
                        case: case.name,
                        error,
                        tolerance,
                        passed: error < tolerance,
                    });
                }
            }
        }
        Ok(())
    }

    fn run_case(
        &mut self,
        case: &Case,
        cell: Cell,
        backend: &mut dyn Backend,
    ) -> Result<Vec<Measurement>> {
        let mut measurements = Vec::new();
        let mut record = |variant, kernel_set, error| {
            measurements.push(Measurement {
                variant,
                kernel_set,
                error,
            })
        };
        match case.kind {
            TestKind::Gradient(test) => {
                let (input, expected) = match self.references.entry((case.name, cell)) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry.insert(compute_reference(test, cell)?),
                };
                let kind = match test.variation {
                    TestVariation::Accumulated => PassKind::AccumulatedGradient,
                    _ => PassKind::Gradient,
                };
                for variant in
                    list_variants(backend, input.weights.shape, test.batch_size, test.seq_len)
                {
                    let actual = input.run(backend, Some(variant), kind)?;
                    record(variant, None, actual.compute_error(expected));
                }
            }
            TestKind::Optimizer(optimizer, size) => {
                let shape = size.with_cell(cell).shape;
                let input = OptimizerInput::new(shape, optimizer);
                let expected = input.compute_burn_reference();
                for kernel_set in list_kernel_sets(backend, shape) {
                    let actual = input.run(backend, kernel_set, shape)?;
                    record(
                        "update",
                        kernel_set,
                        input.compute_error(&actual, &expected),
                    );
                }
            }
            TestKind::NgramUpdate(check) => record("update", None, check.compute_error(backend)?),
            TestKind::Replay { size, batch_size } => {
                for (name, sampling) in
                    list_sampling_loops(backend, size.with_cell(cell), batch_size, PHASE_CYCLE_LEN)
                {
                    record(
                        name,
                        sampling.kernels.variant,
                        sampling.compute_replay_error(backend)?,
                    );
                }
            }
            TestKind::Frequencies {
                size,
                batch_size,
                token_count,
            } => {
                for (name, sampling) in list_sampling_loops(
                    backend,
                    size.with_cell(cell),
                    batch_size,
                    FREQUENCY_SEQ_LEN,
                ) {
                    let error =
                        token_sampling::compute_frequency_error(backend, sampling, token_count)?;
                    record(name, sampling.kernels.variant, error);
                }
            }
        }
        Ok(measurements)
    }
}

fn compute_reference(test: GradientTest, cell: Cell) -> Result<(PassInput, PassOutput)> {
    let model = test.size.with_cell(cell);
    let mut input = PassInput::new(model, test.batch_size, test.seq_len);
    if test.variation == TestVariation::Saturated {
        for layer in 0..model.shape.layers {
            for bias in input.weights[TensorRole::InputBias(layer)]
                .iter_mut()
                .step_by(3)
            {
                *bias *= SATURATION_FACTOR;
            }
        }
    }
    let expected = if test.variation == TestVariation::Dropout {
        input.dropout = dropout::PROBABILITY;
        input.run(&mut *open_reference_backend()?, None, PassKind::Gradient)?
    } else {
        input.compute_burn_reference()
    };
    Ok((input, expected))
}

/// Returns the variants that can run a layer of `shape`, the likely fastest first.
pub fn list_variants(
    backend: &dyn Backend,
    shape: Shape,
    batch_size: usize,
    seq_len: usize,
) -> Vec<Variant> {
    let layout = Layout::new(shape, backend.get_properties().layout_rules.width_multiple);
    backend.list_variants(RnnDims {
        cell: shape.cell,
        hidden_size: layout.padded.hidden,
        batch_size,
        seq_len,
    })
}

/// A CPU variant computes every matmul, whereas a GPU's affects only the recurrent operations.
fn list_kernel_sets(backend: &dyn Backend, shape: Shape) -> Vec<Option<Variant>> {
    if backend.get_properties().is_host {
        list_variants(backend, shape, 1, 1)
            .into_iter()
            .map(Some)
            .collect()
    } else {
        vec![None]
    }
}

/// Returns the name and configuration of the fused loop, where there is one, and of the unfused loop.
fn list_sampling_loops(
    backend: &dyn Backend,
    model: RandomModel,
    batch_size: usize,
    seq_len: usize,
) -> Vec<(&'static str, SamplingLoop)> {
    let mut loops = Vec::new();
    for variant in list_kernel_sets(backend, model.shape) {
        for (name, fused_sampling) in [("fused", true), ("expanded", false)] {
            let sampling = SamplingLoop {
                model,
                batch_size,
                seq_len,
                kernels: KernelSelection {
                    variant,
                    fused_sampling,
                },
            };
            if !fused_sampling || sampling.can_fuse(backend) {
                loops.push((name, sampling));
            }
        }
    }
    loops
}
