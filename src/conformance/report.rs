//! The device report behind `charrnn check --report`: correctness, repeatability and speed of every
//! device and variant.

use std::time::{Duration, Instant};

use xxhash_rust::xxh3::Xxh3;

use super::cases::select_cases;
use super::checks::sampling_loop::SamplingLoop;
use super::random_model::RandomModel;
use super::startup_check::find_worst_error;
use super::suite::{CheckOptions, CheckRow, check, list_variants};
use super::training_step::build_training_ops;
use crate::backend::{Backend, BackendChoice, DeviceHandle, DeviceOptions, Variant};
use crate::error::{Error, Result};
use crate::model::{LOSS_SCALE, Parameters, Pass, Shape};
use crate::ops::{Cell, MemoryPlan, RuntimeParams};
use crate::runtime::batch::Batch;
use crate::runtime::device_filter::{list_allowed_backends, list_allowed_devices};
use crate::runtime::{JobPlan, KernelSelection};

/// The first of a test's two runs lasts this share of the time limit: 0.6 s of the default.
const RUN_TIME_SHARE: f64 = 1.0 / 300.0;
/// No test starts after this share of a device's time, which leaves the last one time to end.
const START_TIME_SHARE: f64 = 0.9;
const SAMPLING_BATCH_SIZES: [usize; 2] = [1, 64];
const SAMPLING_SEQ_LEN: usize = 256;

/// A model and the batch that it trains on.
#[derive(Clone, Copy)]
struct ReportModel {
    model: RandomModel,
    batch_size: usize,
    seq_len: usize,
}

/// The default model of a 1 MB text, the default of `charrnn bench`, and a wide model.
#[rustfmt::skip]
const MODELS: [ReportModel; 3] = [
    ReportModel { batch_size: 32, seq_len: 32, model: RandomModel {
        shape: Shape { cell: Cell::Lstm, layers: 1, hidden: 128, embed: 32, vocab: 65 }, has_ngrams: true,
    } },
    ReportModel { batch_size: 64, seq_len: 128, model: RandomModel {
        shape: Shape { cell: Cell::Lstm, layers: 2, hidden: 256, embed: 128, vocab: 65 }, has_ngrams: false,
    } },
    ReportModel { batch_size: 64, seq_len: 64, model: RandomModel {
        shape: Shape { cell: Cell::Gru, layers: 2, hidden: 512, embed: 128, vocab: 78 }, has_ngrams: false,
    } },
];

/// One test of [`run_device_report`].
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct ReportRow {
    /// The device's backend, index and name, or a backend that has no device.
    pub device: String,
    /// What ran.
    pub test: String,
    /// The variants that ran.
    pub variant: String,
    /// The error of the comparison that came closest to its tolerance.
    pub error: Option<f64>,
    /// The smallest error that fails that comparison.
    pub tolerance: Option<f64>,
    /// Whether a second run of the same steps gave identical bits.
    pub identical_bits: Option<bool>,
    /// The speed of the second run.
    pub chars_per_second: Option<f64>,
    /// Whether the test passed, or `None` if it did not run.
    pub passed: Option<bool>,
    /// The driver's description, the number of steps, or why the test failed or did not run.
    pub note: String,
}

/// Tests each device that `options` allow, and calls `report` as each test ends. A failed test does
/// not end the report. Tests that would start after `time_limit` are skipped.
pub fn run_device_report(
    options: &CheckOptions,
    time_limit: Duration,
    mut report: impl FnMut(ReportRow),
) -> Result<()> {
    options.device.validate()?;
    select_cases(&options.cases, options.full)?;
    let start = Instant::now();
    let mut handles = Vec::new();
    for kind in list_allowed_backends(&options.device) {
        match list_allowed_devices(kind, &options.device) {
            Ok(found) => handles.extend(found),
            Err(error) if options.device.backend != BackendChoice::Auto => return Err(error),
            Err(error) => report(ReportRow {
                device: kind.to_string(),
                test: "enumerate".into(),
                note: error.to_string(),
                ..ReportRow::default()
            }),
        }
    }
    for (index, handle) in handles.iter().enumerate() {
        let device_time =
            time_limit.saturating_sub(start.elapsed()) / (handles.len() - index) as u32;
        let mut device = DeviceReport {
            handle,
            start: Instant::now(),
            time_limit: device_time.mul_f64(START_TIME_SHARE),
            run_duration: time_limit.mul_f64(RUN_TIME_SHARE),
            report: &mut report,
        };
        device.run_tests(options);
    }
    Ok(())
}

struct DeviceReport<'a> {
    handle: &'a DeviceHandle,
    start: Instant,
    time_limit: Duration,
    run_duration: Duration,
    report: &'a mut dyn FnMut(ReportRow),
}

