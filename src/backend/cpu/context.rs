//! The resources that every operation receives.

use super::arena::Arena;
use super::gemm::kernel_set::GemmKernelSet;

/// # The contract of operations
/// Each operation is an `unsafe fn` of a context and an [`Op`](crate::ops::Op). The `Op` must come
/// from a [`Program`](crate::ops::Program), which has checked that what it writes overlaps none of
/// its other views, and nothing else may write its views, or read those that it writes, meanwhile.
/// So an operation has only to keep its own tasks apart.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub arena: &'a Arena,
    pub kernels: GemmKernelSet,
    pub threads: usize,
}

impl Context<'_> {
    /// Returns the rows per task, at most `max_rows`, such that all threads get equally many tasks.
    pub fn get_chunk_len(self, rows: usize, max_rows: usize) -> usize {
        let tasks = rows.div_ceil(max_rows).next_multiple_of(self.threads);
        rows.div_ceil(tasks)
    }
}
