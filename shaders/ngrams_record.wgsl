// Records a micro-batch's input gradients and node ids for the table's update. Thread i of a
// position handles vec4 i of its gradient and key i, where those exist.
//
// THREADS_PER_POSITION    max(EMBED_SIZE / 4, KEYS_PER_TOKEN)
//
// node_ids        [seq_len][micro_batch_size][KEYS_PER_TOKEN] scalar
// gradient        [seq_len][micro_batch_size][gradient_stride]    EMBED_SIZE columns are read
// gradients       [batch_size][seq_len][EMBED_SIZE], i16          output: gradient * args.scale
// entry_rows      [batch_size][seq_len][KEYS_PER_TOKEN] scalar
// next_entries    [batch_size][seq_len][KEYS_PER_TOKEN] scalar
// list_heads      [table_rows] atomic
// params

const EMBED_VEC4S = EMBED_SIZE / 4u;

// Prepends `entry` to the list of `table_row`. The order of a list depends on thread scheduling,
// but no result depends on that order.
fn insert_entry(entry: u32, table_row: u32) {
    entry_rows[entry] = table_row;
    if table_row != NULL_NODE {
        next_entries[entry] = atomicExchange(&list_heads[table_row], entry + 1u);
    }
}

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let source_position = get_global_index(invocation) / THREADS_PER_POSITION;
    let lane = get_global_index(invocation) % THREADS_PER_POSITION;
    let time_step = source_position / args.micro_batch_size;
    let batch_index = params.first_row + source_position % args.micro_batch_size;
    if time_step >= args.seq_len || batch_index >= args.batch_size {
        return;
    }
    let position = batch_index * args.seq_len + time_step;

    if lane < EMBED_VEC4S {
        let values = vec4f(gradient[source_position * (args.gradient_stride / 4u) + lane]);
        let quantized = round_to_i16(args.scale * values);
        gradients[position * EMBED_VEC4S + lane] = pack_i16_saturating(quantized);
    }
    if lane < KEYS_PER_TOKEN {
        let node = node_ids[source_position * KEYS_PER_TOKEN + lane];
        insert_entry(position * KEYS_PER_TOKEN + lane, clamp_index(node, args.table_rows));
    }
}
