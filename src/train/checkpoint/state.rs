//! Everything in a checkpoint that is not a tensor. It is the `run` entry of the resume file, so a
//! change to it must keep reading what released versions wrote.

use crate::backend::Precision;
use crate::data::Mode;
use crate::error::{Error, Result};
use crate::formats::safetensors::ResumeFile;
use crate::message::message;
use crate::model::{Model, TrainingMetadata, Weights};
use crate::train::dataset::{Dataset, DatasetConfig};
use crate::train::loader::DataLoaderState;
use crate::train::options::{BatchSize, Ngrams, TrainOptions, require_match};
use crate::train::plan::{DomainShift, Plan, SHORT_LIST_TEMPERATURE, count_macs_per_token};
use crate::train::report::LossPoint;

/// This is far more than any run takes, and far from overflow.
const MAX_STEP: u64 = 1 << 48;
/// A checkpoint keeps at most this many points of the curves, which bounds the size of its header.
const MAX_CURVE_POINTS: usize = 20_000;
/// A model file keeps at most this many points of the validation curve.
const MAX_MODEL_CURVE_POINTS: usize = 64;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct TrainerState {
    #[serde(rename = "material")]
    pub dataset_config: DatasetConfig,
    #[serde(flatten)]
    pub plan: Plan,
    pub precision: Precision,
    /// The kernel variant used so far. Another would round differently.
    pub variant: Option<String>,
    pub seed: u64,
    /// The training time, summed over all calls.
    #[serde(default)]
    pub seconds: f64,
    #[serde(rename = "position")]
    pub loader: DataLoaderState,
    /// The lowest validation loss of any weights that beat the baseline.
    pub best: Option<BestValidation>,
    /// The logit scale that the best weights include. Released versions did not store it.
    pub best_logit_scale: Option<f32>,
    pub curve: Vec<LossPoint>,
    /// The pretrained model's loss. It is present exactly in a fine-tune.
    #[serde(rename = "start_loss")]
    pub pretrained_loss: Option<f64>,
    /// Whether the pretrained model is known to have held out this run's validation text.
    #[serde(default)]
    pub pretrained_held_out_validation: bool,
    /// Whether the model file belongs to another run, and is replaced when this one finishes.
    #[serde(rename = "replacing")]
    pub replaces_model: bool,
    /// The fingerprints of the models that this run may overwrite: the one saved with this
    /// checkpoint and the one before it, because a kill can come between the two files' writes.
    #[serde(rename = "known_models")]
    pub model_fingerprints: Option<Vec<u64>>,
}

/// A step and its validation loss, serialized as a pair.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct BestValidation(pub u64, pub f64);

/// The loss of a set of weights, and the text that it was measured on.
#[derive(Clone, Copy)]
pub enum ModelLoss {
    Validation(f64),
    TrainingSample(f64),
    Unmeasured,
}

impl TrainerState {
    /// Reads the state from a file that need not be trusted.
    pub fn read(file: &ResumeFile) -> Result<Self> {
        let mut state: Self = file.parse_state()?;
        if !state.is_fine_tune() {
            // Released versions wrote zero here.
            state.plan.domain_shift = DomainShift::MAX;
        }
        let to_file_error =
            |error: Error| file.to_error(message!["invalid checkpoint: ", error.to_message()]);
        state.validate().map_err(to_file_error)?;
        Ok(state)
    }

