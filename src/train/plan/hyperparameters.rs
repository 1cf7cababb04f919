//! The default batch size, learning rate and regularization. The constants are fitted to measured
//! losses.

use super::dataset_stats::DomainShift;
use crate::formats::safetensors::ResumeDims;
use crate::model::Shape;
use crate::optim::{Optimizer, OptimizerConfig};
use crate::train::options::TrainOptions;

pub const DEFAULT_CLIP: f32 = 1.0;
/// An n-gram model that trains on fewer than [`SHORT_RUN_TOKENS`] gains nothing from longer
/// sequences, and shorter ones give the threads a larger batch to share.
const SHORT_SEQ_LEN: usize = 32;
const SHORT_RUN_TOKENS: f64 = 2e6;

// The run on which the batch size and the learning rate were tuned. Other runs scale from it.
pub const REFERENCE_BATCH_SIZE: usize = 32;
pub const REFERENCE_SEQ_LEN: usize = 64;
const REFERENCE_TOKENS: f64 = 2.5e6;
const REFERENCE_STEPS: f64 = 1000.0;
const REFERENCE_HIDDEN: f64 = 176.0;
const REFERENCE_LR: f64 = 0.05;

/// The values that are constant within a warm-restart cycle.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Hyperparameters {
    pub shape: Shape,
    pub seq_len: usize,
    pub batch_size: usize,
    pub dropout: f32,
    #[serde(rename = "rule")]
    pub optimizer_config: OptimizerConfig,
    /// Whether the cycle keeps an average of its late weights as a candidate for the model.
    #[serde(default, rename = "averages")]
    pub averages_weights: bool,
    /// The rows of the n-gram table, or zero without one.
    #[serde(default, rename = "ngrams")]
    pub ngram_rows: usize,
}

pub fn choose_seq_len(has_ngrams: bool, tokens: f64) -> usize {
    if has_ngrams && tokens < SHORT_RUN_TOKENS {
        SHORT_SEQ_LEN
    } else {
        REFERENCE_SEQ_LEN
    }
}

/// Returns a batch size that grows with the square root of the token budget `tokens`.
pub fn choose_batch_size(
    has_ngrams: bool,
    seq_len: usize,
    tokens: f64,
    saturating_batch_size: usize,
) -> usize {
    /// The kernels are fastest on multiples of this.
    const TILE_SIZE: f64 = 16.0;
    const MIN_BATCH_SIZE: f64 = 8.0;
    const MAX_AUTO_BATCH_SIZE: usize = 1024;

    let scaled = REFERENCE_BATCH_SIZE as f64 * (tokens / REFERENCE_TOKENS).sqrt();
    let mut batch_size = if scaled < MIN_BATCH_SIZE.midpoint(TILE_SIZE) {
        MIN_BATCH_SIZE as usize
    } else {
        ((scaled / TILE_SIZE).round() * TILE_SIZE) as usize
    };
    if has_ngrams && seq_len == SHORT_SEQ_LEN {
        batch_size = batch_size.saturating_mul(REFERENCE_SEQ_LEN / SHORT_SEQ_LEN);
    }
    // Doubling the batch of a mostly idle device costs an n-gram model nothing, but a plain model
    // about 0.01 nats.
    if has_ngrams && batch_size <= saturating_batch_size / 4 {
        batch_size *= 2;
    }
    batch_size.min(MAX_AUTO_BATCH_SIZE)
}

/// Returns the ratio of an optimizer's best learning rate to Muon's.
pub fn get_lr_ratio(optimizer: Optimizer) -> f64 {
    match optimizer {
        Optimizer::Muon => 1.0,
        Optimizer::AdamW => 0.25,
    }
}

impl Hyperparameters {
    pub fn tokens_per_step(&self) -> usize {
        self.batch_size * self.seq_len
    }

    pub fn get_resume_dims(&self) -> ResumeDims {
        ResumeDims {
            shape: self.shape,
            batch_size: self.batch_size,
            ngram_rows: self.ngram_rows,
        }
    }

    /// Sets the learning rate and the regularization for a run of `tokens` in all.
    pub fn set_defaults(&mut self, train_chars: usize, tokens: f64, shift: DomainShift) {
        /// A shorter run is tuned as one of this length, which bounds its learning rate.
        const MIN_TUNED_STEPS: f64 = 300.0;
        /// Each epoch multiplies the weights by `exp(-DECAY_PER_EPOCH)`. A run too short for
        /// that to reach `exp(-1)` decays faster.
        const DECAY_PER_EPOCH: f64 = 0.8;
        const MAX_DECAY_PER_STEP: f64 = 0.04;
        /// A larger weight decay keeps the weights too small.
        const MAX_WEIGHT_DECAY: f64 = 0.35;
        /// In fewer epochs a model memorizes too little for averaging to lower its loss.
        const MIN_AVERAGING_EPOCHS: f64 = 2.0;
        // The multipliers for a fine-tune without domain shift.
        const FINE_TUNE_LR_FACTOR: f64 = 0.125;
        const FINE_TUNE_DECAY_FACTOR: f64 = 0.5;
        const FINE_TUNE_EPOCH_FACTOR: f64 = 4.0;

        let tokens_per_step = self.tokens_per_step() as f64;
        let steps = (tokens / tokens_per_step).max(MIN_TUNED_STEPS);
        let epochs = tokens / train_chars as f64;
        // This is the learning rate times the weight decay.
        let decay_per_step = (DECAY_PER_EPOCH * tokens_per_step / train_chars as f64)
            .clamp(1.0 / steps, MAX_DECAY_PER_STEP);
        let lr = self.compute_lr(steps, decay_per_step, shift);
        let weight_decay = (decay_per_step / lr).min(MAX_WEIGHT_DECAY);

        self.optimizer_config.lr =
            round_to_two_digits(shift.interpolate_factor(FINE_TUNE_LR_FACTOR) * lr);
        self.optimizer_config.weight_decay =
            round_to_two_digits(shift.interpolate_factor(FINE_TUNE_DECAY_FACTOR) * weight_decay);
        self.dropout =
            self.compute_dropout(shift.interpolate_factor(FINE_TUNE_EPOCH_FACTOR) * epochs);
        self.averages_weights = epochs >= MIN_AVERAGING_EPOCHS;
    }

