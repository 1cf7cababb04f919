//! A recurrent layer over a batch of sequences. Each task owns some sequences for all steps, so
//! threads never wait for each other.

use std::ops::Range;

use super::cell::{self, State};
use super::pack_rhs::pack_rhs;
use crate::backend::cpu::arena::{Arena, SharedRows};
use crate::backend::cpu::context::Context;
use crate::backend::cpu::gemm::microkernel::Microkernel;
use crate::backend::cpu::gemm::pack::pack_lines;
use crate::backend::cpu::math::{Element, convert, vectorized};
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tasks::{Scratch, ScratchSize};
use crate::ops::{RESET, Recurrence, RnnDims, View};

/// Enough sequences to amortize streaming the weights, and few enough for their result to stay in
/// cache.
const TASK_ROWS: usize = 24;

/// With more weights than this, about one core's L2 in 16 bits, a single sequence is memory-bound.
pub const MAX_CACHED_WEIGHTS: usize = 1 << 18;

/// Returns the sequences per task.
pub fn get_task_batch_size(context: Context, dims: RnnDims) -> usize {
    context.get_chunk_len(dims.batch_size, TASK_ROWS)
}

/// The state of all sequences of a layer. Each part is `[row][unit]`.
#[derive(Clone, Copy)]
pub struct States<'a> {
    pub hidden: SharedRows<'a, f32>,
    cell_state: SharedRows<'a, f32>,
}

impl<'a> States<'a> {
    pub fn new(arena: &'a Arena, state: View, dims: RnnDims) -> Self {
        let part = dims.batch_size * dims.hidden_size;
        Self {
            hidden: arena.rows(state.slice(0, part), dims.hidden_size),
            cell_state: arena.rows(state.slice(part, part), dims.hidden_size),
        }
    }

    /// # Safety
    /// Nothing else may use the row while the result lives.
    #[inline(always)]
    pub unsafe fn row_mut(self, row: usize) -> State<'a> {
        // SAFETY: the contract is passed on, and the two parts do not overlap.
        unsafe {
            State {
                hidden: self.hidden.row_mut(row),
                cell_state: self.cell_state.row_mut(row),
            }
        }
    }
}

/// Returns a prefetcher for the same `rows` of each of `matrices`.
fn prefetch_rows<E: Element>(matrices: &[SharedRows<E>], rows: Range<usize>) -> Prefetcher {
    let regions = matrices
        .iter()
        .map(|matrix| matrix.get_region(rows.clone()));
    regions.fold(Prefetcher::default(), Prefetcher::with)
}

/// A single sequence is bound by reading the weights, so those should be small.
fn forward_microkernel(context: Context, dims: RnnDims) -> Microkernel {
    let is_memory_bound =
        dims.batch_size == 1 && dims.gate_width() * dims.hidden_size > MAX_CACHED_WEIGHTS;
    if is_memory_bound {
        context.kernels.int8_weights
    } else {
        context.kernels.select_fastest(dims.hidden_size)
    }
}

fn backward_microkernel(context: Context, dims: RnnDims) -> Microkernel {
    context.kernels.select_fastest(dims.hidden_size)
}

