//! Lowers the gradient norm and the element-wise optimizer operations. Their buffers hold all the
//! weights, so they are processed in ranges that fit in one binding.

use super::binding::ScratchAllocator;
use super::dispatch::{Dispatch, Grid};
use super::limits::{DEFAULT_THREADS, Limits};
use crate::ops::{
    ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON, Dtype, OptimizerOp, SquaredNorm, Update, UpdateTarget,
    View,
};

/// The number of partial sums per range of a norm. They fill an aligned range of the scratch
/// buffer.
const PARTIAL_SUMS_PER_RANGE: usize = 256;

const STORE_F16_COMPUTE_COPY: &str = "fn store_compute_copy(index: u32, weights: vec4f) {
    compute_copy[index] = compute_copy_t(round_to_f16(weights));
}";
const STORE_NO_COMPUTE_COPY: &str = "fn store_compute_copy(index: u32, weights: vec4f) {}";

/// The same range of elements in each of an operation's buffers.
#[derive(Clone, Copy)]
struct BindingRange {
    start: usize,
    len: usize,
}

impl BindingRange {
    fn slice(self, view: View) -> View {
        view.slice(self.start, self.len)
    }
}

/// Splits `len` values of at most 32 bits into ranges that each fit in one binding.
fn split_into_ranges(len: usize, limits: Limits) -> Vec<BindingRange> {
    let max_len = limits.max_binding_bytes / Dtype::F32.bytes();
    let create_range = |start| BindingRange {
        start,
        len: max_len.min(len - start),
    };
    (0..len).step_by(max_len).map(create_range).collect()
}

/// Computes partial sums of the squares in each range, and then adds the partial sums.
pub fn lower_squared_norm(op: &SquaredNorm, limits: Limits) -> Vec<Dispatch> {
    let ranges = split_into_ranges(op.source.len, limits);
    let partial_sums =
        ScratchAllocator::default().allocate(Dtype::F32, ranges.len() * PARTIAL_SUMS_PER_RANGE);
    let mut dispatches = Vec::new();
    for (index, range) in ranges.iter().enumerate() {
        let result = partial_sums.slice(index * PARTIAL_SUMS_PER_RANGE, PARTIAL_SUMS_PER_RANGE);
        dispatches.push(build_sum(range.slice(op.source), result).argument("is_squared", true));
    }
    dispatches.push(build_sum(partial_sums, op.result).argument("is_squared", false));
    dispatches
}

/// Dispatches one workgroup per element of `result`.
fn build_sum(source: View, result: View) -> Dispatch {
    Dispatch::new("squared_norm", DEFAULT_THREADS, Grid::linear(result.len))
        .with_reduction(DEFAULT_THREADS, None)
        .argument("vec4_count", source.len / 4)
        .argument("workgroup_count", result.len)
        .read_vec4s("source", source)
        .write_scalars("result", result)
}

pub fn lower_update(op: &Update, limits: Limits) -> Vec<Dispatch> {
    split_into_ranges(op.gradient.len, limits)
        .into_iter()
        .map(|range| lower_update_range(op, range))
        .collect()
}

fn lower_update_range(op: &Update, range: BindingRange) -> Dispatch {
    let gradient = range.slice(op.gradient);
    let create_dispatch = |file| {
        Dispatch::elementwise(file, range.len)
            .include("optimizer")
            .read_params(op.params)
            .read_scalars("squared_norm", op.squared_norm)
    };
    match op.optimizer_op {
        OptimizerOp::AdamW {
            weights,
            mean,
            variance,
            clip,
        } => bind_update_target(create_dispatch("optimizer/adamw"), weights, range)
            .constant("BETA1", ADAM_BETA1)
            .constant("BETA2", ADAM_BETA2)
            .constant("EPSILON", ADAM_EPSILON)
            .argument("max_norm", clip)
            .read_vec4s("gradient", gradient)
            .write_vec4s("first_moment", range.slice(mean))
            .write_vec4s("second_moment", range.slice(variance)),
        OptimizerOp::Momentum { mean, beta, clip } => create_dispatch("optimizer/momentum")
            .argument("max_norm", clip)
            .argument("beta", beta)
            .write_vec4s("gradient", gradient)
            .write_vec4s("first_moment", range.slice(mean)),
        OptimizerOp::Normalize { result } => create_dispatch("optimizer/normalize")
            .read_vec4s("gradient", gradient)
            .write_vec4s("result", range.slice(result)),
        OptimizerOp::ApplyUpdate { weights, gain } => {
            bind_update_target(create_dispatch("optimizer/apply_update"), weights, range)
                .argument("gain", gain)
                .read_vec4s("gradient", gradient)
        }
    }
}

/// Adds `optimizer/weights.wgsl`.
fn bind_update_target(dispatch: Dispatch, target: UpdateTarget, range: BindingRange) -> Dispatch {
    let dispatch = dispatch
        .include("optimizer/weights")
        .argument("learning_rate", target.learning_rate)
        .argument("weight_decay", target.weight_decay)
        .write_vec4s("master", range.slice(target.master));
    match target.compute_copy {
        Some(compute_copy) => dispatch
            .write_vec4s("compute_copy", range.slice(compute_copy))
            .function(STORE_F16_COMPUTE_COPY),
        None => dispatch.function(STORE_NO_COMPUTE_COPY),
    }
}
