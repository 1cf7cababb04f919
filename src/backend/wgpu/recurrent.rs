//! The constants, arguments and buffers shared by the shaders that run a recurrent layer.

use super::binding::ElementKind;
use super::dispatch::Dispatch;
use super::shaders;
use crate::ops::{Dtype, Matrix, Recurrence, RnnDims, View};

/// Given `vec4<f16>`, NVIDIA's Mesa compiler converts resident weights to f32 before the time loop,
/// and spills them. It keeps them packed if they are unpacked explicitly.
const UNPACK_F16_WEIGHTS: &str = "fn unpack_weights(packed: vec2u) -> vec4f {
    return vec4f(unpack2x16float(packed.x), unpack2x16float(packed.y));
}";
const UNPACK_F32_WEIGHTS: &str = "fn unpack_weights(values: vec4f) -> vec4f { return values; }";

/// Binds `weights` for `weight_block.wgsl`.
pub fn bind_weights(dispatch: Dispatch, weights: View) -> Dispatch {
    dispatch
        .include("weight_block")
        .read("weights", weights, ElementKind::PackedVec4)
        .function(match weights.dtype {
            Dtype::F16 => UNPACK_F16_WEIGHTS,
            _ => UNPACK_F32_WEIGHTS,
        })
}

/// The hidden units for which one thread runs the cell.
#[derive(Clone, Copy)]
pub enum CellWidth {
    Scalar,
    Vec4,
}

impl CellWidth {
    fn element_kind(self) -> ElementKind {
        match self {
            Self::Scalar => ElementKind::Scalar,
            Self::Vec4 => ElementKind::Vec4,
        }
    }

    /// Adds the layer's dimensions and its cell.
    pub fn add_cell(self, dispatch: Dispatch, dims: RnnDims) -> Dispatch {
        let cell = dims.cell;
        dispatch
            .include(match self {
                Self::Scalar => "units_scalar",
                Self::Vec4 => "units_vec4",
            })
            .include("cell")
            .include(shaders::get_cell_file(cell))
            .constant("SLOTS", cell.slots())
            .constant("GATES", cell.gates())
            .constant("FIRST_HIDDEN_SLOT", cell.first_hidden_slot())
            .constant("HIDDEN_SIZE", dims.hidden_size)
            .argument("seq_len", dims.seq_len)
            .argument("batch_size", dims.batch_size)
    }

    /// Adds the cell, and binds the buffers that carry the state between time steps.
    pub fn add_state(self, dispatch: Dispatch, op: &Recurrence) -> Dispatch {
        let kind = self.element_kind();
        self.add_cell(dispatch, op.dims)
            .read_scalars("tokens", op.tokens)
            .write("prev_hidden", op.prev_hidden, kind)
            .write("prev_cell_state", op.prev_cell_state, kind)
            .write("state", op.state, kind)
    }

    /// Adds the cell and the buffers of a forward pass, except for the weights.
    pub fn add_forward(self, dispatch: Dispatch, op: &Recurrence) -> Dispatch {
        let kind = self.element_kind();
        self.add_state(dispatch, op)
            .include("gate_buffer")
            .read("bias", op.bias, kind)
            .write("gate_buffer", op.gate_buffer, kind)
            .write("output", op.output, kind)
    }

    /// Adds the cell and the buffers of a backward pass, except for the weights. `d_state` is
    /// `[batch_size][hidden_size]` in f32.
    pub fn add_backward(self, dispatch: Dispatch, op: &Recurrence, d_state: View) -> Dispatch {
        let kind = self.element_kind();
        self.add_cell(dispatch, op.dims)
            .include("gate_buffer")
            .read_scalars("tokens", op.tokens)
            .read("prev_cell_state", op.prev_cell_state, kind)
            .read("d_output", op.output, kind)
            .write("gate_buffer", op.gate_buffer, kind)
            .write("d_state", d_state, kind)
    }
}

/// Returns the hidden weights as a `gates * hidden_size` by `hidden_size` matrix.
pub fn get_hidden_weights(op: &Recurrence) -> Matrix {
    op.weights.matrix(op.dims.gate_width(), op.dims.hidden_size)
}

pub fn transpose_weights(weights: Matrix, result: View) -> Dispatch {
    assert!(weights.stride == weights.cols && !weights.transposed);
    let dispatch = Dispatch::linear("transpose", weights.view.len / (4 * 4))
        .argument("rows", weights.rows)
        .argument("cols", weights.cols)
        .write_vec4s("result", result);
    bind_weights(dispatch, weights.view)
}
