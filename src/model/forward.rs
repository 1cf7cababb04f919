//! The buffers and operations of the forward pass.

use super::parameters::Parameters;
use super::shape::{Shape, TensorRole};
use crate::ops::ngrams::{AddNgrams, FindNgrams, NgramBuffers};
use crate::ops::{
    ALIGN, CrossEntropy, Dropout, Dtype, Gather, KEYS_PER_TOKEN, Matrix, MemoryPlan, Op,
    Recurrence, RnnDims, RuntimeParams, View,
};

/// How the first layer's input projection is computed.
#[derive(Clone, Copy, Debug)]
pub(super) enum FirstInput {
    /// `[token][gate][unit]`: computed once per vocabulary entry and gathered. This is cheaper if
    /// the vocabulary is smaller than the token count, and valid only without n-grams.
    ByToken(Matrix),
    /// `[position][embed]`: the embedding plus any n-gram rows, which is then projected.
    Embedded(Matrix),
}

impl FirstInput {
    /// Plans the input of a pass over `token_count` tokens. `tokens_per_update` is the number of
    /// tokens that are processed between two changes of the weights.
    pub(super) fn new(
        plan: &mut MemoryPlan,
        parameters: &Parameters,
        token_count: usize,
        tokens_per_update: usize,
    ) -> Self {
        let compute_dtype = parameters.compute_copy.dtype;
        let padded = parameters.layout.padded;
        if padded.vocab <= tokens_per_update && parameters.ngrams.is_none() {
            let gate_width = padded.cell.gates() * padded.hidden;
            Self::ByToken(plan.add_matrix("activations", compute_dtype, padded.vocab, gate_width))
        } else {
            Self::Embedded(plan.add_matrix("activations", compute_dtype, token_count, padded.embed))
        }
    }
}

/// The buffers of a pass's n-gram lookup.
#[derive(Clone, Copy, Debug)]
pub struct NgramLookup {
    pub ngrams: NgramBuffers,
    /// `[position][key]`
    pub node_ids: View,
}

/// The buffers of a forward pass over `batch_size` sequences of `seq_len` tokens.
#[derive(Clone, Debug)]
pub struct Pass {
    pub parameters: Parameters,
    pub dims: RnnDims,
    /// Holds `params`, `inputs` and `targets`, so that one upload starts a step.
    pub input_buffer: View,
    pub params: View,
    /// `[position]`
    pub inputs: View,
    /// `[position]`
    pub targets: View,
    /// `[position]`
    pub losses: View,
    /// `[position][token]`, without the head's bias.
    pub logits: Matrix,
    /// Every layer's state, each padded to the alignment.
    pub states: View,
    pub layers: Vec<Recurrence>,
    pub lookup: Option<NgramLookup>,
    pub(super) first_input: FirstInput,
}

impl Pass {
    /// Plans the buffers. Unless `trainable`, the layers share those that only a backward pass
    /// reads.
    pub fn new(
        plan: &mut MemoryPlan,
        parameters: &Parameters,
        batch_size: usize,
        seq_len: usize,
        trainable: bool,
    ) -> Self {
        let first_input =
            FirstInput::new(plan, parameters, batch_size * seq_len, batch_size * seq_len);
        Self::with_input(
            plan,
            parameters,
            batch_size,
            seq_len,
            trainable,
            first_input,
        )
    }

    pub(super) fn with_input(
        plan: &mut MemoryPlan,
        parameters: &Parameters,
        batch_size: usize,
        seq_len: usize,
        trainable: bool,
        first_input: FirstInput,
    ) -> Self {
        let Shape {
            cell,
            hidden,
            vocab,
            ..
        } = parameters.layout.padded;
        let layer_count = parameters.layout.shape.layers;
        let dims = RnnDims {
            cell,
            hidden_size: hidden,
            batch_size,
            seq_len,
        };
        let token_count = dims.token_count();

        let padded_token_count = token_count.next_multiple_of(ALIGN);
        let input_buffer = plan.add("batch", Dtype::U32, ALIGN + 2 * padded_token_count);
        let params = input_buffer.slice(0, RuntimeParams::WORDS);
        let inputs = input_buffer.slice(ALIGN, token_count);
        let targets = input_buffer.slice(ALIGN + padded_token_count, token_count);
        let losses = plan.add("batch", Dtype::F32, token_count);
        let state_stride = dims.state_len().next_multiple_of(ALIGN);
        let states = plan.add("batch", Dtype::F32, layer_count * state_stride);
        let lookup = parameters.ngrams.map(|ngrams| NgramLookup {
            ngrams: NgramBuffers {
                trie: ngrams.trie,
                table: ngrams.table,
                contexts: plan.add("batch", Dtype::U32, batch_size * KEYS_PER_TOKEN),
            },
            node_ids: plan.add("batch", Dtype::U32, token_count * KEYS_PER_TOKEN),
        });

        let compute_dtype = parameters.compute_copy.dtype;
        let mut activations = |width| plan.add("activations", compute_dtype, token_count * width);
        let mut layers: Vec<Recurrence> = Vec::new();
        for layer in 0..layer_count {
            let shared = layers.first().filter(|_| !trainable);
            layers.push(Recurrence {
                dims,
                weights: parameters.matrix(TensorRole::HiddenWeights(layer)).view,
                bias: parameters.layout.bias(parameters.master, layer),
                tokens: inputs,
                gate_buffer: shared
                    .map_or_else(|| activations(dims.slot_width()), |layer| layer.gate_buffer),
                prev_hidden: shared.map_or_else(|| activations(hidden), |layer| layer.prev_hidden),
                prev_cell_state: shared
                    .map_or_else(|| activations(hidden), |layer| layer.prev_cell_state),
                output: activations(hidden),
                state: states.slice(layer * state_stride, dims.state_len()),
            });
        }
        Self {
            parameters: parameters.clone(),
            dims,
            input_buffer,
            params,
            inputs,
            targets,
            losses,
            logits: activations(vocab).matrix(token_count, vocab),
            states,
            layers,
            lookup,
            first_input,
        }
    }

