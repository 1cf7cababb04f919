// Softmax cross-entropy of logits + bias, one workgroup per position.
//
// If `args.gradient_scale` is nonzero, the logits are replaced by their gradient times that scale,
// and the loss is added to `losses` instead of overwriting it.
//
// logits     [token_count][padded_vocab_size]    only the first vocab_size columns are valid
// bias       [padded_vocab_size]
// targets    [token_count] scalar
// losses     [token_count] scalar

fn get_tokens(col_vec4: u32) -> vec4u {
    return vec4u(4u * col_vec4) + COMPONENT_INDICES;
}

fn is_in_vocabulary(col_vec4: u32) -> vec4<bool> {
    return get_tokens(col_vec4) < vec4u(args.vocab_size);
}

fn load_logits(row_start: u32, col_vec4: u32) -> vec4f {
    let biased_logits = vec4f(logits[row_start + col_vec4]) + bias[col_vec4];
    return select(vec4f(LOWEST), biased_logits, is_in_vocabulary(col_vec4));
}

fn compute_unnormalized_probs(row_start: u32, col_vec4: u32, max_logit: f32) -> vec4f {
    let probs = exp(load_logits(row_start, col_vec4) - max_logit);
    return select(vec4f(), probs, is_in_vocabulary(col_vec4));
}

fn run_workgroup(position: u32, thread: u32) {
    if position >= args.token_count {
        return;
    }
    let row_vec4s = args.padded_vocab_size / 4u;
    let row_start = position * row_vec4s;
    let is_training = args.gradient_scale != 0.0;

    var max_logit = LOWEST;
    for (var col_vec4 = thread; col_vec4 < row_vec4s; col_vec4 += THREADS) {
        max_logit = max(max_logit, max_component(load_logits(row_start, col_vec4)));
    }
    max_logit = reduce_max(max_logit, thread);

    var normalizer = 0.0;
    for (var col_vec4 = thread; col_vec4 < row_vec4s; col_vec4 += THREADS) {
        normalizer += sum_components(compute_unnormalized_probs(row_start, col_vec4, max_logit));
    }
    normalizer = reduce_sum(normalizer, thread);

    // The thread that reads the target's logit is the one that overwrites it below.
    let has_target = targets[position] != IGNORE;
    let target_token = clamp_index(targets[position], args.vocab_size);
    let target_vec4 = target_token / 4u;
    if thread == target_vec4 % THREADS {
        var loss = select(0.0, losses[position], is_training);
        if has_target {
            let target_logit = load_logits(row_start, target_vec4)[target_token % 4u];
            loss += log(normalizer) - (target_logit - max_logit);
        }
        losses[position] = loss;
    }

    if is_training {
        for (var col_vec4 = thread; col_vec4 < row_vec4s; col_vec4 += THREADS) {
            let one_hot = vec4f(get_tokens(col_vec4) == vec4u(target_token));
            let probs = compute_unnormalized_probs(row_start, col_vec4, max_logit) / normalizer;
            let gradient = select(vec4f(), args.gradient_scale * (probs - one_hot), has_target);
            logits[row_start + col_vec4] = logits_t(gradient);
        }
    }
}
