//! Compiles a regular expression to a DFA over a model's tokens, and computes from which states a
//! match is still reachable.

use std::collections::{HashMap, VecDeque};

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

use super::lookahead::Lookahead;
use crate::data::normalize_text;
use crate::error::{Error, Result};
use crate::generate::request::DecodeRequest;
use crate::message::{Message, OptionName, message};

/// The memory limit of the NFA, and of the lazy DFA's cache.
const MAX_AUTOMATON_BYTES: usize = 32 << 20;
/// The limit on states times tokens, which takes about a second to compute.
const MAX_TRANSITIONS: usize = 1 << 22;
/// The limit on edges times an exact length, which takes about as long.
const MAX_REACHABILITY_STEPS: usize = 1 << 28;
/// The distance of a state from which no match is reachable.
const UNREACHABLE: usize = usize::MAX;

pub struct Pattern {
    vocab_size: usize,
    /// `[state][token]`: the next state. State 0 is the state after the prompt.
    transitions: Vec<u32>,
    /// `[state]`: the fewest characters to a match.
    distances: Vec<usize>,
    /// `[state]`: whether one or more characters can lead to a match.
    is_extensible: Vec<bool>,
    /// `[remaining characters][state]`, if a sample must use them all: whether it can match.
    exact_reachability: Option<Vec<Vec<bool>>>,
}

fn create_error(problem: impl Into<Message>) -> Error {
    Error::usage(message![OptionName("pattern"), " ", problem])
}

fn create_complexity_error() -> Error {
    create_error("is too complex for this model and length; simplify it")
}

/// The lazy DFA of `regex_automata`, whose alphabet is bytes.
struct ByteDfa {
    dfa: DFA,
    cache: Cache,
}

impl ByteDfa {
    fn new(pattern: &str) -> Result<Self> {
        let config = DFA::config()
            // With leftmost-first semantics, `a|ab` would never match `ab`.
            .match_kind(MatchKind::All)
            .unicode_word_boundary(true)
            .cache_capacity(MAX_AUTOMATON_BYTES)
            // Clearing the cache would renumber the states.
            .minimum_cache_clear_count(Some(0));
        let dfa = DFA::builder()
            .configure(config)
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_AUTOMATON_BYTES)))
            .build(&normalize_text(pattern));
        let dfa = dfa.map_err(|_| match syntax::parse(pattern) {
            Err(error) => create_error(format!("is invalid: {error}")),
            Ok(_) => create_complexity_error(),
        })?;
        Ok(Self {
            cache: dfa.create_cache(),
            dfa,
        })
    }

    fn get_start_state(&mut self) -> Result<LazyStateID> {
        let anchored = start::Config::new().anchored(Anchored::Yes);
        let state = self.dfa.start_state(&mut self.cache, &anchored);
        state.map_err(|_| create_complexity_error())
    }

    fn consume_text(&mut self, mut state: LazyStateID, text: &str) -> Result<LazyStateID> {
        for byte in text.bytes() {
            let next_state = self.dfa.next_state(&mut self.cache, state, byte);
            state = next_state.map_err(|_| create_complexity_error())?;
            if state.is_quit() {
                return Err(create_error(
                    r"cannot use \b with non-ASCII characters; write (?-u:\b)",
                ));
            }
        }
        Ok(state)
    }

    fn is_accepting(&mut self, state: LazyStateID) -> Result<bool> {
        let end_state = self.dfa.next_eoi_state(&mut self.cache, state);
        Ok(end_state.map_err(|_| create_complexity_error())?.is_match())
    }
}