    fn compute_lr(&self, steps: f64, decay_per_step: f64, shift: DomainShift) -> f64 {
        /// Larger batches tolerate a higher learning rate, up to a limit.
        const BATCH_EXPONENT: f64 = 0.25;
        const MAX_BATCH_FACTOR: f64 = 1.5;
        /// Longer runs and wider layers need a lower learning rate.
        const SIZE_EXPONENT: f64 = 0.3;
        /// Narrower layers than this tolerate no higher learning rate.
        const MIN_TUNED_HIDDEN: usize = 128;
        /// A short text needs a high `decay_per_step`. The learning rate rises, by at most
        /// `MAX_DECAY_FACTOR`, until `weight_decay / lr` is at most this.
        const WEIGHT_DECAY_TO_LR: f64 = 3.0;
        const MAX_DECAY_FACTOR: f64 = 2.0;
        /// The n-gram rows were fitted to earlier layer weights, so the layers should move less.
        const NGRAM_FACTOR: f64 = 0.5;

        let batch_ratio =
            self.tokens_per_step() as f64 / (REFERENCE_BATCH_SIZE * REFERENCE_SEQ_LEN) as f64;
        let batch_factor = batch_ratio.powf(BATCH_EXPONENT).min(MAX_BATCH_FACTOR);
        let hidden = self.shape.hidden.max(MIN_TUNED_HIDDEN) as f64;
        let size_factor = (REFERENCE_STEPS / steps * REFERENCE_HIDDEN / hidden).powf(SIZE_EXPONENT);
        // A fine-tune's learning rate is already low.
        let trains_table_from_scratch = self.ngram_rows > 0 && shift == DomainShift::MAX;
        let ngram_factor = if trains_table_from_scratch {
            NGRAM_FACTOR
        } else {
            1.0
        };
        let scaled_lr = REFERENCE_LR * batch_factor * size_factor * ngram_factor;
        let lr = (decay_per_step / WEIGHT_DECAY_TO_LR).sqrt();
        lr.clamp(scaled_lr, MAX_DECAY_FACTOR * scaled_lr)
            * get_lr_ratio(self.optimizer_config.optimizer)
    }

    /// Returns a dropout probability that grows with the logarithm of `epochs`.
    fn compute_dropout(&self, epochs: f64) -> f32 {
        const DROPOUT_FREE_EPOCHS: f64 = 4.0;
        /// Resetting the n-gram table already limits memorization.
        const NGRAM_DROPOUT_FREE_EPOCHS: f64 = 8.0;
        const DROPOUT_PER_LOG_EPOCH: f64 = 0.08;
        const MAX_DROPOUT: f64 = 0.3;
        /// Rare characters are memorized first: at this vocabulary size each epoch counts twice.
        const DOUBLING_VOCAB_SIZE: f64 = 2000.0;

        let weighted_epochs = epochs * (1.0 + self.shape.vocab as f64 / DOUBLING_VOCAB_SIZE);
        let free_epochs = match self.ngram_rows {
            0 => DROPOUT_FREE_EPOCHS,
            _ => NGRAM_DROPOUT_FREE_EPOCHS,
        };
        let dropout = DROPOUT_PER_LOG_EPOCH * (weighted_epochs / free_epochs).ln();
        // Rounded so that the printed value is the one in use.
        (dropout.clamp(0.0, MAX_DROPOUT) as f32 * 100.0).round() / 100.0
    }
}

/// Rounds to two significant digits, so that the printed value is the one in use.
fn round_to_two_digits(value: f64) -> f32 {
    format!("{value:.1e}").parse().unwrap_or(value as f32)
}

/// The values that the user set, which replace the defaults in every cycle.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct HyperparameterOverrides {
    lr: Option<f32>,
    dropout: Option<f32>,
    weight_decay: Option<f32>,
}

impl HyperparameterOverrides {
    pub fn from_options(options: &TrainOptions) -> Self {
        Self {
            lr: options.lr,
            dropout: options.dropout,
            weight_decay: options.weight_decay,
        }
    }

    pub fn from_hyperparameters(values: &Hyperparameters) -> Self {
        Self {
            lr: Some(values.optimizer_config.lr),
            dropout: Some(values.dropout),
            weight_decay: Some(values.optimizer_config.weight_decay),
        }
    }

    pub fn or(self, fallback: Self) -> Self {
        Self {
            lr: self.lr.or(fallback.lr),
            dropout: self.dropout.or(fallback.dropout),
            weight_decay: self.weight_decay.or(fallback.weight_decay),
        }
    }

    pub fn apply_to(self, mut values: Hyperparameters) -> Hyperparameters {
        let config = &mut values.optimizer_config;
        config.lr = self.lr.unwrap_or(config.lr);
        config.weight_decay = self.weight_decay.unwrap_or(config.weight_decay);
        values.dropout = self.dropout.unwrap_or(values.dropout);
        values
    }
}
