// The fused sampling loop: each dispatch samples `args.chunk_steps` tokens of every sequence. A
// workgroup runs all layers of one sequence and keeps their state in workgroup memory. A
// generate_input_*.wgsl file defines the first layer's input:
//
//   fn load_input_state(sequence, thread)                called before the loop
//   fn store_input_state(sequence, thread)               called after the loop
//   fn project_first_input(token, thread)                called by every thread
//   fn get_first_projections(token, unit_vec4) -> Slots  called after the next barrier
//
// GATE_SPLITS, HEAD_SPLITS    the split-k factors of the layers' and the head's matvecs
// PARTIAL_SUM_VEC4S           the capacity for the partial sums of one matvec
// EMBED_SIZE                  the width of the first layer's input, or zero if it is a lookup
//
// weights    transposed: [hidden 0][input 1][hidden 1] ... [head][input 0, if EMBED_SIZE > 0]
// biases     [LAYERS][bias_stride], each [SLOTS][HIDDEN_SIZE]
// states     [LAYERS][state_stride], each [hidden, cell state][batch_size][HIDDEN_SIZE]

const GATE_VEC4S = GATES * HIDDEN_VEC4S;
const STATE_VEC4S = LAYERS * HIDDEN_VEC4S;
const LAYER_MATRIX_VEC4S = HIDDEN_SIZE * GATE_VEC4S;
const HEAD_WEIGHTS_START = (2u * LAYERS - 1u) * LAYER_MATRIX_VEC4S;
const_assert HIDDEN_VEC4S <= THREADS;

// [LAYERS][HIDDEN_VEC4S] hidden states, followed by the first layer's input.
var<workgroup> activations: array<vec4f, STATE_VEC4S + EMBED_SIZE / 4u>;
// [LAYERS][HIDDEN_VEC4S]. Each element is accessed by one thread only.
var<workgroup> cell_states: array<vec4f, STATE_VEC4S>;
// [hidden projection or head, input projection][split][n / 4]
var<workgroup> partial_sums: array<vec4f, 2u * PARTIAL_SUM_VEC4S>;

// The product of a vector in `activations` and a k x n matrix in `weights`.
struct Matvec {
    weights_start: u32,
    activations_start: u32,
    partial_sums_start: u32,
    n_vec4s: u32,
    k_vec4s: u32,
    // Divides `k_vec4s`.
    split_count: u32,
}

fn get_hidden_matvec(layer: u32) -> Matvec {
    let weights_start = 2u * layer * LAYER_MATRIX_VEC4S;
    return Matvec(weights_start, layer * HIDDEN_VEC4S, 0u, GATE_VEC4S, HIDDEN_VEC4S, GATE_SPLITS);
}

// `layer` must be at least 1.
fn get_input_matvec(layer: u32) -> Matvec {
    var matvec = get_hidden_matvec(layer - 1u);
    matvec.weights_start += LAYER_MATRIX_VEC4S;
    matvec.partial_sums_start = PARTIAL_SUM_VEC4S;
    return matvec;
}

fn get_head_matvec() -> Matvec {
    let last_layer_start = STATE_VEC4S - HIDDEN_VEC4S;
    let n_vec4s = PADDED_VOCAB_SIZE / 4u;
    return Matvec(HEAD_WEIGHTS_START, last_layer_start, 0u, n_vec4s, HIDDEN_VEC4S, HEAD_SPLITS);
}

// Every thread must call this. Adjacent threads load adjacent vec4s of `weights`.
fn compute_partial_sums(matvec: Matvec, thread: u32) {
    let block_count = matvec.k_vec4s / matvec.split_count;
    for (var task = thread; task < matvec.split_count * matvec.n_vec4s; task += THREADS) {
        let first_k_vec4 = task / matvec.n_vec4s * block_count;
        let column_start = matvec.weights_start + task % matvec.n_vec4s;
        var sums = vec4f();
        for (var block = 0u; block < block_count; block++) {
            let k_vec4 = first_k_vec4 + block;
            let block_start = column_start + 4u * k_vec4 * matvec.n_vec4s;
            let weight_block = load_weight_block(block_start, matvec.n_vec4s);
            sums = multiply_add(sums, weight_block, activations[matvec.activations_start + k_vec4]);
        }
        partial_sums[matvec.partial_sums_start + task] = sums;
    }
}

fn sum_splits(matvec: Matvec, n_vec4: u32) -> vec4f {
    var sum = vec4f();
    for (var split = 0u; split < matvec.split_count; split++) {
        sum += partial_sums[matvec.partial_sums_start + split * matvec.n_vec4s + n_vec4];
    }
    return sum;
}

fn get_input_projection(matvec: Matvec, slot: u32, unit_vec4: u32) -> vec4f {
    if !has_input_projection(slot) {
        return vec4f();
    }
    return sum_splits(matvec, slot * HIDDEN_VEC4S + unit_vec4);
}

