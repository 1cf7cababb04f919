//! Checks how a token is sampled from logits. The model is zero except for the head's bias and any
//! n-grams, so every time step has exactly the same logits in any number format.

use super::sampling_loop::{SamplingLoop, UNFUSED};
use crate::backend::Backend;
use crate::conformance::comparison::open_reference_backend;
use crate::conformance::random_model::RandomModel;
use crate::error::Result;
use crate::model::{Shape, TensorRole, Weights, softmax};
use crate::ops::RuntimeParams;

/// The standard deviations by which a token's count may differ from its expectation. Chance exceeds
/// this about once in 150,000 counts.
pub const FREQUENCY_TOLERANCE: f64 = 4.5;
/// The sequences whose tokens are compared with the CPU's. Among many more, two tokens would come so
/// close to a tie that the rounding of a device's logarithm decides it.
const MAX_COMPARED_SEQUENCES: usize = 8;
/// The difference between the logits of two tokens of consecutive rank.
const LOGIT_GAP: f32 = 0.4;

/// Enables every filter, with no threshold close to a token's probability.
const ALL_FILTERS: RuntimeParams = RuntimeParams {
    seed: 3,
    temperature: 2.0,
    top_k: 9,
    top_p: 0.9,
    min_p: 0.1,
    ..RuntimeParams::UNFILTERED
};

const FILTER_CASES: [RuntimeParams; 5] = [
    RuntimeParams::UNFILTERED,
    RuntimeParams {
        temperature: 0.0,
        ..RuntimeParams::UNFILTERED
    },
    RuntimeParams {
        temperature: 2.0,
        top_k: 4,
        ..RuntimeParams::UNFILTERED
    },
    RuntimeParams {
        top_k: 5,
        top_p: 0.7,
        ..RuntimeParams::UNFILTERED
    },
    RuntimeParams {
        temperature: 0.7,
        min_p: 0.2,
        ..RuntimeParams::UNFILTERED
    },
];

fn create_constant_logit_weights(model: RandomModel) -> Weights {
    let shape = model.shape;
    let mut weights = Weights::from_fn(shape, |role| vec![0.0; shape.len(role)]);
    for (token, logit) in weights[TensorRole::HeadBias].iter_mut().enumerate() {
        // The stride spreads the likely tokens over the vocabulary.
        let rank = (token * 7 + 3) % shape.vocab;
        *logit = -LOGIT_GAP * rank as f32;
    }
    weights.ngrams = model.create_ngram_table();
    weights
}

/// Returns the share of tokens that differ from those that the CPU samples with the same seed.
pub fn compute_mismatch_rate(backend: &mut dyn Backend, sampling: SamplingLoop) -> Result<f64> {
    let sample_tokens = |backend: &mut dyn Backend, sampling: SamplingLoop| {
        let mut programs =
            sampling.load(backend, &create_constant_logit_weights(sampling.model))?;
        programs.sample_tokens(backend, &vec![0; sampling.batch_size], ALL_FILTERS)
    };
    // The layers do not affect the logits, so the CPU's model is as small as possible.
    let shape = Shape {
        layers: 1,
        hidden: 1,
        embed: 1,
        ..sampling.model.shape
    };
    let on_cpu = SamplingLoop {
        model: RandomModel {
            shape,
            has_ngrams: false,
        },
        batch_size: sampling.batch_size.min(MAX_COMPARED_SEQUENCES),
        seq_len: sampling.seq_len,
        kernels: UNFUSED,
    };
    let actual = sample_tokens(backend, sampling)?; // [seq_len][batch_size]
    let expected = sample_tokens(&mut *open_reference_backend()?, on_cpu)?;

    let time_steps = actual
        .chunks(sampling.batch_size)
        .zip(expected.chunks(on_cpu.batch_size));
    let pairs = time_steps.flat_map(|(actual, expected)| actual.iter().zip(expected));
    let mismatch_count = pairs
        .filter(|(actual, expected)| actual != expected)
        .count();
    Ok(mismatch_count as f64 / expected.len() as f64)
}

/// Samples at least `token_count` tokens for each of `FILTER_CASES`. Returns the largest deviation of
/// any token's count, in standard deviations, or infinity if a filtered token is sampled.
pub fn compute_frequency_error(
    backend: &mut dyn Backend,
    sampling: SamplingLoop,
    token_count: usize,
) -> Result<f64> {
    let weights = create_constant_logit_weights(sampling.model);
    let mut programs = sampling.load(backend, &weights)?;
    let first_tokens = vec![0; sampling.batch_size];
    let tokens_per_run = sampling.seq_len * sampling.batch_size;
    let run_count = token_count.div_ceil(tokens_per_run);

    let mut max_error: f64 = 0.0;
    for mut params in FILTER_CASES {
        let probabilities = compute_filtered_probabilities(&weights[TensorRole::HeadBias], &params);
        let mut counts = vec![0.0; probabilities.len()];
        for run in 0..run_count {
            params.position = (run * sampling.seq_len) as u32;
            for token in programs.sample_tokens(backend, &first_tokens, params)? {
                let token = token as usize;
                if token >= counts.len() || probabilities[token] == 0.0 {
                    return Ok(f64::INFINITY);
                }
                counts[token] += 1.0;
            }
        }
        for (count, probability) in counts.into_iter().zip(probabilities) {
            let expected = f64::from(probability) * (run_count * tokens_per_run) as f64;
            // Adding one keeps a single sample of a rare token from counting as many deviations.
            let standard_deviation = (expected + 1.0).sqrt();
            max_error = max_error.max((count - expected).abs() / standard_deviation);
        }
    }
    Ok(max_error)
}

/// Applies the temperature and filters of `params` by sorting, which no kernel does.
fn compute_filtered_probabilities(logits: &[f32], params: &RuntimeParams) -> Vec<f32> {
    let mut kept: Vec<usize> = (0..logits.len()).collect();
    kept.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    let mut probabilities = vec![0.0; logits.len()];
    let argmax = kept[0];
    if params.temperature == 0.0 {
        probabilities[argmax] = 1.0;
        return probabilities;
    }

    let unfiltered = softmax(&Vec::from_iter(
        logits.iter().map(|logit| logit / params.temperature),
    ));
    let sum_mass = |tokens: &[usize]| tokens.iter().map(|token| unfiltered[*token]).sum::<f32>();
    if params.top_k > 0 {
        kept.truncate(params.top_k as usize);
    }
    if params.top_p < 1.0 {
        let min_mass = params.top_p * sum_mass(&kept);
        let nucleus_len = (1..kept.len()).find(|count| sum_mass(&kept[..*count]) >= min_mass);
        kept.truncate(nucleus_len.unwrap_or(kept.len()));
    }
    kept.retain(|token| unfiltered[*token] >= params.min_p * unfiltered[argmax]);

    let kept_mass = sum_mass(&kept);
    for token in kept {
        probabilities[token] = unfiltered[token] / kept_mass;
    }
    probabilities
}
