//! `POST /playground/inspect`: the model's prediction at each character of a prompt.

use std::collections::BTreeMap;

use charrnn::{Inspector, Model, Prompt, TokenInspection, TokenProbability, Unit};

use super::api_error::ApiError;
use super::json_fields::JsonFields;
use super::limits::MAX_SCORED_CHARS;
use super::scheduler::{JobContext, JobCost};
use super::worker::Worker;
use crate::cli::terminal::format_count;

/// The number of next characters that the response lists at each position.
const TOP_COUNT: usize = 5;

/// Reads a character of a prompt as `model_text`, which [`Prompt::list_chars`] gives. A character
/// without a substitute has the loss of an unknown character, and does not change the state.
pub fn read_char(
    inspector: &mut Inspector,
    char: char,
    model_text: &str,
) -> charrnn::Result<TokenInspection> {
    let mut model_chars = model_text.chars();
    let mut inspection = inspector.read(model_chars.next().unwrap_or(char))?;
    for model_char in model_chars {
        let previous_loss = inspection.loss;
        inspection = inspector.read(model_char)?;
        inspection.loss = previous_loss.zip(inspection.loss).map(|(a, b)| a + b);
    }
    inspection.char = char;
    Ok(inspection)
}

pub struct InspectionRequest {
    prompt: Prompt,
    item_end: Option<char>,
    unit: Option<Unit>,
    /// The labels that the text may have, with their prior weights. `None` stands for no label.
    classes: Vec<(Option<String>, f64)>,
}

/// The text as read under one label.
struct ClassInspection {
    log_weight: f64,
    next_tokens: Vec<TokenProbability>,
}

#[derive(Default, serde::Serialize)]
struct InspectionResponse<'a> {
    /// One entry per character of the normalised text, given `label`.
    #[serde(rename = "readings")]
    inspections: Vec<TokenInspection>,
    /// The most probable label given the text.
    label: Option<&'a str>,
    /// The most probable characters after the text, marginalised over the labels.
    next: Vec<(char, f64)>,
}

impl InspectionRequest {
    pub fn parse(mut fields: JsonFields, model: &Model) -> Result<Self, ApiError> {
        let shape = model.shape();
        let text = fields.take_string("text")?.unwrap_or_default();
        let layer = fields.take_integer("layer", 0..=shape.layers - 1)?;
        let index = fields.take_integer("unit", 0..=shape.hidden - 1)?;
        let label = fields.take_string("label")?;
        fields.reject_unknown_fields()?;
        if text.chars().count() > MAX_SCORED_CHARS {
            let problem = format!("exceeds {} characters", format_count(MAX_SCORED_CHARS));
            return Err(ApiError::from_invalid_field("text", problem));
        }
        let labels = model.labels().into_iter().filter(|label| label.count > 0);
        let mut classes = Vec::from_iter(labels.map(|it| (Some(it.name), it.count as f64)));
        if label.is_some() || classes.is_empty() {
            classes = vec![(label, 1.0)];
        }
        let layer = layer.unwrap_or(0);
        Ok(Self {
            prompt: Prompt::new(model, &text)?,
            item_end: model.item_end(),
            unit: index.map(|index| Unit { layer, index }),
            classes,
        })
    }

    pub fn estimate_cost(&self) -> JobCost {
        JobCost {
            prefill_steps: 0,
            total_steps: self.prompt.list_chars().count() * self.classes.len(),
        }
    }

    pub fn run(&self, worker: &mut Worker, context: &JobContext) -> Result<(), ApiError> {
        let mut response = InspectionResponse::default();
        let mut max_log_weight = f64::NEG_INFINITY;
        let mut class_inspections = Vec::new();
        for (label, prior_weight) in &self.classes {
            let inspector = worker.inspector.restart(self.unit, label.as_deref())?;
            let inspections = self.read_text(inspector, context)?;
            let losses = inspections.iter().filter_map(|inspection| inspection.loss);
            let log_weight = prior_weight.ln() - losses.map(f64::from).sum::<f64>();
            if log_weight > max_log_weight {
                max_log_weight = log_weight;
                response.inspections = inspections;
                response.label = label.as_deref();
            }
            // Zero lists the whole distribution.
            inspector.set_top_count(0);
            class_inspections.push(ClassInspection {
                log_weight,
                next_tokens: inspector.list_top_tokens(),
            });
        }
        response.next = marginalise_next_tokens(&class_inspections, max_log_weight);
        context.send_json(&response);
        Ok(())
    }

    fn read_text(
        &self,
        inspector: &mut Inspector,
        context: &JobContext,
    ) -> Result<Vec<TokenInspection>, ApiError> {
        inspector.set_top_count(TOP_COUNT);
        let mut inspections = Vec::new();
        for (char, model_text) in self.prompt.list_chars() {
            context.check()?;
            // Unlike a prompt, the text may hold several items.
            inspections.push(match self.item_end == Some(char) {
                true => inspector.read(char)?,
                false => read_char(inspector, char, model_text)?,
            });
        }
        // If no character was read, this feeds the model's start text, as generation does.
        inspector.read_prompt("")?;
        Ok(inspections)
    }
}

fn marginalise_next_tokens(classes: &[ClassInspection], max_log_weight: f64) -> Vec<(char, f64)> {
    let get_weight = |class: &ClassInspection| (class.log_weight - max_log_weight).exp();
    let total_weight: f64 = classes.iter().map(get_weight).sum();
    let mut probabilities = BTreeMap::new();
    for class in classes {
        let posterior = get_weight(class) / total_weight;
        for token in &class.next_tokens {
            *probabilities.entry(token.char).or_default() +=
                posterior * f64::from(token.probability);
        }
    }
    let mut top_tokens: Vec<(char, f64)> = probabilities.into_iter().collect();
    top_tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    top_tokens.truncate(TOP_COUNT);
    top_tokens
}
