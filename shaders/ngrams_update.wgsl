// Row-wise Adagrad, one thread per entry. Only the last entry of each list updates the list's table
// row.
//
// args.learning_rate    in the table's fixed-point units
//
// next_entries             [entry_count] scalar
// table                    [table_rows][EMBED_SIZE], i16
// squared_gradient_sums    [table_rows] scalar
// squared_norm             [1] scalar
// params

fn load_gradient_sum(sum_index: u32, col_vec4: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(sums[sum_index * EMBED_VEC4S + col_vec4]));
}

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let entry = get_global_index(invocation);
    if entry >= args.entry_count || next_entries[entry] != 0u || entry_rows[entry] == NULL_NODE {
        return;
    }
    let table_row = entry_rows[entry];
    let sum_index = get_sum_index(entry);
    list_heads[table_row] = 0u;
    if sum_index == NO_SUM || !is_finite(squared_norm[0]) {
        return;
    }

    var squares = vec4f();
    for (var col_vec4 = 0u; col_vec4 < EMBED_VEC4S; col_vec4++) {
        let gradient = load_gradient_sum(sum_index, col_vec4);
        squares += gradient * gradient;
    }
    let accumulator = squared_gradient_sums[table_row] + sum_components(squares) / f32(EMBED_SIZE);
    squared_gradient_sums[table_row] = accumulator;

    let step_size = args.learning_rate * params.ngram_lr_scale / sqrt(accumulator + args.epsilon);
    for (var col_vec4 = 0u; col_vec4 < EMBED_VEC4S; col_vec4++) {
        let index = table_row * EMBED_VEC4S + col_vec4;
        let delta = round_to_i16(step_size * load_gradient_sum(sum_index, col_vec4));
        table[index] = pack_i16_saturating(unpack_i16(table[index]) - delta);
    }
}
