//! The general matmul. `rhs` is packed once for all threads, and each task packs its own rows of
//! `lhs`.

use std::ops::Range;

use super::pack_rhs::pack_rhs;
use crate::backend::cpu::context::Context;
use crate::backend::cpu::gemm::microkernel::Microkernel;
use crate::backend::cpu::gemm::pack::{pack_columns_as_panels, pack_lines};
use crate::backend::cpu::gemm::packed::{Format, Packed};
use crate::backend::cpu::math::{Element, LANES, vectorized};
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tasks::{Scratch, ScratchSize};
use crate::backend::cpu::vectors::get_lane_count;
use crate::ops::{Addend, Dtype, Matmul, Matrix};

/// The most rows per task. Packed, they stay in L2 beside the task's block of sums.
const TASK_ROWS: usize = 96;
/// The same for a transposed `lhs`, which is packed four panels at a time.
const TRANSPOSED_TASK_ROWS: usize = 4 * LANES;
/// The columns of a task's block of f32 sums.
const TASK_COLUMNS: usize = 256;
/// The largest range of `k` that is packed at once. Each block after the first adds to the result,
/// which rounds a 16-bit result again, so it is long.
const K_BLOCK_LEN: usize = 2048;
/// The same for a weight gradient, whose f32 result loses nothing with shorter blocks.
const GRADIENT_K_BLOCK_LEN: usize = 1024;

pub fn get_k_block_len(op: &Matmul) -> usize {
    let is_gradient = op.lhs.transposed && op.result.view.dtype == Dtype::F32;
    let max_len = if is_gradient {
        GRADIENT_K_BLOCK_LEN
    } else {
        K_BLOCK_LEN
    };
    op.lhs.cols.min(max_len)
}

/// One pass over the result, for a range of `k`.
pub struct KBlock {
    pub k_range: Range<usize>,
    pub addend: Option<Addend>,
}

pub fn split_k(op: &Matmul) -> impl Iterator<Item = KBlock> {
    let partial_result = Addend {
        factor: 1.0,
        view: op.result.view,
    };
    (0..op.lhs.cols)
        .step_by(get_k_block_len(op))
        .map(move |start| KBlock {
            k_range: start..op.lhs.cols.min(start + get_k_block_len(op)),
            addend: if start == 0 {
                op.addend
            } else {
                Some(partial_result)
            },
        })
}

fn microkernel(context: Context, op: &Matmul) -> Microkernel {
    // A Gram matrix squares the rounding errors into its diagonal, and those of the grouped format
    // are too large for that.
    let is_gram = op.lhs == op.rhs.t();
    let is_grouped = context.kernels.select_fastest(op.lhs.cols).format() == Format::GroupedU8;
    if op.requires_16_bit_inputs || is_gram && is_grouped {
        context.kernels.high_precision
    } else {
        context.kernels.select_fastest(op.lhs.cols)
    }
}

pub fn get_scratch_size(context: Context, op: &Matmul) -> ScratchSize {
    let layout = microkernel(context, op).layout(get_k_block_len(op));
    let rows = TASK_ROWS.min(op.result.rows.next_multiple_of(LANES));
    ScratchSize {
        shared: op.rhs.cols * layout.line_words(),
        per_thread: rows * (TASK_COLUMNS + layout.spaced_line_words()),
    }
}

