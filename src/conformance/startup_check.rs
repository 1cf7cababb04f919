//! Before a job first uses its kernels on a device and driver, they run on random inputs and are
//! compared with the CPU.
//!
//! The checks are derived from the operations in the job's plan and keep their dimensions, so the
//! backend selects the same kernels, tiles and variant as for the job. The CPU computes only a
//! bounded part of each result.

use super::checks::ngram_update::NgramUpdateCheck;
use super::checks::pass::{PassInput, PassKind};
use super::checks::sampling_loop::SamplingLoop;
use super::checks::{PHASE_CYCLE_LEN, dropout, optimizer, token_sampling};
use super::comparison::{INT8_TOLERANCE, get_tolerance};
use super::random_model::RandomModel;
use crate::backend::{Backend, CBLAS_VARIANT, Cache, Variant};
use crate::error::{Error, Result};
use crate::model::Shape;
use crate::ops::ngrams::RecordNgramGradients;
use crate::ops::{Dtype, KEYS_PER_TOKEN, Op, OptimizerOp};
use crate::optim::Optimizer;
use crate::runtime::{CheckFailure, FailedKernel, JobPlan, KernelSelection};

/// Every layer after the first runs the same kernels.
const MAX_LAYERS: usize = 2;
/// Every backend pads each width to at least this, so a narrower model has the same kernels. Its
/// tensors would be too small for their rounding errors to average out.
const MIN_WIDTH: usize = 16;
/// A pass of this many tokens already uses the largest tiles and cuBLASLt, so a longer one is cut.
const MAX_PASS_TOKENS: usize = 1 << 18;
/// The CPU recomputes all of dropout and of the n-gram update, so those are cut to this many values.
/// That is two rounds of the update on CUDA.
const MAX_RECOMPUTED_VALUES: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq)]
enum KernelCheck {
    Pass {
        kind: PassKind,
        batch_size: usize,
        seq_len: usize,
    },
    Dropout {
        batch_size: usize,
        seq_len: usize,
    },
    Optimizer(Optimizer),
    NgramUpdate(NgramUpdateCheck),
    Sampling {
        is_fused: bool,
        batch_size: usize,
        seq_len: usize,
    },
}

/// Checks the kernels of `plan`, and returns the first that fails. A pass is cached. A failure is
/// not, so that a fixed driver is noticed.
pub fn run_startup_check(
    backend: &mut dyn Backend,
    plan: &JobPlan,
) -> Result<Option<CheckFailure>> {
    let variant = plan.variant;
    // The CPU's own kernels depend on no driver, and the test suite covers them.
    if backend.get_properties().is_host && variant != Some(CBLAS_VARIANT) {
        return Ok(None);
    }
    let model = create_model(plan);
    for check in list_checks(plan, model.shape) {
        let key = format!("{check:?} {model:?} {variant:?}");
        let passed = Cache::for_device("checked", backend.get_properties(), &key);
        if passed.read::<()>().is_some() {
            continue;
        }
        let cause = match check.compute_error(backend, model, variant) {
            Ok(error) if error < check.get_tolerance(backend, variant) => {
                passed.write(&());
                continue;
            }
            Ok(error) => format!("its relative error against the CPU is {error:.1e}").into(),
            Err(Error::Device(cause)) => cause,
            Err(error) => return Err(error),
        };
        let kernel = check.get_failed_kernel(variant);
        return Ok(Some(CheckFailure { kernel, cause }));
    }
    Ok(None)
}

/// Runs every check of `plan`, cached or not, and returns the error and tolerance of the one that is
/// closest to failing.
pub fn find_worst_error(backend: &mut dyn Backend, plan: &JobPlan) -> Result<(f64, f64)> {
    let model = create_model(plan);
    let mut worst = (0.0, 1.0);
    for check in list_checks(plan, model.shape) {
        let error = check.compute_error(backend, model, plan.variant)?;
        let tolerance = check.get_tolerance(backend, plan.variant);
        if error / tolerance >= worst.0 / worst.1 {
            worst = (error, tolerance);
        }
    }
    Ok(worst)
}

fn create_model(plan: &JobPlan) -> RandomModel {
    RandomModel {
        shape: Shape {
            hidden: plan.shape.hidden.max(MIN_WIDTH),
            embed: plan.shape.embed.max(MIN_WIDTH),
            vocab: plan.shape.vocab.max(MIN_WIDTH),
            ..plan.shape
        },
        has_ngrams: plan.iter_ops().any(|op| match op {
            Op::Generate(op) => op.ngram_input.is_some(),
            _ => matches!(op, Op::FindNgrams(_)),
        }),
    }
}

/// Returns the distinct checks that cover the programs of `plan`.
fn list_checks(plan: &JobPlan, shape: Shape) -> Vec<KernelCheck> {
    let mut checks = Vec::new();
    for program in plan.programs() {
        let ops = program.ops();
        for check in ops
            .iter()
            .filter_map(|op| KernelCheck::from_op(op, ops, shape))
        {
            if !checks.contains(&check) {
                checks.push(check);
            }
        }
    }
    checks
}

/// Returns `seq_len`, lowered if needed so that `seq_len * size_per_step <= max_size`.
fn limit_seq_len(seq_len: usize, size_per_step: usize, max_size: usize) -> usize {
    seq_len.min(max_size / size_per_step).max(1)
}

