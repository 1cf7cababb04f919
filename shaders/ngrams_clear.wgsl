// Zeroes the gradient sum of each list. The list's last entry does it, one vec4 per thread.
//
// next_entries    [entry_count] scalar

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let entry = get_global_index(invocation) / EMBED_VEC4S;
    let col_vec4 = get_global_index(invocation) % EMBED_VEC4S;
    if entry >= args.entry_count || next_entries[entry] != 0u {
        return;
    }
    let sum_index = get_sum_index(entry);
    if sum_index != NO_SUM {
        sums[sum_index * EMBED_VEC4S + col_vec4] = vec4u();
    }
}
