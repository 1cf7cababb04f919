//! The finished hypotheses of one round, from which its samples are taken.

use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64;

use super::hypothesis::{FinishedHypothesis, TokenTree, sum_log_weights};
use super::resampling::{Candidate, Rng};
use crate::eval::novelty::KnownItems;
use crate::generate::request::DecodeRequest;

/// The pool yields one sample per this effective sample size. Long hypotheses share their
/// prefixes, so it needs at least one unit of effective size per `TOKENS_PER_EFFECTIVE_SAMPLE`.
const EFFECTIVE_SIZE_PER_SAMPLE: f64 = 4.0;
const TOKENS_PER_EFFECTIVE_SAMPLE: f64 = 4.0;

#[derive(Default)]
pub struct HypothesisPool {
    pub hypotheses: Vec<FinishedHypothesis>,
}

impl HypothesisPool {
    pub fn get_log_weight(&self) -> f64 {
        sum_log_weights(self.hypotheses.iter().map(|hypothesis| hypothesis.score))
    }

    /// Keeps the `count` highest weights in descending order, without repeated or known texts.
    pub fn keep_top_k(
        &mut self,
        count: usize,
        known_items: Option<&KnownItems>,
        request: &DecodeRequest,
        tree: &TokenTree,
    ) {
        (self.hypotheses).sort_by(|a, b| b.score.log_weight.total_cmp(&a.score.log_weight));
        let mut kept_keys = HashSet::new();
        self.hypotheses.retain_mut(|hypothesis| {
            if kept_keys.len() == count {
                return false;
            }
            let key = hypothesis.get_key(tree, |text_tokens| match known_items {
                Some(_) => request.compute_fingerprint(text_tokens),
                None => xxh3_64(bytemuck::cast_slice(text_tokens)),
            });
            !known_items.is_some_and(|items| items.contains(key)) && kept_keys.insert(key)
        });
    }

    /// Reduces the pool to `count` hypotheses by priority sampling, once it has twice as many.
    pub fn subsample(&mut self, count: usize, rng: &mut Rng) {
        if self.hypotheses.len() < 2 * count {
            return;
        }
        let candidates = self.hypotheses.iter().map(|hypothesis| Candidate {
            log_weight: hypothesis.score.log_weight,
            group: 0,
        });
        let selections = rng.priority_sample(&Vec::from_iter(candidates), count);
        let selected = selections.into_iter().map(|selection| {
            let mut hypothesis = self.hypotheses[selection.index];
            hypothesis.score.add_correction(selection.log_correction);
            hypothesis
        });
        self.hypotheses = selected.collect();
    }

    fn compute_probabilities(&self) -> Vec<f64> {
        let log_total = self.get_log_weight();
        let scores = self.hypotheses.iter().map(|hypothesis| hypothesis.score);
        Vec::from_iter(scores.map(|score| (score.log_weight - log_total).exp()))
    }

    /// Returns the number of independent samples that would have the same variance. A hypothesis
    /// without a correction has its exact weight, and adds no variance.
    pub fn compute_effective_size(&self) -> f64 {
        if self.hypotheses.is_empty() {
            return 0.0;
        }
        let mut variance = 0.0;
        for (hypothesis, probability) in self.hypotheses.iter().zip(self.compute_probabilities()) {
            let inclusion_probability = (-hypothesis.score.log_correction).exp();
            variance += probability * probability * (1.0 - inclusion_probability);
        }
        1.0 / variance
    }

    /// Returns the indices of as many nearly independent samples as the pool has: 1 to `max_count`.
    pub fn sample_indices(&self, max_count: usize, rng: &mut Rng) -> Vec<usize> {
        let probabilities = self.compute_probabilities();
        let lens = self.hypotheses.iter().map(|it| it.token_count as f64);
        let mean_len: f64 = lens.zip(&probabilities).map(|(len, p)| len * p).sum();
        let size_per_sample = EFFECTIVE_SIZE_PER_SAMPLE.max(mean_len / TOKENS_PER_EFFECTIVE_SAMPLE);
        let count = (self.compute_effective_size() / size_per_sample) as usize;
        rng.systematic_resample(&probabilities, count.clamp(1, max_count))
    }
}
