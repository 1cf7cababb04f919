//! The options in terms of a model's tokens: how every sample starts, and when it ends.

use super::chunk::FinishReason;
use super::constraints::repetition::{RepetitionLimit, RepetitionStats};
use super::constraints::sentence;
use super::options::{GenerateOptions, MAX_LENGTH};
use super::prompt::{Prompt, is_text_char};
use crate::data::{Mode, Vocabulary, get_label_char, normalize_text, quote, quote_char};
use crate::error::{Error, Result};
use crate::eval::novelty::fingerprint;
use crate::message::{OptionName, message};
use crate::model::Model;

/// The natural length of running text, and of items if the model file records no longest item.
const DEFAULT_LENGTH: usize = 1000;
/// From this length on, a sample of natural length ends at any word boundary.
const WORD_BOUNDARY_LENGTH: usize = 1300;
/// A sample of natural length is truncated here.
const MAX_NATURAL_LENGTH: usize = 1400;

/// A label that a sample may start from. A model without labels has one class.
pub struct Class {
    pub label: Option<String>,
    first_token: u32,
    /// The probabilities of a request's classes sum to one.
    pub probability: f64,
}

/// How a sample ends.
#[derive(Clone, Copy)]
pub struct Termination {
    pub reason: FinishReason,
    /// Whether the last token only marks the end, and is not part of the text.
    pub excludes_last_token: bool,
}

impl Termination {
    pub fn after_last_token(reason: FinishReason) -> Self {
        Self {
            reason,
            excludes_last_token: false,
        }
    }
}

pub struct DecodeRequest {
    pub vocabulary: Vocabulary,
    /// The prompt as it is output.
    pub prompt: String,
    /// The prompt as the model reads it.
    pub model_prompt: String,
    pub notices: Vec<String>,
    /// At least one class.
    pub classes: Vec<Class>,
    /// The prompt's tokens, after the model's start text in a list or if there are none. Each class
    /// replaces the first token with its own.
    context: Vec<u32>,
    /// The maximum number of characters to generate, excluding the item end.
    pub length: usize,
    pub stop_sequences: Vec<Vec<u16>>,
    /// Absent if loops are allowed, or if no sample is long enough to reach the limit.
    pub repetition_limit: Option<RepetitionLimit>,
    /// Whether an item that does not end within `length` is rejected.
    pub rejects_long_items: bool,
    /// The token that ends an item, if the model generates a list.
    item_end: Option<u16>,
    /// `[token]`: whether it is a label, which must not occur in a text.
    label_mask: Vec<bool>,
    /// For running text of natural length: a sentence boundary ends a sample from this length on.
    min_sentence_length: Option<usize>,
    has_pattern: bool,
}

