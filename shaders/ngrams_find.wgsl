// Advances each sequence's context through `args.chunk_steps` tokens, and writes the nodes reached.
//
// tokens      [seq_len][batch_size] scalar
// node_ids    [seq_len][batch_size][KEYS_PER_TOKEN] scalar

// The threads of one sequence must be in one workgroup, to share a barrier.
const_assert THREADS % KEYS_PER_TOKEN == 0u;

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let batch_index = get_global_index(invocation) / KEYS_PER_TOKEN;
    var cursor = TrieCursor();
    if batch_index < args.batch_size {
        cursor = load_cursor(batch_index, invocation.thread % KEYS_PER_TOKEN);
    }
    storageBarrier(); // Orders the loads of `contexts` before another thread's `store_cursor`.
    if batch_index >= args.batch_size {
        return;
    }

    let first_step = args.chunk * args.chunk_steps;
    let end_step = min(first_step + args.chunk_steps, args.seq_len);
    for (var time_step = first_step; time_step < end_step; time_step++) {
        let position = time_step * args.batch_size + batch_index;
        cursor = advance_cursor(cursor, tokens[position]);
        node_ids[position * KEYS_PER_TOKEN + cursor.key] = cursor.node;
    }
    store_cursor(batch_index, cursor);
}