    /// Returns the operations that write each position's loss.
    pub fn build_loss_ops(&self) -> Vec<Op> {
        self.build_forward_ops(0.0, None)
    }

    /// Returns the operations from tokens to losses. With a `gradient_scale`, the logits are
    /// replaced by their scaled gradient.
    pub(super) fn build_forward_ops(&self, dropout: f32, gradient_scale: Option<f32>) -> Vec<Op> {
        let mut ops = self.build_setup_ops();
        ops.extend(self.build_logits_ops(dropout));
        ops.push(Op::CrossEntropy(CrossEntropy {
            logits: self.logits,
            bias: self.parameters.head_bias(),
            vocab: self.parameters.layout.shape.vocab,
            targets: self.targets,
            losses: self.losses,
            gradient_scale,
        }));
        ops
    }

    /// Returns the operations that depend only on the weights.
    pub(super) fn build_setup_ops(&self) -> Vec<Op> {
        let FirstInput::ByToken(projections) = self.first_input else {
            return Vec::new();
        };
        let embedding = self.parameters.matrix(TensorRole::Embedding);
        let weights = self.parameters.matrix(TensorRole::InputWeights(0));
        vec![Op::matmul(embedding, weights.t(), projections)]
    }

    /// Returns the operations from tokens to logits, which follow [`Self::build_setup_ops`].
    pub(super) fn build_logits_ops(&self, dropout: f32) -> Vec<Op> {
        let weights = |role| self.parameters.matrix(role);
        let mut ops = Vec::new();

        // The first layer's input projection.
        let first_slots = self.get_input_slots(0);
        match self.first_input {
            FirstInput::ByToken(projections) => {
                ops.push(self.build_gather_op(projections, first_slots))
            }
            FirstInput::Embedded(embedded) => {
                ops.push(self.build_gather_op(weights(TensorRole::Embedding), embedded));
                ops.extend(self.build_ngram_ops(embedded));
                ops.push(Op::matmul(
                    embedded,
                    weights(TensorRole::InputWeights(0)).t(),
                    first_slots,
                ));
            }
        }

        // Each layer runs over the whole sequence, and is followed by the next layer's input
        // projection or by the head.
        for (index, layer) in self.layers.iter().enumerate() {
            ops.push(Op::RecurrentForward(layer.clone()));
            ops.extend(self.build_dropout_op(layer.output, index, dropout));
            let output = self.view_as_activations(layer.output);
            ops.push(if index + 1 < self.layers.len() {
                let next_weights = weights(TensorRole::InputWeights(index + 1));
                Op::matmul(output, next_weights.t(), self.get_input_slots(index + 1))
            } else {
                Op::matmul(output, weights(TensorRole::HeadWeights).t(), self.logits)
            });
        }
        ops
    }

    fn build_gather_op(&self, table: Matrix, result: Matrix) -> Op {
        Op::Gather(Gather {
            table,
            tokens: self.inputs,
            result,
        })
    }

    /// Returns the operations that add each position's n-gram rows to its embedding.
    fn build_ngram_ops(&self, embedded: Matrix) -> Vec<Op> {
        let Some(NgramLookup { ngrams, node_ids }) = self.lookup else {
            return Vec::new();
        };
        let find = FindNgrams {
            ngrams,
            tokens: self.inputs,
            node_ids,
        };
        let add = AddNgrams {
            table: ngrams.table,
            node_ids,
            result: embedded,
        };
        vec![Op::FindNgrams(find), Op::AddNgrams(add)]
    }

    /// Returns the dropout of `layer`'s output, if any. The forward and backward pass get the same
    /// mask.
    pub(super) fn build_dropout_op(
        &self,
        values: View,
        layer: usize,
        probability: f32,
    ) -> Option<Op> {
        (probability > 0.0).then_some(Op::Dropout(Dropout {
            values: self.view_as_activations(values),
            batch_size: self.dims.batch_size,
            probability,
            salt: layer as u32,
            params: self.params,
        }))
    }

    /// Returns `view` as a `[position][unit]` matrix.
    pub(super) fn view_as_activations(&self, view: View) -> Matrix {
        view.matrix(self.dims.token_count(), self.dims.hidden_size)
    }

    /// Returns `layer`'s gate buffer as a `[position][slot][unit]` matrix.
    pub(super) fn get_slots(&self, layer: usize) -> Matrix {
        let slots = self.layers[layer].gate_buffer;
        slots.matrix(self.dims.token_count(), self.dims.slot_width())
    }

    /// Returns the slots that the input projection fills.
    pub(super) fn get_input_slots(&self, layer: usize) -> Matrix {
        self.get_slots(layer)
            .slice_columns(0, self.dims.gate_width())
    }

    /// Returns the slots that the hidden projection adds to.
    pub(super) fn get_hidden_slots(&self, layer: usize) -> Matrix {
        let first_column = self.dims.cell.first_hidden_slot() * self.dims.hidden_size;
        self.get_slots(layer)
            .slice_columns(first_column, self.dims.gate_width())
    }
}
