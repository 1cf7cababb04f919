//! Lowers the fused sampling loop: one workgroup per sequence, and many tokens per dispatch.

use super::binding::ScratchAllocator;
use super::dispatch::{Dispatch, Grid};
use super::limits::{Limits, MAX_GRID_DIMENSION, VEC4_BYTES};
use super::recurrent::CellWidth;
use super::time_loop::{MatvecShape, TimeStepCost, split_into_chunks};
use super::{ngrams, recurrent, rowwise};
use crate::ops::{Generate, GenerateLayer, KEYS_PER_TOKEN, Matrix, RuntimeParams, View};

/// A sequence runs on one compute unit, which reads every weight for every token. With more weights
/// than this, one dispatch per matmul is likely faster, since it uses the whole GPU.
const MAX_WEIGHT_COUNT: usize = 1 << 22;
/// The limit on weights times sequences. Separate matmuls read each weight once for all sequences.
const MAX_WEIGHT_READS: usize = 1 << 26;

/// The same view of every layer, as one binding.
struct StridedViews {
    view: View,
    stride: usize,
}

impl StridedViews {
    /// Returns `None` unless the views are evenly spaced in one buffer.
    fn new(op: &Generate, get_view: impl Fn(&GenerateLayer) -> View) -> Option<Self> {
        let views: Vec<View> = op.layers.iter().map(get_view).collect();
        let first = views[0];
        let stride = match views.get(1) {
            Some(second) => second.offset.checked_sub(first.offset)?,
            None => first.len,
        };
        for (index, view) in views.iter().enumerate() {
            if view.buffer != first.buffer || view.offset != first.offset + index * stride {
                return None;
            }
        }
        let len = (views.len() - 1) * stride + first.len;
        let view = View { len, ..first };
        Some(Self { view, stride })
    }
}

/// The matvecs of one time step, and the workgroup that computes them.
struct GenerateTiling {
    thread_count: usize,
    gates: MatvecShape,
    head: MatvecShape,
    /// The first layer's input projection. Its k is zero in a model without n-grams.
    embedding: MatvecShape,
}

impl GenerateTiling {
    /// The tiling does not depend on the batch size, so neither does a sequence's rounding.
    fn new(op: &Generate, limits: Limits) -> Self {
        let gates = MatvecShape::new(op.dims.gate_width(), op.dims.hidden_size);
        let head = MatvecShape::new(op.head.rows, op.dims.hidden_size);
        let embed_size = op.ngram_input.map_or(0, |input| input.embedding.cols);
        let mut tiling = Self {
            thread_count: gates
                .choose_thread_count(limits)
                .max(head.choose_thread_count(limits)),
            gates,
            head,
            embedding: MatvecShape::new(op.dims.gate_width(), embed_size),
        };
        if tiling.compute_workgroup_bytes(op) > limits.max_workgroup_bytes {
            tiling.thread_count /= 2;
        }
        tiling
    }

    /// Returns the size of the largest matvec's partial sums.
    fn count_partial_sum_vec4s(&self) -> usize {
        let count = |shape: MatvecShape| shape.count_splits(self.thread_count) * shape.n_vec4s;
        count(self.gates)
            .max(count(self.head))
            .max(count(self.embedding))
    }

    fn compute_workgroup_bytes(&self, op: &Generate) -> usize {
        let state_vec4s = 2 * op.layers.len() * self.gates.k_vec4s;
        let vec4_count = state_vec4s + self.embedding.k_vec4s + 2 * self.count_partial_sum_vec4s();
        // `reduction`, `node_ids` and `uniform_params`.
        let word_count = self.thread_count + KEYS_PER_TOKEN + RuntimeParams::WORDS;
        vec4_count * VEC4_BYTES + word_count * size_of::<u32>()
    }

    /// Returns an upper bound on one thread's loop iterations per time step.
    fn count_iterations(&self, op: &Generate, limits: Limits) -> usize {
        let thread_count = self.thread_count;
        let layers = 2 * op.layers.len() * (self.gates.count_iterations(thread_count) + 1);
        let input = ngrams::MAX_SEARCH_ITERATIONS
            + self.embedding.k_vec4s.div_ceil(thread_count) * (KEYS_PER_TOKEN + 2)
            + self.embedding.count_iterations(thread_count);
        // A thread sums the head's splits for each of its tokens.
        let head = op.head.rows.div_ceil(thread_count) * self.head.count_iterations(thread_count);
        let sampling = rowwise::count_sampling_iterations(&op.sample, thread_count, limits);
        layers + input + head + sampling
    }
}