    fn validate(&self) -> Result<()> {
        let Self {
            dataset_config: config,
            plan,
            loader,
            ..
        } = self;
        let values = plan.hyperparameters;
        for values in [values, plan.get_overrides().apply_to(values)] {
            values.shape.validate()?;
            let as_options = TrainOptions {
                ngrams: Ngrams::Rows(values.ngram_rows),
                seq_len: Some(values.seq_len),
                batch_size: BatchSize::Fixed(values.batch_size),
                dropout: Some(values.dropout),
                lr: Some(values.optimizer_config.lr),
                weight_decay: Some(values.optimizer_config.weight_decay),
                clip: Some(values.optimizer_config.clip),
                val_fraction: Some(config.val_fraction),
                ..TrainOptions::default()
            };
            as_options.validate()?;
        }
        let vocab_size = config.vocabulary.chars().len();
        let text_chars = config.count_chars();
        let has_token = |char| config.vocabulary.token(char).is_some();
        let problem = if values.shape.vocab != vocab_size {
            let vocab = values.shape.vocab;
            format!("settings.shape.vocab is {vocab}, but the vocabulary has {vocab_size} entries")
        } else if config.start.is_empty() || !config.start.chars().all(has_token) {
            format!("material.start {:?} is not in the vocabulary", config.start)
        } else if !config.item_schema.fits(&config.vocabulary) {
            "material.listing has a label that is not in the vocabulary".to_owned()
        } else if loader.sequences.len() != values.batch_size {
            let (count, batch_size) = (loader.sequences.len(), values.batch_size);
            format!("position.rows has {count} entries, but settings.batch_size is {batch_size}")
        } else if let Some(segment) = loader.sequences.iter().find(|row| row.end >= text_chars) {
            format!("position.rows has {segment:?}, but the text has {text_chars} characters")
        } else if plan.step >= MAX_STEP {
            format!("step is {}, over the limit of {MAX_STEP}", plan.step)
        } else if !(0.0..=1.0).contains(&plan.domain_shift.0) {
            format!(
                "strangeness is {}, not between 0 and 1",
                plan.domain_shift.0
            )
        } else if !plan.schedule.is_valid() {
            format!("schedule is inconsistent: {:?}", plan.schedule)
        } else {
            return Ok(());
        };
        Err(Error::usage(problem))
    }

    /// Rejects `options` that differ from a value that cannot change when a run is resumed.
    pub fn require_matching_options(&self, options: &TrainOptions) -> Result<()> {
        const SOURCE: &str = "the run being resumed";
        let (values, config) = (&self.plan.hyperparameters, &self.dataset_config);
        let (batch_size, optimizer) = (
            options.batch_size.get_fixed(),
            values.optimizer_config.optimizer,
        );
        options.require_matching_shape(values.shape, values.ngram_rows, SOURCE)?;
        require_match("seq_len", options.seq_len, values.seq_len, SOURCE)?;
        require_match("batch_size", batch_size, values.batch_size, SOURCE)?;
        require_match("optimizer", options.optimizer, optimizer, SOURCE)?;
        require_match("seed", options.seed, self.seed, SOURCE)?;
        require_match(
            "val_fraction",
            options.val_fraction,
            config.val_fraction,
            SOURCE,
        )?;
        require_match("val_split", options.val_split, config.val_split, SOURCE)?;
        require_match(
            "lines",
            options.lines.then_some(true),
            config.mode == Mode::Lines,
            SOURCE,
        )
    }

    pub fn is_fine_tune(&self) -> bool {
        self.pretrained_loss.is_some()
    }

    /// Returns whether the pretrained model may have been trained on the validation text.
    pub fn may_have_seen_validation(&self) -> bool {
        self.is_fine_tune() && !self.pretrained_held_out_validation
    }

    /// Returns the multiply-accumulates per second that the run has averaged so far.
    pub fn get_mean_throughput(&self) -> f64 {
        let macs_per_token = count_macs_per_token(self.plan.hyperparameters.shape);
        self.plan.count_trained_tokens() * macs_per_token / self.seconds.max(f64::EPSILON)
    }

    pub fn get_best_step(&self) -> Option<u64> {
        self.best.map(|BestValidation(step, _)| step)
    }

    /// Appends `point` to the curves, after dropping every other point if they are full.
    pub fn push_curve_point(&mut self, point: LossPoint) {
        if self.curve.len() >= MAX_CURVE_POINTS {
            self.curve = self.curve.iter().copied().step_by(2).collect();
        }
        self.curve.push(point);
    }

    /// Returns the latest loss on the full validation set.
    pub fn get_last_val_loss(&self) -> Option<f64> {
        let full_points = self.curve.iter().filter(|point| !point.val_partial);
        full_points.rev().find_map(|point| point.val_loss)
    }

