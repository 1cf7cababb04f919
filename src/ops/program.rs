//! Validates operations against their memory plan. The backends' `unsafe` code relies on this.

use super::buffer::{Dtype, Matrix, MemoryPlan, View};
use super::cell::RnnDims;
use super::ngrams::{KEYS_PER_TOKEN, NgramBuffers, Node, SparseGradients};
use super::operations::{
    Addend, Generate, Matmul, Op, OptimizerOp, Recurrence, SampleToken, Update, UpdateTarget,
};
use super::runtime_params::RuntimeParams;
use super::time_chunks;

/// Kernels process this many values at once, and have no remainder loops.
const WIDTH_MULTIPLE: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub view: View,
    pub writes: bool,
}

impl Access {
    /// Returns whether two operations that make these accesses must run in order.
    pub fn conflicts(self, other: Self) -> bool {
        (self.writes || other.writes) && self.view.overlaps(other.view)
    }

    pub fn any_conflict(accesses: &[Self], others: &[Self]) -> bool {
        let conflicts = |access: &Self| others.iter().any(|other| access.conflicts(*other));
        accesses.iter().any(conflicts)
    }
}

/// Operations whose views are inside the plan, have the lengths that their shapes imply, and do not
/// alias a view that the same operation writes.
#[derive(Clone, Debug)]
pub struct Program(Vec<Op>);

impl Program {
    /// Validates `ops`. It panics on a malformed operation, which is a bug and never caused by
    /// input.
    pub fn new(ops: Vec<Op>, plan: &MemoryPlan) -> Self {
        for op in &ops {
            validate_op(op, plan);
        }
        Self(ops)
    }

    /// Returns an equivalent program whose forward pass over `dims` is split into chunks of
    /// `chunk_len` time steps. Their views are subranges of validated views.
    pub fn split_into_time_chunks(&self, dims: RnnDims, chunk_len: usize) -> Self {
        let split = |op| time_chunks::split_op(op, dims, chunk_len);
        Self(self.0.iter().flat_map(split).collect())
    }

    pub fn ops(&self) -> &[Op] {
        &self.0
    }
}

fn validate_op(op: &Op, plan: &MemoryPlan) {
    let accesses = op.accesses();
    for (index, access) in accesses.iter().enumerate() {
        let end = access.view.byte_offset() + access.view.bytes();
        let buffer = &plan.buffers[access.view.buffer];
        assert!(
            end <= buffer.bytes,
            "{op:?} exceeds its buffer of {} bytes",
            buffer.bytes
        );
        let aliases = accesses[..index]
            .iter()
            .any(|other| access.conflicts(*other));
        assert!(!aliases, "{op:?} aliases a view that it writes");
    }
}