/// Returns the weight matrices in the order of the shader's `weights` buffer.
fn list_weight_matrices(op: &Generate) -> Vec<Matrix> {
    let gate_width = op.dims.gate_width();
    let mut matrices = Vec::new();
    for (index, layer) in op.layers.iter().enumerate() {
        if index > 0 {
            matrices.push(layer.input_weights.matrix(gate_width, op.dims.hidden_size));
        }
        matrices.push(layer.hidden_weights.matrix(gate_width, op.dims.hidden_size));
    }
    matrices.push(op.head);
    if let Some(input) = &op.ngram_input {
        let embed_size = input.embedding.cols;
        matrices.push(op.layers[0].input_weights.matrix(gate_width, embed_size));
    }
    matrices
}

/// Transposes the weights into the scratch buffer, and then runs the loop. Returns `None` if the
/// loop exceeds `limits`, or is likely slower than the unfused operations.
pub fn lower_generate(op: &Generate, limits: Limits) -> Option<Vec<Dispatch>> {
    let matrices = list_weight_matrices(op);
    let weight_count: usize = matrices.iter().map(|matrix| matrix.view.len).sum();
    let max_batch_size = (MAX_WEIGHT_READS / weight_count).min(MAX_GRID_DIMENSION);
    if weight_count > MAX_WEIGHT_COUNT || op.dims.batch_size > max_batch_size {
        return None;
    }
    let weights = ScratchAllocator::default().allocate(op.head.view.dtype, weight_count);
    let mut dispatches = Vec::new();
    let mut offset = 0;
    for matrix in matrices {
        let transposed = weights.slice(offset, matrix.view.len);
        dispatches.push(recurrent::transpose_weights(matrix, transposed));
        offset += transposed.len;
    }
    dispatches.push(build_sampling_loop(op, weights, limits)?);
    Some(dispatches)
}

fn build_sampling_loop(op: &Generate, weights: View, limits: Limits) -> Option<Dispatch> {
    let tiling = GenerateTiling::new(op, limits);
    let thread_count = tiling.thread_count;
    let biases = StridedViews::new(op, |layer| layer.bias)?;
    let states = StridedViews::new(op, |layer| layer.state)?;

    let dispatch = Dispatch::new("generate", thread_count, Grid::linear(op.dims.batch_size))
        .with_workgroup_bytes(tiling.compute_workgroup_bytes(op))
        .constant("LAYERS", op.layers.len())
        .constant("GATE_SPLITS", tiling.gates.count_splits(thread_count))
        .constant("HEAD_SPLITS", tiling.head.count_splits(thread_count))
        .constant("PARTIAL_SUM_VEC4S", tiling.count_partial_sum_vec4s())
        .argument("bias_stride", biases.stride)
        .argument("state_stride", states.stride)
        .read_vec4s("biases", biases.view)
        .write_vec4s("states", states.view);
    let dispatch = recurrent::bind_weights(dispatch, weights);
    let dispatch = CellWidth::Vec4.add_cell(dispatch, op.dims);
    let dispatch = add_first_input(dispatch, op, &tiling);
    let dispatch = rowwise::add_sampling(dispatch, &op.sample, thread_count, limits);

    let fits = op.dims.hidden_size / 4 <= thread_count
        && dispatch.workgroup_bytes <= limits.max_workgroup_bytes
        && dispatch.bindings.len() <= limits.max_bindings;
    let cost = TimeStepCost {
        workgroup_count: op.dims.batch_size,
        reads_per_workgroup: weights.len,
        iterations_per_thread: tiling.count_iterations(op, limits),
    };
    fits.then(|| split_into_chunks(dispatch, op.dims.seq_len, cost))
}

fn add_first_input(dispatch: Dispatch, op: &Generate, tiling: &GenerateTiling) -> Dispatch {
    let Some(input) = &op.ngram_input else {
        return dispatch
            .include("generate_input_lookup")
            .constant("EMBED_SIZE", 0_usize)
            .read_vec4s("token_projections", op.layers[0].input_weights);
    };
    let split_count = tiling.embedding.count_splits(tiling.thread_count);
    let dispatch = ngrams::bind_table(dispatch, input.ngrams.table);
    ngrams::bind_trie(dispatch, &input.ngrams)
        .include("generate_input_ngrams")
        .constant("EMBED_SPLITS", split_count)
        .argument("embedding_stride", input.embedding.stride)
        .read_vec4s("embedding", input.embedding.view)
}
