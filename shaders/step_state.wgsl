// Stores the state for the next time step or, after the last one, for the next window.
//
// tokens             [seq_len][batch_size] scalar    only the RESET flag is read
// prev_hidden        [seq_len][batch_size][HIDDEN_SIZE]
// prev_cell_state    [seq_len][batch_size][HIDDEN_SIZE]
// state              [hidden, cell state][batch_size][HIDDEN_SIZE], f32

// Returns the size of one time step's hidden state, which is also the cell state's offset in
// `state`.
fn get_step_vec4s() -> u32 {
    return args.batch_size * HIDDEN_VEC4S;
}

// `index` is relative to the start of a time step.
fn store_state(next_step: u32, index: u32, hidden: vec4f, cell_state: vec4f) {
    let step_vec4s = get_step_vec4s();
    if next_step == args.seq_len {
        state[index] = hidden;
        state[step_vec4s + index] = cell_state;
        return;
    }
    let batch_index = index / HIDDEN_VEC4S;
    let token = tokens[next_step * args.batch_size + batch_index];
    let next_index = next_step * step_vec4s + index;
    prev_hidden[next_index] = prev_hidden_t(zero_if_reset(token, hidden));
    prev_cell_state[next_index] = prev_cell_state_t(zero_if_reset(token, cell_state));
    // The next time step reads this f32 copy, which is not rounded to the compute dtype.
    state[step_vec4s + index] = zero_if_reset(token, cell_state);
}