impl DeviceReport<'_> {
    fn run_tests(&mut self, options: &CheckOptions) {
        let mut backend = match self.handle.open(&options.device) {
            Ok(backend) => backend,
            Err(error) => return self.emit_row("open".into(), "", Err(error)),
        };
        let backend = &mut *backend;
        let properties = backend.get_properties();
        let opened = ReportRow {
            passed: Some(true),
            note: format!("{}; {}", properties.name, properties.fingerprint),
            ..ReportRow::default()
        };
        self.emit_row("open".into(), "", Ok(opened));
        self.run_suite(options);

        for config in MODELS {
            let ReportModel {
                model,
                batch_size,
                seq_len,
            } = config;
            let name = format!(
                "{}{}",
                model.shape,
                if model.has_ngrams {
                    " with n-grams"
                } else {
                    ""
                }
            );
            let variants = list_variants(backend, model.shape, batch_size, seq_len);
            for variant in variants {
                let test = format!("train {name}, batch {batch_size} × {seq_len}");
                self.run_test(test, variant, |duration| {
                    test_training(backend, config, variant, duration)
                });
            }
            for batch_size in SAMPLING_BATCH_SIZES {
                let mut sampling = SamplingLoop {
                    model,
                    batch_size,
                    seq_len: SAMPLING_SEQ_LEN,
                    kernels: KernelSelection::DEFAULT,
                };
                for (variant, is_fused) in [("fused", true), ("expanded", false)] {
                    sampling.kernels.fused_sampling = is_fused;
                    if !is_fused || sampling.can_fuse(backend) {
                        let test = format!("sample {name}, batch {batch_size}");
                        self.run_test(test, variant, |duration| {
                            test_sampling(backend, sampling, duration)
                        });
                    }
                }
            }
        }
    }

    /// Runs the conformance suite, and reports each failed comparison and a summary.
    fn run_suite(&mut self, options: &CheckOptions) {
        let options = CheckOptions {
            device: DeviceOptions {
                backend: BackendChoice::Only(self.handle.kind),
                device: Some(self.handle.index),
                ..options.device.clone()
            },
            ..options.clone()
        };
        let mut rows = Vec::new();
        let result = check(&options, |row| {
            if !row.passed {
                let test = format!("case {}, {}, {}", row.case, row.cell, row.precision);
                self.emit_row(
                    test,
                    row.kernel_set.unwrap_or(row.variant),
                    Ok(convert_check_row(&row)),
                );
            }
            rows.push(row);
        });
        let mut variants = Vec::from_iter(rows.iter().map(|row| row.variant));
        variants.sort_unstable();
        variants.dedup();
        let get_ratio = |row: &&CheckRow| row.error / row.tolerance;
        let worst = rows
            .iter()
            .max_by(|a, b| get_ratio(a).total_cmp(&get_ratio(b)));
        let summary = result.map(|_| ReportRow {
            note: format!("{} comparisons", rows.len()),
            ..worst.map_or_default(convert_check_row)
        });
        self.emit_row("conformance suite".into(), &variants.join(", "), summary);
    }

    fn run_test(
        &mut self,
        test: String,
        variant: &str,
        run: impl FnOnce(Duration) -> Result<ReportRow>,
    ) {
        let result = if self.start.elapsed() < self.time_limit {
            run(self.run_duration)
        } else {
            Ok(ReportRow {
                note: "the time limit was reached".into(),
                ..ReportRow::default()
            })
        };
        self.emit_row(test, variant, result);
    }

    fn emit_row(&mut self, test: String, variant: &str, result: Result<ReportRow>) {
        let row = result.unwrap_or_else(|error| ReportRow {
            // A device without enough free memory for a test has not failed it.
            passed: (!matches!(error, Error::OutOfMemory(_))).then_some(false),
            note: error.to_string(),
            ..ReportRow::default()
        });
        (self.report)(ReportRow {
            device: self.handle.to_string(),
            test,
            variant: variant.into(),
            ..row
        });
    }
}

fn convert_check_row(row: &CheckRow) -> ReportRow {
    ReportRow {
        error: Some(row.error),
        tolerance: Some(row.tolerance),
        passed: Some(row.passed),
        ..ReportRow::default()
    }
}

/// One run of a test. It lasts a given time or a given number of steps.
struct TestRun {
    max_duration: Duration,
    max_step_count: u32,
    step_count: u32,
    duration: Duration,
    /// The hash of every result that the run has read.
    hasher: Xxh3,
}

impl TestRun {
    fn new(max_duration: Duration, max_step_count: u32) -> Self {
        Self {
            max_duration,
            max_step_count,
            step_count: 0,
            duration: Duration::ZERO,
            hasher: Xxh3::new(),
        }
    }

