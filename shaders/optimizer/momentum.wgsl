// Updates `first_moment`, and replaces `gradient` with its Nesterov momentum.

fn update_element(index: u32) {
    let increment = (1.0 - args.beta) * compute_clip_scale(args.max_norm) * gradient[index];
    let m = args.beta * first_moment[index] + increment;
    first_moment[index] = m;
    gradient[index] = args.beta * m + increment;
}
