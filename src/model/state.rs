//! The recurrent state of a batch, on the host.

use super::shape::Shape;
use crate::ops::KEYS_PER_TOKEN;

/// The recurrent state of a batch of sequences, without padding.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    hidden: usize,
    /// `[layer][hidden state, cell state][sequence][unit]`
    pub values: Vec<f32>,
    /// `[sequence][key]`: each sequence's nodes in the n-gram trie. They are zero without n-grams.
    pub contexts: Vec<u32>,
}

impl State {
    /// Returns the state after a reset.
    pub fn zero(shape: Shape, batch_size: usize) -> Self {
        Self {
            hidden: shape.hidden,
            values: vec![0.0; shape.layers * 2 * batch_size * shape.hidden],
            contexts: vec![0; batch_size * KEYS_PER_TOKEN],
        }
    }

    pub fn batch_size(&self) -> usize {
        self.contexts.len() / KEYS_PER_TOKEN
    }

    /// Returns the state of the sequences at `indices`, which may repeat.
    pub fn select(&self, indices: &[usize]) -> Self {
        Self {
            hidden: self.hidden,
            values: gather_sequences(&self.values, self.batch_size(), self.hidden, indices),
            contexts: gather_sequences(&self.contexts, self.batch_size(), KEYS_PER_TOKEN, indices),
        }
    }

    /// Copies the sequences of `source` to those from `first_index` on, as many as fit.
    pub fn copy_sequences_from(&mut self, first_index: usize, source: &Self) {
        let hidden = self.hidden;
        let count = source.batch_size().min(self.batch_size() - first_index);
        let part_len = self.batch_size() * hidden;
        let source_parts = source.values.chunks(source.batch_size() * hidden);
        for (part, source) in self.values.chunks_mut(part_len).zip(source_parts) {
            part[first_index * hidden..][..count * hidden]
                .copy_from_slice(&source[..count * hidden]);
        }
        self.contexts[first_index * KEYS_PER_TOKEN..][..count * KEYS_PER_TOKEN]
            .copy_from_slice(&source.contexts[..count * KEYS_PER_TOKEN]);
    }
}

/// Gathers `indices` from each part of `values`, which is `[part][batch_size][width]`.
fn gather_sequences<T: Copy>(
    values: &[T],
    batch_size: usize,
    width: usize,
    indices: &[usize],
) -> Vec<T> {
    let mut gathered = Vec::with_capacity(values.len() / batch_size * indices.len());
    for part in values.chunks(batch_size * width) {
        for index in indices {
            gathered.extend_from_slice(&part[index * width..][..width]);
        }
    }
    gathered
}
