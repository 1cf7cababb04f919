//! Lowers the operations on the n-gram table.

use super::binding::ScratchAllocator;
use super::dispatch::{Dispatch, Grid};
use super::time_loop::{TimeStepCost, split_into_chunks};
use crate::ops::ngrams::{
    AddNgrams, FindNgrams, KEYS_PER_TOKEN, MAX_NGRAM_LENGTH, NGRAM_ROOT, NULL_NODE, NgramBuffers,
    Node, RecordNgramGradients, TABLE_SCALE, UpdateNgrams, WORD_KEY, WORD_ROOT,
};
use crate::ops::{Dtype, Matrix};

/// Trie lookups are bound by memory latency. Small workgroups spread them over more caches.
const FIND_THREADS: usize = 4 * KEYS_PER_TOKEN;
/// The loop iterations of a binary search over all Unicode code points.
pub const MAX_SEARCH_ITERATIONS: usize = 22;

pub fn lower_find(op: &FindNgrams) -> Dispatch {
    let batch_size = op.batch_size();
    let seq_len = op.tokens.len / batch_size;
    let workgroup_count = (batch_size * KEYS_PER_TOKEN).div_ceil(FIND_THREADS);
    let dispatch = Dispatch::new("ngrams_find", FIND_THREADS, Grid::linear(workgroup_count))
        .constant("KEYS_PER_TOKEN", KEYS_PER_TOKEN)
        .argument("table_rows", op.ngrams.table.rows)
        .argument("batch_size", batch_size)
        .argument("seq_len", seq_len)
        .read_scalars("tokens", op.tokens)
        .write_scalars("node_ids", op.node_ids);
    let cost = TimeStepCost {
        workgroup_count,
        reads_per_workgroup: FIND_THREADS * MAX_SEARCH_ITERATIONS,
        iterations_per_thread: MAX_SEARCH_ITERATIONS,
    };
    split_into_chunks(bind_trie(dispatch, &op.ngrams), seq_len, cost)
}

/// Adds `ngrams_trie.wgsl`. The caller provides `KEYS_PER_TOKEN` and `args.table_rows`.
pub fn bind_trie(dispatch: Dispatch, ngrams: &NgramBuffers) -> Dispatch {
    dispatch
        .include("ngrams_trie")
        .constant("MAX_NGRAM_LENGTH", MAX_NGRAM_LENGTH)
        .constant("WORD_KEY", WORD_KEY)
        .constant("NULL_NODE", NULL_NODE)
        .constant("NGRAM_ROOT", NGRAM_ROOT)
        .constant("WORD_ROOT", WORD_ROOT)
        .constant("NODE_WORDS", Node::WORDS)
        .read_scalars("trie", ngrams.trie)
        .write_scalars("contexts", ngrams.contexts)
}

/// Adds `ngrams_table.wgsl`. The caller provides `node_ids`.
pub fn bind_table(dispatch: Dispatch, table: Matrix) -> Dispatch {
    dispatch
        .include("ngrams_table")
        .include("fixed_point")
        .constant("KEYS_PER_TOKEN", KEYS_PER_TOKEN)
        .constant("EMBED_SIZE", table.cols)
        .constant("TABLE_SCALE", TABLE_SCALE)
        .argument("table_rows", table.rows)
        .read_vec4s("table", table.view)
}

pub fn lower_add(op: &AddNgrams) -> Dispatch {
    let dispatch = Dispatch::elementwise("ngrams_add", op.result.rows * op.result.cols)
        .argument("result_stride", op.result.stride)
        .read_scalars("node_ids", op.node_ids)
        .write_vec4s("result", op.result.view);
    bind_table(dispatch, op.table)
}

pub fn lower_record(op: &RecordNgramGradients) -> Dispatch {
    let sparse = op.sparse_gradients;
    let seq_len = op.gradient.rows / op.batch_size;
    let threads_per_position = KEYS_PER_TOKEN.max(op.gradient.cols / 4);
    Dispatch::linear("ngrams_record", op.gradient.rows * threads_per_position)
        .include("fixed_point")
        .constant("THREADS_PER_POSITION", threads_per_position)
        .constant("KEYS_PER_TOKEN", KEYS_PER_TOKEN)
        .constant("NULL_NODE", NULL_NODE)
        .constant("EMBED_SIZE", op.gradient.cols)
        .argument("table_rows", sparse.list_heads.len)
        .argument("gradient_stride", op.gradient.stride)
        .argument("micro_batch_size", op.batch_size)
        .argument("batch_size", sparse.gradients.rows / seq_len)
        .argument("seq_len", seq_len)
        .argument("scale", op.scale)
        .read_params(op.params)
        .read_scalars("node_ids", op.node_ids)
        .read_vec4s("gradient", op.gradient.view)
        .write_vec4s("gradients", sparse.gradients.view)
        .write_scalars("entry_rows", sparse.entry_rows)
        .write_scalars("next_entries", sparse.next_entries)
        .write_atomics("list_heads", sparse.list_heads)
}

/// Sums each list's gradients in the scratch buffer with integer atomics, then updates its row.
pub fn lower_update(op: &UpdateNgrams) -> Vec<Dispatch> {
    let sparse = op.sparse_gradients;
    let entry_count = sparse.entry_rows.len;
    let embed_size = op.table.cols;
    // The number of nonempty lists is bounded by both the entries and the table rows.
    let sum_count = entry_count.min(op.table.rows);
    let sums = ScratchAllocator::default().allocate(Dtype::U32, sum_count * embed_size);

    let create_dispatch = |file, total_threads| {
        Dispatch::linear(file, total_threads)
            .include("ngrams_sums")
            .include("fixed_point")
            .constant("KEYS_PER_TOKEN", KEYS_PER_TOKEN)
            .constant("NULL_NODE", NULL_NODE)
            .constant("EMBED_SIZE", embed_size)
            .argument("entry_count", entry_count)
            .argument("has_sum_per_row", sum_count == op.table.rows)
            .read_scalars("entry_rows", sparse.entry_rows)
    };
    let clear = create_dispatch("ngrams_clear", entry_count * embed_size / 4)
        .read_scalars("next_entries", sparse.next_entries)
        .read_scalars("list_heads", sparse.list_heads)
        .write_vec4s("sums", sums);
    let scatter = create_dispatch("ngrams_scatter", sparse.gradients.rows * embed_size)
        .read_vec4s("gradients", sparse.gradients.view)
        .read_scalars("list_heads", sparse.list_heads)
        .write_atomics("sums", sums);
    let update = create_dispatch("ngrams_update", entry_count)
        .argument("learning_rate", TABLE_SCALE * op.learning_rate)
        .argument("epsilon", op.epsilon)
        .read_params(op.params)
        .read_scalars("squared_norm", op.squared_norm)
        .read_scalars("next_entries", sparse.next_entries)
        .read_vec4s("sums", sums)
        .write_scalars("list_heads", sparse.list_heads)
        .write_scalars("squared_gradient_sums", op.squared_gradient_sums)
        .write_vec4s("table", op.table.view);
    vec![clear, scatter, update]
}
