// The whole matmul of one time step, for the TILE_ROWS sequences of a workgroup.
//
// Each thread computes four outputs of every sequence, over one of SPLITS ranges of k, in 4 x 4
// blocks of weights. The first RESIDENT_BLOCKS stay in its registers across time steps, and the
// rest are loaded at each time step. The including file defines N_VEC4S and K_VEC4S.
//
// sequence_scalar.wgsl or sequence_vec4.wgsl defines `load_activations` and `store_partial_sums`.
//
// weights    [4 * K_VEC4S][4 * N_VEC4S]    adjacent threads load adjacent vec4s

const BLOCKS_PER_THREAD = K_VEC4S / SPLITS;
const_assert BLOCKS_PER_THREAD * SPLITS == K_VEC4S;
const_assert N_VEC4S * SPLITS == THREADS;
const_assert TILE_ROWS <= 4u && TILE_ROWS * HIDDEN_ELEMENTS <= THREADS;

const ELEMENTS_PER_VEC4 = 4u / UNITS_PER_THREAD;
// [TILE_ROWS][4 * K_VEC4S]
var<workgroup> activations: array<Units, TILE_ROWS * K_VEC4S * ELEMENTS_PER_VEC4>;
// [TILE_ROWS][SPLITS][4 * N_VEC4S]
var<workgroup> partial_sums: array<Units, TILE_ROWS * THREADS * ELEMENTS_PER_VEC4>;

struct ResidentWeights {
    // [block][k]. It is indexed only in short loops with constant bounds, which drivers unroll.
    rows: array<weights_t, max(4u * RESIDENT_BLOCKS, 1u)>,
}
var<private> resident: ResidentWeights;

// The sequence and the hidden units for which a thread runs the cell.
struct CellCoords {
    tile_row: u32,
    batch_index: u32,
    // The index in a hidden state.
    element: u32,
    // The index in a [batch_size][HIDDEN_SIZE] array.
    state_index: u32,
    // False for the threads that only run the matmul.
    is_in_tile: bool,
    is_in_batch: bool,
}

fn get_cell_coords(invocation: Invocation) -> CellCoords {
    let tile = get_workgroup_index(invocation.workgroup, invocation.grid);
    var coords: CellCoords;
    coords.tile_row = invocation.thread / HIDDEN_ELEMENTS;
    coords.batch_index = tile * TILE_ROWS + coords.tile_row;
    coords.element = invocation.thread % HIDDEN_ELEMENTS;
    coords.state_index = coords.batch_index * HIDDEN_ELEMENTS + coords.element;
    coords.is_in_tile = coords.tile_row < TILE_ROWS;
    coords.is_in_batch = coords.is_in_tile && coords.batch_index < args.batch_size;
    return coords;
}

fn get_block_k_vec4(thread: u32, block: u32) -> u32 {
    return thread / N_VEC4S * BLOCKS_PER_THREAD + block;
}

// Returns the index in `weights` of the first row of one of the thread's blocks.
fn get_block_start(thread: u32, block: u32) -> u32 {
    return 4u * get_block_k_vec4(thread, block) * N_VEC4S + thread % N_VEC4S;
}

fn load_resident_weights(thread: u32) {
    for (var block = 0u; block < RESIDENT_BLOCKS; block++) {
        let index = get_block_start(thread, block);
        resident.rows[4u * block] = weights[index];
        resident.rows[4u * block + 1u] = weights[index + N_VEC4S];
        resident.rows[4u * block + 2u] = weights[index + 2u * N_VEC4S];
        resident.rows[4u * block + 3u] = weights[index + 3u * N_VEC4S];
    }
}

fn unpack_resident_block(block: u32) -> mat4x4f {
    return mat4x4f(
        unpack_weights(resident.rows[4u * block]),
        unpack_weights(resident.rows[4u * block + 1u]),
        unpack_weights(resident.rows[4u * block + 2u]),
        unpack_weights(resident.rows[4u * block + 3u]),
    );
}

fn accumulate_row(sums: vec4f, weight_block: mat4x4f, tile_row: u32, k_vec4: u32) -> vec4f {
    if tile_row >= TILE_ROWS {
        return sums;
    }
    return multiply_add(sums, weight_block, load_activations(tile_row * K_VEC4S + k_vec4));
}

// `sums[r]` belongs to row `r` of the tile.
fn accumulate_rows(sums: mat4x4f, weight_block: mat4x4f, k_vec4: u32) -> mat4x4f {
    return mat4x4f(
        accumulate_row(sums[0], weight_block, 0u, k_vec4),
        accumulate_row(sums[1], weight_block, 1u, k_vec4),
        accumulate_row(sums[2], weight_block, 2u, k_vec4),
        accumulate_row(sums[3], weight_block, 3u, k_vec4),
    );
}

fn store_row_sums(sums: vec4f, tile_row: u32, thread: u32) {
    if tile_row < TILE_ROWS {
        store_partial_sums(tile_row * THREADS + thread, sums);
    }
}

// Reads `activations` and fills `partial_sums`. Every thread must call this.
fn compute_partial_sums(thread: u32) {
    // Orders the stores to `activations`, and the loads of the previous sums, before what follows.
    workgroupBarrier();
    var sums = mat4x4f();
    for (var block = 0u; block < RESIDENT_BLOCKS; block++) {
        sums = accumulate_rows(sums, unpack_resident_block(block), get_block_k_vec4(thread, block));
    }
    for (var block = RESIDENT_BLOCKS; block < BLOCKS_PER_THREAD; block++) {
        let weight_block = load_weight_block(get_block_start(thread, block), N_VEC4S);
        sums = accumulate_rows(sums, weight_block, get_block_k_vec4(thread, block));
    }
    store_row_sums(sums[0], 0u, thread);
    store_row_sums(sums[1], 1u, thread);
    store_row_sums(sums[2], 2u, thread);
    store_row_sums(sums[3], 3u, thread);
    // The caller next reads `partial_sums` and overwrites `activations`.
    workgroupBarrier();
}

// Returns the outputs of one row for a thread's units.
fn sum_splits(tile_row: u32, n_element: u32) -> Units {
    var sum = ZERO_UNITS;
    for (var split = 0u; split < SPLITS; split++) {
        sum += partial_sums[(tile_row * THREADS + split * N_VEC4S) * ELEMENTS_PER_VEC4 + n_element];
    }
    return sum;
}
