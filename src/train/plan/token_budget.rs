//! The default token budget and model shape. The constants are fitted to measured losses.

use super::dataset_stats::DatasetStats;
use crate::model::Shape;
use crate::ops::Cell;
use crate::train::options::{Length, Preset};

/// The dataset size at which [`TokenBudgetRule::reference_tokens`] applies.
const REFERENCE_CHARS: f64 = 1e6;
/// If each character occurs rarely, more epochs only memorize the text. The epoch limit is
/// this factor times the square root of the training characters per distinct character.
const EPOCHS_PER_SQRT_OCCURRENCES: f64 = 0.8;
const MIN_EPOCH_LIMIT: f64 = 2.0;
/// The multiplier on the token budget of a fine-tune without domain shift.
const FINE_TUNE_TOKEN_FACTOR: f64 = 0.3;

/// The cost of a token besides its matmuls, in multiply-accumulates.
const OVERHEAD_MACS_PER_TOKEN: f64 = 40_000.0;
/// A fixed compute budget gives the lowest loss at about this many tokens per parameter.
const TOKENS_PER_PARAMETER: f64 = 12.0;
/// The hidden sizes that a time limit chooses from. Each fills the kernels' tiles.
const HIDDEN_SIZES: [usize; 11] = [128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 1024];
/// A dataset of this size does not overfit at any of [`HIDDEN_SIZES`].
const LARGE_DATASET_CHARS: usize = 10_000_000;

/// A preset trains on `reference_tokens * (train_chars / REFERENCE_CHARS) ^ exponent` tokens.
struct TokenBudgetRule {
    reference_tokens: f64,
    exponent: f64,
}

/// Converts a run's length, in epochs, steps or time, into tokens.
#[derive(Clone, Copy)]
pub struct TokenBudget {
    /// The tokens that a run trains on if it is given no length.
    pub default_tokens: f64,
    train_chars: f64,
    throughput: f64,
}

impl TokenBudget {
    pub fn new(stats: &DatasetStats, preset: Preset, throughput: f64) -> Self {
        let train_chars = stats.train_chars as f64;
        let rule = |reference_tokens, exponent| TokenBudgetRule {
            reference_tokens,
            exponent,
        };
        let rule = match (preset, stats.relies_on_ngrams()) {
            (Preset::Quick, false) => rule(3e6, 0.35),
            (Preset::Best, false) => rule(1e7, 0.35),
            // The table must see each n-gram, so a long text gets nearly a whole epoch.
            (Preset::Quick, true) if train_chars > REFERENCE_CHARS => rule(1e6, 0.85),
            // A short text fills less of the table, which leaves more for the recurrent layer.
            (Preset::Quick, true) => rule(1e6, -0.4),
            (Preset::Best, true) => rule(7e6, 0.6),
        };
        let (max_tokens, max_epochs) = match preset {
            Preset::Quick => (8e6, 12.0),
            Preset::Best => (4e7, 20.0),
        };
        let mean_occurrences = train_chars / stats.alphabet_size as f64;
        let epoch_limit = EPOCHS_PER_SQRT_OCCURRENCES * mean_occurrences.sqrt();
        let tokens = (rule.reference_tokens * (train_chars / REFERENCE_CHARS).powf(rule.exponent))
            .min(max_tokens)
            .min(epoch_limit.clamp(MIN_EPOCH_LIMIT, max_epochs) * train_chars);
        let fine_tune_factor =
            (stats.get_domain_shift()).interpolate_factor(FINE_TUNE_TOKEN_FACTOR);
        Self {
            default_tokens: fine_tune_factor * tokens,
            train_chars,
            throughput,
        }
    }

    pub fn get_default_length(self) -> Length {
        Length::Epochs(self.default_tokens / self.train_chars)
    }

    /// Returns the tokens in `length`, or the default budget without one.
    pub fn count_tokens(self, length: Option<Length>, shape: Shape, tokens_per_step: usize) -> f64 {
        match length {
            None => self.default_tokens,
            Some(Length::Epochs(epochs)) => epochs * self.train_chars,
            Some(Length::Steps(steps)) => steps as f64 * tokens_per_step as f64,
            Some(Length::Time(limit)) => {
                limit.as_secs_f64() * self.throughput / count_macs_per_token(shape)
            }
        }
    }
}

pub fn choose_default_shape(stats: &DatasetStats, preset: Preset) -> Shape {
    let hidden = match (preset, stats.relies_on_ngrams(), stats.train_chars) {
        (Preset::Quick, false, ..30_000) => 128,
        (Preset::Quick, false, ..2_000_000) => 160,
        (Preset::Quick, false, ..10_000_000) => 176,
        (Preset::Quick, false, _) => 256,
        (Preset::Quick, true, _) => 128,
        (Preset::Best, _, ..100_000) => 192,
        (Preset::Best, _, ..3_000_000) => 320,
        (Preset::Best, _, _) => 512,
    };
    build_shape(stats, hidden)
}

/// Returns the widest shape that gets [`TOKENS_PER_PARAMETER`] within `total_macs`.
pub fn choose_shape_for_compute(stats: &DatasetStats, total_macs: f64) -> Shape {
    let max_hidden = match stats.train_chars {
        LARGE_DATASET_CHARS.. => usize::MAX,
        _ => choose_default_shape(stats, Preset::Best).hidden,
    };
    let shapes = HIDDEN_SIZES.map(|hidden| build_shape(stats, hidden));
    let is_affordable = |shape: &Shape| {
        let required_macs = TOKENS_PER_PARAMETER * count_macs_per_token(*shape).powi(2);
        shape.hidden <= max_hidden && required_macs <= total_macs
    };
    shapes.into_iter().rfind(is_affordable).unwrap_or(shapes[0])
}

fn build_shape(stats: &DatasetStats, hidden: usize) -> Shape {
    let (layers, embed) = match (stats.relies_on_ngrams(), hidden) {
        (false, _) => (2, 64),
        // For a given file size, more n-gram rows are better than wider ones.
        (true, ..=192) => (1, 32),
        (true, _) => (1, 64),
    };
    Shape {
        cell: Cell::Lstm,
        layers,
        hidden,
        embed,
        vocab: stats.alphabet_size,
    }
}

/// Returns the multiply-accumulates of one token's forward pass, plus a fixed overhead.
pub fn count_macs_per_token(shape: Shape) -> f64 {
    let embedding_parameters = shape.vocab * shape.embed;
    (shape.parameters() - embedding_parameters) as f64 + OVERHEAD_MACS_PER_TOKEN
}
