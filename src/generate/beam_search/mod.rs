//! Finds the samples for a pattern or a beam by extending many hypotheses in parallel.
//!
//! Each step scores every extension of every hypothesis, removes those that can no longer match,
//! and keeps a fixed number. A beam keeps the top k. A pattern keeps a random sample with corrected
//! weights (sequential Monte Carlo), so the finished hypotheses estimate the distribution of
//! rejection sampling, however low its acceptance rate would be.
//!
//! A *pass* extends hypotheses from the prompt until the unfinished ones no longer matter. A
//! *round* pools one or more passes and yields samples.

mod hypothesis;
mod pool;
mod resampling;

use self::hypothesis::{Extension, Hypothesis, Score, TokenNode, TokenTree, sum_log_weights};
use self::pool::HypothesisPool;
use self::resampling::{Candidate, Rng, select_top_k};
use super::chunk::FinishReason;
use super::constraints::lookahead::Lookahead;
use super::constraints::pattern::Pattern;
use super::decoder::Decoder;
use super::logits_processor::{compute_log_softmax, process_logits};
use super::options::GenerateOptions;
use super::request::{DecodeRequest, Termination};
use super::sequence::SequenceState;
use crate::error::{Error, Result};
use crate::eval::loss::BATCHING_SPEEDUP;
use crate::eval::novelty::KnownItems;
use crate::host_memory;
use crate::message::{Message, OptionName, message};
use crate::model::State;
use crate::ops::RuntimeParams;

/// The number of hypotheses, unless the samples are short and the vocabulary is small.
const DEFAULT_WIDTH: usize = 64;
const SHORT_SAMPLE_WIDTH: usize = 256;
const MAX_SHORT_SAMPLE_LENGTH: usize = 128;
const MAX_SMALL_VOCAB_SIZE: usize = 512;
/// Hypotheses with under a thousandth of the weight of others are negligible.
const LOG_NEGLIGIBLE_RATIO: f64 = -7.0;
/// A round ends at this effective sample size, where the bias of normalising the weights is small,
/// or after `MAX_ROUND_STEPS` steps of single hypotheses.
const TARGET_EFFECTIVE_SAMPLE_SIZE: f64 = 64.0;
const MAX_ROUND_STEPS: usize = 1 << 14;
/// A pool that holds every match could yield any number of samples.
const MAX_SAMPLES_PER_ROUND: usize = 1024;
/// The pool is subsampled to this multiple of the width, which hardly lowers its effective size.
const POOL_WIDTH_FACTOR: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum SearchMode {
    /// Samples from the distribution conditioned on a match.
    Sample,
    /// Returns this many most probable sequences, once.
    TopK(usize),
    /// Returns the most probable sequence repeatedly, for a temperature of zero.
    Greedy,
}

/// What a step of the search reads.
pub struct SearchContext<'a> {
    pub decoder: &'a mut Decoder,
    pub request: &'a DecodeRequest,
    /// One row per class.
    pub initial_states: &'a State,
    /// The items that a beam must not return.
    pub known_items: Option<&'a KnownItems>,
}

/// The unfinished hypotheses of a pass, which have equal lengths.
struct Beam {
    hypotheses: Vec<Hypothesis>,
    /// One row per hypothesis, before its last token.
    state: State,
}

#[derive(Default)]
struct Round {
    beam: Option<Beam>,
    tree: TokenTree,
    pool: HypothesisPool,
    step_count: usize,
    /// Whether a step kept one hypothesis per class, after which all hypotheses share a prefix.
    has_narrowed: bool,
}

pub struct BeamSearch {
    mode: SearchMode,
    pattern: Option<Pattern>,
    /// If set, the beam narrows wherever the pattern constrains nothing.
    lookahead: Option<Lookahead>,
    width: usize,
    params: RuntimeParams,
    rng: Rng,
    round: Round,
    is_exhausted: bool,
}

