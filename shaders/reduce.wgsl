// Sum and maximum over the first REDUCED_THREADS threads of a workgroup. Every thread must make the
// call, and each receives the result.
//
// reduce_tree.wgsl or reduce_subgroups.wgsl defines `reduce`. They need different built-ins, so
// they also define the entry point, which calls the shader's `run_workgroup(workgroup_index,
// thread)`.

fn reduce_sum(value: f32, thread: u32) -> f32 {
    return reduce(value, thread, false);
}

fn reduce_max(value: f32, thread: u32) -> f32 {
    return reduce(value, thread, true);
}
