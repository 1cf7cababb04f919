// Samples one token of one sequence with a whole workgroup. Mirrors the CPU backend's sampler,
// which documents the method. A thread reads only the `biased_logits` that it wrote, so those need
// no barrier. The including file defines `get_logit(sequence, token)`.
//
// bias              [PADDED_VOCAB_SIZE] scalar
// biased_logits     [batch_size][PADDED_VOCAB_SIZE] scalar    output: logits + bias
// tokens            [batch_size] scalar                       output: the next input
// sampled_tokens    [time step][batch_size] scalar            output
// params

// `exp` of this is still a normal f32.
const MIN_EXP_ARGUMENT = -80.0;
// Unnormalized probabilities are at most 1.0, so no higher bit of their encoding is set.
const HIGHEST_PROB_BIT = 1u << 29u;
// An integer of this many bits, plus 0.5, is exact in f32.
const UNIFORM_BITS = 23u;
// Below this, three terms of the Taylor series are more accurate than a GPU's `log`.
const MAX_SERIES_ARGUMENT = 0.02;

// What each token that passes a threshold adds to the total: 1 for top-k, its probability for
// top-p.
alias Measure = u32;
const TOKEN_COUNT: Measure = 0u;
const PROBABILITY_MASS: Measure = 1u;

var<workgroup> uniform_params: RuntimeParams;
// The index of this sequence's row in `biased_logits`.
var<private> logits_start: u32;
var<private> max_logit: f32;
var<private> temperature: f32;

fn compute_unnormalized_prob(token: u32) -> f32 {
    let scaled_logit = (biased_logits[logits_start + token] - max_logit) / temperature;
    return exp(max(scaled_logit, MIN_EXP_ARGUMENT));
}

// Returns the total `measure` of the tokens whose unnormalized probability is at least `threshold`.
fn measure_kept_tokens(threshold: f32, measure: Measure, thread: u32) -> f32 {
    var total = 0.0;
    for (var token = thread; token < VOCAB_SIZE; token += THREADS) {
        let prob = compute_unnormalized_prob(token);
        total += select(0.0, select(prob, 1.0, measure == TOKEN_COUNT), prob >= threshold);
    }
    return reduce_sum(total, thread);
}

// Returns the largest threshold that keeps at least `min_total`, by binary search over its bits.
fn find_threshold(min_total: f32, measure: Measure, thread: u32) -> f32 {
    var bits = 0u;
    for (var bit = HIGHEST_PROB_BIT; bit != 0u; bit >>= 1u) {
        let total = measure_kept_tokens(bitcast<f32>(bits | bit), measure, thread);
        bits |= select(0u, bit, total >= min_total);
    }
    return bitcast<f32>(bits);
}

// Returns the smallest unnormalized probability that passes top-k, top-p and min-p.
fn compute_filter_threshold(sampling: RuntimeParams, thread: u32) -> f32 {
    let is_greedy = sampling.temperature == 0.0;
    var threshold = 0.0;
    if !is_greedy && sampling.top_k > 0u {
        threshold = find_threshold(f32(sampling.top_k), TOKEN_COUNT, thread);
    }
    if !is_greedy && sampling.top_p < 1.0 {
        let min_mass = sampling.top_p * measure_kept_tokens(threshold, PROBABILITY_MASS, thread);
        threshold = max(threshold, find_threshold(min_mass, PROBABILITY_MASS, thread));
    }
    return max(threshold, sampling.min_p);
}

// Returns an Exp(1) variate: -ln(1 - u) for u uniform in (0, 1).
fn compute_exponential_noise(random_bits: u32) -> f32 {
    let u = (f32(random_bits >> (32u - UNIFORM_BITS)) + 0.5) / f32(1u << UNIFORM_BITS);
    let series = u + u * u * (0.5 + u / 3.0);
    return select(-log(1.0 - u), series, u < MAX_SERIES_ARGUMENT);
}

// Returns `params` as a uniform value. It shares a writable buffer with `tokens`, and control flow
// around a barrier may not depend on writable storage. Every thread must call this, once.
fn load_uniform_params(thread: u32) -> RuntimeParams {
    if thread == 0u {
        uniform_params = params;
    }
    // Includes a barrier, which orders thread 0's store before the loads.
    return workgroupUniformLoad(&uniform_params);
}

// Every thread must call this, and each receives the token.
fn sample_token(sampling: RuntimeParams, sequence: u32, time_step: u32, thread: u32) -> u32 {
    logits_start = sequence * PADDED_VOCAB_SIZE;
    temperature = sampling.temperature;
    max_logit = LOWEST;
    for (var token = thread; token < PADDED_VOCAB_SIZE; token += THREADS) {
        let logit = get_logit(sequence, token) + bias[token];
        biased_logits[logits_start + token] = logit;
        max_logit = max(max_logit, select(LOWEST, logit, token < VOCAB_SIZE));
    }
    max_logit = reduce_max(max_logit, thread);
    let threshold = compute_filter_threshold(sampling, thread);

    // The sample is the argmax of probability / exponential noise. Each thread scans its tokens.
    let sequence_key = hash_index(sampling.seed, sampling.first_row + sequence);
    let key = hash_index(sequence_key, sampling.position + time_step);
    let is_greedy = sampling.temperature == 0.0;
    var best_ratio = 0.0;
    var best_token = 0u;
    for (var token = thread; token < VOCAB_SIZE; token += THREADS) {
        var ratio = f32(biased_logits[logits_start + token] == max_logit);
        if !is_greedy {
            let prob = compute_unnormalized_prob(token);
            let noise = compute_exponential_noise(hash_index(key, token));
            ratio = select(0.0, prob / noise, prob >= threshold);
        }
        if ratio > best_ratio {
            best_ratio = ratio;
            best_token = token;
        }
    }

    // Argmax across threads. A tie goes to the lowest token.
    let has_maximum = best_ratio == reduce_max(best_ratio, thread);
    let token = u32(-reduce_max(select(LOWEST, -f32(best_token), has_maximum), thread));
    if thread == 0u {
        tokens[sequence] = token;
        sampled_tokens[time_step * args.batch_size + sequence] = token;
    }
    return token;
}
