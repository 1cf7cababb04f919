//! Parses and validates the body of `POST /v1/completions`.

use charrnn::{GenerateOptions, Model};
use serde_json::{Map, Value};

use super::api_error::ApiError;
use super::json_fields::JsonFields;
use super::limits::{
    MAX_CHOICES, MAX_RESPONSE_CHARS, MAX_SCORED_CHARS, MAX_STOP_TEXTS, MAX_TOP_LOGPROBS,
};
use super::scheduler::JobCost;
use crate::cli::terminal::format_count;

/// For scheduling, a sample of natural length is assumed to have this many characters.
const ASSUMED_NATURAL_LENGTH: usize = 1000;
/// For scheduling, a search is assumed to extend at least this many hypotheses.
const ASSUMED_SEARCH_WIDTH: usize = 64;
/// For scheduling, a pattern is assumed to add this many steps, since it may take many passes.
const ASSUMED_PATTERN_STEPS: usize = 1 << 14;

pub struct CompletionRequest {
    /// At least one prompt.
    pub prompts: Vec<String>,
    /// The options of every prompt. An absent field has the default of `generate`.
    pub options: GenerateOptions,
    pub echo: bool,
    /// If log-probabilities are requested, the number of top characters to list at each position.
    pub top_logprob_count: Option<usize>,
    pub is_streamed: bool,
    /// Whether a stream ends with a `usage` event.
    pub streams_usage: bool,
}

#[derive(serde::Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// Returns the prompts of a string, an array of token indices, or an array of either.
fn parse_prompts(value: &Value, vocabulary: &[char]) -> Option<Vec<String>> {
    let decode_token = |token: &Value| vocabulary.get(usize::try_from(token.as_u64()?).ok()?);
    let parse_prompt = |value: &Value| match value {
        Value::Array(tokens) => tokens.iter().map(decode_token).collect(),
        _ => value.as_str().map(str::to_owned),
    };
    match parse_prompt(value) {
        Some(prompt) => Some(vec![prompt]),
        None => value.as_array()?.iter().map(parse_prompt).collect(),
    }
}

fn parse_stop_texts(value: &Value) -> Option<Vec<String>> {
    let values = (value.as_array()).map_or(std::slice::from_ref(value), Vec::as_slice);
    let texts = values.iter().map(|text| text.as_str().map(str::to_owned));
    texts
        .collect::<Option<Vec<_>>>()
        .filter(|texts| texts.len() <= MAX_STOP_TEXTS)
}

/// A negative seed is read in two's complement. A string carries a seed that JavaScript's numbers
/// cannot represent.
fn parse_seed(value: &Value) -> Option<u64> {
    let digits = (value.as_str()).map_or_else(|| value.to_string(), str::to_owned);
    let signed = || digits.parse().ok().map(i64::cast_unsigned);
    digits.parse().ok().or_else(signed)
}

fn take_options(fields: &mut JsonFields, model: &Model) -> Result<GenerateOptions, ApiError> {
    let defaults = GenerateOptions::default();
    let length = fields.take_integer("max_tokens", 0..=MAX_RESPONSE_CHARS)?;
    let top_k = fields.take_integer("top_k", 1..=usize::MAX)?;
    let expected_seed = format!("a whole number from {} to {}", i64::MIN, u64::MAX);
    let expected_stop = format!("a string or a list of up to {MAX_STOP_TEXTS} strings");
    let stop = fields.take_with("stop", &expected_stop, parse_stop_texts)?;
    Ok(GenerateOptions {
        length: length.unwrap_or(defaults.length),
        truncate_items: length.is_some(),
        count: (fields.take_integer("n", 1..=MAX_CHOICES)?).unwrap_or(defaults.count),
        temperature: (fields.take_number("temperature")?)
            .unwrap_or(model.get_default_temperature()),
        top_k: top_k.map(|top_k| top_k.min(model.vocabulary().len())),
        top_p: fields.take_number("top_p")?.unwrap_or(defaults.top_p),
        min_p: fields.take_number("min_p")?.unwrap_or(defaults.min_p),
        seed: fields.take_with("seed", &expected_seed, parse_seed)?,
        stop: stop.unwrap_or_default(),
        allow_loops: fields.take_flag("allow_loops")?,
        label: fields.take_string("label")?,
        pattern: fields.take_string("match")?,
        beam: fields.take_integer("beam", 1..=MAX_CHOICES)?,
        ..defaults
    })
}

