//! The operations on the n-gram table. Mirrors the CUDA and WGSL ones.

use crate::backend::cpu::arena::{Arena, SharedRows};
use crate::backend::cpu::context::Context;
use crate::backend::cpu::math::{Element, ROUNDING_SHIFT, vectorized};
use crate::backend::cpu::prefetch::prefetch;
use crate::backend::cpu::tasks::{self, Scratch, ScratchSize};
use crate::backend::cpu::vectors::{Floats, Vectors, get_lane_count, read, write};
use crate::ops::ngrams::{
    self, AddNgrams, FindNgrams, NULL_NODE, NgramBuffers, Node, RecordNgramGradients, TABLE_SCALE,
    UpdateNgrams,
};
use crate::ops::{KEYS_PER_TOKEN, Matrix, RESET};

/// Enough sequences for their lookups' cache misses to overlap.
const TASK_ROWS: usize = 16;
/// The fewest tokens that are worth a task.
const TASK_TOKENS: usize = 64;
const TASK_ENTRIES: usize = TASK_TOKENS * KEYS_PER_TOKEN;
/// Rows are scattered over a table far larger than the cache, so they are prefetched this many
/// tokens ahead.
const PREFETCH_TOKENS: usize = 8;

/// The prefetch distance among the rows that an update changes.
const PREFETCH_ROWS: usize = 24;
/// The prefetch distance along one sequence.
const PREFETCH_STEPS: usize = 2;

/// For the update, in which each thread sums a row's gradients in integers.
pub fn get_scratch_size(table: Matrix) -> ScratchSize {
    ScratchSize {
        shared: 0,
        per_thread: table.cols,
    }
}

/// A trie, and the contexts of some sequences in it.
#[derive(Clone, Copy)]
pub struct TrieCursor<'a> {
    nodes: &'a [Node],
    /// `[batch row][key]`
    contexts: SharedRows<'a, u32>,
}

impl<'a> TrieCursor<'a> {
    /// # Safety
    /// Nothing may write to the trie while it lives.
    pub unsafe fn new(arena: &'a Arena, ngrams: &NgramBuffers) -> Self {
        Self {
            // SAFETY: by the contract.
            nodes: bytemuck::cast_slice(unsafe { arena.slice::<u32>(ngrams.trie) }),
            contexts: arena.rows(ngrams.contexts, KEYS_PER_TOKEN),
        }
    }

