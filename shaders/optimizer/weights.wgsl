// The weight update of the operations that change the weights.
//
// store_compute_copy(index, weights)    does nothing if the compute dtype is f32
//
// master    the weights in f32

const F16_MANTISSA_BITS = 10u;
// The f32 exponent field of the smallest normal f16, 2^-14.
const F16_MIN_EXPONENT = (F32_EXPONENT_BIAS - 14u) << F32_MANTISSA_BITS;

// Rounds to the nearest f16, ties to even. A device may convert with any rounding mode, but a
// resumed run needs the compute copy that the host's conversion gives.
fn round_to_f16(value: vec4f) -> vec4f {
    let exponent = max(bitcast<vec4u>(value) & vec4u(F32_EXPONENT_MASK), vec4u(F16_MIN_EXPONENT));
    // The encodings of two powers of two: the f16 ULP at `value`, and its reciprocal.
    let ulp = exponent - vec4u(F16_MANTISSA_BITS << F32_MANTISSA_BITS);
    let reciprocal_ulp = vec4u((2u * F32_EXPONENT_BIAS) << F32_MANTISSA_BITS) - ulp;
    return round(value * bitcast<vec4f>(reciprocal_ulp)) * bitcast<vec4f>(ulp);
}

// Applies decoupled weight decay, and subtracts the learning rate times `direction`.
fn update_weights(index: u32, direction: vec4f) {
    let lr = args.learning_rate * params.lr_scale;
    let weights = (1.0 - lr * args.weight_decay) * master[index] - lr * direction;
    master[index] = weights;
    store_compute_copy(index, weights);
}