    /// Calls `run_steps` with growing ranges of steps, so that waiting for the results that it
    /// returns takes little of the time.
    fn repeat_steps(
        &mut self,
        mut run_steps: impl FnMut(std::ops::Range<u32>) -> Result<Vec<u32>>,
    ) -> Result<()> {
        let start = Instant::now();
        while self.step_count == 0
            || (self.duration < self.max_duration && self.step_count < self.max_step_count)
        {
            let end = self.step_count + 1 + self.step_count / 4;
            let results = run_steps(self.step_count..end)?;
            self.hasher.update(bytemuck::cast_slice(&results));
            self.step_count = end;
            self.duration = start.elapsed();
        }
        Ok(())
    }
}

/// Checks the kernels of `plan`, calls `run` for `duration`, and then again for the same steps.
fn check_and_repeat(
    backend: &mut dyn Backend,
    plan: &JobPlan,
    tokens_per_step: usize,
    duration: Duration,
    run: impl Fn(&mut dyn Backend, &mut TestRun) -> Result<()>,
) -> Result<ReportRow> {
    let (error, tolerance) = find_worst_error(backend, plan)?;
    let mut first = TestRun::new(duration, u32::MAX);
    run(backend, &mut first)?;
    let mut second = TestRun::new(Duration::MAX, first.step_count);
    run(backend, &mut second)?;

    let identical_bits = first.hasher.digest() == second.hasher.digest();
    let token_count = f64::from(second.step_count) * tokens_per_step as f64;
    Ok(ReportRow {
        error: Some(error),
        tolerance: Some(tolerance),
        identical_bits: Some(identical_bits),
        chars_per_second: Some((token_count / second.duration.as_secs_f64()).round()),
        passed: Some(error < tolerance && identical_bits),
        note: format!("{token_count} characters"),
        ..ReportRow::default()
    })
}

fn test_training(
    backend: &mut dyn Backend,
    config: ReportModel,
    variant: Variant,
    duration: Duration,
) -> Result<ReportRow> {
    let ReportModel {
        model,
        batch_size,
        seq_len,
    } = config;
    let weights = model.create_weights();
    let rules = backend.get_properties().layout_rules;
    let mut memory = MemoryPlan::default();
    let parameters = Parameters::new(&mut memory, model.shape, rules, true)
        .with_ngrams(&mut memory, weights.ngram_rows());
    let pass = Pass::new(&mut memory, &parameters, batch_size, seq_len, true);
    let ops = build_training_ops(&mut memory, &pass, rules.max_concurrent_ops);
    let mut plan = JobPlan::new(backend, memory, &parameters.layout, Some(variant));
    let program = plan.add_program(backend, ops);

    let token_count = batch_size * seq_len;
    let tokens = model.create_inputs(batch_size, seq_len + 1);
    check_and_repeat(backend, &plan, token_count, duration, |backend, run| {
        plan.load(backend)?;
        backend.write_weights(&parameters, &weights)?;
        let mut batch = Batch::new(&pass);
        for position in 0..token_count {
            let target = tokens[position + batch_size];
            batch.set(
                position / batch_size,
                position % batch_size,
                tokens[position],
                target,
            );
        }
        run.repeat_steps(|steps| {
            for step in steps {
                let params = RuntimeParams {
                    seed: step,
                    gradient_scale: 1.0 / (LOSS_SCALE * token_count as f32),
                    lr_scale: 1.0,
                    ngram_lr_scale: 1.0,
                    first_moment_correction: 1.0,
                    second_moment_correction: 1.0,
                    ..RuntimeParams::default()
                };
                batch.upload(backend, params)?;
                backend.run(program)?;
            }
            backend.read_words(pass.losses)
        })?;
        run.hasher.update(bytemuck::cast_slice(
            &backend.read_floats(parameters.master)?,
        ));
        Ok(())
    })
}

fn test_sampling(
    backend: &mut dyn Backend,
    sampling: SamplingLoop,
    duration: Duration,
) -> Result<ReportRow> {
    let weights = sampling.model.create_weights();
    let plan = sampling.build_plan(backend, weights.ngram_rows()).plan;
    let first_tokens = sampling.model.create_inputs(sampling.batch_size, 1);
    let token_count = sampling.batch_size * sampling.seq_len;
    check_and_repeat(backend, &plan, token_count, duration, |backend, run| {
        let mut programs = sampling.load(backend, &weights)?;
        run.repeat_steps(|steps| {
            let mut tokens = Vec::new();
            for seed in steps {
                let params = RuntimeParams {
                    seed,
                    ..RuntimeParams::UNFILTERED
                };
                tokens.extend(programs.sample_tokens(backend, &first_tokens, params)?);
            }
            Ok(tokens)
        })
    })
}