impl Op {
    /// Returns every view that the operation reads or writes.
    pub fn accesses(&self) -> Vec<Access> {
        let mut accesses = Accesses::default();
        match self {
            Self::Gather(op) => {
                assert_eq!(op.table.cols, op.result.cols);
                assert_eq!(op.table.view.dtype, op.result.view.dtype);
                accesses.add_matrix_read(op.table);
                accesses.add_read(op.tokens, op.result.rows);
                accesses.add_matrix_write(op.result);
            }
            Self::FindNgrams(op) => {
                assert!(op.tokens.len.is_multiple_of(op.batch_size()));
                accesses.add_trie_lookup(&op.ngrams, op.batch_size());
                accesses.add_read(op.tokens, op.tokens.len);
                accesses.add_write(op.node_ids, op.tokens.len * KEYS_PER_TOKEN);
            }
            Self::AddNgrams(op) => {
                accesses.add_fixed_point_matrix(op.table, op.result.cols, false);
                accesses.add_read(op.node_ids, op.result.rows * KEYS_PER_TOKEN);
                accesses.add_matrix_write(op.result);
            }
            Self::RecordNgramGradients(op) => {
                assert!(op.gradient.rows.is_multiple_of(op.batch_size));
                accesses.add_matrix_read(op.gradient);
                accesses.add_read(op.node_ids, op.gradient.rows * KEYS_PER_TOKEN);
                accesses.add_read(op.params, RuntimeParams::WORDS);
                accesses.add_sparse_gradients(&op.sparse_gradients, op.gradient.cols, true);
            }
            Self::UpdateNgrams(op) => {
                assert_eq!(op.sparse_gradients.list_heads.len, op.table.rows);
                accesses.add_sparse_gradients(&op.sparse_gradients, op.table.cols, false);
                accesses.add_read(op.squared_norm, 1);
                accesses.add_read(op.params, RuntimeParams::WORDS);
                accesses.add_fixed_point_matrix(op.table, op.table.cols, true);
                accesses.add_write(op.squared_gradient_sums, op.table.rows);
            }
            Self::SumRows(op) => {
                assert_eq!(op.source.cols, op.result.cols);
                if let Some(tokens) = op.tokens {
                    accesses.add_read(tokens, op.source.rows);
                }
                accesses.add_matrix_read(op.source);
                accesses.add_matrix_write(op.result);
            }
            Self::Matmul(op) => accesses.add_matmul(op),
            Self::RecurrentForward(op) => accesses.add_recurrence(op, true),
            Self::RecurrentBackward(op) => accesses.add_recurrence(op, false),
            Self::Dropout(op) => {
                accesses.add_matrix_write(op.values);
                accesses.add_read(op.params, RuntimeParams::WORDS);
            }
            Self::CrossEntropy(op) => {
                assert!(op.vocab <= op.logits.cols);
                assert_eq!(op.logits.stride, op.logits.cols);
                accesses.add_matrix(op.logits, op.gradient_scale.is_some());
                accesses.add_read(op.bias, op.logits.cols);
                accesses.add_read(op.targets, op.logits.rows);
                accesses.add_write(op.losses, op.logits.rows);
            }
            Self::SquaredNorm(op) => {
                assert_eq!(op.source.dtype, Dtype::F32);
                assert!(op.source.len.is_multiple_of(WIDTH_MULTIPLE));
                accesses.add_read(op.source, op.source.len);
                accesses.add_write(op.result, 1);
            }
            Self::Update(op) => accesses.add_update(op),
            Self::SampleToken(op) => {
                accesses.add_matrix_read(op.logits);
                accesses.add_sampling(op);
            }
            Self::Generate(op) => accesses.add_generate(op),
        }
        accesses.0
    }
}

/// Collects an operation's views, asserting the length of each.
#[derive(Default)]
struct Accesses(Vec<Access>);

impl Accesses {
    fn add_access(&mut self, view: View, len: usize, writes: bool) {
        assert_eq!(view.len, len, "{view:?}");
        self.0.push(Access { view, writes });
    }

    fn add_read(&mut self, view: View, len: usize) {
        self.add_access(view, len, false);
    }

    fn add_write(&mut self, view: View, len: usize) {
        self.add_access(view, len, true);
    }

    fn add_matrix(&mut self, matrix: Matrix, writes: bool) {
        let stored = if matrix.transposed {
            matrix.t()
        } else {
            matrix
        };
        assert!(stored.cols <= stored.stride, "{matrix:?}");
        assert!(stored.cols.is_multiple_of(WIDTH_MULTIPLE), "{matrix:?}");
        assert!(!(writes && matrix.transposed), "{matrix:?}");
        let len = (stored.rows - 1) * stored.stride + stored.cols;
        self.add_access(matrix.view, len, writes);
    }

    fn add_matrix_read(&mut self, matrix: Matrix) {
        self.add_matrix(matrix, false);
    }

    fn add_matrix_write(&mut self, matrix: Matrix) {
        self.add_matrix(matrix, true);
    }

    /// Adds a contiguous i16 matrix.
    fn add_fixed_point_matrix(&mut self, matrix: Matrix, cols: usize, writes: bool) {
        assert_eq!(matrix.view.dtype, Dtype::I16);
        assert!(matrix.cols == cols && matrix.stride == cols && !matrix.transposed);
        self.add_matrix(matrix, writes);
    }

    fn add_trie_lookup(&mut self, ngrams: &NgramBuffers, batch_size: usize) {
        self.add_read(ngrams.trie, (ngrams.table.rows + 1) * Node::WORDS);
        self.add_write(ngrams.contexts, batch_size * KEYS_PER_TOKEN);
    }

    fn add_sparse_gradients(&mut self, sparse: &SparseGradients, cols: usize, writes: bool) {
        let entry_count = sparse.gradients.rows * KEYS_PER_TOKEN;
        self.add_fixed_point_matrix(sparse.gradients, cols, writes);
        self.add_access(sparse.entry_rows, entry_count, writes);
        self.add_access(sparse.next_entries, entry_count, writes);
        self.add_write(sparse.list_heads, sparse.list_heads.len);
    }

