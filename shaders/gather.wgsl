// Copies row `token` of a table to each position, one vec4 per thread.
//
// tokens    [position] scalar
// table     [table_rows][table_stride]    the first `cols` columns are read
// result    [position][result_stride]     the first `cols` columns are written

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let index = get_global_index(invocation);
    if index >= args.vec4_count {
        return;
    }
    let position = index / (args.cols / 4u);
    let col_vec4 = index % (args.cols / 4u);
    let table_row = clamp_index(tokens[position], args.table_rows);
    let values = table[table_row * (args.table_stride / 4u) + col_vec4];
    result[position * (args.result_stride / 4u) + col_vec4] = values;
}
