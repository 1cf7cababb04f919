//! Computes the `logprobs` of a choice. They are the model's own, before temperature and filters.

use charrnn::{Inspector, Prompt};
use serde_json::{Map, Value};

use super::api_error::ApiError;
use super::inspection::read_char;
use super::scheduler::JobContext;

/// Each list has one entry per character. The first character of running text has no context, so
/// its entries are null.
#[derive(Default, serde::Serialize)]
pub struct Logprobs {
    tokens: Vec<char>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// The offset in characters from the start of the prompt.
    text_offset: Vec<usize>,
}

impl Logprobs {
    pub fn append(&mut self, next: Self) {
        self.tokens.extend(next.tokens);
        self.token_logprobs.extend(next.token_logprobs);
        self.top_logprobs.extend(next.top_logprobs);
        self.text_offset.extend(next.text_offset);
    }
}

/// Scores one choice, part by part.
pub struct LogprobScorer<'a> {
    inspector: &'a mut Inspector<'static>,
    context: &'a JobContext<'a>,
    top_count: usize,
    offset: usize,
    /// The entries that have not been taken yet.
    logprobs: Logprobs,
}

impl<'a> LogprobScorer<'a> {
    /// Reads `prompt` with an `inspector` in its initial state. The prompt's entries are kept only
    /// with `echo`, which has no other effect.
    pub fn new(
        inspector: &'a mut Inspector<'static>,
        context: &'a JobContext<'a>,
        prompt: &Prompt,
        echo: bool,
        top_count: usize,
    ) -> Result<Self, ApiError> {
        inspector.set_top_count(top_count.max(1));
        let mut scorer = Self {
            inspector,
            context,
            top_count,
            offset: 0,
            logprobs: Logprobs::default(),
        };
        for (char, model_text) in prompt.list_chars() {
            scorer.score_char(char, model_text)?;
        }
        // If no character was read, this feeds the model's start text, as generation does.
        scorer.inspector.read_prompt("")?;
        if !echo {
            scorer.logprobs = Logprobs::default();
        }
        Ok(scorer)
    }

    /// Scores `generated` text, and returns all entries that have not been returned yet.
    pub fn score_text(&mut self, generated: &str) -> Result<Logprobs, ApiError> {
        for char in generated.chars() {
            self.score_char(char, char.encode_utf8(&mut [0; 4]))?;
        }
        Ok(std::mem::take(&mut self.logprobs))
    }

    fn score_char(&mut self, char: char, model_text: &str) -> Result<(), ApiError> {
        self.context.check()?;
        let top_tokens = self.inspector.list_top_tokens();
        let logprob = (read_char(self.inspector, char, model_text)?.loss).map(|loss| -loss);
        let top_logprobs = logprob.map(|logprob| {
            let top_entries = top_tokens.iter().take(self.top_count).map(|token| {
                let probability = token.probability.max(f32::MIN_POSITIVE);
                (token.char, probability.ln())
            });
            let entries = top_entries.chain([(char, logprob)]);
            Map::from_iter(entries.map(|(char, logprob)| (char.into(), logprob.into())))
        });
        self.logprobs.tokens.push(char);
        self.logprobs.token_logprobs.push(logprob);
        self.logprobs.top_logprobs.push(top_logprobs);
        self.logprobs.text_offset.push(self.offset);
        self.offset += 1;
        Ok(())
    }
}
