// Vectors of four i16. WGSL has no such type, so each is packed in two u32, low halves first.

const I16_MAX = 32767;
const I16_MIN = -32768;

fn unpack_i16(words: vec2u) -> vec4i {
    // Moves each half to the high bits, so that the arithmetic shift extends its sign.
    let high_halves = vec4u(words.x << 16u, words.x, words.y << 16u, words.y);
    return bitcast<vec4i>(high_halves) >> vec4u(16u);
}

fn pack_i16_saturating(values: vec4i) -> vec2u {
    let clamped = clamp(values, vec4i(I16_MIN), vec4i(I16_MAX));
    let halves = bitcast<vec4u>(clamped) & vec4u(0xffffu);
    return halves.xz | (halves.yw << vec2u(16u));
}

// Rounds to nearest, ties to even, and clamps to ±I16_MAX.
fn round_to_i16(values: vec4f) -> vec4i {
    let limit = vec4f(f32(I16_MAX));
    return vec4i(round(clamp(values, -limit, limit)));
}