fn get_input_projections(matvec: Matvec, unit_vec4: u32) -> Slots {
    return Slots(
        get_input_projection(matvec, 0u, unit_vec4),
        get_input_projection(matvec, 1u, unit_vec4),
        get_input_projection(matvec, 2u, unit_vec4),
        get_input_projection(matvec, 3u, unit_vec4),
    );
}

// Returns the bias of `slot` plus its hidden projection.
fn get_recurrent_term(layer: u32, slot: u32, unit_vec4: u32) -> vec4f {
    var sum = vec4f();
    if slot < SLOTS {
        sum = biases[layer * (args.bias_stride / 4u) + slot * HIDDEN_VEC4S + unit_vec4];
    }
    if has_hidden_projection(slot) {
        let gate = slot - FIRST_HIDDEN_SLOT;
        sum += sum_splits(get_hidden_matvec(layer), gate * HIDDEN_VEC4S + unit_vec4);
    }
    return sum;
}

// Advances four hidden units of `layer` by one time step.
fn update_state(layer: u32, unit_vec4: u32, input_projections: Slots) {
    let recurrent_terms = Slots(
        get_recurrent_term(layer, 0u, unit_vec4),
        get_recurrent_term(layer, 1u, unit_vec4),
        get_recurrent_term(layer, 2u, unit_vec4),
        get_recurrent_term(layer, 3u, unit_vec4),
    );
    let index = layer * HIDDEN_VEC4S + unit_vec4;
    let cell = cell_forward(input_projections + recurrent_terms, cell_states[index]);
    activations[index] = cell.hidden;
    cell_states[index] = cell.cell_state;
}

// Advances every layer by one time step, and leaves the logits' partial sums in `partial_sums`.
fn forward_token(token: u32, thread: u32) {
    let has_units = thread < HIDDEN_VEC4S;
    project_first_input(token, thread);
    compute_partial_sums(get_hidden_matvec(0u), thread);
    workgroupBarrier(); // `update_state` reads `partial_sums` and overwrites `activations`.
    if has_units {
        update_state(0u, thread, get_first_projections(token, thread));
    }
    workgroupBarrier(); // The next matvec reads `activations` and overwrites `partial_sums`.

    for (var layer = 1u; layer < LAYERS; layer++) {
        compute_partial_sums(get_input_matvec(layer), thread);
        compute_partial_sums(get_hidden_matvec(layer), thread);
        workgroupBarrier(); // `update_state` reads `partial_sums` and overwrites `activations`.
        if has_units {
            update_state(layer, thread, get_input_projections(get_input_matvec(layer), thread));
        }
        workgroupBarrier(); // The next matvec reads `activations` and overwrites `partial_sums`.
    }

    compute_partial_sums(get_head_matvec(), thread);
    workgroupBarrier(); // Orders the stores to `partial_sums` before `get_logit` reads them.
}

fn get_logit(sequence: u32, token: u32) -> f32 {
    return sum_splits(get_head_matvec(), token / 4u)[token % 4u];
}

// Returns the index in `states` of four units of the hidden state.
fn get_state_index(layer: u32, sequence: u32, unit_vec4: u32) -> u32 {
    return layer * (args.state_stride / 4u) + sequence * HIDDEN_VEC4S + unit_vec4;
}

fn run_workgroup(sequence: u32, thread: u32) {
    let cell_state_offset = args.batch_size * HIDDEN_VEC4S;
    var token = tokens[sequence];
    load_input_state(sequence, thread);
    if thread < HIDDEN_VEC4S {
        for (var layer = 0u; layer < LAYERS; layer++) {
            let state_index = get_state_index(layer, sequence, thread);
            let index = layer * HIDDEN_VEC4S + thread;
            activations[index] = zero_if_reset(token, states[state_index]);
            cell_states[index] = zero_if_reset(token, states[cell_state_offset + state_index]);
        }
    }
    storageBarrier(); // Orders the loads of `tokens` and `contexts` before they are overwritten.
    // Its barrier also orders the stores to `activations` before the first matvec.
    let sampling = load_uniform_params(thread);

    let first_step = args.chunk * args.chunk_steps;
    let end_step = min(first_step + args.chunk_steps, args.seq_len);
    for (var time_step = first_step; time_step < end_step; time_step++) {
        forward_token(token, thread);
        token = sample_token(sampling, sequence, time_step, thread);
    }

    store_input_state(sequence, thread);
    if thread < HIDDEN_VEC4S {
        for (var layer = 0u; layer < LAYERS; layer++) {
            let state_index = get_state_index(layer, sequence, thread);
            let index = layer * HIDDEN_VEC4S + thread;
            states[state_index] = activations[index];
            states[cell_state_offset + state_index] = cell_states[index];
        }
    }
}
