// The first layer's input for generate.wgsl, in a model with n-grams: the token's embedding plus
// the table rows of its n-grams. The first KEYS_PER_TOKEN threads each hold a trie cursor.
//
// EMBED_SPLITS    the split-k factor of the input projection
//
// embedding    [PADDED_VOCAB_SIZE][embedding_stride]

const_assert KEYS_PER_TOKEN <= THREADS;

var<workgroup> node_ids: array<u32, KEYS_PER_TOKEN>;
var<private> thread_cursor: TrieCursor;

fn load_input_state(sequence: u32, thread: u32) {
    if thread < KEYS_PER_TOKEN {
        thread_cursor = load_cursor(sequence, thread);
    }
}

fn store_input_state(sequence: u32, thread: u32) {
    if thread < KEYS_PER_TOKEN {
        store_cursor(sequence, thread_cursor);
    }
}

fn get_embedding_matvec() -> Matvec {
    let start = HEAD_WEIGHTS_START + PADDED_VOCAB_SIZE * HIDDEN_VEC4S;
    return Matvec(start, STATE_VEC4S, PARTIAL_SUM_VEC4S, GATE_VEC4S, EMBED_VEC4S, EMBED_SPLITS);
}

fn project_first_input(token: u32, thread: u32) {
    if thread < KEYS_PER_TOKEN {
        thread_cursor = advance_cursor(thread_cursor, token);
        node_ids[thread_cursor.key] = thread_cursor.node;
    }
    workgroupBarrier(); // Orders the stores to `node_ids` before `sum_table_rows` reads them.
    let row_start = clamp_index(token, PADDED_VOCAB_SIZE) * (args.embedding_stride / 4u);
    for (var col_vec4 = thread; col_vec4 < EMBED_VEC4S; col_vec4 += THREADS) {
        let token_embedding = vec4f(embedding[row_start + col_vec4]);
        activations[STATE_VEC4S + col_vec4] = token_embedding + sum_table_rows(0u, col_vec4);
    }
    workgroupBarrier(); // Orders the stores to `activations` before the matvec reads them.
    compute_partial_sums(get_embedding_matvec(), thread);
}

fn get_first_projections(token: u32, unit_vec4: u32) -> Slots {
    return get_input_projections(get_embedding_matvec(), unit_vec4);
}
