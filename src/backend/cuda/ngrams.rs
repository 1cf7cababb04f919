//! Launches the kernels of the n-gram table.

use super::arguments::{Address, arguments, to_i32};
use super::attributes::{CHUNK_BYTES, WARP_SIZE};
use super::kernel::{DEFAULT_BLOCK_THREADS, Grid, Kernel, Launch, Task};
use super::lowering::Lowering;
use crate::ops::KEYS_PER_TOKEN;
use crate::ops::ngrams::{AddNgrams, FindNgrams, RecordNgramGradients, UpdateNgrams};

/// A span of 64 steps is several times the longest key, and four such blocks fit a multiprocessor.
const MAX_FIND_THREADS: usize = 512;
/// The sums of one round of the update. They fit a large device's L2 cache, where atomics execute.
const MAX_SUMS_BYTES: usize = 8 << 20;

arguments! {
    struct FindArguments {
        trie: Address,
        contexts: Address,
        tokens: Address,
        node_ids: Address,
        table_rows: i32,
        batch_size: i32,
        seq_len: i32,
        span: i32,
    }
}

pub fn find(lowering: &Lowering, op: &FindNgrams) -> Launch {
    let batch_size = op.batch_size();
    let seq_len = op.tokens.len / batch_size;
    let threads = (seq_len * KEYS_PER_TOKEN)
        .next_power_of_two()
        .clamp(WARP_SIZE, MAX_FIND_THREADS);
    let arguments = FindArguments {
        trie: lowering.address(op.ngrams.trie),
        contexts: lowering.address(op.ngrams.contexts),
        tokens: lowering.address(op.tokens),
        node_ids: lowering.address(op.node_ids),
        table_rows: to_i32(op.ngrams.table.rows),
        batch_size: to_i32(batch_size),
        seq_len: to_i32(seq_len),
        span: to_i32(threads / KEYS_PER_TOKEN),
    };
    // One node per thread, plus the context before the span.
    let shared_bytes = (MAX_FIND_THREADS + KEYS_PER_TOKEN) * size_of::<u32>();
    let mut kernel = Kernel::new(
        lowering.attributes,
        "ngrams_find.cu",
        "ngrams_find",
        MAX_FIND_THREADS,
    )
    .without_compute_dtype()
    .with_shared_bytes(shared_bytes);
    kernel.threads = threads;
    kernel.launch(Grid::linear(batch_size), &arguments)
}

arguments! {
    struct AddArguments {
        table: Address,
        node_ids: Address,
        result: Address,
        table_rows: i32,
        token_count: i32,
        cols: i32,
        result_stride: i32,
    }
}

pub fn add(lowering: &Lowering, op: &AddNgrams) -> Launch {
    let arguments = AddArguments {
        table: lowering.address(op.table.view),
        node_ids: lowering.address(op.node_ids),
        result: lowering.address(op.result.view),
        table_rows: to_i32(op.table.rows),
        token_count: to_i32(op.result.rows),
        cols: to_i32(op.result.cols),
        result_stride: to_i32(op.result.stride),
    };
    let row_chunks = op.table.cols * size_of::<i16>() / CHUNK_BYTES;
    let kernel = Kernel::new(
        lowering.attributes,
        "ngrams_add.cu",
        "ngrams_add",
        DEFAULT_BLOCK_THREADS,
    );
    kernel.launch(kernel.create_grid(op.result.rows * row_chunks), &arguments)
}

arguments! {
    struct RecordArguments {
        node_ids: Address,
        gradient: Address,
        params: Address,
        recorded_gradients: Address,
        entry_rows: Address,
        next_entries: Address,
        list_heads: Address,
        table_rows: i32,
        micro_batch_size: i32,
        batch_size: i32,
        seq_len: i32,
        cols: i32,
        gradient_stride: i32,
        scale: f32,
    }
}

