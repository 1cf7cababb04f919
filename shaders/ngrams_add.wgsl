// Adds the table rows of each position's n-grams to its input, one vec4 per thread.
//
// result    [position][result_stride]    the first EMBED_SIZE columns are updated

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let index = get_global_index(invocation);
    if index >= args.vec4_count {
        return;
    }
    let position = index / EMBED_VEC4S;
    let col_vec4 = index % EMBED_VEC4S;
    let result_index = position * (args.result_stride / 4u) + col_vec4;
    let sum = vec4f(result[result_index]) + sum_table_rows(position, col_vec4);
    result[result_index] = result_t(sum);
}
