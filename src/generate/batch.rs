//! Samples a batch of sequences on the device, many tokens per run.

use std::ops::Range;

use super::constraints::repetition::RepetitionLoop;
use super::decoder::Decoder;
use super::request::DecodeRequest;
use super::sequence::SequenceState;
use crate::backend::Backend;
use crate::data::{Corpus, Segment};
use crate::error::Result;
use crate::eval::loss::LossProgram;
use crate::model::State;
use crate::ops::RuntimeParams;
use crate::{host_memory, random};

/// A rewound sequence recomputes its state from this many tokens, which is about the effective
/// context of these models.
const REPLAY_PREFIX_LEN: usize = 256;
/// A sample is scored after at most this many context tokens, so that a long prompt is not read
/// again for each sample. Earlier tokens have no effect beyond rounding.
const SCORING_PREFIX_LEN: usize = 2048;
/// Separates the random numbers that select classes from the others of the same seed.
const CLASS_KEY: u32 = 1;

pub struct DecodeBatch {
    /// One sequence per row.
    pub sequences: Vec<SequenceState>,
    /// `[row]`: the next input token.
    inputs: Vec<u32>,
    params: RuntimeParams,
}

impl DecodeBatch {
    /// `initial_states` has one row per class. `params.first_row` is the first sample's index.
    pub fn start(
        decoder: &mut Decoder,
        request: &DecodeRequest,
        initial_states: &State,
        params: RuntimeParams,
    ) -> Result<Self> {
        let key = random::hash_index(!params.seed, CLASS_KEY);
        let sample_class = |row: u32| {
            let word = random::hash_index(key, params.first_row.wrapping_add(row));
            request.select_class(random::to_unit_interval(word).into())
        };
        let batch_size = decoder.programs.sampler.batch_size() as u32;
        let classes: Vec<usize> = (0..batch_size).map(sample_class).collect();
        let state = initial_states.select(&classes);
        (decoder.programs.sampler).write_state(&mut *decoder.backend, &state)?;
        let sequences = (classes.iter()).map(|class| SequenceState::new(*class, request));
        let inputs = classes.iter().map(|class| request.get_first_input(*class));
        Ok(Self {
            sequences: sequences.collect(),
            inputs: inputs.collect(),
            params,
        })
    }

    pub fn is_finished(&self) -> bool {
        (self.sequences.iter()).all(|sequence| sequence.get_finish_reason().is_some())
    }

    /// Runs the sampler once, and appends its tokens to the unfinished sequences.
    pub fn sample_tokens(&mut self, decoder: &mut Decoder, request: &DecodeRequest) -> Result<()> {
        let batch_size = self.sequences.len();
        let sampler = &mut decoder.programs.sampler;
        // `[step][row]`
        let sampled = sampler.sample_tokens(&mut *decoder.backend, &self.inputs, self.params)?;
        // If the highest token is in the vocabulary, all are.
        let max_token = sampled.iter().copied().max().unwrap_or(0);
        request.vocabulary.char(max_token)?;
        (self.inputs).copy_from_slice(&sampled[sampled.len() - batch_size..]);
        let step_count = (sampled.len() / batch_size) as u32;
        self.params.position = self.params.position.wrapping_add(step_count);

        for (row, sequence) in self.sequences.iter_mut().enumerate() {
            if sequence.get_finish_reason().is_none() {
                let tokens = sampled[row..].iter().step_by(batch_size);
                sequence.append_tokens(tokens.map(|token| *token as u16), request);
            }
        }
        self.escape_loops(decoder, request)
    }

    /// Rewinds each sequence that has reached the repetition limit, and replaces one token.
    fn escape_loops(&mut self, decoder: &mut Decoder, request: &DecodeRequest) -> Result<()> {
        let backend = &mut *decoder.backend;
        let programs = &decoder.programs;
        // The batch's state is downloaded only if a row changes.
        let mut state: Option<State> = None;
        for (row, sequence) in self.sequences.iter_mut().enumerate() {
            let detection = sequence.detect_loop(request);
            let Some(((detected, exits), replay)) = detection.zip(programs.replay.as_ref()) else {
                continue;
            };
            let token = escape_loop(backend, replay, sequence, detected, exits, request)?;
            self.inputs[row] = token.into();
            let state = match &mut state {
                Some(state) => state,
                None => state.insert(programs.sampler.read_state(backend)?),
            };
            state.copy_sequences_from(row, &backend.read_state(&replay.pass)?);
        }
        match state {
            Some(state) => programs.sampler.write_state(backend, &state),
            None => Ok(()),
        }
    }
}

/// Replaces the token with the highest loss among `exits` by the most probable token that ends the
/// run. Returns that token, and leaves `replay` in the state before it.
fn escape_loop(
    backend: &mut dyn Backend,
    replay: &LossProgram,
    sequence: &mut SequenceState,
    detected: RepetitionLoop,
    exits: Range<usize>,
    request: &DecodeRequest,
) -> Result<u16> {
    let history = sequence.get_history(exits.clone(), REPLAY_PREFIX_LEN, request);
    let losses = replay.compute_token_losses(backend, &history)?;
    let exit_losses = exits.clone().zip(&losses[losses.len() - exits.len()..]);
    let highest = exit_losses.max_by(|a, b| a.1.total_cmp(b.1));
    let exit = highest.map_or(exits.start, |(exit, _)| exit);

    let history = sequence.get_history(exit..exit, REPLAY_PREFIX_LEN, request);
    replay.prefill(backend, &history)?;
    let logits = replay.read_next_logits(backend)?;
    let tokens = (0..logits.len() as u16).filter(|token| !request.is_label(*token));
    let mut candidates: Vec<u16> = tokens.collect();
    candidates.sort_by(|a, b| logits[usize::from(*b)].total_cmp(&logits[usize::from(*a)]));
    Ok(sequence.escape_loop(detected, exit, &candidates, request))
}

/// Sets the `log_prob` of finished sequences by a second forward pass, if the decoder has a
/// scoring program. The sampling kernels keep only the logits of their last step.
pub fn score_sequences(
    decoder: &mut Decoder,
    request: &DecodeRequest,
    sequences: &mut [SequenceState],
) -> Result<()> {
    let Some(scoring) = &decoder.programs.scoring else {
        return Ok(());
    };
    let prefix_len = request.get_context_len().min(SCORING_PREFIX_LEN);
    let lens = (sequences.iter()).map(|sequence| prefix_len + sequence.get_token_count());
    let token_count: usize = lens.sum();
    // The corpus holds a second copy of the tokens.
    host_memory::require_available(2 * token_count * size_of::<u16>(), "scoring the samples")?;
    let mut tokens = Vec::with_capacity(token_count);
    let mut segments = Vec::new();
    for sequence in &*sequences {
        let next = tokens.len() as u32;
        let prefix = request.get_context_suffix(sequence.class, prefix_len);
        tokens.extend(prefix.iter().map(|token| *token as u16));
        let scored = tokens.len() as u32 - 1;
        tokens.extend(sequence.get_tokens());
        let end = tokens.len() as u32 - 1;
        segments.push((scored < end).then_some(Segment { next, scored, end }));
    }
    let corpus = Corpus::from_tokens(&request.vocabulary, &tokens);
    let list_segments = |index: usize| segments[index].into_iter();
    let backend = &mut *decoder.backend;
    let losses = scoring.sum_losses(backend, &corpus, sequences.len(), list_segments)?;
    for (sequence, loss) in sequences.iter_mut().zip(losses) {
        // Negation would give an empty sample -0.0.
        sequence.log_prob = Some(0.0 - loss.nats);
    }
    Ok(())
}
