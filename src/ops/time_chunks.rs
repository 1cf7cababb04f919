//! Splits a forward pass into time chunks, so that a layer can process one chunk while the layer
//! below processes the next, as a wavefront.

use std::ops::Range;

use super::buffer::View;
use super::cell::RnnDims;
use super::operations::{Matmul, Op, Recurrence};

/// Returns `op` as operations on at most `chunk_len` time steps of `dims` each, or unchanged if it
/// cannot be split.
pub fn split_op(op: &Op, dims: RnnDims, chunk_len: usize) -> Vec<Op> {
    let starts = (0..dims.seq_len).step_by(chunk_len);
    let chunks = starts.map(|start| start..dims.seq_len.min(start + chunk_len));
    match op {
        Op::RecurrentForward(op) if op.dims == dims => chunks
            .map(|chunk| Op::RecurrentForward(op.slice_time_steps(chunk)))
            .collect(),
        Op::Matmul(op)
            if op.result.rows == dims.token_count()
                && op.addend.is_none()
                && !op.lhs.transposed =>
        {
            chunks
                .map(|chunk| {
                    let start = chunk.start * dims.batch_size;
                    let row_count = chunk.len() * dims.batch_size;
                    Op::Matmul(Matmul {
                        lhs: op.lhs.slice_rows(start, row_count),
                        result: op.result.slice_rows(start, row_count),
                        ..op.clone()
                    })
                })
                .collect()
        }
        _ => vec![op.clone()],
    }
}

impl Recurrence {
    /// Returns the forward pass over `time_steps`. `state` carries each chunk's final state to the
    /// next.
    fn slice_time_steps(&self, time_steps: Range<usize>) -> Self {
        let slice = |view: View| {
            let step_len = view.len / self.dims.seq_len;
            view.slice(time_steps.start * step_len, time_steps.len() * step_len)
        };
        Self {
            dims: RnnDims {
                seq_len: time_steps.len(),
                ..self.dims
            },
            tokens: slice(self.tokens),
            gate_buffer: slice(self.gate_buffer),
            prev_hidden: slice(self.prev_hidden),
            prev_cell_state: slice(self.prev_cell_state),
            output: slice(self.output),
            ..self.clone()
        }
    }
}
