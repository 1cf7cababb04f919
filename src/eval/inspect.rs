//! Inspects a model's predictions, one character at a time.

use super::UNKNOWN_CHAR_LOSS;
use crate::backend::DeviceOptions;
use crate::data::get_label_char;
use crate::error::{Error, Result};
use crate::generate::{Prompt, Stepper};
use crate::message::{OptionName, message};
use crate::model::Model;

const DEFAULT_TOP_COUNT: usize = 5;

/// One hidden unit of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    /// The index of its layer, from zero.
    pub layer: usize,
    /// Its index in the layer, from zero.
    pub index: usize,
}

/// A possible next character.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenProbability {
    /// The character.
    pub char: char,
    /// Its probability among the characters that are not labels.
    pub probability: f32,
}

/// Serializes as a pair, which keeps the JSON of a long text short.
impl serde::Serialize for TokenProbability {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.char, self.probability).serialize(serializer)
    }
}

/// The model's response to one character.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct TokenInspection {
    /// The character.
    pub char: char,
    /// Whether it is in the vocabulary. An unknown character does not change the model's state.
    pub known: bool,
    /// Its surprisal in nats, or [`UNKNOWN_CHAR_LOSS`] if it is unknown. The first known character
    /// of running text has none.
    pub loss: Option<f32>,
    /// The selected unit's output after this character.
    pub activation: Option<f32>,
    /// The most probable next characters, in descending order.
    pub next: Vec<TokenProbability>,
}

/// Feeds a text to a model one character at a time, and reports each prediction.
pub struct Inspector<'a> {
    model: &'a Model,
    stepper: Stepper,
    unit: Option<Unit>,
    top_count: usize,
    /// The first input of each item of a list.
    item_start: Option<char>,
    /// `[token]`: the distribution of the next token.
    next_probabilities: Option<Vec<f32>>,
}

impl Model {
    /// Creates an inspector that also reports the output of `unit`.
    pub fn inspector(&self, unit: Option<Unit>, options: &DeviceOptions) -> Result<Inspector<'_>> {
        self.validate_unit(unit)?;
        let mut inspector = Inspector {
            model: self,
            stepper: self.stepper(options)?,
            unit,
            top_count: DEFAULT_TOP_COUNT,
            item_start: None,
            next_probabilities: None,
        };
        inspector.restart(unit, None)?;
        Ok(inspector)
    }

    fn validate_unit(&self, unit: Option<Unit>) -> Result<()> {
        let shape = self.shape();
        if unit.is_some_and(|unit| unit.layer >= shape.layers || unit.index >= shape.hidden) {
            return Err(Error::usage(message![
                OptionName("unit"),
                format!(
                    " must be between 0:0 and {}:{}",
                    shape.layers - 1,
                    shape.hidden - 1
                ),
            ]));
        }
        Ok(())
    }
}

impl Inspector<'_> {
    /// Resets the state. A model with labels then conditions each item on `label`, or by default on
    /// its most frequent label.
    pub fn restart(&mut self, unit: Option<Unit>, label: Option<&str>) -> Result<()> {
        self.model.validate_unit(unit)?;
        let schema = &self.model.item_schema;
        let label_index = match label {
            Some(name) => Some(schema.find(name)?),
            None => schema.find_most_frequent_label(),
        };
        self.unit = unit;
        self.item_start = label_index.map(get_label_char).or(self.model.item_end());
        self.stepper.reset();
        let probabilities = self.item_start.map(|start| self.stepper.step(start));
        self.next_probabilities = probabilities.transpose()?;
        Ok(())
    }

    /// Sets how many next characters are listed. Zero lists all, and the default is five.
    pub fn set_top_count(&mut self, top_count: usize) {
        self.top_count = top_count;
    }

    /// Reads what [`Model::generate`] reads before it samples: `prompt` with substitutes for its
    /// unknown characters or, if that is empty, the model's start text.
    pub fn read_prompt(&mut self, prompt: &str) -> Result<()> {
        let model = self.model;
        let mut tokens = Prompt::new(model, prompt)?.tokens;
        if tokens.is_empty() && self.next_probabilities.is_none() {
            tokens = model.vocabulary.encode(&model.start, "the start text")?;
        }
        for token in tokens {
            self.read(model.vocabulary()[token as usize])?;
        }
        Ok(())
    }

    /// Returns the most probable next characters, in descending order. There are none before the
    /// first character of running text.
    pub fn list_top_tokens(&self) -> Vec<TokenProbability> {
        let probabilities = self.next_probabilities.as_deref().unwrap_or_default();
        let mut tokens = Vec::with_capacity(probabilities.len());
        let mut label_probability = 0.0;
        for (&char, &probability) in self.model.vocabulary().iter().zip(probabilities) {
            match self.model.item_schema.is_label(char) {
                true => label_probability += probability,
                false => tokens.push(TokenProbability { char, probability }),
            }
        }
        let descending =
            |a: &TokenProbability, b: &TokenProbability| b.probability.total_cmp(&a.probability);
        if (1..tokens.len()).contains(&self.top_count) {
            tokens.select_nth_unstable_by(self.top_count - 1, descending);
            tokens.truncate(self.top_count);
            tokens.shrink_to_fit();
        }
        tokens.sort_by(descending);
        let char_probability = (1.0_f32 - label_probability).max(f32::MIN_POSITIVE);
        for token in &mut tokens {
            token.probability /= char_probability;
        }
        tokens
    }

    /// Reads the next character.
    pub fn read(&mut self, char: char) -> Result<TokenInspection> {
        let token = self.model.vocabulary.token(char);
        let Some(token) = token.filter(|_| !self.model.item_schema.is_label(char)) else {
            return Ok(TokenInspection {
                char,
                known: false,
                loss: Some(UNKNOWN_CHAR_LOSS as f32),
                activation: None,
                next: Vec::new(),
            });
        };
        let loss = (self.next_probabilities.as_ref())
            .map(|probabilities| -probabilities[token as usize].max(f32::MIN_POSITIVE).ln());
        let mut input = char;
        if self.model.item_end() == Some(char) {
            self.stepper.reset();
            input = self.item_start.unwrap_or(char);
        }
        self.next_probabilities = Some(self.stepper.step(input)?);
        let get_output = |unit: Unit| self.stepper.layers[unit.layer].hidden[unit.index];
        Ok(TokenInspection {
            char,
            known: true,
            loss,
            activation: self.unit.map(get_output),
            next: self.list_top_tokens(),
        })
    }
}
