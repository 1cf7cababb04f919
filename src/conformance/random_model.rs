//! Seeded random weights, states and inputs for the checks.

use std::sync::Arc;

use crate::model::ngram_counting::build_ngram_trie;
use crate::model::ngram_trie::FIRST_KEY;
use crate::model::{Layout, NgramTable, Shape, State, TensorRole, Weights};
use crate::ops::KEYS_PER_TOKEN;
use crate::random;

// Each random quantity has its own key.
const INPUT_KEY: u32 = 1;
const STATE_KEY: u32 = 5;
const PHRASE_KEY: u32 = 6;
const OFFSET_KEY: u32 = 7;
const NOISE_KEY: u32 = 8;
const TABLE_KEY: u32 = 9;

/// The phrase has this many tokens, plus one for each token of the vocabulary.
const MIN_PHRASE_LEN: usize = 200;
/// Bounds that addition. It is enough for a trie root with thousands of children.
const MAX_EXTRA_PHRASE_LEN: usize = 6000;
/// One token in this many is not a letter, and so ends a word.
const MEAN_WORD_LEN: usize = 5;
/// One input in this many is random, so that n-gram matches end and begin again.
const NOISE_PERIOD: u32 = 13;
/// With table values up to this, a token's n-gram rows sum to about the size of its embedding.
const MAX_TABLE_VALUE: u32 = 32;

/// A model whose weights are a function of its shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RandomModel {
    pub shape: Shape,
    /// If true, its trie has every n-gram of one random phrase, which its inputs mostly follow.
    pub has_ngrams: bool,
}

impl RandomModel {
    /// The weights are large enough for the state to affect the output, as in a trained model.
    pub fn create_weights(self) -> Weights {
        let mut weights = Weights::uniform(self.shape, 1, |role| match role {
            TensorRole::Embedding => 1.5,
            TensorRole::InputBias(_) | TensorRole::HiddenBias(_) | TensorRole::HeadBias => 0.3,
            _ => 2.0 / (self.shape.size(role).cols as f32).sqrt(),
        });
        weights.ngrams = self.create_ngram_table();
        weights
    }

    pub fn create_ngram_table(self) -> Option<NgramTable> {
        if !self.has_ngrams {
            return None;
        }
        let phrase = Vec::from_iter(self.create_phrase().into_iter().map(|token| token as u16));
        let is_letter =
            Vec::from_iter((0..self.shape.vocab).map(|token| token % MEAN_WORD_LEN != 0));
        // An n-gram must occur twice to enter the trie.
        let trie = build_ngram_trie(&phrase.repeat(2), &is_letter, usize::MAX)
            .expect("a repeated phrase has n-grams");

        let embed = self.shape.embed;
        let mut values = vec![0; trie.rows() * embed];
        for (index, value) in values.iter_mut().enumerate().skip(FIRST_KEY * embed) {
            let hash = random::hash_index(TABLE_KEY, index as u32);
            *value = (hash % (2 * MAX_TABLE_VALUE + 1)) as i8 - MAX_TABLE_VALUE as i8;
        }
        Some(NgramTable {
            trie: Arc::new(trie),
            values: Arc::new(values),
        })
    }

    /// Returns `[seq_len][batch_size]` tokens without flags.
    pub fn create_inputs(self, batch_size: usize, seq_len: usize) -> Vec<u32> {
        let mut inputs = create_random_tokens(INPUT_KEY, batch_size * seq_len, self.shape.vocab);
        if self.has_ngrams {
            let phrase = self.create_phrase();
            for (position, input) in inputs.iter_mut().enumerate() {
                if !random::hash_index(NOISE_KEY, position as u32).is_multiple_of(NOISE_PERIOD) {
                    let offset = get_phrase_offset(position % batch_size, &phrase);
                    *input = phrase[(offset + position / batch_size) % phrase.len()];
                }
            }
        }
        inputs
    }

    /// Returns values between -0.5 and 0.5, and the n-gram contexts that precede each row's inputs.
    pub fn create_state(self, weights: &Weights, batch_size: usize) -> State {
        let mut state = State::zero(self.shape, batch_size);
        for (index, value) in state.values.iter_mut().enumerate() {
            *value = random::to_unit_interval(random::hash_index(STATE_KEY, index as u32)) - 0.5;
        }
        if !self.shape.cell.spec().has_cell_state {
            // Such a cell stores a copy of its hidden state in the cell state's position.
            let hidden_len = batch_size * self.shape.hidden;
            for layer in state.values.chunks_mut(2 * hidden_len) {
                layer.copy_within(..hidden_len, hidden_len);
            }
        }
        if let Some(ngrams) = &weights.ngrams {
            let phrase = self.create_phrase();
            for (row, context) in state.contexts.as_chunks_mut().0.iter_mut().enumerate() {
                let end = get_phrase_offset(row, &phrase);
                for token in &phrase[end.saturating_sub(2 * KEYS_PER_TOKEN)..end] {
                    ngrams.trie.advance(context, *token);
                }
            }
        }
        state
    }

    fn create_phrase(self) -> Vec<u32> {
        let vocab = self.shape.vocab;
        let len = MIN_PHRASE_LEN + vocab.min(MAX_EXTRA_PHRASE_LEN);
        create_random_tokens(PHRASE_KEY, len, vocab)
    }
}

/// Returns the offset in `phrase` at which the inputs of `row` start.
fn get_phrase_offset(row: usize, phrase: &[u32]) -> usize {
    random::hash_index(OFFSET_KEY, row as u32) as usize % phrase.len()
}

/// Zeroes the second of two biases that add to the same gate, since a device stores only their sum.
pub fn zero_redundant_biases(mut tensors: Weights) -> Weights {
    let redundant_len = Layout::shared_bias_len(&tensors.shape);
    for layer in 0..tensors.shape.layers {
        tensors[TensorRole::HiddenBias(layer)][..redundant_len].fill(0.0);
    }
    tensors
}

pub fn create_random_tokens(key: u32, count: usize, vocab: usize) -> Vec<u32> {
    let create_token = |index| random::hash_index(key, index) % vocab as u32;
    (0..count as u32).map(create_token).collect()
}
