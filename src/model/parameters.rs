//! The weights on the device.

use super::layout::Layout;
use super::shape::{Shape, TensorRole};
use crate::ops::ngrams::Node;
use crate::ops::{Dtype, LayoutRules, Matrix, MemoryPlan, View};

#[derive(Clone, Debug)]
pub struct Parameters {
    pub layout: Layout,
    /// The f32 master weights. Inference in a 16-bit compute dtype keeps only the biases here.
    pub master: View,
    /// The weights in the compute dtype. If that is f32, this is `master`.
    pub compute_copy: View,
    pub ngrams: Option<NgramParameters>,
}

#[derive(Clone, Copy, Debug)]
pub struct NgramParameters {
    pub trie: View,
    /// `[row][embed]`, in fixed point.
    pub table: Matrix,
}

impl Parameters {
    pub fn new(plan: &mut MemoryPlan, shape: Shape, rules: LayoutRules, trainable: bool) -> Self {
        let layout = Layout::new(shape, rules.width_multiple);
        let has_16_bit_copy = rules.compute_dtype != Dtype::F32;
        let master_len = if has_16_bit_copy && !trainable {
            layout.biases_len
        } else {
            layout.len
        };
        let master = plan.add("weights", Dtype::F32, master_len);
        let compute_copy = if has_16_bit_copy {
            plan.add("weights", rules.compute_dtype, layout.len)
        } else {
            master
        };
        Self {
            layout,
            master,
            compute_copy,
            ngrams: None,
        }
    }

    /// Adds an n-gram table of `row_count` rows, unless that is zero.
    pub fn with_ngrams(mut self, plan: &mut MemoryPlan, row_count: usize) -> Self {
        let embed = self.layout.padded.embed;
        // The model's int8 copy stays on the host.
        plan.host_bytes += row_count * (self.layout.shape.embed + size_of::<Node>());
        self.ngrams = (row_count > 0).then(|| NgramParameters {
            trie: plan.add("n-grams", Dtype::U32, (row_count + 1) * Node::WORDS),
            table: plan.add_matrix("n-grams", Dtype::I16, row_count, embed),
        });
        self
    }

    /// Returns the distinct buffers that hold the weights.
    pub fn copies(&self) -> Vec<View> {
        let mut copies = vec![self.master, self.compute_copy];
        copies.dedup();
        copies
    }

    /// Returns a weight matrix in the compute dtype.
    pub fn matrix(&self, role: TensorRole) -> Matrix {
        self.layout.matrix(self.compute_copy, role)
    }

    pub fn head_bias(&self) -> View {
        self.layout.head_bias(self.master)
    }
}
