// One time step of the backward pass; chunk 0 is the last time step. A workgroup covers TILE_ROWS
// sequences and TILE_N_VEC4S vec4s of hidden units. All threads run the matmul, and then the first
// threads each run the cell for one sequence and four units.
//
// weights            [HIDDEN_SIZE][GATES][HIDDEN_SIZE]     transposed
// tokens             [seq_len][batch_size] scalar          only the RESET flag is read
// prev_cell_state    [seq_len][batch_size][HIDDEN_SIZE]
// d_output           [seq_len][batch_size][HIDDEN_SIZE]
// gate_buffer        input: the gates; output: the gradients of their preactivations
// d_state            [batch_size][HIDDEN_SIZE], f32        the cell state's gradient

const K_VEC4S = GATES * HIDDEN_VEC4S;

// Loads the gradient of the next time step's hidden projection, which the previous chunk wrote.
fn load_activations(batch_index: u32, k_vec4: u32) -> vec4f {
    let position = (args.seq_len - args.chunk) * args.batch_size + batch_index;
    return vec4f(gate_buffer[get_slot_index(position, FIRST_HIDDEN_SLOT, k_vec4)]);
}

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let thread = invocation.thread;
    let time_step = args.seq_len - 1u - args.chunk;
    let has_next_step = args.chunk > 0u;
    let first_row = invocation.workgroup.y * TILE_ROWS;
    let first_unit_vec4 = invocation.workgroup.x * TILE_N_VEC4S;
    let tile_row = thread / TILE_N_VEC4S;
    let tile_n_vec4 = thread % TILE_N_VEC4S;
    let batch_index = first_row + tile_row;
    let unit_vec4 = first_unit_vec4 + tile_n_vec4;
    let has_cell =
        tile_row < TILE_ROWS && batch_index < args.batch_size && unit_vec4 < HIDDEN_VEC4S;
    let position = time_step * args.batch_size + batch_index;
    let slots_index = get_slot_index(position, 0u, unit_vec4);

    // These loads are issued before the matmul, which hides their latency.
    var gates = mat4x4f();
    var cell_state = vec4f();
    var d_hidden = vec4f();
    var d_cell_state = vec4f();
    // No gradient arrives from beyond the last time step, as at a reset.
    var next_token = RESET;
    if has_cell {
        gates = load_slots(slots_index);
        cell_state = vec4f(prev_cell_state[position * HIDDEN_VEC4S + unit_vec4]);
        d_hidden = vec4f(d_output[position * HIDDEN_VEC4S + unit_vec4]);
        d_cell_state = d_state[batch_index * HIDDEN_VEC4S + unit_vec4];
        if has_next_step {
            next_token = tokens[position + args.batch_size];
        }
    }

    if has_next_step {
        // Indices past the last unit are clamped. Their sums are never read.
        let n_vec4 = min(first_unit_vec4 + get_thread_n_vec4(thread), HIDDEN_VEC4S - 1u);
        compute_partial_sums(thread, first_row, 4u * n_vec4);
    }
    if !has_cell {
        return;
    }
    if !has_reset_flag(next_token) {
        d_hidden += sum_splits(tile_row, tile_n_vec4, thread);
    }

    let cell = cell_backward(gates, cell_state, d_hidden, zero_if_reset(next_token, d_cell_state));
    store_slots(slots_index, cell.d_preactivations);
    d_state[batch_index * HIDDEN_VEC4S + unit_vec4] = cell.d_prev_cell_state;
}
