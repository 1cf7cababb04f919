// Tiled matmul of an m x k lhs and a k x n rhs. A workgroup computes a TILE_SIZE x TILE_SIZE tile
// of the result, and each thread accumulates one or four 4 x 4 blocks. The inputs pass through
// workgroup memory in stages of STAGE_K. The "outer" dimension is m for the lhs and n for the rhs.
//
// TILE_SIZE                  64 or 128
// load_lhs(index, row, k)    element `index` of `lhs` or, if it is one-hot, four rows of column k
//
// lhs    [k][lhs_stride] if args.lhs_is_outer_contiguous, else [m][lhs_stride]
// rhs    [k][rhs_stride] if args.rhs_is_outer_contiguous, else [n][rhs_stride]

const TILE_VEC4S = TILE_SIZE / 4u;
// Half of the threads load each input, one 4 x 4 block per thread and stage.
const LOADER_THREADS = THREADS / 2u;
const STAGE_K = LOADER_THREADS * 16u / TILE_SIZE;
// For the multiplication, the threads form a square grid that covers one subtile.
const SUBTILE_VEC4S = 16u;
const SUBTILE_SIZE = 4u * SUBTILE_VEC4S;
const HAS_FOUR_SUBTILES = TILE_SIZE == 2u * SUBTILE_SIZE;
const_assert SUBTILE_VEC4S * SUBTILE_VEC4S == THREADS;

// [lhs, rhs][STAGE_K][TILE_VEC4S]
var<workgroup> stage: array<vec4f, 2u * STAGE_K * TILE_VEC4S>;

// The block that one thread loads in every stage.
struct BlockLoader {
    is_rhs: bool,
    is_outer_contiguous: bool,
    // The block's first outer index, and the size of that dimension.
    outer: u32,
    outer_size: u32,
    // The block's first k, relative to the stage, and the end of the workgroup's k range.
    k: u32,
    k_end: u32,
    stride_vec4s: u32,
    stage_index: u32,
}

fn create_block_loader(thread: u32, first_row: u32, first_col: u32, k_end: u32) -> BlockLoader {
    let is_rhs = thread >= LOADER_THREADS;
    let is_outer_contiguous =
        select(args.lhs_is_outer_contiguous, args.rhs_is_outer_contiguous, is_rhs) != 0u;

    // Loads are coalesced: adjacent threads follow the outer dimension if that is contiguous, and
    // otherwise follow k in groups of four threads.
    let block = thread % LOADER_THREADS;
    let group = block / 4u;
    let outer_vec4 = select(group, block, is_outer_contiguous) % TILE_VEC4S;
    let k_vec4 =
        select(block % 4u + group / TILE_VEC4S * 4u, block / TILE_VEC4S, is_outer_contiguous);

    var loader: BlockLoader;
    loader.is_rhs = is_rhs;
    loader.is_outer_contiguous = is_outer_contiguous;
    loader.outer = select(first_row, first_col, is_rhs) + 4u * outer_vec4;
    loader.outer_size = select(args.m, args.n, is_rhs);
    loader.k = 4u * k_vec4;
    loader.k_end = k_end;
    loader.stride_vec4s = select(args.lhs_stride, args.rhs_stride, is_rhs) / 4u;
    loader.stage_index = (u32(is_rhs) * STAGE_K + loader.k) * TILE_VEC4S + outer_vec4;
    return loader;
}

// Loads `row` of the block that starts at `block_start` and `k`, or zeros from `valid_rows` on.
// Rows are those of the input's memory layout.
fn load_row(loader: BlockLoader, block_start: u32, k: u32, row: u32, valid_rows: i32) -> vec4f {
    if i32(row) >= valid_rows {
        return vec4f();
    }
    let index = block_start + row * loader.stride_vec4s;
    if loader.is_rhs {
        return vec4f(rhs[args.rhs_offset + index]);
    }
    return load_lhs(index, loader.outer, k + row);
}

