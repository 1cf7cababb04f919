// Accesses the workgroup arrays of sequence_matmul.wgsl as vec4s, where their elements are scalars.
// They cannot be arrays of vec4s, because a store to one component may write the whole vector.

fn load_activations(vec4_index: u32) -> vec4f {
    let index = 4u * vec4_index;
    return vec4f(
        activations[index],
        activations[index + 1u],
        activations[index + 2u],
        activations[index + 3u],
    );
}

fn store_partial_sums(vec4_index: u32, sums: vec4f) {
    let index = 4u * vec4_index;
    partial_sums[index] = sums.x;
    partial_sums[index + 1u] = sums.y;
    partial_sums[index + 2u] = sums.z;
    partial_sums[index + 3u] = sums.w;
}
