// Implements reduce.wgsl with subgroup operations, which takes two barriers at any workgroup size.
// A subgroup need not be a range of thread indices, so only the subgroup built-ins identify lanes.
//
// MAX_SUBGROUPS    the most subgroups that a workgroup can have

struct SubgroupCoords {
    lane: u32,
    lane_count: u32,
    subgroup: u32,
    subgroup_count: u32,
}
var<private> coords: SubgroupCoords;

var<workgroup> reduction: array<f32, MAX_SUBGROUPS>;

fn reduce_subgroup(value: f32, is_max: bool) -> f32 {
    if is_max {
        return subgroupMax(value);
    }
    return subgroupAdd(value);
}

fn reduce(value: f32, thread: u32, is_max: bool) -> f32 {
    let identity = select(0.0, LOWEST, is_max);
    // Orders the loads of the previous results before they are overwritten. It also reconverges a
    // subgroup after a divergent loop.
    workgroupBarrier();
    let thread_value = select(identity, value, thread < REDUCED_THREADS);
    let subgroup_result = reduce_subgroup(thread_value, is_max);
    if coords.lane == 0u {
        reduction[min(coords.subgroup, MAX_SUBGROUPS - 1u)] = subgroup_result;
    }
    workgroupBarrier(); // Orders the stores to `reduction` before the loads below.

    // Every subgroup combines all the results. Its lanes have equal trip counts.
    let count = min(coords.subgroup_count, MAX_SUBGROUPS);
    var lane_result = identity;
    for (var first = 0u; first < count; first += coords.lane_count) {
        let subgroup = first + coords.lane;
        let result = select(identity, reduction[min(subgroup, count - 1u)], subgroup < count);
        lane_result = select(lane_result + result, max(lane_result, result), is_max);
    }
    return reduce_subgroup(lane_result, is_max);
}

// naga translates subgroup built-ins to HLSL only if they are direct parameters, not struct
// members.
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) lane_count: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroup_count: u32,
) {
    coords = SubgroupCoords(lane, lane_count, subgroup, subgroup_count);
    run_workgroup(get_workgroup_index(workgroup, grid), thread);
}
