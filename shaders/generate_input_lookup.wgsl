// The first layer's input for generate.wgsl, in a model without n-grams. The input projection
// depends only on the token, so it is precomputed.
//
// token_projections    [PADDED_VOCAB_SIZE][GATES][HIDDEN_SIZE]

fn load_input_state(sequence: u32, thread: u32) {}

fn store_input_state(sequence: u32, thread: u32) {}

fn project_first_input(token: u32, thread: u32) {}

fn load_token_projection(token: u32, slot: u32, unit_vec4: u32) -> vec4f {
    if !has_input_projection(slot) {
        return vec4f();
    }
    let row_start = clamp_index(token, PADDED_VOCAB_SIZE) * GATE_VEC4S;
    return vec4f(token_projections[row_start + slot * HIDDEN_VEC4S + unit_vec4]);
}

fn get_first_projections(token: u32, unit_vec4: u32) -> Slots {
    return Slots(
        load_token_projection(token, 0u, unit_vec4),
        load_token_projection(token, 1u, unit_vec4),
        load_token_projection(token, 2u, unit_vec4),
        load_token_projection(token, 3u, unit_vec4),
    );
}
