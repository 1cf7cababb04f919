// Adds each position's n-gram rows to its embedding, eight columns per thread.
#include "ngrams.cuh"

struct Arguments {
    const i16* table;     // [table_rows][cols]
    const u32* node_ids;  // [token_count][KEYS_PER_TOKEN]
    Element* result;      // [token_count][result_stride]
    int table_rows;
    int token_count;
    int cols;
    int result_stride;
};

KERNEL(ngrams_add) {
    size_t row_vectors = args.cols / VECTOR_LEN;
    size_t position = global_thread_index() / row_vectors;
    int first_col = global_thread_index() % row_vectors * VECTOR_LEN;
    if (position >= args.token_count) return;

    Element* embedded = args.result + position * args.result_stride;
    const u32* node_ids = args.node_ids + position * KEYS_PER_TOKEN;
    FloatVector sums =
        add_ngram_rows(embedded, args.table, args.table_rows, args.cols, node_ids, first_col);
    ElementVector result;
    UNROLL
    for (int index = 0; index < VECTOR_LEN / 2; index++) {
        result.pairs[index] = pack_pair(sums.pairs[index]);
    }
    *(ElementVector*)(embedded + first_col) = result;
}
