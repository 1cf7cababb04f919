//! A choice of OpenAI's API. Unlike a sample, its text excludes the stop text and, unless `echo` is
//! set, the prompt.

use charrnn::FinishReason;

use super::logprobs::Logprobs;

/// A whole choice or, in a stream, its next part.
#[derive(serde::Serialize)]
pub struct Choice {
    pub index: usize,
    pub text: String,
    pub logprobs: Option<Logprobs>,
    pub finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

impl Choice {
    pub fn append(&mut self, next_part: Self) {
        self.text += &next_part.text;
        self.finish_reason = next_part.finish_reason;
        self.label = next_part.label;
        if let (Some(logprobs), Some(next_logprobs)) = (&mut self.logprobs, next_part.logprobs) {
            logprobs.append(next_logprobs);
        }
    }
}

pub fn format_finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Length => "length",
        _ => "stop",
    }
}

/// Removes the stop text from the end of each sample.
pub struct StopSequenceTrimmer {
    stop_texts: Vec<String>,
    /// Generated text that is withheld because it may be the beginning of a stop text.
    buffer: String,
}

impl StopSequenceTrimmer {
    pub fn new(stop_texts: Vec<String>) -> Self {
        Self {
            stop_texts,
            buffer: String::new(),
        }
    }

    /// Adds `generated` text, and returns the text that cannot be part of the stop text.
    pub fn push_text(&mut self, generated: &str, finish_reason: Option<FinishReason>) -> String {
        self.buffer += generated;
        let may_end_sample = |stop: &&String| match finish_reason {
            None => true,
            Some(reason) => reason == FinishReason::Stop && self.buffer.ends_with(*stop),
        };
        let candidates = self.stop_texts.iter().filter(may_end_sample);
        let withheld_bytes = candidates.map(String::len).max().unwrap_or(0);
        let end = self.buffer.len().saturating_sub(withheld_bytes);
        let text = (self.buffer.drain(..self.buffer.floor_char_boundary(end))).collect();
        if finish_reason.is_some() {
            self.buffer.clear();
        }
        text
    }
}