impl BeamSearch {
    /// Returns `None` if `options` require no search, or no token is to be generated.
    pub fn new(
        request: &DecodeRequest,
        options: &GenerateOptions,
        seed: u64,
    ) -> Result<Option<Self>> {
        let pattern = (options.pattern.as_ref()).map(|pattern| Pattern::new(pattern, request));
        let pattern = pattern.transpose()?;
        if !options.requires_search() || request.get_max_token_count() == 0 {
            return Ok(None);
        }
        let vocab_size = request.vocabulary.chars().len();
        let mode = match options.beam {
            Some(count) => SearchMode::TopK(count),
            None if options.is_greedy() => SearchMode::Greedy,
            None => SearchMode::Sample,
        };
        let is_short =
            request.length <= MAX_SHORT_SAMPLE_LENGTH && vocab_size <= MAX_SMALL_VOCAB_SIZE;
        let min_width = match is_short {
            true => SHORT_SAMPLE_WIDTH,
            false => DEFAULT_WIDTH,
        };
        // The prefix of a probable text may rank lower than the whole text does.
        let width = min_width.max(2 * options.beam.unwrap_or(0));
        let extension_bytes = size_of::<Extension>() + 3 * size_of::<Candidate>();
        // Each step adds nodes for unfinished and for finished hypotheses.
        let tree_bytes = 2 * size_of::<TokenNode>() * request.get_max_token_count();
        let hypothesis_bytes = vocab_size * extension_bytes + tree_bytes;
        host_memory::require_available(width * hypothesis_bytes, "the search")?;

        // A narrowed round yields one sample. So does any round of samples this long.
        let can_narrow = mode == SearchMode::Sample
            && !request.is_list()
            && request.stop_sequences.is_empty()
            && request.length * DEFAULT_WIDTH >= MAX_ROUND_STEPS;
        let narrowing_pattern = pattern.as_ref().filter(|_| can_narrow);
        Ok(Some(Self {
            mode,
            lookahead: narrowing_pattern.and_then(|pattern| pattern.build_lookahead(request)),
            pattern,
            width,
            params: match mode {
                SearchMode::Sample => options.to_runtime_params(seed, vocab_size),
                SearchMode::TopK(_) | SearchMode::Greedy => RuntimeParams::UNFILTERED,
            },
            rng: Rng::new(seed),
            round: Round::default(),
            is_exhausted: false,
        }))
    }

    /// Returns the maximum number of hypotheses.
    pub fn get_width(&self) -> usize {
        self.width
    }

    /// Returns a batch size for the steps with few hypotheses, such as those of a narrowed beam.
    pub fn get_narrow_width(&self, request: &DecodeRequest) -> usize {
        let count_classes = |it: &Lookahead| it.count_unconstrained_classes(request.length / 2);
        match self.lookahead.as_ref().map(count_classes) {
            Some(class_count @ 1..) => class_count,
            _ => BATCHING_SPEEDUP,
        }
    }

    /// Returns why another round would yield nothing, if it would not.
    pub fn describe_exhaustion(&self) -> Option<Message> {
        self.is_exhausted.then(|| match self.mode {
            SearchMode::TopK(_) => "the search found no more".into(),
            SearchMode::Sample | SearchMode::Greedy => message![
                "every match of ",
                OptionName("pattern"),
                " is ruled out by ",
                OptionName("top_k"),
                ", ",
                OptionName("top_p"),
                ", ",
                OptionName("min_p"),
                " or ",
                OptionName("stop"),
            ],
        })
    }

    /// Extends the hypotheses by one token. Returns samples if that ends a round.
    pub fn advance(&mut self, context: &mut SearchContext) -> Result<Vec<SequenceState>> {
        let request = context.request;
        let beam = self.round.beam.take().unwrap_or_else(|| Beam {
            hypotheses: Vec::from_iter(
                (0..request.classes.len()).map(|class| Hypothesis::new(class, request)),
            ),
            state: context.initial_states.clone(),
        });
        let beam = self.step(beam, context)?;
        if !self.is_pass_finished(&beam.hypotheses) {
            self.round.beam = Some(beam);
            return Ok(Vec::new());
        }
        let requires_another_pass = self.mode == SearchMode::Sample
            && self.round.step_count < MAX_ROUND_STEPS
            && self.round.pool.compute_effective_size() < TARGET_EFFECTIVE_SAMPLE_SIZE;
        Ok(match requires_another_pass {
            true => Vec::new(),
            false => self.finish_round(),
        })
    }

    fn finish_round(&mut self) -> Vec<SequenceState> {
        let round = std::mem::take(&mut self.round);
        let hypotheses = &round.pool.hypotheses;
        self.is_exhausted = hypotheses.is_empty() || matches!(self.mode, SearchMode::TopK(_));
        let max_count = match round.has_narrowed {
            true => 1,
            false => MAX_SAMPLES_PER_ROUND,
        };
        let indices = match self.mode {
            _ if hypotheses.is_empty() => Vec::new(),
            SearchMode::Sample => round.pool.sample_indices(max_count, &mut self.rng),
            SearchMode::TopK(_) => (0..hypotheses.len()).collect(),
            SearchMode::Greedy => vec![0; max_count],
        };
        let to_sequence = |index: usize| hypotheses[index].to_sequence(&round.tree);
        indices.into_iter().map(to_sequence).collect()
    }