impl KernelCheck {
    /// Returns the check that `op` calls for as a part of `program`. An operation without one is
    /// covered by the check of another in its program.
    fn from_op(op: &Op, program: &[Op], shape: Shape) -> Option<Self> {
        let has_op = |predicate: fn(&Op) -> bool| program.iter().any(predicate);
        Some(match op {
            Op::RecurrentForward(op) if !has_op(|op| matches!(op, Op::SampleToken(_))) => {
                let kind = if has_op(|op| matches!(op, Op::SumRows(sum) if sum.accumulate)) {
                    PassKind::AccumulatedGradient
                } else if has_op(|op| matches!(op, Op::RecurrentBackward(_))) {
                    PassKind::Gradient
                } else {
                    PassKind::Loss
                };
                let (batch_size, seq_len) = (op.dims.batch_size, op.dims.seq_len);
                let max_tokens = MAX_PASS_TOKENS.max(batch_size * PHASE_CYCLE_LEN);
                Self::Pass {
                    kind,
                    batch_size,
                    seq_len: limit_seq_len(seq_len, batch_size, max_tokens),
                }
            }
            Op::Dropout(op) => Self::Dropout {
                batch_size: op.batch_size,
                seq_len: limit_seq_len(
                    op.values.rows / op.batch_size,
                    op.batch_size * op.values.cols,
                    MAX_RECOMPUTED_VALUES,
                ),
            },
            Op::SquaredNorm(_) => {
                let is_muon = has_op(
                    |op| matches!(op, Op::Update(op) if matches!(op.optimizer_op, OptimizerOp::Momentum { .. })),
                );
                Self::Optimizer(if is_muon {
                    Optimizer::Muon
                } else {
                    Optimizer::AdamW
                })
            }
            Op::RecordNgramGradients(op) => Self::NgramUpdate(size_ngram_check(op, shape.embed)),
            Op::Generate(op) => Self::Sampling {
                is_fused: true,
                batch_size: op.dims.batch_size,
                seq_len: op.dims.seq_len.min(PHASE_CYCLE_LEN),
            },
            Op::SampleToken(op) => Self::Sampling {
                is_fused: false,
                batch_size: op.logits.rows,
                seq_len: (op.sampled_tokens.len / op.logits.rows).min(PHASE_CYCLE_LEN),
            },
            _ => return None,
        })
    }

    fn compute_error(
        self,
        backend: &mut dyn Backend,
        model: RandomModel,
        variant: Option<Variant>,
    ) -> Result<f64> {
        let mut shallow = model;
        shallow.shape.layers = model.shape.layers.min(MAX_LAYERS);
        match self {
            Self::Pass {
                kind,
                batch_size,
                seq_len,
            } => PassInput::new(shallow, batch_size, seq_len)
                .compute_error_against_cpu(backend, variant, kind),
            Self::Dropout {
                batch_size,
                seq_len,
            } => dropout::compute_error(backend, model.shape, batch_size, seq_len),
            Self::Optimizer(kind) => {
                optimizer::compute_error_against_cpu(backend, variant, shallow.shape, kind)
            }
            Self::NgramUpdate(check) => check.compute_error(backend),
            Self::Sampling {
                is_fused,
                batch_size,
                seq_len,
            } => {
                // The fused kernel depends on the number of layers, so this model has them all.
                let sampling = SamplingLoop {
                    model,
                    batch_size,
                    seq_len,
                    kernels: KernelSelection {
                        variant,
                        fused_sampling: is_fused,
                    },
                };
                let replay_error = sampling.compute_replay_error(backend)?;
                Ok(replay_error.max(token_sampling::compute_mismatch_rate(backend, sampling)?))
            }
        }
    }

    fn get_tolerance(self, backend: &dyn Backend, variant: Option<Variant>) -> f64 {
        match self {
            Self::NgramUpdate(_) => get_tolerance(Dtype::F32),
            _ if variant.is_some_and(|variant| backend.uses_int8_matmul(variant)) => INT8_TOLERANCE,
            _ => get_tolerance(backend.get_properties().layout_rules.compute_dtype),
        }
    }

    fn get_failed_kernel(self, variant: Option<Variant>) -> FailedKernel {
        match self {
            Self::Sampling { is_fused: true, .. } => FailedKernel::FusedSampling,
            Self::Pass { .. } | Self::Sampling { .. } => FailedKernel::Variant,
            // This variant computes Muon's matmuls too.
            Self::Optimizer(_) if variant == Some(CBLAS_VARIANT) => FailedKernel::Variant,
            Self::Optimizer(_) => FailedKernel::WithoutFallback("the optimizer"),
            Self::Dropout { .. } => FailedKernel::WithoutFallback("dropout"),
            Self::NgramUpdate(_) => FailedKernel::WithoutFallback("the n-gram update"),
        }
    }
}

/// Returns the check of `op`'s update, cut to `MAX_RECOMPUTED_VALUES`.
fn size_ngram_check(op: &RecordNgramGradients, embed: usize) -> NgramUpdateCheck {
    let job_seq_len = op.gradient.rows / op.batch_size;
    let job_tokens = op.sparse_gradients.gradients.rows;
    let max_tokens = MAX_RECOMPUTED_VALUES / op.gradient.cols;
    let batch_size = (job_tokens / job_seq_len).min(max_tokens);
    let seq_len = limit_seq_len(job_seq_len, batch_size, max_tokens);

    // wgpu indexes its sums by table row or by entry, whichever are fewer, so that order is kept.
    let job_rows_per_key = op.sparse_gradients.list_heads.len.div_ceil(KEYS_PER_TOKEN);
    let token_count = batch_size * seq_len;
    let rows_per_key = if job_rows_per_key > job_tokens {
        token_count
    } else {
        job_rows_per_key.min(token_count - 1).max(1)
    };
    NgramUpdateCheck {
        embed,
        batch_size,
        micro_batch_size: op.batch_size.min(batch_size),
        seq_len,
        rows_per_key,
    }
}
