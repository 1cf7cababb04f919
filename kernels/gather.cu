// Copies row `token` of `table` into each row of `result`, one chunk per thread.
#include "common.cuh"

struct Arguments {
    const Element* table;  // [table_rows][table_stride]
    const u32* tokens;     // [rows]
    Element* result;       // [rows][result_stride]
    int rows;
    int cols;
    int table_rows;
    int table_stride;
    int result_stride;
};

KERNEL(gather) {
    size_t row_chunks = args.cols / CHUNK;
    size_t row = global_thread_index() / row_chunks;
    size_t col = global_thread_index() % row_chunks * CHUNK;
    if (row >= args.rows) return;

    size_t source_row = clamp_table_row(args.tokens[row], args.table_rows);
    const Element* source = args.table + source_row * args.table_stride + col;
    *(Chunk*)(args.result + row * args.result_stride + col) = *(const Chunk*)source;
}