impl DecodeRequest {
    pub fn new(model: &Model, options: &GenerateOptions) -> Result<Self> {
        options.validate()?;
        let vocabulary = model.vocabulary.clone();
        let is_list = model.mode == Mode::Lines;
        let prompt = Prompt::new(model, &options.prompt)?;
        if model.item_end() == Some('\n') && prompt.text.contains('\n') {
            return Err(Error::usage(message![
                OptionName("prompt"),
                " is the beginning of an item of a list model, so it cannot have a line end",
            ]));
        }
        let notices = Vec::from_iter(prompt.describe_substitutions());
        let model_prompt = prompt.to_model_text();
        let mut context = prompt.tokens;
        if is_list || context.is_empty() {
            context.splice(..0, vocabulary.encode(&model.start, "the start text")?);
        }

        let metadata = model.get_training_metadata();
        let longest_item = metadata.and_then(|metadata| metadata.longest_item);
        let is_natural = options.length == GenerateOptions::NATURAL_LENGTH;
        let length = match is_natural {
            false => options.length,
            true if is_list => get_natural_item_length(longest_item, prompt.text.chars().count()),
            true => MAX_NATURAL_LENGTH,
        };
        // A search returns one sentence, unless a stop text defines its end.
        let is_single_sentence = options.requires_search() && options.stop.is_empty();
        let min_sentence_length = if is_single_sentence {
            1
        } else {
            DEFAULT_LENGTH
        };
        let repetition_stats = metadata
            .and_then(|metadata| metadata.repetition.clone().map(RepetitionStats))
            .unwrap_or_else(|| RepetitionStats::assume(longest_item));
        let repetition_limit = RepetitionLimit::new(&repetition_stats);
        let limits_repetition = !options.allow_loops && repetition_limit.is_reachable_in(length);

        let stop_sequences = options.stop.iter().map(|stop| encode_stop(model, stop));
        let item_end = model.item_end().and_then(|char| vocabulary.token(char));
        let label_mask = (vocabulary.chars().iter()).map(|char| model.item_schema.is_label(*char));
        Ok(Self {
            classes: list_classes(model, options.label.as_deref(), context[0])?,
            stop_sequences: stop_sequences.collect::<Result<_>>()?,
            repetition_limit: limits_repetition.then_some(repetition_limit),
            rejects_long_items: is_list && !options.truncate_items,
            item_end: item_end.map(|token| token as u16),
            label_mask: label_mask.collect(),
            min_sentence_length: (is_natural && !is_list).then_some(min_sentence_length),
            has_pattern: options.pattern.is_some(),
            prompt: prompt.text,
            model_prompt,
            notices,
            vocabulary,
            context,
            length,
        })
    }

    pub fn is_list(&self) -> bool {
        self.item_end.is_some()
    }

    pub fn ends_at_sentence_boundary(&self) -> bool {
        self.min_sentence_length.is_some()
    }

    /// Returns whether every sample has exactly `length` generated characters.
    pub fn is_length_exact(&self) -> bool {
        !self.is_list() && !self.ends_at_sentence_boundary() && self.stop_sequences.is_empty()
    }

    pub fn is_label(&self, token: u16) -> bool {
        self.label_mask[usize::from(token)]
    }

    pub fn is_text_token(&self, token: u16) -> bool {
        !self.is_label(token) && self.item_end != Some(token)
    }

    /// Returns the maximum number of tokens per sample. A whole item needs one more, for its end.
    pub fn get_max_token_count(&self) -> usize {
        self.length + usize::from(self.rejects_long_items)
    }

    pub fn decode_tokens(&self, tokens: &[u16]) -> impl DoubleEndedIterator<Item = char> {
        let chars = self.vocabulary.chars();
        tokens.iter().map(|token| chars[usize::from(*token)])
    }

    /// Returns the fingerprint of an item as the model read it, given its generated text.
    pub fn compute_fingerprint(&self, text_tokens: &[u16]) -> u64 {
        let mut item = self.model_prompt.clone();
        item.extend(self.decode_tokens(text_tokens));
        fingerprint(&item)
    }

    /// Returns the index of the class at `quantile`, which is in `[0, 1)`.
    pub fn select_class(&self, mut quantile: f64) -> usize {
        let contains_quantile = |class: &Class| {
            quantile -= class.probability;
            quantile < 0.0
        };
        self.classes.iter().position(contains_quantile).unwrap_or(0)
    }

    pub fn get_context_len(&self) -> usize {
        self.context.len()
    }

    /// Returns up to `len` last tokens of the context of `class`.
    pub fn get_context_suffix(&self, class: usize, len: usize) -> Vec<u32> {
        let mut suffix = self.context[self.context.len().saturating_sub(len)..].to_vec();
        if len >= self.context.len() {
            suffix[0] = self.classes[class].first_token;
        }
        suffix
    }

    /// Returns the last token of the context of `class`, which is the first input of decoding.
    pub fn get_first_input(&self, class: usize) -> u32 {
        self.get_context_suffix(class, 1)[0]
    }

    /// Returns the context of `class` without its last token.
    pub fn get_prefill_tokens(&self, class: usize) -> Vec<u32> {
        let mut tokens = self.get_context_suffix(class, self.context.len());
        tokens.pop();
        tokens
    }

