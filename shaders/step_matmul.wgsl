// One tile of a time step's matmul: TILE_ROWS sequences by TILE_N_VEC4S vec4s of outputs.
//
// Each thread accumulates a 4 x 4 block. A time step is latency-bound, so k is also split across
// threads. The including file defines K_VEC4S and `load_activations(batch_index, k_vec4)`.
//
// weights    [n][4 * K_VEC4S]

const SPLITS = THREADS / (TILE_ROWS / 4u * TILE_N_VEC4S);

// [TILE_ROWS][TILE_N_VEC4S][SPLITS]
var<workgroup> partial_sums: array<vec4f, TILE_ROWS * TILE_N_VEC4S * SPLITS>;

fn get_partial_sum_index(tile_row: u32, n_vec4: u32, split: u32) -> u32 {
    return (tile_row * TILE_N_VEC4S + n_vec4) * SPLITS + split;
}

// Returns the vec4 of outputs, within the tile, that `thread` accumulates.
fn get_thread_n_vec4(thread: u32) -> u32 {
    return thread / SPLITS % TILE_N_VEC4S;
}

// Fills `partial_sums`. Every thread must call this, with the first of its four rows of `weights`.
fn compute_partial_sums(thread: u32, first_row: u32, first_weight_row: u32) {
    let split = thread % SPLITS;
    let tile_row = thread / (SPLITS * TILE_N_VEC4S) * 4u;
    // Rows past the end of the batch are clamped. Their sums are never read.
    let rows = min(vec4u(first_row + tile_row) + COMPONENT_INDICES, vec4u(args.batch_size - 1u));

    var sums = mat4x4f();
    for (var first_k_vec4 = 0u; first_k_vec4 < K_VEC4S; first_k_vec4 += SPLITS) {
        let k_vec4 = first_k_vec4 + split;
        // The first condition is constant, and eliminates the second for most hidden sizes.
        if K_VEC4S % SPLITS == 0u || k_vec4 < K_VEC4S {
            let block = transpose(load_weight_block(first_weight_row * K_VEC4S + k_vec4, K_VEC4S));
            sums[0] = multiply_add(sums[0], block, load_activations(rows.x, k_vec4));
            sums[1] = multiply_add(sums[1], block, load_activations(rows.y, k_vec4));
            sums[2] = multiply_add(sums[2], block, load_activations(rows.z, k_vec4));
            sums[3] = multiply_add(sums[3], block, load_activations(rows.w, k_vec4));
        }
    }

    let n_vec4 = get_thread_n_vec4(thread);
    partial_sums[get_partial_sum_index(tile_row, n_vec4, split)] = sums[0];
    partial_sums[get_partial_sum_index(tile_row + 1u, n_vec4, split)] = sums[1];
    partial_sums[get_partial_sum_index(tile_row + 2u, n_vec4, split)] = sums[2];
    partial_sums[get_partial_sum_index(tile_row + 3u, n_vec4, split)] = sums[3];
    workgroupBarrier(); // Orders the stores to `partial_sums` before `sum_splits` reads them.
}

// Returns four outputs of one row. Threads start at different splits to avoid bank conflicts.
fn sum_splits(tile_row: u32, n_vec4: u32, thread: u32) -> vec4f {
    var sum = vec4f();
    for (var split = 0u; split < SPLITS; split++) {
        sum += partial_sums[get_partial_sum_index(tile_row, n_vec4, (split + thread) % SPLITS)];
    }
    return sum;
}
