// `args.chunk_steps` time steps of the forward pass. A workgroup covers all hidden units of
// TILE_ROWS sequences, so it depends on no other workgroup. The state stays in registers.
//
// Except for `weights` and `tokens`, an element of a buffer is one `Units`.
//
// weights            [HIDDEN_SIZE][GATES][HIDDEN_SIZE]     transposed
// bias               [SLOTS][HIDDEN_SIZE]
// tokens             [seq_len][batch_size] scalar          only the RESET flag is read
// gate_buffer        input: the input projection; output: the gates
// prev_hidden        [seq_len][batch_size][HIDDEN_SIZE]    output
// prev_cell_state    [seq_len][batch_size][HIDDEN_SIZE]    output
// output             [seq_len][batch_size][HIDDEN_SIZE]
// state              [hidden, cell state][batch_size][HIDDEN_SIZE], f32

const N_VEC4S = GATES * HIDDEN_VEC4S;
const K_VEC4S = HIDDEN_VEC4S;

fn compute_preactivation(input_projection: Units, slot: u32, coords: CellCoords) -> Units {
    var sum = ZERO_UNITS;
    if has_input_projection(slot) {
        sum = input_projection;
    }
    if slot < SLOTS {
        sum += bias[slot * HIDDEN_ELEMENTS + coords.element];
    }
    if has_hidden_projection(slot) {
        let gate = slot - FIRST_HIDDEN_SLOT;
        sum += sum_splits(coords.tile_row, gate * HIDDEN_ELEMENTS + coords.element);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let coords = get_cell_coords(invocation);
    let step_elements = args.batch_size * HIDDEN_ELEMENTS;
    let first_step = args.chunk * args.chunk_steps;
    let end_step = min(first_step + args.chunk_steps, args.seq_len);
    load_resident_weights(invocation.thread);

    var hidden = ZERO_UNITS;
    var cell_state = ZERO_UNITS;
    var token = 0u;
    if coords.is_in_batch {
        hidden = state[coords.state_index];
        cell_state = state[step_elements + coords.state_index];
        token = tokens[first_step * args.batch_size + coords.batch_index];
    }

    for (var time_step = first_step; time_step < end_step; time_step++) {
        let index = time_step * step_elements + coords.state_index;
        let position = time_step * args.batch_size + coords.batch_index;
        let slots_index = get_slot_index(position, 0u, coords.element);
        hidden = zero_if_reset(token, hidden);
        cell_state = zero_if_reset(token, cell_state);
        if coords.is_in_tile {
            activations[invocation.thread] = hidden;
        }

        // These loads are issued before the matmul, which hides their latency.
        var input_projections = ZERO_SLOTS;
        if coords.is_in_batch {
            input_projections = load_slots(slots_index);
            let next_step = min(time_step + 1u, args.seq_len - 1u);
            token = tokens[next_step * args.batch_size + coords.batch_index];
            prev_hidden[index] = prev_hidden_t(hidden);
            prev_cell_state[index] = prev_cell_state_t(cell_state);
        }
        compute_partial_sums(invocation.thread);

        if coords.is_in_batch {
            let preactivations = Slots(
                compute_preactivation(input_projections[0], 0u, coords),
                compute_preactivation(input_projections[1], 1u, coords),
                compute_preactivation(input_projections[2], 2u, coords),
                compute_preactivation(input_projections[3], 3u, coords),
            );
            let cell = cell_forward(preactivations, cell_state);
            hidden = cell.hidden;
            cell_state = cell.cell_state;
            store_slots(slots_index, cell.gates);
            output[index] = output_t(hidden);
        }
    }

    if coords.is_in_batch {
        state[coords.state_index] = hidden;
        state[step_elements + coords.state_index] = cell_state;
    }
}
