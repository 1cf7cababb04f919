// Records a micro-batch's node ids and input gradients for the table update, one entry per thread.
#include "ngrams.cuh"

struct Arguments {
    const u32* node_ids;      // [seq_len][micro_batch_size][KEYS_PER_TOKEN]
    const Element* gradient;  // [seq_len][micro_batch_size][gradient_stride]
    const RuntimeParams* params;
    i16* recorded_gradients;  // [batch_size][seq_len][cols]
    u32* entry_rows;          // [batch_size][seq_len][KEYS_PER_TOKEN]
    u32* next_entries;        // [batch_size][seq_len][KEYS_PER_TOKEN]
    u32* list_heads;          // [table_rows]
    int table_rows;
    int micro_batch_size;
    int batch_size;
    int seq_len;
    int cols;
    int gradient_stride;
    float scale;
};

KERNEL(ngrams_record) {
    size_t micro_batch_position = global_thread_index() / KEYS_PER_TOKEN;
    int key = global_thread_index() % KEYS_PER_TOKEN;
    size_t step = micro_batch_position / args.micro_batch_size;
    size_t batch_row = args.params->first_row + micro_batch_position % args.micro_batch_size;
    if (step >= args.seq_len || batch_row >= args.batch_size) return;
    size_t position = batch_row * args.seq_len + step;

    size_t entry = position * KEYS_PER_TOKEN + key;
    u32 row = clamp_table_row(args.node_ids[global_thread_index()], args.table_rows);
    args.entry_rows[entry] = row;
    args.next_entries[entry] =
        row == NULL_NODE ? 0 : atomicExch(&args.list_heads[row], u32(entry + 1));

    // The position's threads share its columns.
    const Element* gradient = args.gradient + micro_batch_position * args.gradient_stride;
    for (int col = key * VECTOR_LEN; col < args.cols; col += KEYS_PER_TOKEN * VECTOR_LEN) {
        ElementVector values = *(const ElementVector*)(gradient + col);
        FixedVector recorded_gradients;
        UNROLL
        for (int index = 0; index < VECTOR_LEN / 2; index++) {
            float2 pair = args.scale * unpack_pair(values.pairs[index]);
            recorded_gradients.values[2 * index] = round_to_i16(pair.x);
            recorded_gradients.values[2 * index + 1] = round_to_i16(pair.y);
        }
        *(FixedVector*)(args.recorded_gradients + position * args.cols + col) = recorded_gradients;
    }
}