impl Pattern {
    /// Compiles `pattern`, or fails if no sample of `request` can match it.
    pub fn new(pattern: &str, request: &DecodeRequest) -> Result<Self> {
        let chars = request.vocabulary.chars();
        let mut byte_dfa = ByteDfa::new(pattern)?;
        let start_state = byte_dfa.get_start_state()?;
        let mut byte_states = vec![byte_dfa.consume_text(start_state, &request.prompt)?];
        let mut state_indices = HashMap::from([(byte_states[0], 0)]);
        let mut transitions = Vec::new();
        // `[state]`: the distinct states that one character leads to.
        let mut successors: Vec<Vec<u32>> = Vec::new();
        let mut is_accepting = Vec::new();
        while let Some(&byte_state) = byte_states.get(successors.len()) {
            if transitions.len() > MAX_TRANSITIONS {
                return Err(create_complexity_error());
            }
            let mut next_states = Vec::new();
            for (token, char) in chars.iter().enumerate() {
                // The transitions of labels and of the item end are never followed.
                if !request.is_text_token(token as u16) {
                    transitions.push(0);
                    continue;
                }
                let next = byte_dfa.consume_text(byte_state, char.encode_utf8(&mut [0; 4]))?;
                let next_state = *state_indices.entry(next).or_insert_with(|| {
                    byte_states.push(next);
                    byte_states.len() as u32 - 1
                });
                transitions.push(next_state);
                next_states.push(next_state);
            }
            next_states.sort_unstable();
            next_states.dedup();
            successors.push(next_states);
            is_accepting.push(byte_dfa.is_accepting(byte_state)?);
        }

        let distances = compute_distances(&successors, &is_accepting);
        let is_live = |state: &u32| distances[*state as usize] != UNREACHABLE;
        let is_extensible = successors.iter().map(|states| states.iter().any(is_live));
        let exact_reachability = (request.is_length_exact())
            .then(|| compute_exact_reachability(&successors, is_accepting, request.length));
        let pattern = Self {
            vocab_size: chars.len(),
            transitions,
            is_extensible: is_extensible.collect(),
            distances,
            exact_reachability: exact_reachability.transpose()?,
        };
        pattern.require_match(request)?;
        Ok(pattern)
    }

    fn require_match(&self, request: &DecodeRequest) -> Result<()> {
        let length = request.length;
        let min_length = self.distances[0];
        let matches_only_empty = request.prompt.is_empty() && !self.is_extensible(0) && length > 0;
        let problem = if min_length == UNREACHABLE || matches_only_empty {
            let condition = match request.prompt.as_str() {
                "" => "",
                _ => " that begins with the prompt",
            };
            format!("matches no text of the model's characters{condition}").into()
        } else if min_length > length {
            message![
                format!("requires at least {min_length} characters, but "),
                OptionName("length"),
                format!(" is {length}"),
            ]
        } else if !self.can_match(0, length) {
            message![
                format!("has no match with exactly {length} more characters; omit "),
                OptionName("length"),
            ]
        } else {
            return Ok(());
        };
        Err(create_error(problem))
    }

    /// Analyses the pattern for running text that has no stop texts.
    pub fn build_lookahead(&self, request: &DecodeRequest) -> Option<Lookahead> {
        let is_accepting = Vec::from_iter(self.distances.iter().map(|distance| *distance == 0));
        let is_length_exact = request.is_length_exact();
        Lookahead::new(
            &self.transitions,
            &is_accepting,
            request.length,
            is_length_exact,
        )
    }

    pub fn get_next_state(&self, state: u32, token: u16) -> u32 {
        self.transitions[state as usize * self.vocab_size + usize::from(token)]
    }

    pub fn is_accepting(&self, state: u32) -> bool {
        self.distances[state as usize] == 0
    }

    pub fn is_extensible(&self, state: u32) -> bool {
        self.is_extensible[state as usize]
    }

    /// Returns whether a sample in `state` can still match with `remaining` characters left.
    pub fn can_match(&self, state: u32, remaining: usize) -> bool {
        match &self.exact_reachability {
            Some(reachability) => reachability[remaining][state as usize],
            None => self.distances[state as usize] <= remaining,
        }
    }
}

/// Runs a breadth-first search backwards from the accepting states.
fn compute_distances(successors: &[Vec<u32>], is_accepting: &[bool]) -> Vec<usize> {
    let mut predecessors = vec![Vec::new(); successors.len()];
    for (state, successors) in successors.iter().enumerate() {
        for successor in successors {
            predecessors[*successor as usize].push(state);
        }
    }
    let mut distances = vec![UNREACHABLE; successors.len()];
    let mut queue = VecDeque::from_iter((0..successors.len()).filter(|state| is_accepting[*state]));
    for state in &queue {
        distances[*state] = 0;
    }
    while let Some(state) = queue.pop_front() {
        for &predecessor in &predecessors[state] {
            if distances[predecessor] == UNREACHABLE {
                distances[predecessor] = distances[state] + 1;
                queue.push_back(predecessor);
            }
        }
    }
    distances
}

fn compute_exact_reachability(
    successors: &[Vec<u32>],
    is_accepting: Vec<bool>,
    length: usize,
) -> Result<Vec<Vec<bool>>> {
    let edge_count: usize = successors.iter().map(Vec::len).sum();
    if (edge_count + size_of::<Vec<bool>>()).saturating_mul(length) > MAX_REACHABILITY_STEPS {
        return Err(create_complexity_error());
    }
    let mut rows = vec![is_accepting];
    for remaining in 0..length {
        let can_match = |state: &u32| rows[remaining][*state as usize];
        let row = successors.iter().map(|states| states.iter().any(can_match));
        rows.push(row.collect());
    }
    Ok(rows)
}