    /// Returns how many of the most probable sequences are requested, unless the search samples.
    fn get_top_k_count(&self) -> Option<usize> {
        match self.mode {
            SearchMode::Sample => None,
            SearchMode::TopK(count) => Some(count),
            SearchMode::Greedy => Some(1),
        }
    }

    /// Returns whether no extension of `hypotheses` could change the result.
    fn is_pass_finished(&self, hypotheses: &[Hypothesis]) -> bool {
        let pool = &self.round.pool;
        let mut scores = hypotheses.iter().map(|hypothesis| hypothesis.score);
        match self.get_top_k_count() {
            _ if hypotheses.is_empty() => true,
            None => sum_log_weights(scores) < pool.get_log_weight() + LOG_NEGLIGIBLE_RATIO,
            Some(count) => pool
                .hypotheses
                .get(count - 1)
                .is_some_and(|last| scores.all(|score| score.log_weight <= last.score.log_weight)),
        }
    }

    fn step(&mut self, mut beam: Beam, context: &mut SearchContext) -> Result<Beam> {
        let request = context.request;
        let inputs = (beam.hypotheses.iter()).map(|hypothesis| hypothesis.get_next_input(request));
        let output = context.decoder.step(&beam.state, &Vec::from_iter(inputs))?;
        let mut extensions = Vec::with_capacity(output.logits.len() * output.logits[0].len());
        for (parent, logits) in output.logits.iter().enumerate() {
            if logits.iter().any(|logit| !logit.is_finite()) {
                return Err(Error::diverged("the model's logits overflowed"));
            }
            let hypothesis = &mut beam.hypotheses[parent];
            extensions.extend(self.list_extensions(hypothesis, parent, logits, request));
        }
        let parents = &beam.hypotheses;
        let is_final = |extension: &mut Extension| extension.termination.is_some();
        let final_extensions = Vec::from_iter(extensions.extract_if(.., is_final));
        self.add_to_pool(final_extensions, parents, context);

        let remaining = request.length.saturating_sub(parents[0].token_count + 1);
        let narrow_candidates = self.list_narrow_candidates(parents, &extensions, remaining);
        // A narrowed step counts as a full one, so narrowing adds no passes to a round.
        self.round.step_count += match narrow_candidates {
            Some(_) => self.width,
            None => parents.len(),
        };
        self.round.has_narrowed |= narrow_candidates.is_some();
        let selected = self.select_extensions(&extensions, narrow_candidates);
        let rows = Vec::from_iter(selected.iter().map(|extension| extension.parent));
        let tree = &mut self.round.tree;
        let extend =
            |extension: &Extension| parents[extension.parent].extend(extension, request, tree);
        Ok(Beam {
            hypotheses: selected.iter().map(extend).collect(),
            state: output.state.select(&rows),
        })
    }

    /// Returns the extensions of `hypothesis` that are samples or can become samples.
    fn list_extensions(
        &self,
        hypothesis: &mut Hypothesis,
        parent: usize,
        logits: &[f32],
        request: &DecodeRequest,
    ) -> Vec<Extension> {
        let sampling_log_probs = process_logits(logits, &self.params);
        let model_log_probs = compute_log_softmax(logits);
        let mut extensions = Vec::with_capacity(logits.len());
        for (token, log_prob) in (0..=u16::MAX).zip(sampling_log_probs) {
            if log_prob == f64::NEG_INFINITY || request.is_label(token) {
                continue;
            }
            let get_next_state = |it: &Pattern| it.get_next_state(hypothesis.dfa_state, token);
            let mut extension = Extension {
                parent,
                token,
                dfa_state: self.pattern.as_ref().map_or(0, get_next_state),
                score: Score {
                    log_prob: hypothesis.score.log_prob + model_log_probs[usize::from(token)],
                    log_weight: hypothesis.score.log_weight + log_prob,
                    ..hypothesis.score
                },
                termination: None,
            };
            if self.apply_constraints(hypothesis, &mut extension, request) {
                extensions.push(extension);
            }
        }
        if let Some(detected) = hypothesis.repetition_loop {
            let tokens = &mut hypothesis.recent_tokens;
            let mut ends_run = |it: &Extension| !detected.is_continued_by(tokens, it.token);
            // The limit does not apply if the pattern or the filters require the repetition.
            if extensions.iter().any(&mut ends_run) {
                extensions.retain(ends_run);
            }
        }
        extensions
    }

