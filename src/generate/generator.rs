//! Runs batches or a search, and yields the samples in order.

use std::collections::VecDeque;

use super::batch::{DecodeBatch, score_sequences};
use super::beam_search::{BeamSearch, SearchContext};
use super::chunk::{SampleSummary, TextChunk};
use super::decoder::{Decoder, DecoderConfig, DecoderJob};
use super::item_filter::{ItemFilter, RejectionCounts};
use super::logits_processor::log_sum_exp;
use super::options::{GenerateOptions, MAX_LENGTH};
use super::request::DecodeRequest;
use super::sequence::SequenceState;
use crate::backend::DeviceOptions;
use crate::error::Result;
use crate::eval::loss::BATCHING_SPEEDUP;
use crate::eval::novelty::Novelty;
use crate::message::{Message, OptionName, message};
use crate::model::{Model, State};
use crate::ops::RuntimeParams;
use crate::random;
use crate::runtime::SelectedDevice;

/// The limit on the characters of a batch, which are buffered until their sample is yielded.
const MAX_BUFFERED_CHARS: usize = 1 << 23;
/// At this many steps per run, the overhead of starting a run is negligible.
const MAX_STEPS_PER_RUN: usize = 1024;
/// Most items end within this many characters, and the steps after the end are wasted.
const ITEM_STEPS_PER_RUN: usize = 16;
/// Most sentences end within this many characters.
const SENTENCE_STEPS_PER_RUN: usize = 64;

/// An iterator over the chunks of the samples. It holds its device until it is dropped.
///
/// It ends early if it finds no more acceptable samples. [`Self::describe_early_stop`] and
/// [`Self::rejection_counts`] give the cause.
pub struct Generator {
    decoder: Decoder,
    request: DecodeRequest,
    /// One row per class: the state before the last token of the context.
    initial_states: State,
    search: Option<BeamSearch>,
    seed: u64,
    next_batch_params: RuntimeParams,
    batch: Option<DecodeBatch>,
    item_filter: ItemFilter,
    pending_chunks: VecDeque<TextChunk>,
    reports_log_prob: bool,
    requested_count: usize,
    /// The number of samples that have been yielded or are in `pending_chunks`.
    finished_count: usize,
    has_failed: bool,
}

impl Model {
    /// Starts generating.
    ///
    /// ```
    /// use charrnn::{GenerateOptions, Model};
    ///
    /// let options = GenerateOptions {
    ///     prompt: "ROMEO:".into(),
    ///     length: 100,
    ///     ..Default::default()
    /// };
    /// let mut text = String::new();
    /// for chunk in Model::builtin()?.generate(&options)? {
    ///     text += &chunk?.text;
    /// }
    /// assert_eq!(text.chars().count(), 106);
    /// # Ok::<(), charrnn::Error>(())
    /// ```
    pub fn generate(&self, options: &GenerateOptions) -> Result<Generator> {
        Generator::new(self, options, 0.0, &mut None)
    }

    /// Returns an endless generator of up to `count` sequences, on the device for a long job.
    pub(crate) fn create_benchmark_generator(
        &self,
        count: usize,
        device: &DeviceOptions,
    ) -> Result<Generator> {
        let options = GenerateOptions {
            length: MAX_STEPS_PER_RUN,
            count,
            device: device.clone(),
            ..GenerateOptions::default()
        };
        let mut generator = Generator::new(self, &options, f64::INFINITY, &mut None)?;
        generator.request.length = MAX_LENGTH;
        Ok(generator)
    }
}

fn configure_decoder(
    model: &Model,
    request: &DecodeRequest,
    options: &GenerateOptions,
    search: Option<&BeamSearch>,
) -> DecoderConfig {
    let typical_length = match request.is_list() {
        true => request.get_max_token_count().min(ITEM_STEPS_PER_RUN),
        false => request.length,
    };
    let count = options.beam.unwrap_or(options.count);
    let batch_size = search.map_or(count, BeamSearch::get_width);
    let max_batch_size = MAX_BUFFERED_CHARS / (typical_length + request.prompt.len()).max(1);
    let prefill_len = request.get_context_len() - 1;
    let batch_cost = batch_size.max(count).div_ceil(BATCHING_SPEEDUP) as f64;
    let mut config = DecoderConfig::new(prefill_len);
    let token_count = typical_length as f64 * batch_cost + config.prefill_len as f64;
    config.total_macs = model.shape().parameters() as f64 * token_count;
    config.max_batch_size = batch_size.min(max_batch_size).max(1);
    match search {
        Some(search) => config.narrow_batch_size = Some(search.get_narrow_width(request)),
        None => {
            config.steps_per_run = match request.ends_at_sentence_boundary() {
                true => SENTENCE_STEPS_PER_RUN,
                false => typical_length.clamp(1, MAX_STEPS_PER_RUN),
            };
            config.has_replay = request.repetition_limit.is_some();
            if options.log_prob {
                config.enable_scoring(prefill_len + typical_length.max(1));
            }
        }
    }
    config
}

