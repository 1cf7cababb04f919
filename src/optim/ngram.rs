//! The buffers and operations that train the n-gram table. A step's cost is proportional to the
//! rows that it uses.

use crate::model::{Backward, LOSS_SCALE, Pass};
use crate::ops::ngrams::{RecordNgramGradients, SparseGradients, UpdateNgrams};
use crate::ops::{Dtype, KEYS_PER_TOKEN, Matrix, MemoryPlan, Op, View};

/// The fixed-point representation of a gradient of 1.0. It gives a range of ±4, which is hundreds
/// of times a typical gradient.
const GRADIENT_SCALE: f32 = 8192.0;

/// A gradient below this is rounding noise, and Adagrad's epsilon damps its step.
const NEGLIGIBLE_GRADIENT: f32 = 1e-4;

/// Row-wise Adagrad. A row's first step has the size of the learning rate regardless of its
/// gradient, and later steps shrink as squared gradients accumulate, which suits both rare and
/// frequent rows.
#[derive(Clone, Copy, Debug)]
pub struct NgramOptimizer {
    sparse_gradients: SparseGradients,
    node_ids: View,
    pub trie: View,
    pub table: Matrix,
    /// `[row]`: the sum of each step's mean squared gradient, in fixed-point units.
    pub squared_gradient_sums: View,
}

impl NgramOptimizer {
    /// Plans the buffers for `batch_size` sequences that run in micro-batches of `pass`. Returns
    /// `None` for a model without n-grams.
    pub fn new(plan: &mut MemoryPlan, pass: &Pass, batch_size: usize) -> Option<Self> {
        let lookup = pass.lookup?;
        let table = lookup.ngrams.table;
        let token_count = batch_size * pass.dims.seq_len;
        // A checkpoint copies the table and its squared gradient sums to the host.
        plan.host_bytes += table.view.bytes() + table.rows * size_of::<f32>();
        Some(Self {
            sparse_gradients: SparseGradients {
                gradients: plan.add_matrix("gradients", Dtype::I16, token_count, table.cols),
                entry_rows: plan.add("gradients", Dtype::U32, token_count * KEYS_PER_TOKEN),
                next_entries: plan.add("gradients", Dtype::U32, token_count * KEYS_PER_TOKEN),
                list_heads: plan.add("n-grams", Dtype::U32, table.rows),
            },
            node_ids: lookup.node_ids,
            trie: lookup.ngrams.trie,
            table,
            squared_gradient_sums: plan.add("n-grams", Dtype::F32, table.rows),
        })
    }

    /// Returns the operation to run after each micro-batch's backward pass.
    pub fn build_record_op(&self, pass: &Pass, backward: &Backward) -> Op {
        Op::RecordNgramGradients(RecordNgramGradients {
            node_ids: self.node_ids,
            gradient: backward.d_first_input,
            batch_size: pass.dims.batch_size,
            scale: GRADIENT_SCALE / LOSS_SCALE,
            sparse_gradients: self.sparse_gradients,
            params: pass.params,
        })
    }

    /// Returns the operation to run once per batch, after `squared_norm` has been computed.
    pub fn build_update_op(&self, pass: &Pass, squared_norm: View, learning_rate: f32) -> Op {
        Op::UpdateNgrams(UpdateNgrams {
            sparse_gradients: self.sparse_gradients,
            table: self.table,
            squared_gradient_sums: self.squared_gradient_sums,
            learning_rate,
            epsilon: (NEGLIGIBLE_GRADIENT * GRADIENT_SCALE).powi(2),
            squared_norm,
            params: pass.params,
        })
    }
}
