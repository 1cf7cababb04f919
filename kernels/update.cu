// The optimizers' element-wise operations, one pair per thread. Mirrors the CPU and WGSL ones.
#include "common.cuh"

// These avoid a division by zero when the gradient is zero.
constexpr float CLIP_EPSILON = 1e-6f;
constexpr float NORMALIZE_EPSILON = 1e-12f;

// `OptimizerOp` in src/ops says which fields each kernel uses.
struct Arguments {
    void* gradient;  // [pairs] of f32 or, for `apply_update`, of the compute dtype
    const float* squared_norm;
    const RuntimeParams* params;
    float2* master;         // [pairs]
    float2* first_moment;   // [pairs]
    float2* second_moment;  // [pairs]
    Pair* compute_copy;     // [pairs], or null if matmuls read the master weights
    u64 pairs;
    float learning_rate;
    float weight_decay;
    float clip;
    float gain;
    float beta;
    float beta2;
    float epsilon;
};

// Returns true past the end, and for a gradient that overflowed, whose step is skipped.
DEVICE bool should_skip(const Arguments& args) {
    return global_thread_index() >= args.pairs || !is_finite(*args.squared_norm);
}

DEVICE float2& thread_gradient(const Arguments& args) {
    return ((float2*)args.gradient)[global_thread_index()];
}

// Returns the gradient of the mean loss, scaled down if its norm exceeds `clip`.
DEVICE float2 load_clipped_gradient(const Arguments& args) {
    float scale = args.params->gradient_scale;
    float clip_factor = fminf(args.clip / (sqrtf(*args.squared_norm) * scale + CLIP_EPSILON), 1);
    return scale * clip_factor * thread_gradient(args);
}

DEVICE float2 update_first_moment(const Arguments& args, float2 gradient) {
    float2& first_moment = args.first_moment[global_thread_index()];
    first_moment = args.beta * first_moment + (1 - args.beta) * gradient;
    return first_moment;
}

// Applies weight decay and one step against `direction`.
DEVICE void update_weights(const Arguments& args, float2 direction) {
    float step = args.learning_rate * args.params->lr_scale;
    float2 weights =
        (1 - step * args.weight_decay) * args.master[global_thread_index()] + -step * direction;
    args.master[global_thread_index()] = weights;
    if (args.compute_copy) args.compute_copy[global_thread_index()] = pack_pair(weights);
}

KERNEL(adamw) {
    if (should_skip(args)) return;
    float2 gradient = load_clipped_gradient(args);
    float2 squares = make_float2(gradient.x * gradient.x, gradient.y * gradient.y);
    float2 second_moment = args.second_moment[global_thread_index()];
    second_moment = args.beta2 * second_moment + (1 - args.beta2) * squares;
    float2 first_moment =
        args.params->first_moment_correction * update_first_moment(args, gradient);
    args.second_moment[global_thread_index()] = second_moment;

    second_moment = args.params->second_moment_correction * second_moment;
    float2 direction;
    direction.x = first_moment.x / (sqrtf(second_moment.x) + args.epsilon);
    direction.y = first_moment.y / (sqrtf(second_moment.y) + args.epsilon);
    update_weights(args, direction);
}

// Replaces the gradient with its Nesterov momentum.
KERNEL(momentum) {
    if (should_skip(args)) return;
    float2 gradient = load_clipped_gradient(args);
    float2 first_moment = update_first_moment(args, gradient);
    thread_gradient(args) = args.beta * first_moment + (1 - args.beta) * gradient;
}

// Writes the gradient, scaled to unit norm, in the compute dtype.
KERNEL(normalize) {
    if (should_skip(args)) return;
    float factor = 1 / (sqrtf(*args.squared_norm) + NORMALIZE_EPSILON);
    args.compute_copy[global_thread_index()] = pack_pair(factor * thread_gradient(args));
}

KERNEL(apply_update) {
    if (should_skip(args)) return;
    Pair direction = ((const Pair*)args.gradient)[global_thread_index()];
    update_weights(args, args.gain * unpack_pair(direction));
}