/// Returns each class's state after the prompt, and conditions the class probabilities on the
/// prompt. `decoder` has prefilled the first class.
fn prefill_classes(
    decoder: &mut Decoder,
    request: &mut DecodeRequest,
    model: &Model,
) -> Result<State> {
    let class_count = request.classes.len();
    if class_count == 1 || request.get_context_len() == 1 {
        return Ok(decoder.read_prefill_state()?.select(&vec![0; class_count]));
    }
    let mut states = State::zero(model.shape(), class_count);
    let mut log_weights = Vec::new();
    for (index, class) in request.classes.iter().enumerate() {
        let tokens = request.get_prefill_tokens(index);
        let log_likelihood = decoder.prefill_and_score(&tokens, request.get_first_input(index))?;
        log_weights.push(class.probability.ln() + log_likelihood);
        states.copy_sequences_from(index, &decoder.read_prefill_state()?);
    }
    let log_total = log_sum_exp(log_weights.iter().copied());
    for (class, log_weight) in request.classes.iter_mut().zip(log_weights) {
        class.probability = (log_weight - log_total).exp().max(f64::MIN_POSITIVE);
    }
    Ok(states)
}

impl Generator {
    /// Starts a job whose device is selected as for at least `min_macs`. Unless `options` are
    /// invalid, it takes `previous`, a generator of the same model and device, to reuse its decoder.
    pub(super) fn new(
        model: &Model,
        options: &GenerateOptions,
        min_macs: f64,
        previous: &mut Option<Self>,
    ) -> Result<Self> {
        let mut request = DecodeRequest::new(model, options)?;
        let seed = options.seed.unwrap_or_else(random::generate_seed);
        let search = BeamSearch::new(&request, options, seed)?;
        let mut config = configure_decoder(model, &request, options, search.as_ref());
        config.total_macs = config.total_macs.max(min_macs);

        let prefill_tokens = request.get_prefill_tokens(0);
        let previous_decoder = previous.take().map(|generator| generator.decoder);
        let mut decoder = match previous_decoder.filter(|decoder| decoder.config == config) {
            Some(mut decoder) => {
                decoder.prefill(&prefill_tokens)?;
                decoder
            }
            None => {
                let job = DecoderJob {
                    weights: &model.weights,
                    prefill_tokens: &prefill_tokens,
                    config,
                };
                Decoder::launch(&job, &options.device)?
            }
        };
        Ok(Self {
            initial_states: prefill_classes(&mut decoder, &mut request, model)?,
            decoder,
            search,
            seed,
            next_batch_params: options.to_runtime_params(seed, model.shape().vocab),
            batch: None,
            item_filter: ItemFilter::new(options.is_greedy() && request.classes.len() == 1),
            request,
            pending_chunks: VecDeque::new(),
            reports_log_prob: options.log_prob,
            requested_count: options.beam.unwrap_or(options.count),
            finished_count: 0,
            has_failed: false,
        })
    }

    /// Returns the seed, which reproduces these samples on this device.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Returns the device that it runs on.
    pub fn selected_device(&self) -> &SelectedDevice {
        &self.decoder.selected_device
    }

    /// Returns notices for the user, such as the substitutions in the prompt.
    pub fn notices(&self) -> &[String] {
        &self.request.notices
    }

    /// Returns the normalised prompt, which each sample begins with.
    pub fn prompt(&self) -> &str {
        &self.request.prompt
    }

    /// Returns the prompt as the model read it, with substitutes for unknown characters.
    pub fn model_prompt(&self) -> &str {
        &self.request.model_prompt
    }

    /// Returns the normalised stop texts.
    pub fn list_stop_texts(&self) -> Vec<String> {
        let decode = |tokens: &Vec<u16>| self.request.decode_tokens(tokens).collect();
        self.request.stop_sequences.iter().map(decode).collect()
    }

    /// Returns the number of requested samples.
    pub fn requested_count(&self) -> usize {
        self.requested_count
    }

    /// Returns the cause or the remedy, once it has stopped with fewer samples than requested.
    pub fn describe_early_stop(&self) -> Option<Message> {
        if self.finished_count == self.requested_count {
            return None;
        }
        let exhaustion = (self.search.as_ref()).and_then(BeamSearch::describe_exhaustion);
        if exhaustion.is_some() || !self.item_filter.is_rejection_limit_reached() {
            return exhaustion;
        }
        let counts = self.item_filter.rejection_counts;
        let is_length_the_cause =
            counts.too_long > counts.copies + counts.duplicates + counts.empty;
        Some(match is_length_the_cause {
            true => message!["try a larger ", OptionName("length")],
            false => message![
                "try a higher ",
                OptionName("temperature"),
                ", or a shorter prompt"
            ],
        })
    }

    /// Returns the maximum number of generated characters per sample.
    pub fn length(&self) -> usize {
        self.request.length
    }

    /// Returns the number of sequences that it samples in parallel.
    pub fn batch_size(&self) -> usize {
        self.decoder.programs.sampler.batch_size()
    }

