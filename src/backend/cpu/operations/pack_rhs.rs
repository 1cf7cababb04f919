//! Packs a matmul's `rhs` in parallel.

use std::ops::Range;

use crate::backend::cpu::arena::SharedRows;
use crate::backend::cpu::context::Context;
use crate::backend::cpu::gemm::microkernel::Microkernel;
use crate::backend::cpu::gemm::pack::{pack_columns_as_panels, pack_rows_as_panels};
use crate::backend::cpu::gemm::packed::Packed;
use crate::backend::cpu::math::{Element, LANES};
use crate::backend::cpu::tasks;
use crate::ops::Matrix;

/// The most lines of `rhs` that one task packs, unless they are very short.
const TASK_LINES: usize = 256;
/// Fewer words than this are not worth waking a thread for.
const MIN_TASK_WORDS: usize = 1 << 12;

/// Packs `rows` of a matmul's `rhs`, on all threads.
///
/// # Safety
/// Nothing may write to `matrix` meanwhile.
pub unsafe fn pack_rhs<'a, E: Element>(
    context: Context,
    microkernel: Microkernel,
    matrix: Matrix,
    rows: Range<usize>,
    words: &'a mut [u32],
) -> Packed<'a> {
    let layout = microkernel.layout(rows.len());
    let line_words = layout.line_words();
    let source = context.arena.get_matrix::<E>(matrix);
    let packed = SharedRows::from_slice(&mut *words, matrix.cols * line_words);
    let chunk_len = context
        .get_chunk_len(matrix.cols, TASK_LINES)
        .max(MIN_TASK_WORDS / line_words)
        .next_multiple_of(LANES);
    tasks::split(matrix.cols, chunk_len, |lines| {
        let own = packed.columns(lines.start * line_words..lines.end * line_words);
        // SAFETY: the words of these lines are this task's own, and nothing writes the source.
        unsafe {
            let words = own.row_mut(0);
            if matrix.transposed {
                pack_rows_as_panels(layout, source.columns(rows.clone()), lines.start, words);
            } else {
                pack_columns_as_panels(layout, source.columns(lines), rows.start, words);
            }
        }
    });
    Packed::panels(words, layout, matrix.cols)
}
