// Implements reduce.wgsl as a binary tree in workgroup memory, with a fixed summation order.

const_assert REDUCED_THREADS <= THREADS && (REDUCED_THREADS & (REDUCED_THREADS - 1u)) == 0u;

var<workgroup> reduction: array<f32, REDUCED_THREADS>;

fn reduce(value: f32, thread: u32, is_max: bool) -> f32 {
    workgroupBarrier(); // Orders the loads of the previous result before it is overwritten.
    if thread < REDUCED_THREADS {
        reduction[thread] = value;
    }
    for (var stride = REDUCED_THREADS / 2u; stride > 0u; stride /= 2u) {
        workgroupBarrier(); // Orders the stores of the previous level before these loads.
        if thread < stride {
            let low = reduction[thread];
            let high = reduction[thread + stride];
            reduction[thread] = select(low + high, max(low, high), is_max);
        }
    }
    // Includes a barrier, which orders thread 0's store before the loads.
    return workgroupUniformLoad(&reduction[0]);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    run_workgroup(get_workgroup_index(workgroup, grid), thread);
}