/// Takes the fields that clients send by default, and rejects a value that would have an effect.
fn take_unsupported_fields(fields: &mut JsonFields, count: usize) -> Result<(), ApiError> {
    // There is one model, whatever name a client uses.
    fields.take_string("model")?;
    fields.take_string("user")?;
    let mut is_nonzero = |name| Ok::<_, ApiError>(fields.take_number(name)?.unwrap_or(0.0) != 0.0);
    let has_frequency_penalty = is_nonzero("frequency_penalty")?;
    let has_presence_penalty = is_nonzero("presence_penalty")?;
    let best_of = fields.take_integer("best_of", 0..=usize::MAX)?;
    let logit_bias: Option<Map<String, Value>> = fields.take("logit_bias", "an object")?;
    let suffix = fields.take_string("suffix")?;
    let effects = [
        ("frequency_penalty", has_frequency_penalty),
        ("presence_penalty", has_presence_penalty),
        ("best_of", best_of.is_some_and(|best_of| best_of > count)),
        ("logit_bias", logit_bias.is_some_and(|it| !it.is_empty())),
        ("suffix", suffix.is_some_and(|suffix| !suffix.is_empty())),
    ];
    match effects.into_iter().find(|(_, has_effect)| *has_effect) {
        Some((name, _)) => Err(ApiError::from_invalid_field(name, "is not supported")),
        None => Ok(()),
    }
}

impl CompletionRequest {
    pub fn parse(mut fields: JsonFields, model: &Model) -> Result<Self, ApiError> {
        let vocabulary = model.vocabulary();
        let expected_prompt = format!(
            "a string, an array of token indices below {}, or a list of those",
            vocabulary.len()
        );
        let parse_prompts = |value: &Value| parse_prompts(value, vocabulary);
        let prompts = fields.take_with("prompt", &expected_prompt, parse_prompts)?;
        let stream_options: Option<StreamOptions> =
            fields.take("stream_options", "an object with a Boolean include_usage")?;
        let top_logprob_count = fields.take_integer("logprobs", 0..=usize::MAX)?;
        let request = Self {
            prompts: prompts.unwrap_or_else(|| vec![String::new()]),
            options: take_options(&mut fields, model)?,
            echo: fields.take_flag("echo")?,
            top_logprob_count: top_logprob_count.map(|count| count.min(vocabulary.len())),
            is_streamed: fields.take_flag("stream")?,
            streams_usage: stream_options.is_some_and(|it| it.include_usage == Some(true)),
        };
        take_unsupported_fields(&mut fields, request.options.count)?;
        fields.reject_unknown_fields()?;

        let choice_count = request.get_choice_count();
        if choice_count > MAX_CHOICES {
            let problem = format!(
                "times the number of prompts must be at most {MAX_CHOICES}, not {choice_count}"
            );
            let field = request.get_count_field();
            return Err(ApiError::from_invalid_field(field, problem));
        }
        request.check_generated_chars(request.get_max_tokens().unwrap_or(0) * choice_count)?;
        Ok(request)
    }

    fn get_max_tokens(&self) -> Option<usize> {
        Some(self.options.length).filter(|length| *length != GenerateOptions::NATURAL_LENGTH)
    }

    fn get_count_field(&self) -> &'static str {
        self.options.beam.map_or("n", |_| "beam")
    }

    fn get_choices_per_prompt(&self) -> usize {
        self.options.beam.unwrap_or(self.options.count)
    }

    fn get_choice_count(&self) -> usize {
        self.get_choices_per_prompt() * self.prompts.len()
    }

    fn count_prompt_chars(&self) -> usize {
        self.prompts.iter().map(|it| it.chars().count()).sum()
    }

    /// Fails if the response is too large with `generated_chars` characters over all choices.
    pub fn check_generated_chars(&self, generated_chars: usize) -> Result<(), ApiError> {
        let (limit, condition) = match self.top_logprob_count {
            None => (MAX_RESPONSE_CHARS, ""),
            Some(count) => (
                MAX_SCORED_CHARS.min(MAX_TOP_LOGPROBS / count.max(1)),
                " with this `logprobs`",
            ),
        };
        let prompt_chars = self.count_prompt_chars() * self.get_choices_per_prompt();
        if prompt_chars + generated_chars <= limit {
            return Ok(());
        }
        let (field, problem) = match self.get_max_tokens() {
            _ if prompt_chars > limit => ("prompt", "is too long"),
            Some(_) => ("max_tokens", "is too large"),
            None if self.get_choice_count() > 1 => (self.get_count_field(), "is too large"),
            None => ("max_tokens", "is required"),
        };
        let problem = format!(
            "{problem}: a response{condition} has at most {} characters, prompts included",
            format_count(limit)
        );
        Err(ApiError::from_invalid_field(field, problem))
    }

    pub fn estimate_cost(&self, model: &Model) -> JobCost {
        let options = &self.options;
        // Without a label, the prompt is prefilled for each one.
        let class_count = (options.label.as_ref()).map_or(model.labels().len().max(1), |_| 1);
        let prefill_steps = self.count_prompt_chars() * class_count;
        let mut row_count = self.get_choice_count();
        if options.pattern.is_some() || options.beam.is_some() {
            row_count = row_count.max(ASSUMED_SEARCH_WIDTH);
        }
        let length = self.get_max_tokens().unwrap_or(ASSUMED_NATURAL_LENGTH);
        let pattern_steps = options
            .pattern
            .as_ref()
            .map_or(0, |_| ASSUMED_PATTERN_STEPS);
        JobCost {
            prefill_steps,
            total_steps: prefill_steps + pattern_steps + row_count * length,
        }
    }
}
