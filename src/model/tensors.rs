//! A model's weights as named tensors.

use std::borrow::Cow;

use super::trained::Model;

/// One tensor of a model, named and laid out as in its file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NamedTensor<'a> {
    /// The name in `torch.nn`'s `state_dict`.
    pub name: String,
    /// The dimensions, outermost first.
    pub dims: Vec<usize>,
    /// The values, in row-major order.
    pub values: Cow<'a, [f32]>,
}

impl Model {
    /// Returns all of the model's tensors. An n-gram table comes last, dequantized to f32.
    ///
    /// ```
    /// let model = charrnn::Model::builtin()?;
    /// let head = model.tensors().find(|tensor| tensor.name == "head.weight").unwrap();
    /// assert_eq!(head.dims, [model.shape().vocab, model.shape().hidden]);
    ///
    /// let weights: usize = model.tensors().map(|tensor| tensor.values.len()).sum();
    /// assert_eq!(weights, model.parameters());
    /// # Ok::<(), charrnn::Error>(())
    /// ```
    pub fn tensors(&self) -> impl Iterator<Item = NamedTensor<'_>> {
        let shape = self.shape();
        let dense = self.weights.iter().map(move |(role, values)| NamedTensor {
            name: role.name(),
            dims: shape.dims(role),
            values: values.into(),
        });
        let table = self.weights.ngrams.iter().map(move |ngrams| NamedTensor {
            name: "ngrams.table".to_owned(),
            dims: vec![ngrams.trie.rows(), shape.embed],
            values: ngrams.dequantize().into(),
        });
        dense.chain(table)
    }
}
