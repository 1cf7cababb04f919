// Sums the table rows of a position's n-grams.
//
// table       [table_rows][EMBED_SIZE], i16
// node_ids    [position][KEYS_PER_TOKEN] scalar

const EMBED_VEC4S = EMBED_SIZE / 4u;

fn sum_table_rows(position: u32, col_vec4: u32) -> vec4f {
    // The row of NULL_NODE is zero. Not branching on it lets all the loads be in flight together.
    var sums = vec4i();
    for (var key = 0u; key < KEYS_PER_TOKEN; key++) {
        let table_row = clamp_index(node_ids[position * KEYS_PER_TOKEN + key], args.table_rows);
        sums += unpack_i16(table[table_row * EMBED_VEC4S + col_vec4]);
    }
    return vec4f(sums) / TABLE_SCALE;
}
