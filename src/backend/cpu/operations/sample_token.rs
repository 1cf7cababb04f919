//! Samples a token from logits. Mirrors the CUDA and WGSL samplers.

use crate::backend::cpu::context::Context;
use crate::backend::cpu::math::{self, Element, vectorized};
use crate::backend::cpu::tasks::{Scratch, ScratchSize};
use crate::ops::{RuntimeParams, SampleToken};
use crate::random;

/// An unnormalized probability is at most 1, so the top two bits of its float are clear.
const PROB_BITS: u32 = 30;
/// The random bits in a uniform number. With one more, adding a half would not be exact in f32.
const UNIFORM_BITS: u32 = 23;

/// Returns the random key with which sequence `row` samples at `step`.
pub fn derive_key(params: &RuntimeParams, row: usize, step: usize) -> u32 {
    let sequence_key = random::hash_index(params.seed, params.first_row.wrapping_add(row as u32));
    random::hash_index(sequence_key, params.position.wrapping_add(step as u32))
}

/// Samples one of the first `vocab` tokens. `probs` is working memory as long as `biased_logits`.
pub fn sample(
    biased_logits: &[f32],
    vocab: usize,
    params: &RuntimeParams,
    key: u32,
    probs: &mut [f32],
) -> u32 {
    probs.copy_from_slice(biased_logits);
    probs[vocab..].fill(f32::NEG_INFINITY);
    let max = vectorized!(math::max_by(probs, |logit| logit));
    if params.temperature == 0.0 {
        let best = probs[..vocab].iter().position(|logit| *logit == max);
        return best.unwrap_or(0) as u32;
    }
    let threshold = vectorized!({
        let inverse_temperature = 1.0 / params.temperature;
        for logit in probs.iter_mut() {
            *logit = math::exp((*logit - max) * inverse_temperature);
        }
        probs[vocab..].fill(0.0);
        compute_filter_threshold(probs, params)
    });
    sample_exponential_argmax(&probs[..vocab], threshold, key)
}

/// Returns the smallest unnormalized probability that passes top-k, then top-p, and min-p.
#[inline(always)]
fn compute_filter_threshold(probs: &[f32], params: &RuntimeParams) -> f32 {
    let mut threshold = 0.0;
    if params.top_k > 0 {
        threshold = find_threshold(probs, params.top_k as f32, |_| 1.0);
    }
    if params.top_p < 1.0 {
        let kept_mass = math::sum_by(probs, |probs| if probs >= threshold { probs } else { 0.0 });
        threshold = threshold.max(find_threshold(probs, params.top_p * kept_mass, |probs| {
            probs
        }));
    }
    threshold.max(params.min_p)
}

/// Returns the largest threshold at which the `measure` of the probabilities at or above it still
/// sums to `target`. Positive floats order as their bits do, so this is a radix search with no
/// sort.
#[inline(always)]
fn find_threshold(probs: &[f32], target: f32, measure: impl Fn(f32) -> f32) -> f32 {
    let mut bits = 0;
    for bit in (0..PROB_BITS).rev() {
        let candidate = f32::from_bits(bits | (1 << bit));
        let total = math::sum_by(probs, |probs| {
            if probs >= candidate {
                measure(probs)
            } else {
                0.0
            }
        });
        if total >= target {
            bits = candidate.to_bits();
        }
    }
    f32::from_bits(bits)
}

/// Returns the argmax of probability / Exp(1) noise among the tokens that reach `threshold`, which
/// is a sample from their distribution.
fn sample_exponential_argmax(probs: &[f32], threshold: f32, key: u32) -> u32 {
    let mut best_token = 0;
    let mut best_ratio = 0.0;
    for (token, &probs) in probs.iter().enumerate() {
        if probs < threshold {
            continue;
        }
        let bits = random::hash_index(key, token as u32) >> (u32::BITS - UNIFORM_BITS);
        let uniform = (bits as f32 + 0.5) / (1 << UNIFORM_BITS) as f32;
        // The noise is never less than `uniform`, which avoids most logarithms.
        if probs > best_ratio * uniform {
            let noise = -(-uniform).ln_1p();
            let ratio = probs / noise;
            if ratio > best_ratio {
                best_token = token as u32;
                best_ratio = ratio;
            }
        }
    }
    best_token
}

pub fn get_scratch_size(op: &SampleToken) -> ScratchSize {
    ScratchSize {
        shared: op.logits.cols,
        per_thread: 0,
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn run<E: Element>(context: Context, op: &SampleToken, scratch: Scratch) {
    let arena = context.arena;
    let rows = op.logits.rows;
    let logits = arena.get_matrix::<E>(op.logits); // [row][token]
    let biased_logits = arena.rows::<f32>(op.biased_logits, op.logits.cols); // [row][token]
    let scratch = get_scratch_size(op).truncate(scratch);
    let probs = bytemuck::cast_slice_mut(scratch.shared); // [token]

    // SAFETY: one thread does all of it, and borrows each view that it writes once at a time.
    unsafe {
        let params = arena.read_params(op.params);
        let bias = arena.slice::<f32>(op.bias); // [token]
        let tokens = arena.slice_mut::<u32>(op.tokens); // [row]
        let sampled_tokens = arena.slice_mut::<u32>(op.sampled_tokens); // [step][row]
        for row in 0..rows {
            let biased_logits = biased_logits.row_mut(row);
            math::add_bias(logits.row(row), bias, biased_logits);
            let key = derive_key(&params, row, op.step);
            tokens[row] = sample(biased_logits, op.vocab, &params, key, probs);
            sampled_tokens[op.step * rows + row] = tokens[row];
        }
    }
}
