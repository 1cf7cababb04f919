//! Measures how well a pretrained model predicts a new text.
//!
//! A model that knows the text's language has much to lose and memorizes a short text at once, so
//! it is tuned briefly at a low learning rate. One that does not must learn as a new model does,
//! and one that is no help is discarded.

use super::dataset::Dataset;
use super::options::{Ngrams, TrainOptions};
use super::plan::DomainShift;
use crate::data::{Mode, Text, to_display_text};
use crate::error::{Error, Result};
use crate::eval::evaluator::EvalOptions;
use crate::model::{Model, Shape};

// These are ratios of the model's loss to the unigram baseline's.
/// Other authors in the model's language have about this ratio or less.
const IN_DOMAIN_RATIO: f64 = 0.65;
/// Above this the model does not know the text's words.
const OTHER_LANGUAGE_RATIO: f64 = 0.8;
/// Other languages in the model's script have about 1.2 and still gain from it. Code, music and
/// lists have 1.5 or more, and mostly lose.
const MAX_USEFUL_RATIO: f64 = 1.35;
/// A list needs the full learning rate to learn its format, even if the model knows its words.
const MAX_USEFUL_LIST_RATIO: f64 = 1.0;
/// From this ratio on the domain shift is at its maximum.
const MAX_RATIO: f64 = 2.0;

/// A text with a larger fraction of characters that the model lacks is in another script.
const MAX_UNKNOWN_FRACTION: f64 = 0.25;
/// A text this many times as long as the model's training text gains little from a small model.
const MAX_USEFUL_LENGTH_RATIO: f64 = 4.0;

#[derive(Clone, Copy)]
pub struct PretrainedEvaluation {
    /// The model's loss on a sample of the training text, divided by the unigram baseline's.
    loss_ratio: f64,
    /// The text's length divided by that of the model's training text, or zero if that is unknown.
    length_ratio: f64,
    is_list: bool,
}

impl PretrainedEvaluation {
    pub fn measure(model: &Model, dataset: &Dataset, options: &TrainOptions) -> Result<Self> {
        let sample = &dataset.eval_sets.training_sample;
        let mut texts = Vec::new();
        for segment in &sample.segments {
            let text = dataset.corpus.text(segment.next..segment.end + 1)?;
            texts.push(Text::Memory(to_display_text(
                &text,
                dataset.corpus.labels(),
            )));
        }
        let options = EvalOptions {
            device: options.device.clone(),
            ..EvalOptions::default()
        };
        let loss_ratio = match model.evaluate(&texts, &options).map(|result| result.score) {
            Ok(score) => {
                match score.unknown as f64 / (score.known_chars() + score.unknown) as f64 {
                    unknown if unknown > MAX_UNKNOWN_FRACTION => MAX_RATIO,
                    unknown => {
                        unknown * MAX_RATIO
                            + (1.0 - unknown) * score.known_loss() / sample.baseline_loss
                    }
                }
            }
            // The model has too few of the characters to score any.
            Err(Error::Text(_)) => MAX_RATIO,
            Err(error) => return Err(error),
        };
        let pretraining_chars = model.training_metadata.as_ref().map(|data| data.text_chars);
        let length_ratio = match pretraining_chars {
            None | Some(0) => 0.0,
            Some(chars) => dataset.corpus.len() as f64 / f64::from(chars),
        };
        Ok(Self {
            // `min` also replaces the NaN that a baseline of zero gives.
            loss_ratio: loss_ratio.min(MAX_RATIO),
            length_ratio,
            is_list: dataset.split.mode != Mode::Text || dataset.looks_like_list,
        })
    }

    /// Returns the shift in tenths, so that devices with different rounding agree on it.
    pub fn get_domain_shift(self) -> DomainShift {
        let by_loss = (self.loss_ratio - IN_DOMAIN_RATIO) / (MAX_RATIO - IN_DOMAIN_RATIO);
        // A long text has much to teach even a model that knows its language.
        let shift = by_loss.max(self.length_ratio.sqrt()).min(1.0);
        DomainShift((shift * 10.0).round() / 10.0)
    }

    /// Returns whether a new model of `default_shape` would learn the text better than `model`.
    /// Options that set the learning rate or the shape always keep `model`.
    pub fn should_discard(
        self,
        model: &Model,
        default_shape: Shape,
        options: &TrainOptions,
    ) -> bool {
        let dimensions = [options.layers, options.hidden, options.embed];
        let is_required = options.lr.is_some()
            || options.cell.is_some()
            || dimensions.iter().any(Option::is_some)
            || options.ngrams != Ngrams::Auto;
        let max_ratio = if self.is_list {
            MAX_USEFUL_LIST_RATIO
        } else {
            MAX_USEFUL_RATIO
        };
        let model_shape = Shape {
            vocab: default_shape.vocab,
            ..model.shape()
        };
        let is_other_language = self.loss_ratio > OTHER_LANGUAGE_RATIO;
        let is_too_small = model_shape.parameters() < default_shape.parameters()
            && (is_other_language || self.length_ratio > MAX_USEFUL_LENGTH_RATIO);
        let has_wrong_ngrams = is_other_language && model.ngrams() > 0;
        !is_required && (self.loss_ratio > max_ratio || is_too_small || has_wrong_ngrams)
    }
}
