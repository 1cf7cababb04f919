// Time step `args.chunk` of the forward pass. A workgroup covers TILE_ROWS sequences and all gates
// of UNIT_VEC4S vec4s of hidden units, so its tile's columns are [gate][UNIT_VEC4S]. All threads
// run the matmul, and then the first threads each run the cell for one sequence and four units.
//
// weights        [GATES][HIDDEN_SIZE][HIDDEN_SIZE]
// bias           [SLOTS][HIDDEN_SIZE]
// gate_buffer    input: the input projection; output: the gates
// output         [seq_len][batch_size][HIDDEN_SIZE]

const K_VEC4S = HIDDEN_VEC4S;
const_assert GATES * UNIT_VEC4S <= TILE_N_VEC4S;

fn load_activations(batch_index: u32, k_vec4: u32) -> vec4f {
    return vec4f(prev_hidden[args.chunk * get_step_vec4s() + batch_index * HIDDEN_VEC4S + k_vec4]);
}

// Returns the input projection of `slot` plus its bias.
fn load_input_term(slots_index: u32, slot: u32, unit_vec4: u32) -> vec4f {
    var sum = vec4f();
    if has_input_projection(slot) {
        sum = load_slot(slots_index, slot);
    }
    if slot < SLOTS {
        sum += bias[slot * HIDDEN_VEC4S + unit_vec4];
    }
    return sum;
}

fn add_hidden_projection(sum: vec4f, slot: u32, thread: u32) -> vec4f {
    if !has_hidden_projection(slot) {
        return sum;
    }
    let gate = slot - FIRST_HIDDEN_SLOT;
    let tile_row = thread / UNIT_VEC4S;
    return sum + sum_splits(tile_row, gate * UNIT_VEC4S + thread % UNIT_VEC4S, thread);
}

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let thread = invocation.thread;
    let time_step = args.chunk;
    let first_row = invocation.workgroup.y * TILE_ROWS;
    let first_unit_vec4 = invocation.workgroup.x * UNIT_VEC4S;
    let tile_row = thread / UNIT_VEC4S;
    let batch_index = first_row + tile_row;
    let unit_vec4 = first_unit_vec4 + thread % UNIT_VEC4S;
    let has_cell = tile_row < TILE_ROWS && batch_index < args.batch_size;
    let state_index = batch_index * HIDDEN_VEC4S + unit_vec4;
    let slots_index = get_slot_index(time_step * args.batch_size + batch_index, 0u, unit_vec4);

    // These loads are issued before the matmul, which hides their latency.
    var preactivations = mat4x4f();
    var cell_state = vec4f();
    if has_cell {
        preactivations[0] = load_input_term(slots_index, 0u, unit_vec4);
        preactivations[1] = load_input_term(slots_index, 1u, unit_vec4);
        preactivations[2] = load_input_term(slots_index, 2u, unit_vec4);
        preactivations[3] = load_input_term(slots_index, 3u, unit_vec4);
        cell_state = state[get_step_vec4s() + state_index];
    }

    // Indices past the last gate are clamped. Their sums are never read.
    let n_vec4 = get_thread_n_vec4(thread);
    let gate = min(n_vec4 / UNIT_VEC4S, GATES - 1u);
    let first_weight_row = gate * HIDDEN_SIZE + 4u * (first_unit_vec4 + n_vec4 % UNIT_VEC4S);
    compute_partial_sums(thread, first_row, first_weight_row);
    if !has_cell {
        return;
    }
    preactivations[0] = add_hidden_projection(preactivations[0], 0u, thread);
    preactivations[1] = add_hidden_projection(preactivations[1], 1u, thread);
    preactivations[2] = add_hidden_projection(preactivations[2], 2u, thread);
    preactivations[3] = add_hidden_projection(preactivations[3], 3u, thread);

    let cell = cell_forward(preactivations, cell_state);
    store_state(time_step + 1u, state_index, cell.hidden, cell.cell_state);
    store_slots(slots_index, cell.gates);
    output[time_step * get_step_vec4s() + state_index] = output_t(cell.hidden);
}
