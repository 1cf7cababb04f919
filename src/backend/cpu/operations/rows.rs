//! Operations that move whole rows: gather, its gradient, and dropout.

use std::ops::Range;

use crate::backend::cpu::arena::SharedRows;
use crate::backend::cpu::context::Context;
use crate::backend::cpu::math::{self, Element, LANES, vectorized};
use crate::backend::cpu::tasks::{self, Scratch, ScratchSize};
use crate::ops::{Dropout, Dtype, Gather, RESET, SumRows};
use crate::random;

/// The fewest values that are worth a task.
const TASK_VALUES: usize = 1 << 15;
/// Tasks that divide columns take multiples of this, and so read whole cache lines.
const COLUMN_MULTIPLE: usize = 4 * LANES;
/// A task's columns are too short a run for the hardware prefetcher.
const PREFETCH_ROWS: usize = 4;

/// Returns the table row of an input token.
#[inline(always)]
pub fn to_table_row(token: u32) -> usize {
    (token & !RESET) as usize
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn gather<E: Element>(context: Context, op: &Gather) {
    let table = context.arena.get_matrix::<E>(op.table); // [token][column]
    let result = context.arena.get_matrix::<E>(op.result); // [token][column]
    // SAFETY: the operation only reads them.
    let tokens = unsafe { context.arena.slice::<u32>(op.tokens) }; // [token]

    let chunk_len = TASK_VALUES.div_ceil(op.result.cols);
    tasks::split(tokens.len(), chunk_len, |token_indices| {
        for token_index in token_indices {
            // SAFETY: the operation only reads the table.
            let source = unsafe { table.row(to_table_row(tokens[token_index])) };
            // SAFETY: the token is this task's own.
            unsafe { result.row_mut(token_index) }.copy_from_slice(source);
        }
    });
}

pub fn get_sum_scratch_size(op: &SumRows) -> ScratchSize {
    ScratchSize {
        shared: op.result.rows * op.result.cols,
        per_thread: 0,
    }
}

/// Tasks divide the columns, so each sum is taken in the same order on any number of threads.
///
/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn sum<E: Element>(context: Context, op: &SumRows, scratch: Scratch) {
    let cols = op.result.cols;
    let source = context.arena.get_matrix::<E>(op.source); // [token][column]
    // SAFETY: the operation only reads them.
    let tokens = op.tokens.map(|view| unsafe { context.arena.slice(view) }); // [token]
    let sums = get_sum_scratch_size(op).truncate(scratch).shared;
    sums.fill(0);
    let sums = SharedRows::<f32>::from_slice(bytemuck::cast_slice_mut(sums), cols); // [token][column]
    let store = match op.result.view.dtype {
        Dtype::F32 => store_sums::<f32>,
        _ => store_sums::<E>,
    };

    let chunk_len = cols.div_ceil(context.threads);
    tasks::split(
        cols,
        chunk_len.next_multiple_of(COLUMN_MULTIPLE),
        |columns| {
            let source = source.columns(columns.clone());
            let sums = sums.columns(columns.clone());
            vectorized!(for token_index in 0..op.source.rows {
                source.prefetch(token_index + PREFETCH_ROWS);
                let target = tokens.map_or(0, |tokens| to_table_row(tokens[token_index]));
                // SAFETY: the operation only reads the source.
                let values = unsafe { source.row(token_index) };
                // SAFETY: these columns are this task's own.
                let sums = unsafe { sums.row_mut(target) };
                for (sum, value) in sums.iter_mut().zip(values) {
                    *sum += value.to_f32();
                }
            });
            // SAFETY: these columns are this task's own, of the sums and of the result.
            unsafe { store(context, op, sums, columns) };
        },
    );
}

/// # Safety
/// No other thread may use these columns of the result, or write to `sums`.
unsafe fn store_sums<R: Element>(
    context: Context,
    op: &SumRows,
    sums: SharedRows<f32>,
    columns: Range<usize>,
) {
    let result = context.arena.get_matrix::<R>(op.result).columns(columns);
    vectorized!(for row in 0..op.result.rows {
        // SAFETY: by the contract.
        let sums = unsafe { sums.row(row) };
        // SAFETY: by the contract.
        let result = unsafe { result.row_mut(row) };
        if op.accumulate {
            math::add_scaled(sums, op.scale, 1.0, result);
        } else {
            math::write_scaled(sums, op.scale, result);
        }
    });
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn dropout<E: Element>(context: Context, op: &Dropout) {
    let values = context.arena.get_matrix::<E>(op.values); // [token][unit]
    // SAFETY: the operation only reads them.
    let params = unsafe { context.arena.read_params(op.params) };
    let layer_key = random::hash_index(params.seed, op.salt);
    let threshold = op.threshold();
    let keep_scale = op.keep_scale();

    let chunk_len = TASK_VALUES.div_ceil(op.values.cols);
    tasks::split(op.values.rows, chunk_len, |token_indices| {
        vectorized!(for token_index in token_indices {
            let step = (token_index / op.batch_size) as u32;
            let row = (token_index % op.batch_size) as u32;
            let step_key = random::hash_index(layer_key, step);
            let key = random::hash_index(step_key, params.first_row + row);
            // SAFETY: the token is this task's own.
            let values = unsafe { values.row_mut(token_index) };
            for (unit, value) in values.iter_mut().enumerate() {
                let is_dropped = random::hash_index(key, unit as u32) < threshold;
                let factor = if is_dropped { 0.0 } else { keep_scale };
                *value = E::from_f32(value.to_f32() * factor);
            }
        });
    });
}