    /// Builds an unfinished model from the `weights` of `step`, already scaled by `logit_scale`.
    pub fn build_model(
        &self,
        dataset: &Dataset,
        weights: Weights,
        step: u64,
        logit_scale: Option<f32>,
        loss: ModelLoss,
    ) -> Model {
        let (values, config) = (&self.plan.hyperparameters, &self.dataset_config);
        let (val_loss, sample_loss) = match loss {
            ModelLoss::Validation(loss) => (Some(loss), None),
            ModelLoss::TrainingSample(loss) => (None, Some(loss)),
            ModelLoss::Unmeasured => (None, None),
        };
        let metadata = TrainingMetadata {
            text_chars: config.count_chars(),
            val_fraction: config.val_fraction,
            val_split: config.val_split,
            data_version: config.data_version,
            may_have_seen_validation: self.may_have_seen_validation(),
            steps: step,
            batch_size: values.batch_size,
            seq_len: values.seq_len,
            optimizer: Some(values.optimizer_config.optimizer),
            lr: widen_decimal(values.optimizer_config.lr),
            weight_decay: widen_decimal(values.optimizer_config.weight_decay),
            dropout: widen_decimal(values.dropout),
            seed: self.seed,
            val_loss,
            sample_loss,
            logit_scale: logit_scale.map(widen_decimal),
            temperature: config
                .is_short_list
                .then_some(widen_decimal(SHORT_LIST_TEMPERATURE)),
            longest_item: dataset.max_item_len,
            repetition: Some(dataset.get_repetition().0.clone()),
            curve: self.downsample_curve(step, val_loss),
            finished: Some(false),
            other: Default::default(),
        };
        Model {
            weights,
            vocabulary: config.vocabulary.clone(),
            mode: config.mode,
            start: config.start.clone(),
            item_schema: config.item_schema.clone(),
            training_metadata: Some(metadata),
        }
    }

    /// Returns validation losses up to `step`, rounded to three decimals. Training losses are left
    /// out because their last digits depend on when they were read back.
    fn downsample_curve(&self, step: u64, val_loss: Option<f64>) -> Vec<(u64, f64)> {
        let points: Vec<(u64, f64)> = (self.curve.iter().filter(|point| point.step < step))
            .map(|point| (point.step, point.val_loss))
            .chain([(step, val_loss)])
            .filter_map(|(step, loss)| Some((step, (loss? * 1000.0).round() / 1000.0)))
            .collect();
        let stride = points.len().div_ceil(MAX_MODEL_CURVE_POINTS).max(1);
        points.into_iter().rev().step_by(stride).rev().collect()
    }
}

/// Converts through the decimal form, so that 0.1 does not become 0.10000000149.
fn widen_decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::Value;

    use super::*;

    /// Asserts that `actual` has every key and value of `expected`.
    fn assert_contains(actual: &Value, expected: &Value, pointer: &str) {
        match expected {
            Value::Object(entries) => {
                for (key, value) in entries {
                    assert!(actual.get(key).is_some(), "{pointer}/{key} is missing");
                    assert_contains(&actual[key], value, &format!("{pointer}/{key}"));
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    assert_contains(&actual[index], item, &format!("{pointer}/{index}"));
                }
            }
            _ => assert_eq!(actual, expected, "{pointer}"),
        }
    }

    /// Many keys are optional, so renaming a field would otherwise reset its value silently.
    #[test]
    fn released_checkpoints_round_trip_every_key_and_value() {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        for name in [
            "v1",
            "v1-list",
            "v2-items",
            "v2-ngrams",
            "v2-fine-tune",
            "v3",
        ] {
            let path = directory.join(format!("{name}.safetensors.resume"));
            let file = ResumeFile::open(&path).unwrap();
            let state: TrainerState = file.parse_state().unwrap();
            state.validate().unwrap();
            let actual = serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap();
            assert_contains(&actual, &file.parse_state().unwrap(), name);
        }
    }
}
