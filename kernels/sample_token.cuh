// Samples a token from logits, with a warp or a block. Mirrors the CPU and WGSL samplers.
#pragma once
#include "common.cuh"

// An unnormalized probability is at most 1.0, so only this many low bits of its float can be set.
constexpr int PROB_BITS = 30;

// Maps the top 23 bits of `word` to the open interval (0, 1).
DEVICE float to_open_unit_interval(u32 word) {
    return ((word >> 9) + 0.5f) / (1 << 23);
}

DEVICE u32 derive_sampling_key(const RuntimeParams& params, u32 row, u32 step) {
    u32 sequence_key = hash_index(params.seed, params.first_row + row);
    return hash_index(sequence_key, params.position + step);
}

// Returns an Exp(1) variate for `token`. It does not depend on the logits, so it can be
// precomputed.
DEVICE float exponential_noise(u32 key, int token) {
    return -log1pf(-to_open_unit_interval(hash_index(key, token)));
}

enum class Measure {
    COUNT,
    PROB_MASS
};

// Returns a token below `vocab`, whatever the logits hold. Thread i reads only logits i, i +
// GROUP_SIZE and so on. `noise` returns a token's `exponential_noise`; `warp_partials` is for
// `reduce`.
template <int GROUP_SIZE, typename Noise>
DEVICE u32 sample_token(const float* logits, int vocab, const RuntimeParams& params, Noise noise,
                        float* warp_partials) {
    auto reduce_tokens = [&](float accumulator, auto combine, auto term) {
        UNROLL_BY(1)
        for (int token = threadIdx.x; token < vocab; token += GROUP_SIZE) {
            accumulator = combine(accumulator, term(token));
        }
        return reduce<GROUP_SIZE>(accumulator, combine, warp_partials);
    };

    // Probabilities are unnormalized: the likeliest token has 1.
    const float max = reduce_tokens(LOWEST, Max(), [&](int token) { return logits[token]; });
    const float inverse_temperature = 1 / params.temperature;
    auto unnormalized_prob = [&](int token) {
        return __expf((logits[token] - max) * inverse_temperature);
    };

    // A token's contribution to the count, or the probability mass, at or above `threshold`.
    auto contribution = [](float prob, float threshold, Measure measure) {
        return prob < threshold ? 0 : measure == Measure::COUNT ? 1 : prob;
    };
    // Returns the largest threshold whose count or mass still reaches `target`. Positive floats
    // order as their bits do, so this is a radix search with no sort. A warp tests all values of a
    // digit at once, since its reductions overlap; a block's reductions have barriers and do not.
    auto find_threshold = [&](float target, Measure measure) {
        constexpr int DIGIT_BITS = GROUP_SIZE == WARP_SIZE ? 3 : 1;
        constexpr u32 DIGITS = 1 << DIGIT_BITS;
        u32 bits = 0;
        UNROLL_BY(1)
        for (int shift = PROB_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
            float totals[DIGITS] = {};
            UNROLL_BY(1)
            for (int token = threadIdx.x; token < vocab; token += GROUP_SIZE) {
                float prob = unnormalized_prob(token);
                UNROLL
                for (u32 digit = 1; digit < DIGITS; digit++) {
                    totals[digit] +=
                        contribution(prob, __uint_as_float(bits | digit << shift), measure);
                }
            }
            u32 largest = 0;
            UNROLL
            for (u32 digit = 1; digit < DIGITS; digit++) {
                if (reduce<GROUP_SIZE>(totals[digit], Sum(), warp_partials) >= target)
                    largest = digit;
            }
            bits |= largest << shift;
        }
        return __uint_as_float(bits);
    };

    // Top-k, top-p and min-p each reduce to a threshold on the unnormalized probability.
    const bool greedy = params.temperature == 0;
    float threshold = 0;
    if (!greedy && params.top_k) {
        threshold = find_threshold(params.top_k, Measure::COUNT);
    }
    if (!greedy && params.top_p < 1) {
        auto kept_prob = [&](int token) {
            return contribution(unnormalized_prob(token), threshold, Measure::PROB_MASS);
        };
        float target = params.top_p * reduce_tokens(0, Sum(), kept_prob);
        threshold = fmaxf(threshold, find_threshold(target, Measure::PROB_MASS));
    }
    threshold = fmaxf(threshold, params.min_p);

    // The argmax of probability / Exp(1) noise is a sample from the distribution.
    float best_ratio = 0;
    int best_token = 0;
    UNROLL_BY(1)
    for (int token = threadIdx.x; token < vocab; token += GROUP_SIZE) {
        float ratio = 0;
        if (greedy) {
            ratio = logits[token] == max;
        } else if (!(unnormalized_prob(token) < threshold)) {
            ratio = unnormalized_prob(token) / noise(token);
        }
        if (ratio > best_ratio) {
            best_ratio = ratio;
            best_token = token;
        }
    }
    // A tie goes to the lowest token.
    bool is_best = best_ratio == reduce<GROUP_SIZE>(best_ratio, Max(), warp_partials);
    return u32(-reduce<GROUP_SIZE>(is_best ? -float(best_token) : LOWEST, Max(), warp_partials));
}
