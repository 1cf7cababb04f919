// `args.chunk_steps` time steps of the backward pass; chunk 0 starts at the last time step. A
// workgroup covers all hidden units of TILE_ROWS sequences, so it depends on no other workgroup.
//
// Except for `weights` and `tokens`, an element of a buffer is one `Units`.
//
// weights            [GATES][HIDDEN_SIZE][HIDDEN_SIZE]
// tokens             [seq_len][batch_size] scalar          only the RESET flag is read
// prev_cell_state    [seq_len][batch_size][HIDDEN_SIZE]
// d_output           [seq_len][batch_size][HIDDEN_SIZE]
// gate_buffer        input: the gates; output: the gradients of their preactivations
// d_state            [batch_size][HIDDEN_SIZE], f32        the cell state's gradient

const N_VEC4S = HIDDEN_VEC4S;
const K_VEC4S = GATES * HIDDEN_VEC4S;

fn store_activations(d_preactivation: Units, slot: u32, coords: CellCoords) {
    if coords.is_in_tile && has_hidden_projection(slot) {
        let k_element = (slot - FIRST_HIDDEN_SLOT) * HIDDEN_ELEMENTS + coords.element;
        activations[coords.tile_row * GATES * HIDDEN_ELEMENTS + k_element] = d_preactivation;
    }
}

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let coords = get_cell_coords(invocation);
    let end_step = args.seq_len - args.chunk * args.chunk_steps;
    let first_step = end_step - min(args.chunk_steps, end_step);
    load_resident_weights(invocation.thread);

    // The next time step's results. No gradient arrives from beyond the last one, as at a reset.
    var d_preactivations = ZERO_SLOTS;
    var d_cell_state = ZERO_UNITS;
    var next_token = RESET;
    if coords.is_in_batch && end_step < args.seq_len {
        let next_position = end_step * args.batch_size + coords.batch_index;
        d_preactivations = load_slots(get_slot_index(next_position, 0u, coords.element));
        d_cell_state = d_state[coords.state_index];
        next_token = tokens[next_position];
    }

    for (var next_step = end_step; next_step > first_step; next_step--) {
        let position = (next_step - 1u) * args.batch_size + coords.batch_index;
        let slots_index = get_slot_index(position, 0u, coords.element);
        store_activations(d_preactivations[0], 0u, coords);
        store_activations(d_preactivations[1], 1u, coords);
        store_activations(d_preactivations[2], 2u, coords);
        store_activations(d_preactivations[3], 3u, coords);

        // These loads are issued before the matmul, which hides their latency.
        var gates = ZERO_SLOTS;
        var cell_state = ZERO_UNITS;
        var d_hidden = ZERO_UNITS;
        var token = 0u;
        if coords.is_in_batch {
            gates = load_slots(slots_index);
            cell_state = Units(prev_cell_state[position * HIDDEN_ELEMENTS + coords.element]);
            d_hidden = Units(d_output[position * HIDDEN_ELEMENTS + coords.element]);
            token = tokens[position];
        }
        compute_partial_sums(invocation.thread);

        if coords.is_in_batch {
            d_hidden += zero_if_reset(next_token, sum_splits(coords.tile_row, coords.element));
            d_cell_state = zero_if_reset(next_token, d_cell_state);
            let cell = cell_backward(gates, cell_state, d_hidden, d_cell_state);
            d_preactivations = cell.d_preactivations;
            d_cell_state = cell.d_prev_cell_state;
            next_token = token;
            store_slots(slots_index, d_preactivations);
        }
    }

    if coords.is_in_batch {
        d_state[coords.state_index] = d_cell_state;
    }
}