/// Returns enough for either direction.
pub fn get_scratch_size(context: Context, dims: RnnDims) -> ScratchSize {
    let forward_layout = forward_microkernel(context, dims).layout(dims.hidden_size);
    let backward_layout = backward_microkernel(context, dims).layout(dims.gate_width());
    let forward_weights = dims.gate_width() * forward_layout.line_words();
    let backward_weights = dims.hidden_size * backward_layout.line_words();
    // Forward keeps a sequence's matmul result, and backward the gradient of both parts of its
    // state.
    let row_floats = dims.gate_width().max(2 * dims.hidden_size);
    let row_words = row_floats + backward_layout.spaced_line_words();
    ScratchSize {
        shared: forward_weights.max(backward_weights),
        per_thread: get_task_batch_size(context, dims) * row_words,
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn forward<E: Element>(context: Context, op: &Recurrence, scratch: Scratch) {
    let arena = context.arena;
    let dims = op.dims;
    let gate_width = dims.gate_width();
    let slots = arena.rows::<E>(op.gate_buffer, dims.slot_width()); // [token][slot][unit]
    let prev_hidden = arena.rows::<E>(op.prev_hidden, dims.hidden_size); // [token][unit]
    let cell_state = arena.rows::<E>(op.prev_cell_state, dims.hidden_size); // [token][unit]
    let output = arena.rows::<E>(op.output, dims.hidden_size); // [token][unit]
    let states = States::new(arena, op.state, dims);
    // SAFETY: the operation only reads them.
    let tokens = unsafe { arena.slice::<u32>(op.tokens) }; // [token]
    // SAFETY: the operation only reads it.
    let bias = unsafe { arena.slice::<f32>(op.bias) }; // [slot][unit]

    let scratch = get_scratch_size(context, dims).truncate(scratch);
    let microkernel = forward_microkernel(context, dims);
    let weights = op.weights.matrix(gate_width, dims.hidden_size).t();
    // SAFETY: the operation only reads the weights.
    let weights = unsafe {
        pack_rhs::<E>(
            context,
            microkernel,
            weights,
            0..dims.hidden_size,
            scratch.shared,
        )
    };

    let threads = scratch.threads;
    threads.split(
        dims.batch_size,
        get_task_batch_size(context, dims),
        |rows, words| {
            let (matmul_results, words) = words.split_at_mut(rows.len() * gate_width);
            let matmul_results: &mut [f32] = bytemuck::cast_slice_mut(matmul_results); // [row][gate][unit]
            for step in 0..dims.seq_len {
                let first_token_index = step * dims.batch_size;
                for row in rows.clone() {
                    if tokens[first_token_index + row] & RESET != 0 {
                        // SAFETY: the row is this task's own.
                        let state = unsafe { states.row_mut(row) };
                        state.hidden.fill(0.0);
                        state.cell_state.fill(0.0);
                    }
                }

                // SAFETY: the rows are this task's own, and it writes none while it packs.
                let line = |line| unsafe { states.hidden.row(rows.start + line) };
                let hidden = pack_lines(weights.layout().lhs(), rows.len(), line, words);

                let token_indices = first_token_index + rows.start..first_token_index + rows.end;
                let prefetcher =
                    prefetch_rows(&[output, cell_state, prev_hidden, slots], token_indices);
                microkernel.multiply(
                    hidden,
                    weights,
                    0..gate_width,
                    matmul_results,
                    gate_width,
                    prefetcher,
                );

                let rows = rows.clone().zip(matmul_results.chunks_exact(gate_width));
                vectorized!(|simd| for (row, hidden_matmul) in rows {
                    let token_index = first_token_index + row;
                    // SAFETY: the row and its tokens are this task's own, and `state` is used up
                    // before the row is read again.
                    unsafe {
                        let state = states.row_mut(row);
                        convert(state.hidden, prev_hidden.row_mut(token_index));
                        convert(state.cell_state, cell_state.row_mut(token_index));
                        cell::forward(
                            simd,
                            dims.cell,
                            slots.row_mut(token_index),
                            hidden_matmul,
                            bias,
                            state,
                        );
                        convert(states.hidden.row(row), output.row_mut(token_index));
                    }
                });
            }
        },
    );
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn backward<E: Element>(context: Context, op: &Recurrence, scratch: Scratch) {
    let arena = context.arena;
    let dims = op.dims;
    let hidden = dims.hidden_size;
    let gate_width = dims.gate_width();
    let slots = arena.rows::<E>(op.gate_buffer, dims.slot_width()); // [token][slot][unit]
    let hidden_slots = slots.columns(dims.cell.first_hidden_slot() * hidden..dims.slot_width());
    let cell_state = arena.rows::<E>(op.prev_cell_state, hidden); // [token][unit]
    let d_output = arena.rows::<E>(op.output, hidden); // [token][unit]
    // SAFETY: the operation only reads them.
    let tokens = unsafe { arena.slice::<u32>(op.tokens) }; // [token]

    let scratch = get_scratch_size(context, dims).truncate(scratch);
    let microkernel = backward_microkernel(context, dims);
    let weights = op.weights.matrix(gate_width, hidden);
    // SAFETY: the operation only reads the weights.
    let weights =
        unsafe { pack_rhs::<E>(context, microkernel, weights, 0..gate_width, scratch.shared) };

    let threads = scratch.threads;
    threads.split(
        dims.batch_size,
        get_task_batch_size(context, dims),
        |rows, words| {
            // The gradients that each step propagates to the previous one, both [row][unit].
            let (carried, words) = words.split_at_mut(2 * rows.len() * hidden);
            let carried: &mut [f32] = bytemuck::cast_slice_mut(carried);
            carried.fill(0.0);
            let (d_hidden, d_cell_state) = carried.split_at_mut(rows.len() * hidden);

            for step in (0..dims.seq_len).rev() {
                let first_token_index = step * dims.batch_size + rows.start;
                vectorized!(|simd| for line in 0..rows.len() {
                    let token_index = first_token_index + line;
                    let carried = State {
                        hidden: &mut d_hidden[line * hidden..][..hidden],
                        cell_state: &mut d_cell_state[line * hidden..][..hidden],
                    };
                    // SAFETY: the token is this task's own, and only its slots are written.
                    unsafe {
                        let slots = slots.row_mut(token_index);
                        let cell_state = cell_state.row(token_index);
                        cell::backward(
                            simd,
                            dims.cell,
                            slots,
                            cell_state,
                            d_output.row(token_index),
                            carried,
                        );
                    }
                });
                // No gradient flows back past the start of the sequence.
                if step == 0 {
                    break;
                }

                // SAFETY: the tokens are this task's own, and it writes none while it packs.
                let line = |line| unsafe { hidden_slots.row(first_token_index + line) };
                let d_preactivations = pack_lines(weights.layout().lhs(), rows.len(), line, words);

                let previous_index = first_token_index - dims.batch_size;
                let prefetcher = prefetch_rows(
                    &[d_output, cell_state, slots],
                    previous_index..previous_index + rows.len(),
                );
                microkernel.multiply(
                    d_preactivations,
                    weights,
                    0..hidden,
                    d_hidden,
                    hidden,
                    prefetcher,
                );

                // No gradient flows back past a reset.
                for line in 0..rows.len() {
                    if tokens[first_token_index + line] & RESET != 0 {
                        d_hidden[line * hidden..][..hidden].fill(0.0);
                        d_cell_state[line * hidden..][..hidden].fill(0.0);
                    }
                }
            }
        },
    );
}
