//! A model's tensors on the host, in PyTorch's layout.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::ngram_trie::{NgramTable, NgramTrie};
use super::shape::{Shape, TensorRole};
use crate::random;

/// The head's initial scale relative to PyTorch's. It gives the layers a useful gradient from the
/// first step.
const HEAD_GAIN: f32 = 3.0;

/// The embedding's initial standard deviation in a model with n-grams. The usual 1.0 would dominate
/// the n-gram rows, which grow to about this size.
const EMBEDDING_STD_WITH_NGRAMS: f32 = 0.05;

/// One value per parameter: weights, gradients or optimizer moments.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    pub shape: Shape,
    /// The tensors, in the order of [`Shape::roles`].
    tensors: Vec<Vec<f32>>,
    /// The n-gram table. Gradients and moments have none.
    pub ngrams: Option<NgramTable>,
}

impl Weights {
    pub fn try_from_fn<E>(
        shape: Shape,
        tensor: impl FnMut(TensorRole) -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        Ok(Self {
            shape,
            tensors: shape.roles().map(tensor).collect::<Result<_, E>>()?,
            ngrams: None,
        })
    }

    pub fn from_fn(shape: Shape, tensor: impl FnMut(TensorRole) -> Vec<f32>) -> Self {
        Self {
            shape,
            tensors: shape.roles().map(tensor).collect(),
            ngrams: None,
        }
    }

    /// Samples each tensor uniformly from `-bound..bound`.
    pub fn uniform(shape: Shape, seed: u64, bound: impl Fn(TensorRole) -> f32) -> Self {
        let mut key = random::derive_key(seed);
        Self::from_fn(shape, |role| {
            key = random::hash_index(key, 0);
            let bound = bound(role);
            let value = |index| {
                (2.0 * random::to_unit_interval(random::hash_index(key, index)) - 1.0) * bound
            };
            (0..shape.len(role) as u32).map(value).collect()
        })
    }

    /// Returns the initial weights. The head's bias predicts the unigram `frequencies`, so the
    /// first steps need not learn them.
    pub fn initial(
        shape: Shape,
        seed: u64,
        frequencies: &[f64],
        trie: Option<Arc<NgramTrie>>,
    ) -> Self {
        let embedding_std = if trie.is_some() {
            EMBEDDING_STD_WITH_NGRAMS
        } else {
            1.0
        };
        let mut weights = Self::uniform(shape, seed, |role| match role {
            // The standard deviation of a uniform distribution is its bound divided by √3.
            TensorRole::Embedding => embedding_std * 3f32.sqrt(),
            TensorRole::InputBias(_) | TensorRole::HiddenBias(_) | TensorRole::HeadBias => 0.0,
            TensorRole::InputWeights(_) | TensorRole::HiddenWeights(_) => {
                1.0 / (shape.hidden as f32).sqrt()
            }
            TensorRole::HeadWeights => HEAD_GAIN / (shape.hidden as f32).sqrt(),
        });
        weights[TensorRole::HeadBias] = frequencies
            .iter()
            .map(|frequency| frequency.ln() as f32)
            .collect();
        weights.ngrams = trie.map(|trie| NgramTable::empty(trie, shape.embed));
        weights
    }

    /// Overwrites these weights with those of `pretrained`, whose vocabulary may be a prefix of
    /// this one.
    pub fn with_pretrained(mut self, pretrained: &Self) -> Self {
        for (role, values) in pretrained.iter() {
            self[role][..values.len()].copy_from_slice(values);
        }
        self.ngrams = pretrained.ngrams.clone();
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (TensorRole, &[f32])> {
        self.shape
            .roles()
            .zip(self.tensors.iter().map(Vec::as_slice))
    }

    /// Returns the row count of the n-gram table, or zero without one.
    pub fn ngram_rows(&self) -> usize {
        self.ngrams.as_ref().map_or(0, |ngrams| ngrams.trie.rows())
    }

    pub fn is_finite(&self) -> bool {
        self.tensors.iter().all(|tensor| {
            tensor
                .iter()
                .fold(true, |all, value| all & value.is_finite())
        })
    }

    fn find_index(&self, role: TensorRole) -> usize {
        self.shape
            .roles()
            .position(|other| other == role)
            .expect("the role belongs to this shape")
    }
}

impl Index<TensorRole> for Weights {
    type Output = Vec<f32>;

    fn index(&self, role: TensorRole) -> &Vec<f32> {
        &self.tensors[self.find_index(role)]
    }
}

impl IndexMut<TensorRole> for Weights {
    fn index_mut(&mut self, role: TensorRole) -> &mut Vec<f32> {
        let index = self.find_index(role);
        &mut self.tensors[index]
    }
}
