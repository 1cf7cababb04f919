//! The layout of a model's tensors in one flat device buffer.
//!
//! Widths are padded with zeros. A padded unit has no weights in or out, so it stays zero and gets
//! no gradient. Only the sum of a layer's two biases matters, so the device holds one bias per
//! slot.

use std::ops::Range;

use super::shape::{Shape, Size, TensorRole};
use super::weights::Weights;
use crate::ops::{ALIGN, Matrix, View};

/// Matmuls require every width to be a multiple of this.
const MIN_WIDTH_MULTIPLE: usize = 16;

#[derive(Clone, Debug)]
pub struct Layout {
    pub shape: Shape,
    pub padded: Shape,
    /// The offset of each tensor: the biases, then the embedding and the head, then the recurrent
    /// matrices.
    offsets: Vec<(TensorRole, usize)>,
    pub biases_len: usize,
    pub first_matrix: usize,
    pub len: usize,
}

impl Layout {
    pub fn new(shape: Shape, width_multiple: usize) -> Self {
        let padded = Shape {
            hidden: shape.hidden.next_multiple_of(width_multiple),
            embed: shape.embed.next_multiple_of(MIN_WIDTH_MULTIPLE),
            vocab: shape.vocab.next_multiple_of(MIN_WIDTH_MULTIPLE),
            ..shape
        };
        let mut offsets = Vec::new();
        let mut len = 0;
        // Assigns the next `size` values to all of `roles`, and returns the end offset.
        let mut allocate = |roles: &[TensorRole], size: usize| {
            offsets.extend(roles.iter().map(|role| (*role, len)));
            len += size.next_multiple_of(ALIGN);
            len
        };
        for layer in 0..shape.layers {
            allocate(
                &[TensorRole::InputBias(layer), TensorRole::HiddenBias(layer)],
                shape.cell.slots() * padded.hidden,
            );
        }
        let biases_len = allocate(&[TensorRole::HeadBias], padded.vocab);
        allocate(&[TensorRole::Embedding], padded.len(TensorRole::Embedding));
        let first_matrix = allocate(
            &[TensorRole::HeadWeights],
            padded.len(TensorRole::HeadWeights),
        );
        for role in shape.recurrent_matrices() {
            allocate(&[role], padded.len(role));
        }
        Self {
            shape,
            padded,
            offsets,
            biases_len,
            first_matrix,
            len,
        }
    }

    /// Returns the host memory for saving or loading these weights: one whole f32 copy, and the
    /// largest tensor in both f32 and 16 bits.
    pub fn host_bytes(&self) -> usize {
        let spans = self.shape.roles().map(|role| self.span(role).len());
        let largest = spans.max().unwrap_or(0);
        size_of::<f32>() * (self.shape.parameters() + largest) + size_of::<u16>() * largest
    }

    fn get_offset(&self, role: TensorRole) -> usize {
        self.offsets
            .iter()
            .find(|(other, _)| *other == role)
            .expect("the role belongs to this shape")
            .1
    }

    /// Returns a tensor's [span](Self::span) of `flat`.
    pub fn part(&self, flat: View, role: TensorRole) -> View {
        let span = self.span(role);
        flat.slice(span.start, span.len())
    }

    /// Returns a weight matrix inside `flat`.
    pub fn matrix(&self, flat: View, role: TensorRole) -> Matrix {
        let Size { rows, cols } = self.padded.size(role);
        self.part(flat, role).matrix(rows, cols)
    }

    pub fn bias(&self, flat: View, layer: usize) -> View {
        self.part(flat, TensorRole::InputBias(layer))
    }

    pub fn head_bias(&self, flat: View) -> View {
        self.part(flat, TensorRole::HeadBias)
    }

    /// Returns the range of the flat buffer that holds a tensor. A layer's two biases share one
    /// range.
    pub fn span(&self, role: TensorRole) -> Range<usize> {
        let len = match role {
            TensorRole::InputBias(_) | TensorRole::HiddenBias(_) => {
                self.shape.cell.slots() * self.padded.hidden
            }
            _ => self.padded.len(role),
        };
        self.get_offset(role)..self.get_offset(role) + len
    }

    /// Returns the offset of each row of a PyTorch tensor within its span.
    fn iter_row_offsets(&self, role: TensorRole) -> impl Iterator<Item = usize> {
        let Shape { cell, hidden, .. } = self.shape;
        let stride = self.padded.size(role).cols;
        (0..self.shape.size(role).rows).map(move |row| {
            let gate = row / hidden;
            let unit = row % hidden;
            let block = match role {
                TensorRole::Embedding | TensorRole::HeadWeights | TensorRole::HeadBias => {
                    return row * stride;
                }
                TensorRole::InputWeights(_) | TensorRole::InputBias(_) => {
                    cell.spec().input_slots[gate]
                }
                TensorRole::HiddenWeights(_) => gate,
                TensorRole::HiddenBias(_) => cell.first_hidden_slot() + gate,
            };
            (block * self.padded.hidden + unit) * stride
        })
    }

    /// Returns the number of leading values of a hidden bias that share their slots with the input
    /// bias.
    pub fn shared_bias_len(shape: &Shape) -> usize {
        (shape.cell.gates() - shape.cell.first_hidden_slot()) * shape.hidden
    }

    /// Returns the padded contents of a tensor's span.
    pub fn pack(&self, weights: &Weights, role: TensorRole) -> Vec<f32> {
        let mut span = vec![0.0; self.span(role).len()];
        let shares_span = |other: &TensorRole| self.get_offset(*other) == self.get_offset(role);
        for role in self.shape.roles().filter(shares_span) {
            let rows = weights[role].chunks(self.shape.size(role).cols);
            for (start, row) in self.iter_row_offsets(role).zip(rows) {
                for (sum, value) in span[start..].iter_mut().zip(row) {
                    *sum += value;
                }
            }
        }
        span
    }

    /// Inverts [`Self::pack`]. The input bias receives the sum of the shared biases.
    pub fn unpack(&self, mut tensor: Vec<f32>, role: TensorRole) -> Vec<f32> {
        // This works in place, because one tensor can be much of the memory limit. The input gates
        // are first rotated into PyTorch's order, after which every row moves to a lower offset.
        let cols = self.shape.size(role).cols;
        let gates_len = self.padded.len(role);
        let rotation = match role {
            TensorRole::InputWeights(_) | TensorRole::InputBias(_) => {
                self.iter_row_offsets(role).next().unwrap_or(0)
            }
            _ => 0,
        };
        tensor[..gates_len].rotate_left(rotation);
        for (row, start) in self.iter_row_offsets(role).enumerate() {
            let start = if start < rotation {
                start + gates_len - rotation
            } else {
                start - rotation
            };
            tensor.copy_within(start..start + cols, row * cols);
        }
        tensor.truncate(self.shape.len(role));
        if let TensorRole::HiddenBias(_) = role {
            tensor[..Self::shared_bias_len(&self.shape)].fill(0.0);
        }
        tensor
    }
}
