//! The fused sampling loop: the weights are packed once, and each task owns some sequences for all
//! steps.
//!
//! Each step multiplies a layer's new hidden state once, by its recurrent weights and the next
//! layer's input weights side by side. The recurrent part of the result is used by the next step.
//! All weights are packed as one `rhs`, whose columns are `[hidden 0][input 1][hidden 1][input 2]
//! ... [hidden last][head]`. With n-grams, the first layer's input weights follow as a second
//! `rhs`, since their `k` is the embedding size.

use std::ops::Range;

use rayon::prelude::*;

use super::ngrams::{self, TrieCursor};
use super::pack_rhs::pack_rhs;
use super::recurrent::{MAX_CACHED_WEIGHTS, States, get_task_batch_size};
use super::rows::to_table_row;
use super::{cell, sample_token};
use crate::backend::cpu::context::Context;
use crate::backend::cpu::gemm::microkernel::Microkernel;
use crate::backend::cpu::gemm::pack::pack_lines;
use crate::backend::cpu::gemm::packed::{LineLayout, Packed};
use crate::backend::cpu::gemm::tile::WIDE_PANELS;
use crate::backend::cpu::math::{self, Element, LANES, convert, vectorized};
use crate::backend::cpu::prefetch::Prefetcher;
use crate::backend::cpu::tasks::{Scratch, ScratchSize};
use crate::ops::{Generate, Matrix, NgramInput, View};

/// The fewest words of weights that are worth assigning to another thread.
const MIN_WORDS_PER_THREAD: usize = 1 << 16;

/// Returns the matrices that multiply a layer's hidden state: its recurrent weights, then the next
/// layer's input weights or the head.
fn get_consumers(op: &Generate, layer: usize) -> [Matrix; 2] {
    let gates = |weights: View| weights.matrix(op.dims.gate_width(), op.dims.hidden_size);
    let recurrent = gates(op.layers[layer].hidden_weights);
    let next = match op.layers.get(layer + 1) {
        Some(next) => gates(next.input_weights),
        None => op.head,
    };
    [recurrent.t(), next.t()]
}

/// Returns the columns of a layer's consumers in the packed weights.
fn columns(op: &Generate, layer: usize) -> Range<usize> {
    let [recurrent, next] = get_consumers(op, layer);
    let start = 2 * layer * op.dims.gate_width();
    start..start + recurrent.cols + next.cols
}

fn count_columns(op: &Generate) -> usize {
    columns(op, op.layers.len() - 1).end
}

/// Returns the width of the first layer's input, or zero if its preactivations are looked up.
fn get_input_width(op: &Generate) -> usize {
    op.ngram_input.map_or(0, |input| input.embedding.cols)
}

/// A single step is run for its logits and state, so it keeps its precision.
fn microkernel(context: Context, op: &Generate) -> Microkernel {
    if op.dims.seq_len == 1 {
        context.kernels.high_precision
    } else if count_columns(op) * op.dims.hidden_size > MAX_CACHED_WEIGHTS {
        context.kernels.int8_weights
    } else {
        context.kernels.select_fastest(op.dims.hidden_size)
    }
}

/// The packed weights are shared, and each thread has the buffers of a [`Task`].
pub fn get_scratch_size(context: Context, op: &Generate) -> ScratchSize {
    let microkernel = microkernel(context, op);
    let layout = microkernel.layout(op.dims.hidden_size);
    let input_layout = microkernel.layout(get_input_width(op));
    let line_words = |layout: LineLayout| layout.lhs().spaced_line_words();
    let row_words =
        count_columns(op) + get_input_width(op) + line_words(layout).max(line_words(input_layout));
    let rows = get_task_batch_size(context, op.dims);
    ScratchSize {
        shared: count_columns(op) * layout.line_words()
            + op.dims.gate_width() * input_layout.line_words(),
        per_thread: op.dims.slot_width() + op.head.rows + rows * (row_words + op.dims.gate_width()),
    }
}

/// Returns how many threads share a layer's matmul. Several sequences are divided among them
/// instead.
fn count_matmul_threads(context: Context, op: &Generate, layer: usize) -> usize {
    if op.dims.batch_size > 1 {
        return 1;
    }
    let words = columns(op, layer).len()
        * microkernel(context, op)
            .layout(op.dims.hidden_size)
            .line_words();
    (words / MIN_WORDS_PER_THREAD).clamp(1, context.threads)
}

pub fn uses_one_thread(context: Context, op: &Generate) -> bool {
    let mut layers = 0..op.layers.len();
    op.dims.batch_size == 1 && layers.all(|layer| count_matmul_threads(context, op, layer) == 1)
}

