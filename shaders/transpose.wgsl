// Transposes a weight matrix, one 4 x 4 block per thread.
//
// weights    [rows][cols]
// result     [cols][rows]

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let row_blocks = args.rows / 4u;
    let col_blocks = args.cols / 4u;
    let block = get_global_index(invocation);
    if block >= row_blocks * col_blocks {
        return;
    }
    let block_row = block % row_blocks;
    let block_col = block / row_blocks;
    let values = transpose(load_weight_block(4u * block_row * col_blocks + block_col, col_blocks));
    let index = 4u * block_col * row_blocks + block_row;
    result[index] = result_t(values[0]);
    result[index + row_blocks] = result_t(values[1]);
    result[index + 2u * row_blocks] = result_t(values[2]);
    result[index + 3u * row_blocks] = result_t(values[3]);
}
