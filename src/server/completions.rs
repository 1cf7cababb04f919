//! Computes the responses of OpenAI's completions API, whole or streamed. A token is a character.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use charrnn::{GenerateOptions, Model, Novelty, Prompt};

use super::api_error::ApiError;
use super::choice::{Choice, StopSequenceTrimmer, format_finish_reason};
use super::completion_request::CompletionRequest;
use super::logprobs::LogprobScorer;
use super::scheduler::JobContext;
use super::worker::Worker;

/// The model's name in the API. Its file name would reveal a path on the server.
pub const MODEL_ID: &str = "charrnn";
const END_OF_STREAM: &str = "[DONE]";

#[derive(Clone, Copy, Default, serde::Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

/// The fields that all events of a stream share, and that a restarted job keeps.
#[derive(serde::Serialize)]
struct CompletionHeader {
    id: String,
    object: &'static str,
    created: u64,
    model: &'static str,
    /// The seed of every prompt. If the request has none, it is set when generation starts.
    seed: Option<u64>,
}

/// A whole response or, in a stream, one event.
#[derive(serde::Serialize)]
struct Completion<'a> {
    #[serde(flatten)]
    header: &'a mut CompletionHeader,
    choices: Vec<Choice>,
    usage: Option<Usage>,
    /// The notices that `generate` would print, such as the substitutions in a prompt.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notices: Vec<String>,
}

pub struct CompletionJob {
    request: CompletionRequest,
    model: &'static Model,
    novelty: Option<&'static Novelty>,
    header: CompletionHeader,
}

impl CompletionJob {
    pub fn new(
        request: CompletionRequest,
        model: &'static Model,
        novelty: Option<&'static Novelty>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let created = (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |time| time.as_secs());
        let header = CompletionHeader {
            id: format!("cmpl-{created}-{}", NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            object: "text_completion",
            created,
            model: MODEL_ID,
            seed: request.options.seed,
        };
        Self {
            request,
            model,
            novelty,
            header,
        }
    }

    pub fn run(&mut self, worker: &mut Worker, context: &JobContext) -> Result<(), ApiError> {
        let mut writer = CompletionWriter {
            request: &self.request,
            context,
            completion: Completion {
                header: &mut self.header,
                choices: Vec::new(),
                usage: None,
                notices: Vec::new(),
            },
            usage: Usage::default(),
            finished_count: 0,
        };
        for prompt in &self.request.prompts {
            writer.complete_prompt(prompt, self.model, self.novelty, worker)?;
        }
        writer.finish();
        Ok(())
    }
}

/// The state of one run of a [`CompletionJob`].
struct CompletionWriter<'a> {
    request: &'a CompletionRequest,
    context: &'a JobContext<'a>,
    /// The part of the response that has not been sent yet.
    completion: Completion<'a>,
    usage: Usage,
    finished_count: usize,
}

impl CompletionWriter<'_> {
    fn complete_prompt(
        &mut self,
        prompt: &str,
        model: &Model,
        novelty: Option<&Novelty>,
        worker: &mut Worker,
    ) -> Result<(), ApiError> {
        let (request, context) = (self.request, self.context);
        let generator = worker.session.generate(&GenerateOptions {
            prompt: prompt.to_owned(),
            seed: self.completion.header.seed,
            ..request.options.clone()
        })?;
        if let Some(known) = novelty {
            generator.only_new_items(known)?;
        }
        self.completion.header.seed = Some(generator.seed());
        (self.completion.notices).extend_from_slice(generator.notices());
        let prompt_text = generator.prompt().to_owned();
        self.usage.prompt_tokens += prompt_text.chars().count();

        let first_index = self.finished_count;
        let mut trimmer = StopSequenceTrimmer::new(generator.list_stop_texts());
        let mut scorer = None;
        let mut is_first_chunk = true;
        while let Some(chunk) = generator.next_while(|| context.should_continue()) {
            let chunk = chunk?;
            if let Some(summary) = chunk.summary {
                self.usage.completion_tokens += summary.char_count;
                request.check_generated_chars(self.usage.completion_tokens)?;
            }
            if let Some(top_count) = request.top_logprob_count.filter(|_| is_first_chunk) {
                let inspector = worker.inspector.restart(None, chunk.label.as_deref())?;
                let prompt = Prompt::new(model, prompt)?;
                let echo = request.echo;
                scorer = Some(LogprobScorer::new(
                    inspector, context, &prompt, echo, top_count,
                )?);
            }
            let prompt_bytes = if is_first_chunk { prompt_text.len() } else { 0 };
            let (prefix, generated) = chunk.text.split_at(prompt_bytes);
            let finish_reason = chunk.summary.map(|summary| summary.finish_reason);
            let generated = trimmer.push_text(generated, finish_reason);
            let logprobs = scorer.as_mut().map(|scorer| scorer.score_text(&generated));
            self.add_choice_part(Choice {
                index: self.finished_count,
                text: [if request.echo { prefix } else { "" }, &generated].concat(),
                logprobs: logprobs.transpose()?,
                finish_reason: finish_reason.map(format_finish_reason),
                label: chunk.label,
            });
            is_first_chunk = finish_reason.is_some();
            self.finished_count += usize::from(is_first_chunk);
        }

        let found_count = self.finished_count - first_index;
        let requested_count = generator.requested_count();
        if found_count == requested_count {
            return Ok(());
        }
        context.check()?;
        let cause = generator.describe_early_stop().unwrap_or_default();
        let prefix = format!("found only {found_count} of {requested_count}; ");
        Err(ApiError::from_message(&cause).with_prefix(&prefix))
    }

    fn add_choice_part(&mut self, part: Choice) {
        let completion = &mut self.completion;
        match completion.choices.get_mut(part.index) {
            Some(choice) => choice.append(part),
            None => completion.choices.push(part),
        }
        if self.request.is_streamed {
            self.context.send_json(completion);
            completion.choices.clear();
            completion.notices.clear();
        }
    }

    fn finish(mut self) {
        self.usage.total_tokens = self.usage.prompt_tokens + self.usage.completion_tokens;
        self.completion.usage = Some(self.usage);
        if !self.request.is_streamed || self.request.streams_usage {
            self.context.send_json(&self.completion);
        }
        if self.request.is_streamed {
            self.context.send(END_OF_STREAM.into());
        }
    }
}
