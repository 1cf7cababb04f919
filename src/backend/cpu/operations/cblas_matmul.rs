//! Matmuls through a CBLAS library.

use super::matmul::{self, Sums};
use crate::backend::cpu::context::Context;
use crate::backend::cpu::gemm::cblas::{Cblas, DenseMatrix};
use crate::backend::cpu::math::{Element, convert, vectorized};
use crate::backend::cpu::tasks::{Scratch, ScratchSize};
use crate::ops::{Matmul, Matrix};

/// The most rows per task. The library packs `rhs` again for each task.
const TASK_ROWS: usize = 256;
/// The columns of a task's block of sums.
const TASK_COLUMNS: usize = 1024;

impl<'a> DenseMatrix<'a> {
    /// # Safety
    /// Nothing may write to `matrix` meanwhile.
    unsafe fn copy<E: Element>(context: Context, matrix: Matrix, words: &'a mut [u32]) -> Self {
        let values = bytemuck::cast_slice_mut(&mut words[..matrix.rows * matrix.cols]);
        let stored_cols = if matrix.transposed {
            matrix.rows
        } else {
            matrix.cols
        };
        let source = context.arena.get_matrix::<E>(matrix);
        vectorized!(
            for (row, copy) in values.chunks_exact_mut(stored_cols).enumerate() {
                // SAFETY: by the contract.
                convert::<E, f32>(unsafe { source.row(row) }, copy);
            }
        );
        Self {
            values,
            rows: matrix.rows,
            cols: matrix.cols,
            transposed: matrix.transposed,
        }
    }
}

pub fn get_scratch_size(op: &Matmul) -> ScratchSize {
    let k = matmul::get_k_block_len(op);
    let columns = TASK_COLUMNS.min(op.result.cols);
    ScratchSize {
        shared: k * columns,
        per_thread: TASK_ROWS.min(op.result.rows) * (columns + k),
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn run<E: Element>(context: Context, cblas: Cblas, op: &Matmul, scratch: Scratch) {
    let scratch = get_scratch_size(op).truncate(scratch);
    for k_block in matmul::split_k(op) {
        for first in (0..op.result.cols).step_by(TASK_COLUMNS) {
            let columns = first..op.result.cols.min(first + TASK_COLUMNS);
            let rhs = op.rhs.submatrix(k_block.k_range.clone(), columns.clone());
            // SAFETY: the operation only reads `rhs`.
            let rhs = unsafe { DenseMatrix::copy::<E>(context, rhs, scratch.shared) };
            let chunk_len = context.get_chunk_len(op.result.rows, TASK_ROWS);
            scratch
                .threads
                .split(op.result.rows, chunk_len, |rows, words| {
                    let (block, words) = words.split_at_mut(rows.len() * columns.len());
                    let block = bytemuck::cast_slice_mut(block);
                    let lhs = op.lhs.submatrix(rows.clone(), k_block.k_range.clone());
                    // SAFETY: the operation only reads `lhs`.
                    cblas.multiply(
                        unsafe { DenseMatrix::copy::<E>(context, lhs, words) },
                        rhs,
                        block,
                    );
                    let sums = Sums {
                        values: block,
                        rows,
                        columns: columns.clone(),
                    };
                    // SAFETY: the rows are this task's own.
                    unsafe { sums.store::<E>(context, op, k_block.addend) };
                });
        }
    }
}