    /// Returns how a sample ends with `token`, if it does. `token_count` tokens precede it, ending
    /// in `recent_tokens`. A sentence boundary counts only if `can_end_sentence`.
    pub fn find_termination(
        &self,
        recent_tokens: &[u16],
        token_count: usize,
        token: u16,
        can_end_sentence: bool,
    ) -> Option<Termination> {
        if self.item_end == Some(token) {
            return Some(Termination {
                reason: FinishReason::EndOfItem,
                excludes_last_token: true,
            });
        }
        let is_completed = |stop: &Vec<u16>| {
            let parts = stop.split_last();
            parts.is_some_and(|(last, rest)| *last == token && recent_tokens.ends_with(rest))
        };
        if token_count < self.length && self.stop_sequences.iter().any(is_completed) {
            return Some(Termination::after_last_token(FinishReason::Stop));
        }
        if can_end_sentence && (self.min_sentence_length).is_some_and(|min| token_count >= min) {
            let next = self.vocabulary.chars()[usize::from(token)];
            let is_word_boundary = token_count >= WORD_BOUNDARY_LENGTH && next.is_whitespace();
            let reversed_chars = self.decode_tokens(recent_tokens).rev();
            if is_word_boundary || sentence::is_boundary(reversed_chars, next) {
                return Some(Termination {
                    reason: FinishReason::EndOfSentence,
                    // A pattern describes a line without its line end.
                    excludes_last_token: next != '\n' || self.has_pattern,
                });
            }
        }
        (token_count + 1 == self.get_max_token_count())
            .then_some(Termination::after_last_token(FinishReason::Length))
    }

    /// Returns how many trailing tokens the stop sequences and the repetition limit may read.
    pub fn get_history_len(&self) -> usize {
        let stop_lens = self.stop_sequences.iter().map(Vec::len);
        stop_lens.fold(super::constraints::repetition::CONTEXT_LEN, usize::max)
    }
}

/// Encodes a stop text, or fails if the model cannot generate it.
fn encode_stop(model: &Model, stop: &str) -> Result<Vec<u16>> {
    let stop = normalize_text(stop);
    let before_item_end = model.item_end().and_then(|end| stop.strip_suffix(end));
    let mut chars = before_item_end.unwrap_or(&stop).chars();
    if let Some(char) = chars.find(|char| !is_text_char(model, *char)) {
        let cause = match model.item_end() == Some(char) {
            true => "ends an item",
            false => "is not in the model's vocabulary",
        };
        let (stop, char) = (quote(&stop), quote_char(char));
        return Err(Error::usage(message![
            OptionName("stop"),
            format!(" {stop} cannot be generated: {char} {cause}"),
        ]));
    }
    let tokens = model.vocabulary.encode(&stop, "the stop text")?;
    Ok(tokens.into_iter().map(|token| token as u16).collect())
}

/// Returns the classes with their prior probabilities. `start_token` starts an unlabelled sample.
fn list_classes(model: &Model, label: Option<&str>, start_token: u32) -> Result<Vec<Class>> {
    let schema = &model.item_schema;
    let create_class = |(index, probability): (usize, f64)| Class {
        label: Some(schema.labels[index].name.clone()),
        first_token: (model.vocabulary.token(get_label_char(index))).expect("labels have tokens"),
        probability,
    };
    Ok(match label {
        Some(name) => vec![create_class((schema.find(name)?, 1.0))],
        None if schema.is_labelled() => schema.shares().map(create_class).collect(),
        None => vec![Class {
            label: None,
            first_token: start_token,
            probability: 1.0,
        }],
    })
}

fn get_natural_item_length(longest_item: Option<usize>, prompt_len: usize) -> usize {
    let Some(longest_item @ 1..) = longest_item else {
        return DEFAULT_LENGTH;
    };
    let max_length = longest_item.min(MAX_LENGTH);
    // A prompt that is nearly as long as the longest item must still be completed.
    max_length.saturating_sub(prompt_len).max(max_length / 2)
}
