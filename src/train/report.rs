//! What a training run reports to its caller.

use super::options::BatchSizeLimit;
use crate::data::{Mode, ValSplit};
use crate::error::Error;
use crate::message::Message;
use crate::model::{Model, Shape};
use crate::optim::Optimizer;
use crate::runtime::SelectedDevice;

/// What a run is about to do.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct TrainPlan {
    /// The device that it runs on.
    #[serde(flatten)]
    pub selected_device: SelectedDevice,
    /// The model's dimensions.
    #[serde(flatten)]
    pub shape: Shape,
    /// The rows of the n-gram table, or zero without one.
    pub ngrams: usize,
    /// The sum of `network_parameters` and `ngram_parameters`.
    pub parameters: usize,
    /// The parameters of the embedding, the recurrent layers and the output layer.
    pub network_parameters: usize,
    /// The values in the n-gram table.
    pub ngram_parameters: usize,
    /// The text's name, or its number of files.
    pub text: String,
    /// Whether the text is read as running text or as a list.
    pub mode: Mode,
    /// Whether the text is read as running text although it appears to be a list.
    pub looks_like_a_list: bool,
    /// The number of training characters.
    pub train_chars: usize,
    /// The number of training items, if the text is a list.
    pub train_items: Option<usize>,
    /// The number of validation characters.
    pub val_chars: usize,
    /// Whether they come from [`val_texts`](crate::TrainOptions::val_texts).
    pub has_val_texts: bool,
    /// How the validation characters were chosen otherwise.
    pub val_split: ValSplit,
    /// The number of validation characters that each validation scores.
    pub val_scored_chars: usize,
    /// The length of a contiguous section that is held out besides, and scored once at the end.
    pub section_chars: usize,
    /// The validation loss of the unigram baseline.
    pub baseline_loss: Option<f64>,
    /// In a fine-tune, the validation loss before the first step. A dry run does not measure it.
    pub initial_val_loss: Option<f64>,
    /// Whether the pretrained model may have been trained on the validation text, in which case
    /// the validation losses may be too low and compare with no other.
    pub may_have_seen_validation: bool,
    /// In a new fine-tune, the number of distinct characters that the pretrained model lacks.
    pub new_chars: Option<usize>,
    /// Whether the pretrained model is discarded because a new one learns this text better.
    /// Setting the learning rate or the shape prevents that.
    #[serde(rename = "starts_afresh")]
    pub trains_from_scratch: bool,
    /// Sequences per optimizer step.
    pub batch_size: usize,
    /// Sequences on the device at once.
    #[serde(rename = "slice_size")]
    pub micro_batch_size: usize,
    /// Characters per sequence.
    pub seq_len: usize,
    /// What determined the batch size.
    pub limited_by: BatchSizeLimit,
    /// The memory that the run allocates.
    pub planned_bytes: usize,
    /// `planned_bytes` by purpose.
    pub breakdown: Vec<(&'static str, usize)>,
    /// The memory that was free, or the allowed maximum if that is less.
    pub free_bytes: usize,
    /// The step at which the run ends, unless it has a time limit.
    pub planned_steps: Option<u64>,
    /// The step at which the current warm-restart cycle ends, unless it is the last. The learning
    /// rate, dropout and weight decay are this cycle's.
    #[serde(rename = "stage_end")]
    pub cycle_end_step: Option<u64>,
    /// The optimizer.
    pub optimizer: Optimizer,
    /// The peak learning rate.
    pub lr: f32,
    /// The peak learning rate that the run would have by default, if this call planned its cycle.
    #[serde(skip)]
    pub default_lr: Option<f32>,
    /// The dropout probability.
    pub dropout: f32,
    /// The decoupled weight decay.
    pub weight_decay: f32,
    /// Whether the cycle keeps an average of its late weights as a candidate for the model.
    pub averages: bool,
    /// The seed, given or random.
    pub seed: u64,
}

/// One point of a run's loss curves.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct LossPoint {
    /// Optimizer steps so far.
    pub step: u64,
    /// The mean training loss since the previous point.
    pub train_loss: Option<f64>,
    /// The validation loss, if it was measured at this step.
    pub val_loss: Option<f64>,
    /// Whether `val_loss` is of a subset of the validation text. It then never selects the model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub val_partial: bool,
}

/// A run's progress.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// Optimizer steps so far, including those before a resume.
    pub step: u64,
    /// The completed fraction of the schedule, from 0 to 1.
    pub fraction: f64,
    /// Passes over the training text so far.
    pub epochs: f64,
    /// The time since this call began training.
    pub seconds: f64,
    /// `seconds` plus the training time before a resume.
    pub total_seconds: f64,
    /// The throughput of the training steps, without validation and saving.
    pub chars_per_second: f64,
    /// The smoothed training loss.
    pub train_loss: Option<f64>,
    /// The last validation loss, which may be [of a subset](LossPoint::val_partial).
    pub val_loss: Option<f64>,
}

/// What the callback of [`train`](crate::train()) receives.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The memory is allocated, and the first step is next.
    Planned(&'a TrainPlan),
    /// A step has been submitted to the device.
    Stepped(&'a Progress),
    /// The loss curves have a new point.
    Measured(&'a Progress, LossPoint),
    /// A sample from the weights at this progress. It can arrive some steps later.
    Sampled(&'a Progress, &'a str),
    /// A warm restart raises the learning rate again, and with it the loss for a while.
    Restarted(&'a Progress),
    /// A save has failed. The run continues, and retries at the next save.
    SaveFailed(&'a Error),
}

/// The outcome of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trained {
    /// The weights with the lowest validation loss or, without any validation, the last.
    pub model: Model,
    /// The model's validation loss.
    pub val_loss: Option<f64>,
    /// The model's loss on the [contiguous section](TrainPlan::section_chars) of a finished run.
    pub section_loss: Option<f64>,
    /// `val_loss` or, if the model was not validated, its loss on a sample of the training text.
    pub loss: Option<f64>,
    /// In a fine-tune, the pretrained model's `loss`, if the two are known to be comparable.
    pub start_loss: Option<f64>,
    /// The `loss` of the model that was replaced, if the two are known to be comparable.
    pub replaced_loss: Option<f64>,
    /// The step that the model is from.
    pub best_step: u64,
    /// The training loss at `best_step`.
    pub train_loss: Option<f64>,
    /// The step at which this call began.
    pub first_step: u64,
    /// Whether the model is in the output file. An unfinished run does not replace another run's
    /// model, and an extension without validation does not replace a model with a lower `loss`.
    pub saved: bool,
    /// A clause that says what the run's files hold.
    pub saved_files: Option<String>,
    /// Whether the resume file holds this run.
    pub resumable: bool,
    /// If the last weights do not beat the unigram baseline: both losses, what the files hold, and
    /// what to change. Such weights do not reach the model file.
    pub failure: Option<Message>,
    /// Whether the callback stopped the run.
    pub interrupted: bool,
    /// Whether the run ended before its time limit because its last cycle did not improve.
    pub early_stopped: bool,
    /// Whether the validation loss has risen from its minimum, or is far above the training loss.
    pub overfits: bool,
    /// The plan that the run followed.
    pub plan: TrainPlan,
    /// The progress at the end.
    pub progress: Progress,
    /// The loss curves, from the run's first step.
    pub curve: Vec<LossPoint>,
}