/// Packs the weights into `shared`, for any number of calls to [`run`].
///
/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn pack_weights<E: Element>(context: Context, op: &Generate, shared: &mut [u32]) {
    let microkernel = microkernel(context, op);
    let line_words = microkernel.layout(op.dims.hidden_size).line_words();
    let mut column = 0;
    for layer in 0..op.layers.len() {
        for matrix in get_consumers(op, layer) {
            let words = &mut shared[column * line_words..];
            // SAFETY: the operation only reads the weights.
            unsafe { pack_rhs::<E>(context, microkernel, matrix, 0..op.dims.hidden_size, words) };
            column += matrix.cols;
        }
    }
    if let embed @ 1.. = get_input_width(op) {
        let matrix = op.layers[0]
            .input_weights
            .matrix(op.dims.gate_width(), embed);
        let words = &mut shared[column * line_words..];
        // SAFETY: the operation only reads the weights.
        unsafe { pack_rhs::<E>(context, microkernel, matrix.t(), 0..embed, words) };
    }
}

/// `scratch` is as [`pack_weights`] left it.
///
/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn run<E: Element>(context: Context, op: &Generate, scratch: Scratch) {
    let microkernel = microkernel(context, op);
    let dims = op.dims;
    let scratch = get_scratch_size(context, op).truncate(scratch);
    let layout = microkernel.layout(dims.hidden_size);
    let (state_words, input_words) = scratch
        .shared
        .split_at(count_columns(op) * layout.line_words());
    let weights = Packed::panels(state_words, layout, count_columns(op));
    let embed = get_input_width(op);
    let input_weights = Packed::panels(input_words, microkernel.layout(embed), dims.gate_width());

    let threads = scratch.threads;
    threads.split(
        dims.batch_size,
        get_task_batch_size(context, dims),
        |rows, words| {
            let (slots, words) = words.split_at_mut(dims.slot_width());
            let (probs, words) = words.split_at_mut(op.head.rows);
            let (matmul_results, words) = words.split_at_mut(rows.len() * weights.lines());

            let (inputs, words) = words.split_at_mut(rows.len() * embed);
            let (input_preactivations, words) = words.split_at_mut(rows.len() * dims.gate_width());
            let mut task = Task {
                context,
                microkernel,
                op,
                weights,
                input_weights,
                rows,
                slots: bytemuck::cast_slice_mut(slots),
                probs: bytemuck::cast_slice_mut(probs),
                matmul_results: bytemuck::cast_slice_mut(matmul_results),

                inputs: bytemuck::cast_slice_mut(inputs),
                input_preactivations: bytemuck::cast_slice_mut(input_preactivations),
                packed_state: words,
            };
            // SAFETY: the contract is passed on, and `split` gives these rows to no other task.
            unsafe { task.run::<E>() };
        },
    );
}

/// Some sequences and their working memory. The `unsafe` methods have the contract of operations,
/// and no other task may have any of `rows`.
struct Task<'a> {
    context: Context<'a>,
    microkernel: Microkernel,
    op: &'a Generate,
    weights: Packed<'a>,
    /// The first layer's input weights. Empty without n-grams.
    input_weights: Packed<'a>,
    rows: Range<usize>,
    /// `[slot][unit]`, for one row at a time.
    slots: &'a mut [f32],
    /// `[token]`, for one row at a time.
    probs: &'a mut [f32],
    /// `[row][column]`, over all the weights' columns.
    matmul_results: &'a mut [f32],
    /// `[row][embed]`
    inputs: &'a mut [f32],
    /// `[row][gate][unit]`: the first layer's, with n-grams.
    input_preactivations: &'a mut [f32],
    packed_state: &'a mut [u32],
}

