// Adds each position's gradient to the sums of its keys. A thread handles one scalar, not a vec4,
// so that the atomics of adjacent threads are coalesced.
//
// gradients    [position][EMBED_SIZE], i16
// sums         bound as atomic

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let index = get_global_index(invocation);
    let position = index / EMBED_SIZE;
    let col = index % EMBED_SIZE;
    if position >= args.entry_count / KEYS_PER_TOKEN {
        return;
    }
    let value = unpack_i16(gradients[index / 4u])[index % 4u];
    for (var key = 0u; key < KEYS_PER_TOKEN; key++) {
        let sum_index = get_sum_index(position * KEYS_PER_TOKEN + key);
        if sum_index != NO_SUM {
            atomicAdd(&sums[sum_index * EMBED_SIZE + col], bitcast<u32>(value));
        }
    }
}
