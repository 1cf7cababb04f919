// Stores result = alpha * sums + beta * addend. If a tile takes several dispatches
// (`args.k_chunk_count`), each dispatch after the first accumulates into the result.
//
// load_addend(index)    the addend, which has the result's layout and may be the result itself
//
// result    [row][result_stride]

fn store_result(row: u32, col_vec4: u32, sums: vec4f) {
    let index = row * (args.result_stride / 4u) + col_vec4;
    var value = args.alpha * sums;
    if args.chunk % args.k_chunk_count > 0u {
        value += vec4f(result[args.result_offset + index]);
    } else if args.beta != 0.0 {
        value += args.beta * load_addend(index);
    }
    result[args.result_offset + index] = result_t(value);
}
