//! Lowers the operations that process each row of a matrix independently.

use super::dispatch::{Dispatch, Grid};
use super::limits::{DEFAULT_THREADS, Limits};
use crate::ops::{CrossEntropy, Dropout, Gather, Matrix, SampleToken};

/// A row of at most this many logits would leave most of a full workgroup idle.
const MAX_SHORT_ROW_LEN: usize = 512;
/// The workgroup size for short rows, which is the subgroup size of most GPUs.
const SHORT_ROW_THREADS: usize = 32;
/// Sampling a token takes one reduction for each of 30 bits of top-k and of top-p, and four others.
const MAX_SAMPLING_REDUCTIONS: usize = 2 * 30 + 4;

pub fn lower_gather(op: &Gather) -> Dispatch {
    Dispatch::elementwise("gather", op.result.rows * op.result.cols)
        .argument("cols", op.result.cols)
        .argument("table_rows", op.table.rows)
        .argument("table_stride", op.table.stride)
        .argument("result_stride", op.result.stride)
        .read_scalars("tokens", op.tokens)
        .read_vec4s("table", op.table.view)
        .write_vec4s("result", op.result.view)
}

pub fn lower_dropout(op: &Dropout) -> Dispatch {
    Dispatch::elementwise("dropout", op.values.view.len)
        .argument("batch_size", op.batch_size)
        .argument("cols", op.values.cols)
        .argument("salt", op.salt)
        .argument("threshold", op.threshold())
        .argument("keep_scale", op.keep_scale())
        .read_params(op.params)
        .write_vec4s("values", op.values.view)
}

pub fn lower_cross_entropy(op: &CrossEntropy) -> Dispatch {
    let thread_count = choose_threads_per_row(op.logits);
    Dispatch::new("cross_entropy", thread_count, Grid::linear(op.logits.rows))
        .with_reduction(thread_count, None)
        .argument("padded_vocab_size", op.logits.cols)
        .argument("vocab_size", op.vocab)
        .argument("token_count", op.logits.rows)
        .argument("gradient_scale", op.gradient_scale.unwrap_or(0.0))
        .read_scalars("targets", op.targets)
        .read_vec4s("bias", op.bias)
        .write_scalars("losses", op.losses)
        .write_vec4s("logits", op.logits.view)
}

pub fn lower_sample_token(op: &SampleToken, limits: Limits) -> Dispatch {
    let thread_count = choose_threads_per_row(op.logits);
    let dispatch = Dispatch::new("sample_token", thread_count, Grid::linear(op.logits.rows))
        .argument("batch_size", op.logits.rows)
        .argument("time_step", op.step)
        .read_scalars("logits", op.logits.view);
    add_sampling(dispatch, op, thread_count, limits)
}

/// Adds `sampling.wgsl` to a shader of `thread_count` threads that provides `args.batch_size`.
pub fn add_sampling(
    dispatch: Dispatch,
    op: &SampleToken,
    thread_count: usize,
    limits: Limits,
) -> Dispatch {
    // Sampling is a chain of reductions, so it uses subgroups, which need fewer barriers.
    let reduced_threads = count_reduced_threads(op, thread_count);
    dispatch
        .with_reduction(reduced_threads, limits.min_subgroup_size)
        .include("sampling")
        .constant("PADDED_VOCAB_SIZE", op.logits.cols)
        .constant("VOCAB_SIZE", op.vocab)
        .read_params(op.params)
        .read_scalars("bias", op.bias)
        .write_scalars("biased_logits", op.biased_logits)
        .write_scalars("tokens", op.tokens)
        .write_scalars("sampled_tokens", op.sampled_tokens)
}

/// Returns an upper bound on one thread's loop iterations per sampled token. A loop's exit test
/// counts as an iteration.
pub fn count_sampling_iterations(op: &SampleToken, thread_count: usize, limits: Limits) -> usize {
    let token_iterations = op.logits.cols.div_ceil(thread_count) + 1;
    let reduction_iterations = match limits.min_subgroup_size {
        Some(subgroup_size) => thread_count.div_ceil(subgroup_size * subgroup_size) + 1,
        None => count_reduced_threads(op, thread_count).ilog2() as usize + 1,
    };
    MAX_SAMPLING_REDUCTIONS * (token_iterations + reduction_iterations + 1)
}

fn count_reduced_threads(op: &SampleToken, thread_count: usize) -> usize {
    thread_count.min(op.logits.cols.next_power_of_two())
}

fn choose_threads_per_row(logits: Matrix) -> usize {
    if logits.cols <= MAX_SHORT_ROW_LEN {
        SHORT_ROW_THREADS
    } else {
        DEFAULT_THREADS
    }
}
