// The element-wise optimizer operations, one vec4 per thread. Each has a file in optimizer/ that
// defines `update_element(index)`, and whose buffers all have `args.vec4_count` elements.
//
// squared_norm    [1] scalar
// params

// Avoids a division by zero, as in PyTorch's `clip_grad_norm_`.
const CLIP_EPSILON = 1e-6;

fn get_norm() -> f32 {
    return sqrt(squared_norm[0]);
}

// Returns the factor that turns the stored gradient into that of the mean loss, clipped to
// `max_norm`.
fn compute_clip_scale(max_norm: f32) -> f32 {
    let norm = get_norm() * params.gradient_scale + CLIP_EPSILON;
    return params.gradient_scale * min(max_norm, norm) / norm;
}

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let index = get_global_index(invocation);
    if is_finite(squared_norm[0]) && index < args.vec4_count {
        update_element(index);
    }
}
