// Each workgroup sums a strided part of `source`, or of its squares if `args.is_squared`.
//
// source    [4 * vec4_count]
// result    [workgroup_count] scalar

fn run_workgroup(workgroup_index: u32, thread: u32) {
    let stride = args.workgroup_count * THREADS;
    var sums = vec4f();
    for (var index = workgroup_index * THREADS + thread; index < args.vec4_count; index += stride) {
        let values = source[index];
        sums += values * select(vec4f(1.0), values, args.is_squared != 0u);
    }
    let sum = reduce_sum(sum_components(sums), thread);
    if thread == 0u {
        result[workgroup_index] = sum;
    }
}
