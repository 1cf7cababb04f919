// Inverted dropout, one chunk per thread.
#include "common.cuh"

struct Arguments {
    Element* values;  // [seq_len][batch_size][cols]
    const RuntimeParams* params;
    int token_count;  // seq_len * batch_size
    int cols;
    int batch_size;
    u32 salt;
    u32 threshold;  // A value is dropped if its random word is below this.
    float keep_scale;
};

KERNEL(dropout) {
    size_t row_chunks = args.cols / CHUNK;
    u32 position = global_thread_index() / row_chunks;
    u32 first_col = global_thread_index() % row_chunks * CHUNK;
    if (position >= args.token_count) return;

    // The mask depends on the row in the full batch, so micro-batching does not change it.
    u32 key = hash_index(args.params->seed, args.salt);
    key = hash_index(key, position / args.batch_size);
    key = hash_index(key, args.params->first_row + position % args.batch_size);
    auto mask_factor = [&](int index) {
        return hash_index(key, first_col + index) < args.threshold ? 0 : args.keep_scale;
    };

    Chunk chunk = ((Chunk*)args.values)[global_thread_index()];
    UNROLL
    for (int index = 0; index < CHUNK / 2; index++) {
        float2 pair = unpack_pair(chunk.pairs[index]);
        chunk.pairs[index] = pack_pair(
            make_float2(pair.x * mask_factor(2 * index), pair.y * mask_factor(2 * index + 1)));
    }
    ((Chunk*)args.values)[global_thread_index()] = chunk;
}