    /// Sets the termination of `extension`, and returns whether it is or can become a sample.
    fn apply_constraints(
        &self,
        parent: &Hypothesis,
        extension: &mut Extension,
        request: &DecodeRequest,
    ) -> bool {
        let is_match = |state| (self.pattern.as_ref()).is_none_or(|it| it.is_accepting(state));
        let is_parent_match = is_match(parent.dfa_state);
        let token_count = parent.token_count;
        let state = extension.dfa_state;
        let tokens = &parent.recent_tokens;
        extension.termination =
            request.find_termination(tokens, token_count, extension.token, is_parent_match);
        match (extension.termination, &self.pattern) {
            (Some(termination), _) if termination.excludes_last_token => {
                is_parent_match && (token_count > 0 || !request.prompt.is_empty())
            }
            (Some(Termination { reason, .. }), _) => {
                is_match(state) && !(request.rejects_long_items && reason == FinishReason::Length)
            }
            (None, None) => true,
            (None, Some(pattern)) => {
                if request.ends_at_sentence_boundary() && !pattern.is_extensible(state) {
                    let termination = Termination::after_last_token(FinishReason::EndOfPattern);
                    extension.termination = Some(termination);
                }
                pattern.can_match(state, request.length - token_count - 1)
            }
        }
    }

    /// Returns the extensions grouped by the continuations that they match, if one hypothesis per
    /// group is enough. It is when the pattern constrains only a negligible part of the weight:
    /// more hypotheses would only help to choose between prefixes by their future weights.
    fn list_narrow_candidates(
        &self,
        parents: &[Hypothesis],
        extensions: &[Extension],
        remaining: usize,
    ) -> Option<Vec<Candidate>> {
        let lookahead = self.lookahead.as_ref()?;
        let is_constrained =
            |it: &&Hypothesis| !lookahead.is_unconstrained(it.dfa_state, remaining + 1);
        let constrained = sum_log_weights(parents.iter().filter(is_constrained).map(|it| it.score));
        let total = sum_log_weights(parents.iter().map(|parent| parent.score));
        if constrained >= total + LOG_NEGLIGIBLE_RATIO {
            return None;
        }
        let candidates = Vec::from_iter(extensions.iter().map(|extension| Candidate {
            log_weight: extension.score.log_weight,
            group: lookahead.get_class(extension.dfa_state, remaining),
        }));
        let mut groups = Vec::from_iter(candidates.iter().map(|candidate| candidate.group));
        groups.sort_unstable();
        groups.dedup();
        (groups.len() <= self.width).then_some(candidates)
    }

    /// Returns up to `width` of `extensions` with their corrected weights.
    fn select_extensions(
        &mut self,
        extensions: &[Extension],
        narrow_candidates: Option<Vec<Candidate>>,
    ) -> Vec<Extension> {
        let list_candidates = || {
            Vec::from_iter(extensions.iter().map(|extension| Candidate {
                log_weight: extension.score.log_weight,
                group: extension.termination.map_or(extension.dfa_state, |_| 0),
            }))
        };
        let selections = match (narrow_candidates, self.mode) {
            (Some(candidates), _) => self.rng.stratified_sample(&candidates),
            (None, SearchMode::Sample) => self.rng.priority_sample(&list_candidates(), self.width),
            (None, _) => select_top_k(&list_candidates(), self.width),
        };
        let selected = selections.into_iter().map(|selection| {
            let mut extension = extensions[selection.index];
            extension.score.add_correction(selection.log_correction);
            extension
        });
        selected.collect()
    }

    fn add_to_pool(
        &mut self,
        final_extensions: Vec<Extension>,
        parents: &[Hypothesis],
        context: &SearchContext,
    ) {
        if final_extensions.is_empty() {
            return;
        }
        let selected = self.select_extensions(&final_extensions, None);
        let top_k_count = self.get_top_k_count();
        let Round { pool, tree, .. } = &mut self.round;
        let finish = |extension: &Extension| parents[extension.parent].finish(extension, tree);
        pool.hypotheses.extend(selected.iter().map(finish));
        match top_k_count {
            Some(count) => pool.keep_top_k(count, context.known_items, context.request, tree),
            None => pool.subsample(POOL_WIDTH_FACTOR * self.width, &mut self.rng),
        }
    }
}
