//! The fixed sets of text that weights are scored on, and the unigram baseline that they must beat
//! to be saved.

use crate::data::{Corpus, Segment, Split, split_into_segments};

/// This many training characters are enough to tell a model from noise.
const TRAINING_SAMPLE_CHARS: usize = 2048;
const TRAINING_SEGMENT_LEN: usize = 64;
/// The size of the validation subset. Scoring it takes at most two default steps.
const SUBSET_CHARS: usize = 4096;
/// A smaller validation set is too noisy to reject a model that has learned its training text.
pub const MIN_RELIABLE_CHARS: usize = 1000;

pub struct EvalSet {
    pub segments: Vec<Segment>,
    pub scored_chars: usize,
    /// The loss of predicting each character by its frequency in the training text.
    pub baseline_loss: f64,
}

impl EvalSet {
    pub fn beats_baseline(&self, loss: f64) -> bool {
        // A text of one repeated character has a baseline of zero, which can only be equalled.
        loss < self.baseline_loss || (self.baseline_loss == 0.0 && loss.is_finite())
    }
}

pub struct EvalSets {
    /// What a full validation scores, if any text is held out.
    pub validation: Option<EvalSet>,
    /// A subset of a large `validation`, for runs too short to score all of it five times. Its
    /// losses do not compare with those of the full set.
    pub validation_subset: Option<EvalSet>,
    /// A contiguous held-out section, which only the final model is scored on.
    pub section: Option<EvalSet>,
    /// An even sample of the training text, for weights that have not been validated.
    pub training_sample: EvalSet,
}

impl EvalSets {
    pub fn new(corpus: &Corpus, split: &Split, frequencies: &[f64]) -> Self {
        let token_losses: Vec<f64> = frequencies
            .iter()
            .map(|frequency| -frequency.ln())
            .collect();
        let build_set = |segments: Vec<Segment>| {
            let inputs = segments.iter().flat_map(|part| part.scored..part.end);
            let scored_chars = inputs.clone().count();
            let losses = inputs.map(|index| token_losses[corpus.token(index + 1) as usize]);
            EvalSet {
                baseline_loss: losses.sum::<f64>() / scored_chars as f64,
                scored_chars,
                segments,
            }
        };
        let build_optional =
            |segments: Vec<Segment>| (!segments.is_empty()).then(|| build_set(segments));
        let training_segments = (split.train.iter())
            .flat_map(|range| split_into_segments(range.clone(), TRAINING_SEGMENT_LEN, 0))
            .step_by(split.train_chars().div_ceil(TRAINING_SAMPLE_CHARS));
        Self {
            validation: build_optional(split.sample_validation()),
            validation_subset: (split.validation_chars() > SUBSET_CHARS)
                .then(|| build_set(split.sample_validation_subset(SUBSET_CHARS))),
            section: build_optional(split.sample_section()),
            training_sample: build_set(training_segments.collect()),
        }
    }
}

/// Returns whether `loss` is so far above a uniform prediction's that the weights have diverged.
pub fn is_diverged(loss: f64, vocab_size: usize) -> bool {
    /// Early steps at a high learning rate recover from this multiple of the uniform loss.
    const MAX_UNIFORM_LOSS_RATIO: f64 = 2.0;
    /// This keeps the limit away from zero for a tiny vocabulary.
    const MARGIN: f64 = 5.0;
    loss.is_nan() || loss >= MAX_UNIFORM_LOSS_RATIO * (vocab_size as f64).ln() + MARGIN
}
