//! The `training` metadata of a model file.

use serde_json::{Map, Value};

use crate::data::{DataVersion, ValSplit};
use crate::optim::Optimizer;

/// How a model was trained. It holds no times or paths, so equal runs give equal files. A number
/// that the file lacks is zero.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TrainingMetadata {
    /// The length of the whole text in characters, validation text included.
    pub text_chars: u32,
    /// The fraction of the text that was held out.
    pub val_fraction: f64,
    /// How the held-out text was chosen.
    #[serde(default = "ValSplit::unrecorded")]
    pub val_split: ValSplit,
    /// The version of the rules by which the text was read and split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) data_version: Option<DataVersion>,
    /// Whether the run fine-tuned a model that may have been trained on the validation text.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_have_seen_validation: bool,
    /// The optimizer step that the weights are from.
    pub steps: u64,
    /// Sequences per optimizer step.
    pub batch_size: usize,
    /// Characters per sequence.
    pub seq_len: usize,
    /// The optimizer.
    pub optimizer: Option<Optimizer>,
    /// The peak learning rate.
    pub lr: f64,
    /// The decoupled weight decay.
    pub weight_decay: f64,
    /// The dropout probability.
    pub dropout: f64,
    /// The run's seed.
    pub seed: u64,
    /// The validation loss in nats per character, if these weights were validated.
    pub val_loss: Option<f64>,
    /// The loss on a sample of the training text, if these weights were not validated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample_loss: Option<f64>,
    /// The factor by which the output layer's weights and bias were multiplied.
    #[serde(rename = "head_scale", skip_serializing_if = "Option::is_none")]
    pub logit_scale: Option<f64>,
    /// The sampling temperature that suits the model, if it is not the usual one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// The length in characters of a list's longest item.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_item: Option<usize>,
    /// Pairs of an n-gram order and the training text's longest run of repeated n-grams, which set
    /// the repetition limit of generation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition: Option<Vec<(usize, usize)>>,
    /// Pairs of a step and its validation loss, up to [`steps`](Self::steps).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<(u64, f64)>,
    /// Whether the run reached the end of its schedule. See [`is_finished`](Self::is_finished).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished: Option<bool>,
    /// Keys that another tool or a later release wrote.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl TrainingMetadata {
    /// Returns whether the run reached its end. A file without the key counts as finished.
    pub fn is_finished(&self) -> bool {
        self.finished != Some(false)
    }

    /// Returns the validation loss or, without one, the loss on a sample of the training text.
    pub fn get_loss(&self) -> Option<f64> {
        self.val_loss.or(self.sample_loss)
    }

    /// Returns whether both losses appear to be on the same characters, unseen by both models.
    pub(crate) fn is_loss_comparable(&self, other: &Self) -> bool {
        let get_split = |data: &Self| (data.val_fraction, data.val_split, data.data_version);
        let has_unknown_history = self.may_have_seen_validation || other.may_have_seen_validation;
        self.text_chars == other.text_chars
            && get_split(self) == get_split(other)
            && self.val_loss.is_some() == other.val_loss.is_some()
            && !(has_unknown_history && self.val_loss.is_some())
    }
}
