//! Finds where a pattern constrains nothing, so that a search needs only a few hypotheses there.

use std::collections::{HashMap, HashSet};

/// A constraint more than this many tokens ahead hardly changes the next token's distribution.
const HORIZON: u8 = 32;
/// The maximum number of transitions visited, which takes about 0.1 s.
const MAX_VISITED_TRANSITIONS: usize = 1 << 22;

/// A DFA state with some number of tokens remaining.
#[derive(Clone, Copy, PartialEq)]
struct Entry {
    /// States of one class match the same continuations.
    class: u32,
    /// The fewest tokens that can rule out a match, up to [`HORIZON`]. Zero means already ruled out.
    distance_to_failure: u8,
}

pub struct Lookahead {
    /// `[remaining tokens][state]`. The last row also applies to all larger counts.
    rows: Vec<Vec<Entry>>,
}

impl Lookahead {
    /// Returns `None` if the analysis is too expensive. `transitions` is `[state][token]`. Unless
    /// `is_length_exact`, a sample may end before `length` tokens.
    pub fn new(
        transitions: &[u32],
        is_accepting: &[bool],
        length: usize,
        is_length_exact: bool,
    ) -> Option<Self> {
        let state_count = is_accepting.len();
        let vocab_size = transitions.len() / state_count;
        // `[token class][state]`: tokens with equal transitions need only one visit.
        let get_column = |token| Vec::from_iter(transitions.iter().skip(token).step_by(vocab_size));
        let columns: HashSet<Vec<&u32>> = (0..vocab_size).map(get_column).collect();

        let last_entries = is_accepting.iter().map(|is_accepting| Entry {
            class: u32::from(*is_accepting),
            distance_to_failure: if *is_accepting { HORIZON } else { 0 },
        });
        let mut rows = vec![Vec::from_iter(last_entries)];
        while rows.len() <= length {
            if rows.len() * state_count * columns.len() > MAX_VISITED_TRANSITIONS {
                return None;
            }
            let previous_row = &rows[rows.len() - 1];
            let mut classes = HashMap::new();
            let compute_entry = |state: usize| {
                let can_end = is_accepting[state] && !is_length_exact;
                let successors = (columns.iter()).map(|next| previous_row[*next[state] as usize]);
                let signature = Vec::from_iter(successors.clone().map(|entry| entry.class));
                let distances = successors.map(|entry| entry.distance_to_failure);
                let can_match = can_end || distances.clone().any(|distance| distance > 0);
                let class_count = classes.len() as u32;
                Entry {
                    class: *classes.entry((can_end, signature)).or_insert(class_count),
                    distance_to_failure: match distances.min() {
                        Some(distance) if can_match => HORIZON.min(distance + 1),
                        _ => 0,
                    },
                }
            };
            let row: Vec<Entry> = (0..state_count).map(compute_entry).collect();
            if row == *previous_row {
                break;
            }
            rows.push(row);
        }
        Some(Self { rows })
    }

    fn get_row(&self, remaining: usize) -> &[Entry] {
        &self.rows[remaining.min(self.rows.len() - 1)]
    }

    /// Returns an index that is equal for states that match the same `remaining` tokens.
    pub fn get_class(&self, state: u32, remaining: usize) -> u32 {
        self.get_row(remaining)[state as usize].class
    }

    /// Returns whether no tokens within the horizon can rule out a match.
    pub fn is_unconstrained(&self, state: u32, remaining: usize) -> bool {
        self.get_row(remaining)[state as usize].distance_to_failure == HORIZON
    }

    /// Returns the number of classes of unconstrained states with `remaining` tokens left.
    pub fn count_unconstrained_classes(&self, remaining: usize) -> usize {
        let entries = self.get_row(remaining).iter();
        let unconstrained = entries.filter(|entry| entry.distance_to_failure == HORIZON);
        HashSet::<u32>::from_iter(unconstrained.map(|entry| entry.class)).len()
    }
}
