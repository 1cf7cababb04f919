// AdamW: updates `first_moment`, `second_moment` and the weights from `gradient`.

fn update_element(index: u32) {
    let clipped = compute_clip_scale(args.max_norm) * gradient[index];
    let m = BETA1 * first_moment[index] + (1.0 - BETA1) * clipped;
    let v = BETA2 * second_moment[index] + (1.0 - BETA2) * clipped * clipped;
    first_moment[index] = m;
    second_moment[index] = v;

    let denominator = sqrt(params.second_moment_correction * v) + EPSILON;
    update_weights(index, params.first_moment_correction * m / denominator);
}
