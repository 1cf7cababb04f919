// 4 x 4 blocks of the buffer `weights`.
//
// unpack_weights(element) -> vec4f    converts one element of `weights`

// Loads element `index` and the same columns of the next three rows.
fn load_weight_block(index: u32, stride_vec4s: u32) -> mat4x4f {
    return mat4x4f(
        unpack_weights(weights[index]),
        unpack_weights(weights[index + stride_vec4s]),
        unpack_weights(weights[index + 2u * stride_vec4s]),
        unpack_weights(weights[index + 3u * stride_vec4s]),
    );
}

// Returns `sums + block * x`. `block[k]` holds the weights of four outputs for input `x[k]`.
fn multiply_add(sums: vec4f, block: mat4x4f, x: vec4f) -> vec4f {
    var result = fma(block[0], vec4f(x.x), sums);
    result = fma(block[1], vec4f(x.y), result);
    result = fma(block[2], vec4f(x.z), result);
    return fma(block[3], vec4f(x.w), result);
}
