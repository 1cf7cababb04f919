// Adds the partial results of a split-k matmul, one vec4 per thread.
//
// partial_results    [split_count][m][n]

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let index = get_global_index(invocation);
    if index >= args.vec4_count {
        return;
    }
    var sums = vec4f();
    for (var split = 0u; split < args.split_count; split++) {
        sums += partial_results[split * args.vec4_count + index];
    }
    store_result(index / (args.n / 4u), index % (args.n / 4u), sums);
}
