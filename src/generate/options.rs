//! The options of generation, and their validation.

use crate::backend::DeviceOptions;
use crate::error::{Error, Result, require_within};
use crate::message::{OptionName, message};
use crate::model::Model;
use crate::ops::RuntimeParams;
use crate::random;

/// Devices count a sequence's tokens in 32 bits.
pub(super) const MAX_LENGTH: usize = u32::MAX as usize;
/// A larger count is assumed to be a typing error.
const MAX_COUNT: usize = 1_000_000_000;
/// A beam search holds twice as many hypotheses.
const MAX_BEAM: usize = 10_000;
/// At this temperature the distribution is practically uniform.
const MAX_TEMPERATURE: f32 = 1000.0;
/// A lower temperature is treated as zero, because its reciprocal might overflow.
const MIN_TEMPERATURE: f32 = 1e-6;
/// This `top_p` keeps only the most probable token, and is still a normal number on a device.
const MIN_TOP_P: f32 = 1e-9;

/// Options of [`Model::generate`](crate::Model::generate).
#[derive(Clone, Debug)]
pub struct GenerateOptions {
    /// The literal text that each sample starts with. [`Prompt`](crate::Prompt) describes how
    /// characters outside the vocabulary are read.
    pub prompt: String,
    /// The maximum number of characters to generate per sample, excluding the prompt. The default
    /// is [`Self::NATURAL_LENGTH`].
    pub length: usize,
    /// Whether an item of a list is cut off at `length`. By default a longer item is rejected and
    /// another is sampled.
    pub truncate_items: bool,
    /// The number of samples or, for a list model, items.
    pub count: usize,
    /// The divisor of the logits. Zero selects the most probable character. The default is 0.8;
    /// [`Model::get_default_temperature`] may be lower.
    pub temperature: f32,
    /// Sample only from this many most probable characters.
    pub top_k: Option<usize>,
    /// Sample only from the most probable characters whose probabilities sum to this value.
    pub top_p: f32,
    /// Sample only from characters whose probability is at least this fraction of the highest.
    pub min_p: f32,
    /// The random seed. Without one, each call differs.
    pub seed: Option<u64>,
    /// A sample ends once it has generated one of these literal texts, which it includes.
    pub stop: Vec<String>,
    /// One of [`Model::labels`](crate::Model::labels). Without one, each sample's label is drawn
    /// from the model's distribution of labels given the prompt.
    pub label: Option<String>,
    /// A regular expression that each whole sample matches, including its prompt. Samples follow
    /// the model's distribution conditioned on a match.
    pub pattern: Option<String>,
    /// Return this many most probable samples, in descending order. `count`, `temperature` and the
    /// filters are then ignored.
    pub beam: Option<usize>,
    /// Whether to disable the repetition limit.
    pub allow_loops: bool,
    /// Whether to compute [`SampleSummary::log_prob`](crate::SampleSummary::log_prob). Without a
    /// pattern or a beam, that takes a second forward pass.
    pub log_prob: bool,
    /// The device to compute on.
    pub device: DeviceOptions,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            prompt: String::new(),
            length: Self::NATURAL_LENGTH,
            truncate_items: false,
            count: 1,
            temperature: 0.8,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
            stop: Vec::new(),
            label: None,
            pattern: None,
            beam: None,
            allow_loops: false,
            log_prob: false,
            device: DeviceOptions::default(),
        }
    }
}

impl Model {
    /// Returns the sampling temperature that training recorded for this model, or else the default
    /// of [`GenerateOptions`].
    pub fn get_default_temperature(&self) -> f32 {
        let recorded = self
            .get_training_metadata()
            .and_then(|metadata| metadata.temperature);
        recorded.map_or(GenerateOptions::default().temperature, |it| it as f32)
    }
}

impl GenerateOptions {
    /// The [`length`](Self::length) that depends on the model. An item may be as long as the
    /// longest training item. Running text has 1,000 characters and the rest of that sentence or
    /// line or, with a pattern or a beam, one sentence or line.
    pub const NATURAL_LENGTH: usize = usize::MAX;

    pub(super) fn validate(&self) -> Result<()> {
        if self.length != Self::NATURAL_LENGTH {
            require_within("length", self.length, 0..=MAX_LENGTH)?;
        }
        require_within("count", self.count, 1..=MAX_COUNT)?;
        require_within("beam", self.beam.unwrap_or(1), 1..=MAX_BEAM)?;
        require_within("temperature", self.temperature, 0.0..=MAX_TEMPERATURE)?;
        require_within("top_k", self.top_k.unwrap_or(1), 1..=MAX_COUNT)?;
        require_within("top_p", self.top_p, 0.0..=1.0)?;
        require_within("min_p", self.min_p, 0.0..=1.0)?;
        if self.stop.iter().any(String::is_empty) {
            let message = message![OptionName("stop"), " must not be empty"];
            return Err(Error::usage(message));
        }
        Ok(())
    }

    pub(super) fn requires_search(&self) -> bool {
        self.pattern.is_some() || self.beam.is_some()
    }

    pub(super) fn is_greedy(&self) -> bool {
        self.temperature < MIN_TEMPERATURE
    }

    /// Returns the parameters of the first run of the first batch.
    pub(super) fn to_runtime_params(&self, seed: u64, vocab_size: usize) -> RuntimeParams {
        RuntimeParams {
            seed: random::derive_key(seed),
            temperature: if self.is_greedy() {
                0.0
            } else {
                self.temperature
            },
            top_k: self.top_k.filter(|k| *k < vocab_size).unwrap_or(0) as u32,
            top_p: self.top_p.max(MIN_TOP_P),
            min_p: self.min_p,
            ..RuntimeParams::UNFILTERED
        }
    }
}