// Loads the thread's block of the stage that starts at `stage_start`, in its memory layout.
fn load_block(loader: BlockLoader, stage_start: u32) -> mat4x4f {
    let k = stage_start + loader.k;
    let first_row = select(loader.outer, k, loader.is_outer_contiguous);
    let first_col = select(k, loader.outer, loader.is_outer_contiguous);
    let block_start = first_row * loader.stride_vec4s + first_col / 4u;

    let remaining_k = i32(loader.k_end) - i32(k);
    let remaining_outer = i32(loader.outer_size) - i32(loader.outer);
    let remaining_rows = select(remaining_outer, remaining_k, loader.is_outer_contiguous);
    let valid_rows = select(0, remaining_rows, min(remaining_k, remaining_outer) > 0);
    return mat4x4f(
        load_row(loader, block_start, k, 0u, valid_rows),
        load_row(loader, block_start, k, 1u, valid_rows),
        load_row(loader, block_start, k, 2u, valid_rows),
        load_row(loader, block_start, k, 3u, valid_rows),
    );
}

// `block[k]` holds four outer indices.
fn store_to_stage(index: u32, block: mat4x4f) {
    stage[index] = block[0];
    stage[index + TILE_VEC4S] = block[1];
    stage[index + 2u * TILE_VEC4S] = block[2];
    stage[index + 3u * TILE_VEC4S] = block[3];
}

// `sums[r]` is row `r` of the block.
fn add_outer_product(sums: mat4x4f, rows: vec4f, cols: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(vec4f(rows.x), cols, sums[0]),
        fma(vec4f(rows.y), cols, sums[1]),
        fma(vec4f(rows.z), cols, sums[2]),
        fma(vec4f(rows.w), cols, sums[3]),
    );
}

fn store_block_row(split: u32, row: u32, col: u32, sums: vec4f) {
    if row < args.m && col < args.n {
        store_result(split * args.m + row, col / 4u, sums);
    }
}

fn store_block(split: u32, row: u32, col: u32, sums: mat4x4f) {
    store_block_row(split, row, col, sums[0]);
    store_block_row(split, row + 1u, col, sums[1]);
    store_block_row(split, row + 2u, col, sums[2]);
    store_block_row(split, row + 3u, col, sums[3]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tiles_per_row = (args.n + TILE_SIZE - 1u) / TILE_SIZE;
    let tile = get_tile_index(workgroup);
    let first_row = tile / tiles_per_row * TILE_SIZE;
    let first_col = tile % tiles_per_row * TILE_SIZE;
    let split = workgroup.z;
    let k_start = get_k_start(split);
    let k_end = min(k_start + args.k_per_split, args.k);

    let loader = create_block_loader(thread, first_row, first_col, k_end);
    var block = load_block(loader, k_start);

    let row_vec4 = thread / SUBTILE_VEC4S;
    let col_vec4 = thread % SUBTILE_VEC4S;
    var top_left = mat4x4f();
    var top_right = mat4x4f();
    var bottom_left = mat4x4f();
    var bottom_right = mat4x4f();
    for (var stage_start = k_start; stage_start < k_end; stage_start += STAGE_K) {
        workgroupBarrier(); // Orders the loads of the previous stage before it is overwritten.
        // Each layout has its own stores, since a conditional transpose takes 12 more registers.
        if loader.is_outer_contiguous {
            store_to_stage(loader.stage_index, block);
        } else {
            store_to_stage(loader.stage_index, transpose(block));
        }
        workgroupBarrier(); // Orders the stores to `stage` before the multiplication reads it.

        // Prefetches the next stage, so that the multiplication hides the latency.
        block = load_block(loader, stage_start + STAGE_K);
        for (var k = 0u; k < STAGE_K; k++) {
            let top = k * TILE_VEC4S + row_vec4;
            let left = (STAGE_K + k) * TILE_VEC4S + col_vec4;
            top_left = add_outer_product(top_left, stage[top], stage[left]);
            if HAS_FOUR_SUBTILES {
                let bottom = top + SUBTILE_VEC4S;
                let right = left + SUBTILE_VEC4S;
                top_right = add_outer_product(top_right, stage[top], stage[right]);
                bottom_left = add_outer_product(bottom_left, stage[bottom], stage[left]);
                bottom_right = add_outer_product(bottom_right, stage[bottom], stage[right]);
            }
        }
    }

    let row = first_row + 4u * row_vec4;
    let col = first_col + 4u * col_vec4;
    store_block(split, row, col, top_left);
    if HAS_FOUR_SUBTILES {
        store_block(split, row, col + SUBTILE_SIZE, top_right);
        store_block(split, row + SUBTILE_SIZE, col, bottom_left);
        store_block(split, row + SUBTILE_SIZE, col + SUBTILE_SIZE, bottom_right);
    }
}