/// A task's sums for some of the result.
pub struct Sums<'a> {
    /// `[row][column]`
    pub values: &'a [f32],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Sums<'_> {
    /// `result = op.scale * sums + addend`, where the compute dtype is `E`.
    ///
    /// # Safety
    /// No other thread may use these rows of the result, or write those of the addend.
    pub unsafe fn store<E: Element>(self, context: Context, op: &Matmul, addend: Option<Addend>) {
        // SAFETY: the contract is passed on.
        unsafe {
            match op.result.view.dtype {
                Dtype::F32 => store::<f32>(context, op, addend, self),
                _ => store::<E>(context, op, addend, self),
            }
        }
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn run<E: Element>(context: Context, op: &Matmul, scratch: Scratch) {
    let scratch = get_scratch_size(context, op).truncate(scratch);
    let threads = scratch.threads;
    let microkernel = microkernel(context, op);
    let lhs = context.arena.get_matrix::<E>(op.lhs);
    let chunk_len = if op.lhs.transposed {
        let chunk_len = context.get_chunk_len(op.result.rows, TRANSPOSED_TASK_ROWS);
        chunk_len.next_multiple_of(LANES)
    } else {
        context.get_chunk_len(op.result.rows, TASK_ROWS)
    };

    for KBlock { k_range, addend } in split_k(op) {
        // SAFETY: the operation only reads `rhs`.
        let rhs = unsafe {
            pack_rhs::<E>(
                context,
                microkernel,
                op.rhs,
                k_range.clone(),
                scratch.shared,
            )
        };
        let layout = rhs.layout().lhs();

        threads.split(op.result.rows, chunk_len, |rows, words| {
            let (block, words) = words.split_at_mut(rows.len() * TASK_COLUMNS);
            let block: &mut [f32] = bytemuck::cast_slice_mut(block);
            let lhs = if op.lhs.transposed {
                let source = lhs.columns(rows.clone());
                let words = &mut words[..rows.len() * layout.line_words()];
                // SAFETY: the operation only reads `lhs`.
                unsafe { pack_columns_as_panels(layout, source, k_range.start, words) };
                Packed::panels(words, layout, rows.len())
            } else {
                let source = lhs.columns(k_range.clone());
                // SAFETY: the operation only reads `lhs`.
                let line = |line| unsafe { source.row(rows.start + line) };
                pack_lines(layout, rows.len(), line, words)
            };
            for first in (0..op.result.cols).step_by(TASK_COLUMNS) {
                let columns = first..op.result.cols.min(first + TASK_COLUMNS);
                let prefetcher = create_prefetcher::<E>(context, op, &rows, &k_range, &columns);
                microkernel.multiply(lhs, rhs, columns.clone(), block, columns.len(), prefetcher);
                let sums = Sums {
                    values: block,
                    rows: rows.clone(),
                    columns,
                };
                // SAFETY: the rows are this task's own, and a separate addend is only read.
                unsafe { sums.store::<E>(context, op, addend) };
            }
        });
    }
}

/// Returns what a task prefetches while it computes `columns` of `rows`: that part of the result,
/// and the same fraction of the next task's `lhs`, which its thread is likely to run.
fn create_prefetcher<E: Element>(
    context: Context,
    op: &Matmul,
    rows: &Range<usize>,
    k_range: &Range<usize>,
    columns: &Range<usize>,
) -> Prefetcher {
    let arena = context.arena;
    let next = rows.end..op.result.rows.min(rows.end + rows.len());
    let take_fraction = |whole: &Range<usize>| {
        let to_index = |column| whole.start + whole.len() * column / op.result.cols;
        to_index(columns.start)..to_index(columns.end)
    };
    let lhs = arena.get_matrix::<E>(op.lhs);
    let mut prefetcher = Prefetcher::default();
    if op.lhs.transposed && !next.is_empty() {
        prefetcher = prefetcher.with(lhs.columns(next).get_region(take_fraction(k_range)));
    } else if !op.lhs.transposed {
        prefetcher = prefetcher.with(
            lhs.columns(k_range.clone())
                .get_region(take_fraction(&next)),
        );
    }
    match op.result.view.dtype {
        Dtype::F32 => prefetcher.with(
            arena
                .get_matrix::<f32>(op.result)
                .columns(columns.clone())
                .get_region(rows.clone()),
        ),
        _ => prefetcher.with(
            arena
                .get_matrix::<E>(op.result)
                .columns(columns.clone())
                .get_region(rows.clone()),
        ),
    }
}

/// # Safety
/// As for [`Sums::store`].
unsafe fn store<R: Element>(context: Context, op: &Matmul, addend: Option<Addend>, sums: Sums) {
    let get_matrix = |view| {
        let whole = context.arena.get_matrix::<R>(Matrix { view, ..op.result });
        whole.columns(sums.columns.clone())
    };
    let result = get_matrix(op.result.view);
    let separate = addend.filter(|addend| addend.view != op.result.view);
    let separate = separate.map(|addend| get_matrix(addend.view));
    let rows = sums.rows.zip(sums.values.chunks_exact(sums.columns.len()));
    let factor = addend.map(|addend| addend.factor);
    vectorized!(|simd| for (row, sums) in rows {
        // SAFETY: by the contract.
        let result = unsafe { result.row_mut(row) };
        // SAFETY: by the contract, and an addend that is not the result does not overlap it.
        let separate = separate.map(|separate| unsafe { separate.row(row) });
        let lanes = get_lane_count(simd);
        for (index, (result, sums)) in result
            .chunks_exact_mut(lanes)
            .zip(sums.chunks_exact(lanes))
            .enumerate()
        {
            let mut values = op.scale * f32::load(simd, sums);
            if let Some(factor) = factor {
                let before = separate.map_or(&*result, |separate| &separate[index * lanes..]);
                values = values + factor * R::load(simd, before);
            }
            R::store(values, result);
        }
    });
}
