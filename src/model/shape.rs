//! The dimensions of a model and of its tensors.

use crate::data::MAX_VOCAB;
use crate::error::{Result, require_within};
use crate::ops::Cell;

const MAX_WIDTH: usize = 8192;
const MAX_LAYERS: usize = 8;

/// The dimensions of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Shape {
    /// The type of the recurrent layers.
    pub cell: Cell,
    /// The number of recurrent layers: 1 to 8.
    pub layers: usize,
    /// The hidden size of each layer: 1 to 8,192.
    pub hidden: usize,
    /// The embedding size: 1 to 8,192.
    pub embed: usize,
    /// The vocabulary size: 1 to 65,535.
    pub vocab: usize,
}

/// Identifies one tensor of the model file. The `usize` is the layer index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorRole {
    Embedding,
    InputWeights(usize),
    HiddenWeights(usize),
    InputBias(usize),
    HiddenBias(usize),
    HeadWeights,
    HeadBias,
}

pub struct Size {
    pub rows: usize,
    pub cols: usize,
}

impl TensorRole {
    /// The tensors that project the last layer's output to the logits.
    pub const HEAD: [Self; 2] = [Self::HeadWeights, Self::HeadBias];

    /// Returns the name in `torch.nn`'s `state_dict`.
    pub fn name(self) -> String {
        match self {
            Self::Embedding => "embedding.weight".into(),
            Self::InputWeights(layer) => format!("rnn.weight_ih_l{layer}"),
            Self::HiddenWeights(layer) => format!("rnn.weight_hh_l{layer}"),
            Self::InputBias(layer) => format!("rnn.bias_ih_l{layer}"),
            Self::HiddenBias(layer) => format!("rnn.bias_hh_l{layer}"),
            Self::HeadWeights => "head.weight".into(),
            Self::HeadBias => "head.bias".into(),
        }
    }

    pub fn is_recurrent_matrix(self) -> bool {
        matches!(self, Self::InputWeights(_) | Self::HiddenWeights(_))
    }
}

impl Shape {
    /// Returns the parameter count, excluding any n-gram table.
    pub fn parameters(&self) -> usize {
        self.roles().map(|role| self.len(role)).sum()
    }

    pub(crate) fn parameters_with(&self, ngram_rows: usize) -> usize {
        self.parameters() + ngram_rows * self.embed
    }

    pub(crate) fn validate(&self) -> Result<()> {
        require_within("layers", self.layers, 1..=MAX_LAYERS)?;
        require_within("hidden", self.hidden, 1..=MAX_WIDTH)?;
        require_within("embed", self.embed, 1..=MAX_WIDTH)?;
        require_within("vocab", self.vocab, 1..=MAX_VOCAB)
    }

    pub(crate) fn roles(&self) -> impl Iterator<Item = TensorRole> + use<> {
        let layer = |index| {
            [
                TensorRole::InputWeights(index),
                TensorRole::HiddenWeights(index),
                TensorRole::InputBias(index),
                TensorRole::HiddenBias(index),
            ]
        };
        [
            TensorRole::Embedding,
            TensorRole::HeadWeights,
            TensorRole::HeadBias,
        ]
        .into_iter()
        .chain((0..self.layers).flat_map(layer))
    }

    /// Returns the tensors that Muon updates.
    pub(crate) fn recurrent_matrices(&self) -> impl Iterator<Item = TensorRole> + use<> {
        self.roles().filter(|role| role.is_recurrent_matrix())
    }

    /// Returns a tensor's row and column counts. A bias has one column.
    pub(crate) fn size(&self, role: TensorRole) -> Size {
        let size = |rows, cols| Size { rows, cols };
        let gate_rows = self.cell.gates() * self.hidden;
        match role {
            TensorRole::Embedding => size(self.vocab, self.embed),
            TensorRole::InputWeights(0) => size(gate_rows, self.embed),
            TensorRole::InputWeights(_) | TensorRole::HiddenWeights(_) => {
                size(gate_rows, self.hidden)
            }
            TensorRole::InputBias(_) | TensorRole::HiddenBias(_) => size(gate_rows, 1),
            TensorRole::HeadWeights => size(self.vocab, self.hidden),
            TensorRole::HeadBias => size(self.vocab, 1),
        }
    }

    /// Returns the tensor's shape in a file.
    pub(crate) fn dims(&self, role: TensorRole) -> Vec<usize> {
        let Size { rows, cols } = self.size(role);
        match role {
            TensorRole::InputBias(_) | TensorRole::HiddenBias(_) | TensorRole::HeadBias => {
                vec![rows]
            }
            _ => vec![rows, cols],
        }
    }

    pub(crate) fn len(&self, role: TensorRole) -> usize {
        let Size { rows, cols } = self.size(role);
        rows * cols
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} {}×{}",
            self.cell.to_string().to_uppercase(),
            self.layers,
            self.hidden
        )
    }
}