impl Task<'_> {
    unsafe fn run<E: Element>(&mut self) {
        let op = self.op;
        let gate_width = op.dims.gate_width();
        // SAFETY: these methods have this one's contract.
        unsafe {
            // The recurrent preactivations that step -1 would have computed.
            for layer in 0..op.layers.len() {
                let recurrent = columns(op, layer).start;
                self.multiply_state(layer, recurrent..recurrent + gate_width);
            }
            for step in 0..op.dims.seq_len {
                if let Some(input) = &op.ngram_input {
                    self.multiply_input::<E>(input);
                }
                for layer in 0..op.layers.len() {
                    self.advance::<E>(layer);
                    let mut needed = columns(op, layer);
                    if step + 1 == op.dims.seq_len {
                        // No later step uses the recurrent part.
                        needed.start += gate_width;
                    }
                    self.multiply_state(layer, needed);
                }
                self.sample_token(step);
            }
        }
    }

    /// Multiplies each sequence's embedding plus n-gram rows by the first layer's input weights.
    unsafe fn multiply_input<E: Element>(&mut self, input: &NgramInput) {
        let arena = self.context.arena;
        let embed = input.embedding.cols;
        let embedding = arena.get_matrix::<E>(input.embedding); // [token][embed]
        let table = arena.get_matrix::<i16>(input.ngrams.table); // [row of the table][embed]
        let tokens = arena.rows::<u32>(self.op.sample.tokens, 1); // [row]

        let inputs = self.inputs.chunks_exact_mut(embed);
        // SAFETY: the rows are this task's own, and all else is only read.
        unsafe {
            let cursor = TrieCursor::new(arena, &input.ngrams);
            vectorized!(|simd| for (row, input) in self.rows.clone().zip(inputs) {
                let token = tokens.row(row)[0];
                convert(embedding.row(to_table_row(token)), input);
                ngrams::add_rows(simd, table, &cursor.advance(row, token), input);
            });
        }

        let weights = self.input_weights;
        let line = |line: usize| &self.inputs[line * embed..][..embed];
        let inputs = pack_lines(
            weights.layout().lhs(),
            self.rows.len(),
            line,
            self.packed_state,
        );
        let microkernel = self.microkernel;
        microkernel.multiply(
            inputs,
            weights,
            0..weights.lines(),
            self.input_preactivations,
            weights.lines(),
            Prefetcher::default(),
        );
    }

    /// Multiplies a layer's hidden state by `columns` of the weights, into `matmul_results`.
    unsafe fn multiply_state(&mut self, layer: usize, columns: Range<usize>) {
        let microkernel = self.microkernel;
        let weights = self.weights;
        let states = self.states(layer);
        // SAFETY: the rows are this task's own, and it writes none while it packs.
        let line = |line| unsafe { states.hidden.row(self.rows.start + line) };
        let state = pack_lines(
            weights.layout().lhs(),
            self.rows.len(),
            line,
            self.packed_state,
        );

        let threads = count_matmul_threads(self.context, self.op, layer);
        if threads == 1 {
            let result = &mut self.matmul_results[columns.start..];
            return microkernel.multiply(
                state,
                weights,
                columns,
                result,
                weights.lines(),
                Prefetcher::default(),
            );
        }
        // There is one row. If no other thread is free, this one does all parts without waiting.
        let chunk_len = columns.len().div_ceil(threads);
        let chunk_len = chunk_len.next_multiple_of(WIDE_PANELS * LANES);
        let chunks = self.matmul_results[columns.clone()].par_chunks_mut(chunk_len);
        chunks.enumerate().for_each(|(chunk_index, result)| {
            let first = columns.start + chunk_index * chunk_len;
            microkernel.multiply(
                state,
                weights,
                first..first + result.len(),
                result,
                0,
                Prefetcher::default(),
            );
        });
    }

    /// Advances a layer's state by one step, from `matmul_results`.
    unsafe fn advance<E: Element>(&mut self, layer: usize) {
        let op = self.op;
        let arena = self.context.arena;
        let gate_width = op.dims.gate_width();
        let recurrent = columns(op, layer).start;
        let table = arena.rows::<E>(op.layers[0].input_weights, gate_width); // [token][gate][unit]
        let tokens = arena.rows::<u32>(op.sample.tokens, 1); // [row]
        let states = self.states(layer);
        // SAFETY: the operation only reads it.
        let bias = unsafe { arena.slice::<f32>(op.layers[layer].bias) }; // [slot][unit]

        let slots = &mut *self.slots;
        let first_row = self.rows.start;
        let input_preactivations = &*self.input_preactivations;
        let matmul_results = self.matmul_results.chunks_exact(self.weights.lines());
        vectorized!(
            |simd| for (row, matmul_results) in self.rows.clone().zip(matmul_results) {
                if layer == 0 && op.ngram_input.is_some() {
                    convert(
                        &input_preactivations[(row - first_row) * gate_width..][..gate_width],
                        slots,
                    );
                } else if layer == 0 {
                    // SAFETY: the row's token is this task's own, and the table is only read.
                    convert(
                        unsafe { table.row(to_table_row(tokens.row(row)[0])) },
                        slots,
                    );
                } else {
                    convert(&matmul_results[recurrent - gate_width..recurrent], slots);
                }
                // SAFETY: the row is this task's own.
                let state = unsafe { states.row_mut(row) };
                cell::forward(
                    simd,
                    op.dims.cell,
                    slots,
                    &matmul_results[recurrent..],
                    bias,
                    state,
                );
            }
        );
    }

    /// Samples each sequence's next token from the head's result.
    unsafe fn sample_token(&mut self, step: usize) {
        let op = &self.op.sample;
        let arena = self.context.arena;
        let padded_vocab = self.op.head.rows;
        let biased_logits = arena.rows::<f32>(op.biased_logits, padded_vocab); // [row][token]
        let tokens = arena.rows::<u32>(op.tokens, 1); // [row]
        let sampled_tokens = arena.rows::<u32>(op.sampled_tokens, 1); // [step][row]
        let matmul_results = self.matmul_results.chunks_exact(self.weights.lines());
        // SAFETY: `params` and the bias are only read, and all else belongs to this task's rows.
        unsafe {
            let params = arena.read_params(op.params);
            let bias = arena.slice::<f32>(op.bias); // [token]
            for (row, matmul_results) in self.rows.clone().zip(matmul_results) {
                let biased_logits = biased_logits.row_mut(row);
                math::add_bias(
                    &matmul_results[matmul_results.len() - padded_vocab..],
                    bias,
                    biased_logits,
                );
                let key = sample_token::derive_key(&params, row, step);
                let token = sample_token::sample(biased_logits, op.vocab, &params, key, self.probs);
                tokens.row_mut(row)[0] = token;
                sampled_tokens.row_mut(step * self.op.dims.batch_size + row)[0] = token;
            }
        }
    }
}

impl<'a> Task<'a> {
    fn states(&self, layer: usize) -> States<'a> {
        let state = self.op.layers[layer].state;
        States::new(self.context.arena, state, self.op.dims)
    }
}