    /// Returns the number of items of a list that have been rejected so far.
    pub fn rejection_counts(&self) -> RejectionCounts {
        self.item_filter.rejection_counts
    }

    /// Restricts a list to items that are neither in `known` nor in its output so far. Items are
    /// compared as the model read them, ignoring case.
    pub fn only_new_items(&mut self, known: &Novelty) -> Result<()> {
        if self.request.is_list() {
            self.item_filter.known_items = Some(known.items()?.into());
        }
        Ok(())
    }

    /// Returns the next chunk, or `None` as soon as `should_continue` returns false. That is called
    /// before each run of the device, and a chunk may take many runs.
    pub fn next_while(&mut self, should_continue: impl Fn() -> bool) -> Option<Result<TextChunk>> {
        while should_continue() {
            if let Some(chunk) = self.pending_chunks.pop_front() {
                return Some(Ok(chunk));
            }
            let is_complete = self.finished_count == self.requested_count;
            if is_complete || self.has_failed || self.describe_early_stop().is_some() {
                return None;
            }
            if let Err(error) = self.advance() {
                self.has_failed = true;
                return Some(Err(error));
            }
        }
        None
    }

    /// Returns the current batch, or a new one, after one more run.
    fn run_batch(&mut self) -> Result<DecodeBatch> {
        let mut batch = match self.batch.take() {
            Some(batch) => batch,
            None => {
                let params = self.next_batch_params;
                let batch_size = self.batch_size() as u32;
                self.next_batch_params.first_row = params.first_row.wrapping_add(batch_size);
                DecodeBatch::start(
                    &mut self.decoder,
                    &self.request,
                    &self.initial_states,
                    params,
                )?
            }
        };
        if !batch.is_finished() {
            batch.sample_tokens(&mut self.decoder, &self.request)?;
        }
        Ok(batch)
    }

    /// Returns the text of `sequence` that can be streamed before its batch has finished.
    fn take_partial_text(&self, sequence: &mut SequenceState) -> String {
        let text = sequence.take_text(&self.request);
        if !self.reports_log_prob {
            sequence.discard_emitted_tokens(&self.request);
        }
        text
    }

    /// Returns the device's number of dispatches so far, if it counts them.
    pub(crate) fn get_dispatch_count(&self) -> Option<u64> {
        self.decoder.backend.get_dispatch_count()
    }

    /// Runs the sampler once and returns the number of generated tokens.
    pub(crate) fn sample_and_discard(&mut self) -> Result<usize> {
        let count_tokens = |batch: &DecodeBatch| -> usize {
            let sequences = batch.sequences.iter();
            sequences.map(SequenceState::get_token_count).sum()
        };
        let previous_count = self.batch.as_ref().map_or(0, count_tokens);
        let mut batch = self.run_batch()?;
        for sequence in &mut batch.sequences {
            std::hint::black_box(self.take_partial_text(sequence));
        }
        Ok(count_tokens(self.batch.insert(batch)).saturating_sub(previous_count))
    }

    /// Runs the device once, and queues the resulting chunks.
    fn advance(&mut self) -> Result<()> {
        if let Some(search) = &mut self.search {
            let sequences = search.advance(&mut SearchContext {
                decoder: &mut self.decoder,
                request: &self.request,
                initial_states: &self.initial_states,
                known_items: self.item_filter.known_items.as_deref(),
            })?;
            return self.queue_samples(sequences);
        }
        let mut batch = self.run_batch()?;
        if batch.is_finished() {
            return self.queue_samples(batch.sequences);
        }
        // The first sample streams. An item cannot, because it may yet be rejected.
        if !self.request.is_list() {
            let text = self.take_partial_text(&mut batch.sequences[0]);
            if !text.is_empty() {
                self.pending_chunks.push_back(TextChunk {
                    text,
                    summary: None,
                    label: None,
                });
            }
        }
        self.batch = Some(batch);
        Ok(())
    }

    fn queue_samples(&mut self, sequences: Vec<SequenceState>) -> Result<()> {
        let request = &self.request;
        let is_accepted = |item: &SequenceState| {
            !request.is_list() || self.item_filter.accept_item(item, request)
        };
        let accepted = sequences.into_iter().filter(is_accepted);
        let mut accepted =
            Vec::from_iter(accepted.take(self.requested_count - self.finished_count));
        score_sequences(&mut self.decoder, request, &mut accepted)?;
        for mut sequence in accepted {
            let summary = SampleSummary {
                index: self.finished_count,
                char_count: sequence.get_char_count(),
                log_prob: sequence.log_prob.filter(|_| self.reports_log_prob),
                finish_reason: (sequence.get_finish_reason()).expect("the sequence is finished"),
            };
            self.pending_chunks.push_back(TextChunk {
                text: sequence.take_text(request),
                summary: Some(summary),
                label: request.classes[sequence.class].label.clone(),
            });
            self.finished_count += 1;
        }
        Ok(())
    }
}

impl Iterator for Generator {
    type Item = Result<TextChunk>;

    fn next(&mut self) -> Option<Result<TextChunk>> {
        self.next_while(|| true)
    }
}
