// Accesses the workgroup arrays of sequence_matmul.wgsl, where their elements are vec4s.

fn load_activations(vec4_index: u32) -> vec4f {
    return activations[vec4_index];
}

fn store_partial_sums(vec4_index: u32, sums: vec4f) {
    partial_sums[vec4_index] = sums;
}
