//! The host's state of one sample while it is generated.

use std::ops::Range;

use super::chunk::FinishReason;
use super::constraints::repetition::{MIN_RUN_LIMIT, RepetitionLoop, RepetitionTracker};
use super::request::{DecodeRequest, Termination};

/// Escaping a repetition loop replaces at most this many tokens, all of them inside its run.
const MAX_REWIND_LEN: usize = MIN_RUN_LIMIT;

#[derive(Clone, Default)]
pub struct SequenceState {
    /// An index into the request's classes.
    pub class: usize,
    /// The generated tokens that have not been discarded. The indices below refer to these.
    tokens: Vec<u16>,
    /// The number of generated tokens before `tokens`.
    discarded_count: usize,
    /// The tokens before this index have been emitted as text.
    emitted_end: usize,
    /// The tokens before this index are never rewound, so each escape from a loop makes progress.
    committed_end: usize,
    /// `repetition` has advanced to this index.
    tracked_end: usize,
    repetition: RepetitionTracker,
    is_prompt_emitted: bool,
    termination: Option<Termination>,
    /// Whether the model generated a label in place of a character.
    pub is_malformed: bool,
    /// The model's log-probability of the tokens, once it is known.
    pub log_prob: Option<f64>,
}

impl SequenceState {
    pub fn new(class: usize, request: &DecodeRequest) -> Self {
        let is_finished = request.get_max_token_count() == 0;
        Self {
            class,
            termination: is_finished.then_some(Termination::after_last_token(FinishReason::Length)),
            ..Self::default()
        }
    }

    pub fn from_finished(class: usize, tokens: Vec<u16>, termination: Termination) -> Self {
        Self {
            class,
            tokens,
            termination: Some(termination),
            ..Self::default()
        }
    }

    pub fn get_finish_reason(&self) -> Option<FinishReason> {
        self.termination.map(|termination| termination.reason)
    }

    /// Returns the generated tokens that have not been discarded.
    pub fn get_tokens(&self) -> &[u16] {
        &self.tokens
    }

    /// Returns [`Self::get_tokens`] without a last token that only marks the end.
    pub fn get_text_tokens(&self) -> &[u16] {
        let excludes_last_token = self.termination.is_some_and(|end| end.excludes_last_token);
        &self.tokens[..self.tokens.len() - usize::from(excludes_last_token)]
    }

    pub fn get_token_count(&self) -> usize {
        self.discarded_count + self.tokens.len()
    }

    pub fn get_char_count(&self) -> usize {
        self.discarded_count + self.get_text_tokens().len()
    }

    /// Appends `tokens` until the sample ends.
    pub fn append_tokens(&mut self, tokens: impl Iterator<Item = u16>, request: &DecodeRequest) {
        for token in tokens {
            let token_count = self.get_token_count();
            self.termination = request.find_termination(&self.tokens, token_count, token, true);
            self.is_malformed |= request.is_label(token);
            self.tokens.push(token);
            if self.termination.is_some() {
                return;
            }
        }
    }

    /// Returns the first loop in the tokens appended since the last call, with the indices at
    /// which [`Self::escape_loop`] may replace a token. The caller must then escape the loop.
    pub fn detect_loop(
        &mut self,
        request: &DecodeRequest,
    ) -> Option<(RepetitionLoop, Range<usize>)> {
        let start = std::mem::replace(&mut self.tracked_end, self.tokens.len());
        let detected = (self.repetition).advance(&self.tokens, start, request.repetition_limit?)?;
        let first_exit = detected.end.saturating_sub(MAX_REWIND_LEN);
        Some((detected, first_exit.max(self.committed_end)..detected.end))
    }

    /// Returns the tokens in `range`, after up to `prefix_len` earlier tokens, context included.
    pub fn get_history(
        &self,
        range: Range<usize>,
        prefix_len: usize,
        request: &DecodeRequest,
    ) -> Vec<u32> {
        let context_len = prefix_len.saturating_sub(range.start);
        let mut history = request.get_context_suffix(self.class, context_len);
        let generated = &self.tokens[range.start.saturating_sub(prefix_len)..range.end];
        history.extend(generated.iter().map(|token| u32::from(*token)));
        history
    }

    /// Replaces the tokens from `exit` on with the first of `candidates` that ends the loop's run,
    /// and returns that token. If none does, the old token is kept.
    pub fn escape_loop(
        &mut self,
        detected: RepetitionLoop,
        exit: usize,
        candidates: &[u16],
        request: &DecodeRequest,
    ) -> u16 {
        let old_token = self.tokens[exit];
        self.tokens.truncate(exit);
        let ends_run = |token: &u16| !detected.is_continued_by(&mut self.tokens, *token);
        let token = candidates.iter().copied().find(ends_run);
        let token = token.unwrap_or(old_token);
        self.append_tokens(std::iter::once(token), request);
        self.repetition.rewind(detected.end - exit);
        self.tracked_end = exit;
        self.committed_end = exit + 1;
        token
    }

    /// Returns the text that has not been emitted and can no longer be rewound.
    pub fn take_text(&mut self, request: &DecodeRequest) -> String {
        let rewindable_count = match self.termination {
            Some(_) => 0,
            None => {
                let untracked_count = self.tokens.len() - self.tracked_end;
                (self.repetition.get_run_len() + untracked_count).min(MAX_REWIND_LEN)
            }
        };
        let end = self.get_text_tokens().len() - rewindable_count;
        let new_tokens = &self.tokens[self.emitted_end..end.max(self.emitted_end)];
        self.emitted_end += new_tokens.len();

        let mut text = String::with_capacity(new_tokens.len());
        if !std::mem::replace(&mut self.is_prompt_emitted, true) {
            text += &request.prompt;
        }
        text.extend(request.decode_tokens(new_tokens));
        text
    }

    /// Discards emitted tokens that no constraint reads again, which bounds the memory.
    pub fn discard_emitted_tokens(&mut self, request: &DecodeRequest) {
        let history_len = request.get_history_len();
        // Waiting for twice the history amortises the move.
        if self.emitted_end < 2 * history_len {
            return;
        }
        let count = self.emitted_end - history_len;
        self.tokens.drain(..count);
        self.discarded_count += count;
        self.emitted_end -= count;
        self.tracked_end -= count;
        self.committed_end = self.committed_end.saturating_sub(count);
    }
}