    /// Advances the context of sequence `row` by `token`, and returns it.
    ///
    /// # Safety
    /// No other thread may use this row.
    #[inline(always)]
    pub unsafe fn advance(self, row: usize, token: u32) -> [u32; KEYS_PER_TOKEN] {
        // SAFETY: by the contract.
        let context = &mut unsafe { self.contexts.row_mut(row) }.as_chunks_mut().0[0];
        if token & RESET != 0 {
            *context = [NULL_NODE; KEYS_PER_TOKEN];
        }
        ngrams::advance_context(self.nodes, context, token & !RESET);
        // The next step searches their children.
        for node in *context {
            let children = self.nodes[node as usize].first_child as usize;
            prefetch(self.nodes.as_ptr().wrapping_add(children).cast());
        }
        *context
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn find(context: Context, op: &FindNgrams) {
    let arena = context.arena;
    let batch_size = op.batch_size();
    let node_ids = arena.rows::<u32>(op.node_ids, KEYS_PER_TOKEN); // [token][key]
    // SAFETY: the operation only reads the trie.
    let cursor = unsafe { TrieCursor::new(arena, &op.ngrams) };
    // SAFETY: the operation only reads them.
    let tokens = unsafe { arena.slice::<u32>(op.tokens) }; // [token]

    tasks::split(
        batch_size,
        context.get_chunk_len(batch_size, TASK_ROWS),
        |rows| {
            for step in 0..tokens.len() / batch_size {
                for row in rows.clone() {
                    let token_index = step * batch_size + row;
                    // SAFETY: the batch row is this task's own.
                    let nodes = unsafe { cursor.advance(row, tokens[token_index]) };
                    // SAFETY: so are its tokens.
                    unsafe { node_ids.row_mut(token_index) }.copy_from_slice(&nodes);
                }
            }
        },
    );
}

/// Loads one vector from `values`, sign-extended to 32 bits.
#[inline(always)]
fn load_i16<S: Vectors>(simd: S, values: &[i16]) -> S::u32s {
    let sign = simd.splat_u32s(1 << 15);
    let halves = simd.load_halves(bytemuck::cast_slice(&values[..S::F32_LANES]));
    simd.sub_u32s(simd.xor_u32s(halves, sign), sign)
}

#[inline(always)]
fn convert_to_floats<S: Vectors>(simd: S, integers: S::u32s) -> Floats<S> {
    Floats {
        simd,
        lanes: simd.to_floats(integers),
    }
}

/// Rounds to the nearest integer within ±[`i16::MAX`], and stores one vector in `values`.
#[inline(always)]
fn store_i16<S: Vectors>(floats: Floats<S>, values: &mut [i16]) {
    let simd = floats.simd;
    let rounded = (ROUNDING_SHIFT + floats.clamp_symmetric(i16::MAX.into())).to_bits();
    let halves = simd.and_u32s(rounded, simd.splat_u32s(u16::MAX.into()));
    simd.store_halves(
        halves,
        bytemuck::cast_slice_mut(&mut values[..S::F32_LANES]),
    );
}

/// Adds the rows `node_ids` of `table` to `result`.
///
/// # Safety
/// Nothing may write to `table` meanwhile.
#[inline(always)]
pub unsafe fn add_rows<S: Vectors, E: Element>(
    simd: S,
    table: SharedRows<i16>,
    node_ids: &[u32; KEYS_PER_TOKEN],
    result: &mut [E],
) {
    for (index, result) in result.chunks_exact_mut(S::F32_LANES).enumerate() {
        let mut sums = simd.splat_u32s(0);
        // Adding `NULL_NODE`'s row of zeros costs less than an unpredictable branch.
        for row in node_ids {
            // SAFETY: by the contract.
            let row = unsafe { table.row(*row as usize) };
            sums = simd.add_u32s(sums, load_i16(simd, &row[index * S::F32_LANES..]));
        }
        E::store(
            E::load(simd, result) + (1.0 / TABLE_SCALE) * convert_to_floats(simd, sums),
            result,
        );
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn add<E: Element>(context: Context, op: &AddNgrams) {
    let table = context.arena.get_matrix::<i16>(op.table); // [row][embed]
    let result = context.arena.get_matrix::<E>(op.result); // [token][embed]
    // SAFETY: the operation only reads them.
    let node_ids = unsafe { context.arena.slice::<u32>(op.node_ids) };
    let node_ids = node_ids.as_chunks::<KEYS_PER_TOKEN>().0; // [token][key]

    tasks::split(node_ids.len(), TASK_TOKENS, |token_indices| {
        let prefetch_rows = |token_index: usize| {
            node_ids[token_index]
                .iter()
                .for_each(|row| table.prefetch(*row as usize))
        };
        token_indices
            .clone()
            .take(PREFETCH_TOKENS)
            .for_each(prefetch_rows);
        vectorized!(|simd| for token_index in token_indices.clone() {
            if token_index + PREFETCH_TOKENS < token_indices.end {
                prefetch_rows(token_index + PREFETCH_TOKENS);
            }
            // SAFETY: the operation only reads the table, and the token is this task's own.
            unsafe {
                add_rows(
                    simd,
                    table,
                    &node_ids[token_index],
                    result.row_mut(token_index),
                )
            };
        });
    });
}

/// Runs on one thread, since it is too little work to divide.
///
/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn record_gradients<E: Element>(context: Context, op: &RecordNgramGradients) {
    let arena = context.arena;
    let steps = op.gradient.rows / op.batch_size;
    let gradient = arena.get_matrix::<E>(op.gradient); // [step][batch row][embed]
    let recorded = arena.get_matrix::<i16>(op.sparse_gradients.gradients); // [batch row][step][embed]
    // SAFETY: one thread does all of it, and the views do not overlap.
    unsafe {
        let node_ids = arena
            .slice::<u32>(op.node_ids)
            .as_chunks::<KEYS_PER_TOKEN>()
            .0;
        let rows = arena.slice_mut::<u32>(op.sparse_gradients.entry_rows); // [entry]
        let next_entries = arena.slice_mut::<u32>(op.sparse_gradients.next_entries); // [entry]
        let list_heads = arena.slice_mut::<u32>(op.sparse_gradients.list_heads); // [row]
        let first_row = arena.read_params(op.params).first_row as usize;
        let end_row = (first_row + op.batch_size).min(op.sparse_gradients.gradients.rows / steps);
        vectorized!(|simd| for batch_row in first_row..end_row {
            for step in 0..steps {
                let source = step * op.batch_size + batch_row - first_row;
                for row in node_ids
                    .get(source + PREFETCH_STEPS * op.batch_size)
                    .into_iter()
                    .flatten()
                {
                    prefetch(list_heads.as_ptr().wrapping_add(*row as usize).cast());
                }
                let token_index = batch_row * steps + step;
                let recorded = recorded
                    .row_mut(token_index)
                    .chunks_exact_mut(get_lane_count(simd));
                for (recorded, values) in
                    recorded.zip(gradient.row(source).chunks_exact(get_lane_count(simd)))
                {
                    store_i16(op.scale * E::load(simd, values), recorded);
                }
                for (entry, row) in (token_index * KEYS_PER_TOKEN..).zip(node_ids[source]) {
                    rows[entry] = row;
                    next_entries[entry] = list_heads[row as usize];
                    list_heads[row as usize] = entry as u32 + 1;
                }
            }
        });
        // `NULL_NODE`'s entries were linked too, which avoided a branch.
        list_heads[NULL_NODE as usize] = 0;
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn update(context: Context, op: &UpdateNgrams, scratch: Scratch) {
    let arena = context.arena;
    let table = arena.get_matrix::<i16>(op.table); // [row][embed]
    let squares = arena.rows::<f32>(op.squared_gradient_sums, 1); // [row]
    let list_heads = arena.rows::<u32>(op.sparse_gradients.list_heads, 1); // [row]
    let gradients = arena.get_matrix::<i16>(op.sparse_gradients.gradients); // [token][embed]
    // SAFETY: the operation only reads them.
    let rows = unsafe { arena.slice::<u32>(op.sparse_gradients.entry_rows) }; // [entry]
    // SAFETY: the operation only reads them.
    let next_entries = unsafe { arena.slice::<u32>(op.sparse_gradients.next_entries) }; // [entry]
    // SAFETY: the operation only reads them.
    let params = unsafe { arena.read_params(op.params) };
    // SAFETY: the operation only reads it.
    let is_finite = unsafe { arena.slice::<f32>(op.squared_norm) }[0].is_finite();
    let learning_rate = TABLE_SCALE * op.learning_rate * params.ngram_lr_scale;

    let threads = get_scratch_size(op.table).truncate(scratch).threads;
    threads.split(rows.len(), TASK_ENTRIES, |entries, sums| {
        // The rows whose linked lists end in this range, found without a branch.
        let mut changed = [NULL_NODE; TASK_ENTRIES];
        let mut count = 0;
        for entry in entries {
            changed[count] = rows[entry];
            count += usize::from(rows[entry] != NULL_NODE && next_entries[entry] == 0);
        }
        let changed = &changed[..count];
        let prefetch_rows = |row: &u32| {
            table.prefetch(*row as usize);
            squares.prefetch(*row as usize);
            list_heads.prefetch(*row as usize);
        };
        changed.iter().take(PREFETCH_ROWS).for_each(prefetch_rows);

        vectorized!(|simd| for (index, row) in changed.iter().enumerate() {
            changed
                .get(index + PREFETCH_ROWS)
                .into_iter()
                .for_each(prefetch_rows);
            // SAFETY: a list has one last entry, so its row is this task's own. The gradients are
            // only read.
            unsafe {
                let row = *row as usize;
                let mut link = std::mem::take(&mut list_heads.row_mut(row)[0]) as usize;
                let mut is_first = true;
                while link > 0 {
                    accumulate(
                        simd,
                        sums,
                        gradients.row((link - 1) / KEYS_PER_TOKEN),
                        is_first,
                    );
                    link = next_entries[link - 1] as usize;
                    is_first = false;
                }
                if is_finite && !is_first {
                    let squares = &mut squares.row_mut(row)[0];
                    *squares += mean_square(simd, sums);
                    apply_update(
                        simd,
                        table.row_mut(row),
                        sums,
                        learning_rate / (*squares + op.epsilon).sqrt(),
                    );
                }
            }
        });
    });
}

/// Adds `values` to `sums` or, if `is_first`, overwrites them.
#[inline(always)]
fn accumulate<S: Vectors>(simd: S, sums: &mut [u32], values: &[i16], is_first: bool) {
    for (sums, values) in sums
        .chunks_exact_mut(S::F32_LANES)
        .zip(values.chunks_exact(S::F32_LANES))
    {
        let before = if is_first {
            simd.splat_u32s(0)
        } else {
            read(sums)
        };
        write(simd.add_u32s(before, load_i16(simd, values)), sums);
    }
}

#[inline(always)]
fn mean_square<S: Vectors>(simd: S, sums: &[u32]) -> f32 {
    let mut squares = Floats::splat(simd, 0.0);
    for sums in sums.chunks_exact(S::F32_LANES) {
        let sums = convert_to_floats(simd, read(sums));
        squares = sums.mul_add(sums, squares);
    }
    simd.reduce_sum_f32s(squares.lanes) / sums.len() as f32
}

#[inline(always)]
fn apply_update<S: Vectors>(simd: S, row: &mut [i16], sums: &[u32], factor: f32) {
    for (values, sums) in row
        .chunks_exact_mut(S::F32_LANES)
        .zip(sums.chunks_exact(S::F32_LANES))
    {
        let step = (factor * convert_to_floats(simd, read(sums))).clamp_symmetric(i16::MAX.into());
        let whole_step = (ROUNDING_SHIFT + step) - step.splat_like(ROUNDING_SHIFT);
        store_i16(
            convert_to_floats(simd, load_i16(simd, values)) - whole_step,
            values,
        );
    }
}
