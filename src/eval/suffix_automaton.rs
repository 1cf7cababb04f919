//! Finds the common substrings of two texts in linear time, ignoring case.
//!
//! A state represents the substrings of the indexed text that have the same set of end positions.
//! They are the suffixes of its longest substring that are longer than that of its suffix link.

use crate::error::Result;
use crate::host_memory;

/// There are up to two states for each character, each with a small allocation of transitions.
const BYTES_PER_CHAR: usize = 200;
/// The state of the empty string.
const ROOT: u32 = 0;

fn fold_case(char: char) -> char {
    char.to_lowercase().next().unwrap_or(char)
}

#[derive(Clone, Copy, Debug)]
struct Transition {
    char: char,
    target: u32,
}

#[derive(Clone, Debug, Default)]
struct State {
    /// The length of the longest substring.
    max_len: u32,
    /// The state of the next shorter suffixes.
    suffix_link: u32,
    /// Sorted by character.
    transitions: Vec<Transition>,
}

impl State {
    fn search_transition(&self, char: char) -> Result<usize, usize> {
        (self.transitions).binary_search_by_key(&char, |transition| transition.char)
    }

    fn get_target(&self, char: char) -> Option<u32> {
        Some(self.transitions[self.search_transition(char).ok()?].target)
    }

    fn set_target(&mut self, char: char, target: u32) {
        match self.search_transition(char) {
            Ok(index) => self.transitions[index].target = target,
            Err(index) => self.transitions.insert(index, Transition { char, target }),
        }
    }
}

/// The longest substring of the indexed text that ends at some position of a query.
#[derive(Clone, Copy, Default)]
struct Match {
    state: u32,
    len: u32,
}

#[derive(Debug)]
pub struct SuffixAutomaton {
    states: Vec<State>,
    /// `[position]`: the state of the prefix that ends there.
    prefix_states: Vec<u32>,
}

impl SuffixAutomaton {
    pub fn new(text: &str) -> Result<Self> {
        let char_count = text.chars().count();
        host_memory::require_available(
            char_count * BYTES_PER_CHAR,
            "the search for shared passages",
        )?;
        let mut automaton = Self {
            states: Vec::with_capacity(2 * char_count + 1),
            prefix_states: Vec::with_capacity(char_count),
        };
        automaton.states.push(State::default());
        for char in text.chars() {
            automaton.append_char(fold_case(char));
        }
        Ok(automaton)
    }

    fn get_state(&self, id: u32) -> &State {
        &self.states[id as usize]
    }

    fn add_state(&mut self, state: State) -> u32 {
        self.states.push(state);
        self.states.len() as u32 - 1
    }

    fn append_char(&mut self, char: char) {
        let mut suffix = self.prefix_states.last().copied().unwrap_or(ROOT);
        let current = self.add_state(State {
            max_len: self.get_state(suffix).max_len + 1,
            ..State::default()
        });
        self.prefix_states.push(current);
        // Suffixes without a transition on `char` get one, to this position alone.
        let target = loop {
            if let Some(target) = self.get_state(suffix).get_target(char) {
                break target;
            }
            self.states[suffix as usize].set_target(char, current);
            if suffix == ROOT {
                return;
            }
            suffix = self.get_state(suffix).suffix_link;
        };
        let max_len = self.get_state(suffix).max_len + 1;
        if self.get_state(target).max_len == max_len {
            self.states[current as usize].suffix_link = target;
            return;
        }
        // Only the shorter substrings of `target` also end here, so they move to a clone.
        let clone = self.add_state(State {
            max_len,
            ..self.get_state(target).clone()
        });
        self.states[target as usize].suffix_link = clone;
        self.states[current as usize].suffix_link = clone;
        while self.get_state(suffix).get_target(char) == Some(target) {
            self.states[suffix as usize].set_target(char, clone);
            suffix = self.get_state(suffix).suffix_link;
        }
    }

    /// Returns the match that ends one `char` after `previous`.
    fn advance_match(&self, mut previous: Match, char: char) -> Match {
        loop {
            if let Some(state) = self.get_state(previous.state).get_target(char) {
                let len = previous.len + 1;
                return Match { state, len };
            }
            if previous.state == ROOT {
                return Match::default();
            }
            previous.state = self.get_state(previous.state).suffix_link;
            previous.len = self.get_state(previous.state).max_len;
        }
    }

    fn find_matches(&self, query: &str) -> impl Iterator<Item = Match> {
        query.chars().scan(Match::default(), |current, char| {
            *current = self.advance_match(*current, fold_case(char));
            Some(*current)
        })
    }

    /// Returns, for each character of `query`, the length of the longest common substring that ends
    /// there.
    pub fn match_query_positions(&self, query: &str) -> impl Iterator<Item = u32> {
        self.find_matches(query).map(|found| found.len)
    }

    /// Returns, for each character of the indexed text, the length of the longest common substring
    /// that ends there.
    pub fn match_indexed_positions(&self, query: &str) -> Vec<u32> {
        // `[state]`: the longest suffix of its longest substring that occurs in `query`.
        let mut match_lens = vec![0; self.states.len()];
        for found in self.find_matches(query) {
            let max_len = &mut match_lens[found.state as usize];
            *max_len = found.len.max(*max_len);
        }
        let mut ids_by_len: Vec<usize> = (1..self.states.len()).collect();
        ids_by_len.sort_unstable_by_key(|id| self.states[*id].max_len);
        // If a substring occurs, so do all its suffixes.
        for &id in ids_by_len.iter().rev() {
            let link = self.states[id].suffix_link;
            if match_lens[id] > 0 {
                match_lens[link as usize] = self.get_state(link).max_len;
            }
        }
        for &id in &ids_by_len {
            match_lens[id] = match_lens[id].max(match_lens[self.states[id].suffix_link as usize]);
        }
        (self.prefix_states.iter().map(|id| match_lens[*id as usize])).collect()
    }
}
