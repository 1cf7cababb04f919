// Sums each column of a matrix, TILE_SIZE columns per workgroup. This is a matmul whose lhs is a
// row of ones, so it uses the same split-k partition and epilogue.
//
// source    [k][source_stride]

const TILE_VEC4S = TILE_SIZE / 4u;
// The number of rows that a workgroup reads concurrently.
const ROW_GROUPS = THREADS / TILE_VEC4S;

// [ROW_GROUPS][TILE_VEC4S]
var<workgroup> partial_sums: array<vec4f, THREADS>;

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let thread = invocation.thread;
    let col_vec4 = get_tile_index(invocation.workgroup) * TILE_VEC4S + thread % TILE_VEC4S;
    let is_in_bounds = col_vec4 < args.n / 4u;
    let split = invocation.workgroup.z;
    let k_start = get_k_start(split);
    let k_end = min(k_start + args.k_per_split, args.k);

    var sums = vec4f();
    if is_in_bounds {
        for (var row = k_start + thread / TILE_VEC4S; row < k_end; row += ROW_GROUPS) {
            sums += vec4f(source[args.source_offset + row * (args.source_stride / 4u) + col_vec4]);
        }
    }
    partial_sums[thread] = sums;
    workgroupBarrier(); // Orders the stores to `partial_sums` before row group 0 reads them.

    if is_in_bounds && thread < TILE_VEC4S {
        for (var row_group = 1u; row_group < ROW_GROUPS; row_group++) {
            sums += partial_sums[row_group * TILE_VEC4S + thread];
        }
        store_result(split, col_vec4, sums);
    }
}
