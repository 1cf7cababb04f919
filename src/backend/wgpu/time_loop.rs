//! Shared by the shaders that loop over time steps: how one workgroup computes a whole matvec, and
//! how a long loop is split into chunks of one dispatch each.

use super::dispatch::{Dispatch, MAX_SUBMISSION_MACS};
use super::limits::Limits;

/// The subgroup size of most GPUs.
const MIN_THREADS: usize = 32;
/// With fewer 4 x 4 blocks of weights per thread, summing the splits would dominate.
const MIN_BLOCKS_PER_THREAD: usize = 4;
/// One thread sums the splits of an output sequentially, so they must be few.
const MAX_SPLITS: usize = 16;

/// Mesa's software driver silently exits a thread's loops after 65,535 iterations in total. The
/// remainder is left for the loops outside the time loop.
const MAX_LOOP_ITERATIONS: usize = 60_000;
/// A time step takes microseconds, however few MACs it has.
const MAX_CHUNK_STEPS: usize = 1024;
/// A small GPU runs this many workgroups concurrently, so fewer take the same time.
const MIN_CONCURRENT_WORKGROUPS: usize = 16;
/// Reading one weight takes as long as this many MACs.
pub const MACS_PER_READ: usize = 4;

/// The product of a vector and a k x n matrix, in one workgroup. A thread computes four outputs
/// over one split of k, in 4 x 4 blocks.
#[derive(Clone, Copy)]
pub struct MatvecShape {
    pub n_vec4s: usize,
    pub k_vec4s: usize,
}

impl MatvecShape {
    pub fn new(n: usize, k: usize) -> Self {
        Self {
            n_vec4s: n / 4,
            k_vec4s: k / 4,
        }
    }

    pub fn weight_count(self) -> usize {
        4 * self.n_vec4s * 4 * self.k_vec4s
    }

    /// Returns the largest useful workgroup size, a power of two.
    pub fn choose_thread_count(self, limits: Limits) -> usize {
        (self.n_vec4s * self.k_vec4s / MIN_BLOCKS_PER_THREAD)
            .next_power_of_two()
            .clamp(MIN_THREADS, limits.max_threads)
    }

    /// Returns the split-k factor for `thread_count` threads. It divides `k_vec4s`.
    pub fn count_splits(self, thread_count: usize) -> usize {
        let max_splits = (thread_count / self.n_vec4s).min(MAX_SPLITS);
        let divides_k = |split_count: &usize| self.k_vec4s.is_multiple_of(*split_count);
        (1..=max_splits).rfind(divides_k).unwrap_or(1)
    }

    /// Returns an upper bound on one thread's loop iterations, including the sums over the splits
    /// of four vec4s. A loop's exit test counts as an iteration.
    pub fn count_iterations(self, thread_count: usize) -> usize {
        let split_count = self.count_splits(thread_count);
        let tasks_per_thread = (split_count * self.n_vec4s).div_ceil(thread_count);
        tasks_per_thread * (self.k_vec4s / split_count + 2) + 1 + 4 * (split_count + 1)
    }
}

/// The cost of one iteration of a time loop.
pub struct TimeStepCost {
    pub workgroup_count: usize,
    pub reads_per_workgroup: usize,
    pub iterations_per_thread: usize,
}

/// Splits a loop over `seq_len` time steps into dispatches of `args.chunk_steps`, each far below
/// the operating system's watchdog timeout.
pub fn split_into_chunks(dispatch: Dispatch, seq_len: usize, cost: TimeStepCost) -> Dispatch {
    let workgroup_count = cost.workgroup_count.max(MIN_CONCURRENT_WORKGROUPS);
    let macs_per_step = MACS_PER_READ * cost.reads_per_workgroup * workgroup_count;
    let chunk_steps = (MAX_SUBMISSION_MACS / macs_per_step)
        .min(MAX_LOOP_ITERATIONS / (cost.iterations_per_thread + 1))
        .clamp(1, MAX_CHUNK_STEPS);
    dispatch.argument("chunk_steps", chunk_steps).with_chunks(
        seq_len.div_ceil(chunk_steps),
        macs_per_step * chunk_steps.min(seq_len),
    )
}