pub fn record_gradients(lowering: &Lowering, op: &RecordNgramGradients) -> Launch {
    let seq_len = op.gradient.rows / op.batch_size;
    let arguments = RecordArguments {
        node_ids: lowering.address(op.node_ids),
        gradient: lowering.address(op.gradient.view),
        params: lowering.address(op.params),
        recorded_gradients: lowering.address(op.sparse_gradients.gradients.view),
        entry_rows: lowering.address(op.sparse_gradients.entry_rows),
        next_entries: lowering.address(op.sparse_gradients.next_entries),
        list_heads: lowering.address(op.sparse_gradients.list_heads),
        table_rows: to_i32(op.sparse_gradients.list_heads.len),
        micro_batch_size: to_i32(op.batch_size),
        batch_size: to_i32(op.sparse_gradients.gradients.rows / seq_len),
        seq_len: to_i32(seq_len),
        cols: to_i32(op.gradient.cols),
        gradient_stride: to_i32(op.gradient.stride),
        scale: op.scale,
    };
    let kernel = Kernel::new(
        lowering.attributes,
        "ngrams_record.cu",
        "ngrams_record",
        DEFAULT_BLOCK_THREADS,
    );
    kernel.launch(kernel.create_grid(op.node_ids.len), &arguments)
}

arguments! {
    struct UpdateArguments {
        gradients: Address,
        entry_rows: Address,
        list_heads: Address,
        sums: Address,
        table: Address,
        squared_gradient_sums: Address,
        squared_norm: Address,
        params: Address,
        token_count: i32,
        cols: i32,
        first_owner: i32,
        owners: i32,
        learning_rate: f32,
        epsilon: f32,
    }
}

fn get_owner_bytes(op: &UpdateNgrams) -> usize {
    op.table.cols * size_of::<i32>()
}

fn count_owners_per_round(op: &UpdateNgrams) -> usize {
    op.sparse_gradients
        .entry_rows
        .len
        .min(MAX_SUMS_BYTES / get_owner_bytes(op))
}

pub fn get_update_scratch_bytes(op: &UpdateNgrams) -> usize {
    count_owners_per_round(op) * get_owner_bytes(op)
}

pub fn update(lowering: &Lowering, op: &UpdateNgrams) -> Task {
    let clear = Kernel::new(
        lowering.attributes,
        "ngrams_update.cu",
        "ngrams_clear",
        DEFAULT_BLOCK_THREADS,
    )
    .without_compute_dtype();
    let sum = clear.create_helper("ngrams_sum");
    let apply = clear.create_helper("ngrams_apply");
    let token_count = op.sparse_gradients.gradients.rows;
    let entries = op.sparse_gradients.entry_rows.len;

    let mut launches = Vec::new();
    for first_owner in (0..entries).step_by(count_owners_per_round(op)) {
        let owners = count_owners_per_round(op).min(entries - first_owner);
        let arguments = UpdateArguments {
            gradients: lowering.address(op.sparse_gradients.gradients.view),
            entry_rows: lowering.address(op.sparse_gradients.entry_rows),
            list_heads: lowering.address(op.sparse_gradients.list_heads),
            sums: lowering.scratch,
            table: lowering.address(op.table.view),
            squared_gradient_sums: lowering.address(op.squared_gradient_sums),
            squared_norm: lowering.address(op.squared_norm),
            params: lowering.address(op.params),
            token_count: to_i32(token_count),
            cols: to_i32(op.table.cols),
            first_owner: to_i32(first_owner),
            owners: to_i32(owners),
            learning_rate: op.learning_rate,
            epsilon: op.epsilon,
        };
        let chunks = owners * get_owner_bytes(op) / CHUNK_BYTES;
        launches.push(clear.launch(clear.create_grid(chunks), &arguments));
        launches.push(sum.launch(sum.create_grid(token_count * WARP_SIZE), &arguments));
        launches.push(apply.launch(apply.create_grid(owners * WARP_SIZE), &arguments));
    }
    Task::Launches(launches)
}