    fn add_matmul(&mut self, op: &Matmul) {
        assert_eq!(op.lhs.rows, op.result.rows);
        assert_eq!(op.lhs.cols, op.rhs.rows);
        assert_eq!(op.rhs.cols, op.result.cols);
        if let Some(Addend { view: addend, .. }) = op.addend
            && addend != op.result.view
        {
            assert_eq!(addend.dtype, op.result.view.dtype);
            self.add_read(addend, op.result.view.len);
        }
        self.add_matrix_read(op.lhs);
        self.add_matrix_read(op.rhs);
        self.add_matrix_write(op.result);
    }

    fn add_recurrence(&mut self, op: &Recurrence, is_forward: bool) {
        let dims = op.dims;
        let activation_len = dims.token_count() * dims.hidden_size;
        self.add_read(op.weights, dims.gate_width() * dims.hidden_size);
        self.add_read(op.tokens, dims.token_count());
        self.add_write(op.gate_buffer, dims.token_count() * dims.slot_width());
        self.add_access(op.prev_cell_state, activation_len, is_forward);
        self.add_access(op.output, activation_len, is_forward);
        if is_forward {
            self.add_read(op.bias, dims.slot_width());
            self.add_write(op.prev_hidden, activation_len);
            self.add_write(op.state, dims.state_len());
        }
    }

    fn add_update(&mut self, op: &Update) {
        let len = op.gradient.len;
        assert!(len.is_multiple_of(WIDTH_MULTIPLE));
        self.add_read(op.squared_norm, 1);
        self.add_read(op.params, RuntimeParams::WORDS);
        self.add_access(
            op.gradient,
            len,
            matches!(op.optimizer_op, OptimizerOp::Momentum { .. }),
        );
        match &op.optimizer_op {
            OptimizerOp::AdamW {
                weights,
                mean,
                variance,
                ..
            } => {
                self.add_update_target(weights, len);
                self.add_write(*mean, len);
                self.add_write(*variance, len);
            }
            OptimizerOp::Momentum { mean, .. } => self.add_write(*mean, len),
            OptimizerOp::Normalize { result } => self.add_write(*result, len),
            OptimizerOp::ApplyUpdate { weights, .. } => self.add_update_target(weights, len),
        }
    }

    fn add_update_target(&mut self, weights: &UpdateTarget, len: usize) {
        if let Some(compute_copy) = weights.compute_copy {
            self.add_write(compute_copy, len);
        }
        self.add_write(weights.master, len);
    }

    fn add_sampling(&mut self, op: &SampleToken) {
        let Matrix { rows, cols, .. } = op.logits;
        assert!(op.vocab <= cols);
        assert!((op.step + 1) * rows <= op.sampled_tokens.len);
        self.add_read(op.bias, cols);
        self.add_read(op.params, RuntimeParams::WORDS);
        self.add_write(op.biased_logits, rows * cols);
        self.add_write(op.tokens, rows);
        self.add_write(op.sampled_tokens, op.sampled_tokens.len);
    }

    fn add_generate(&mut self, op: &Generate) {
        let dims = op.dims;
        assert_eq!(op.sample.sampled_tokens.len, dims.token_count());
        assert_eq!(op.sample.logits.rows, dims.batch_size);
        let vocab = op.head.rows;
        if let Some(input) = &op.ngram_input {
            assert_eq!(input.embedding.rows, vocab);
            self.add_matrix_read(input.embedding);
            self.add_fixed_point_matrix(input.ngrams.table, input.embedding.cols, false);
            self.add_trie_lookup(&input.ngrams, dims.batch_size);
        }
        let mut input_width = op.ngram_input.map_or(vocab, |input| input.embedding.cols);
        for layer in &op.layers {
            self.add_read(layer.input_weights, dims.gate_width() * input_width);
            self.add_read(layer.hidden_weights, dims.gate_width() * dims.hidden_size);
            self.add_read(layer.bias, dims.slot_width());
            self.add_write(layer.state, dims.state_len());
            input_width = dims.hidden_size;
        }
        self.add_matrix_read(op.head);
        self.add_sampling(&op.sample);
    }
}
