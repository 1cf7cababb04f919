//! The buffers and operations of truncated backpropagation through time.
//!
//! Gradients overwrite the activations that they belong to: logits, gate buffers and layer outputs.

use super::forward::{FirstInput, Pass};
use super::shape::TensorRole;
use crate::ops::{Addend, Dtype, Matmul, Matrix, MemoryPlan, Op, Recurrence, SumRows, View};

/// Gradients are those of the summed loss times this, which keeps them inside f16's range at any
/// batch size.
pub const LOSS_SCALE: f32 = 64.0;
/// The gradient of a frequent token sums thousands of positions and would overflow f16, so it is
/// scaled to the magnitude of at most this many.
const MAX_SUMMED_POSITIONS: f32 = 16.0;

#[derive(Clone, Debug)]
pub struct Backward {
    /// The gradient of the dense weights, in f32 and in their layout.
    pub gradient: View,
    /// The gradient of the pass's [`FirstInput`], in its shape.
    pub d_first_input: Matrix,
}

/// Builds the operations that write the weights' gradients.
struct GradientOpBuilder<'a> {
    pass: &'a Pass,
    gradient: View,
    accumulate: bool,
}

impl GradientOpBuilder<'_> {
    /// `gradient[role] = scale * lhs * rhs`
    fn build_matmul(&self, role: TensorRole, lhs: Matrix, rhs: Matrix, scale: f32) -> Op {
        let result = self.pass.parameters.layout.matrix(self.gradient, role);
        let addend = self.accumulate.then_some(Addend {
            factor: 1.0,
            view: result.view,
        });
        Op::Matmul(Matmul {
            scale,
            addend,
            requires_16_bit_inputs: self.pass.is_logit_gradient(lhs),
            ..Matmul::new(lhs, rhs, result)
        })
    }

    /// Builds the gradient of the weights that mapped `input` to the output whose gradient is
    /// `d_result`.
    fn build_weight_gradient(&self, role: TensorRole, d_result: Matrix, input: Matrix) -> Op {
        self.build_matmul(role, d_result.t(), input, 1.0)
    }

    fn build_row_sum(&self, source: Matrix, tokens: Option<View>, result: Matrix) -> Op {
        Op::SumRows(SumRows {
            source,
            tokens,
            result,
            scale: 1.0,
            accumulate: self.accumulate,
        })
    }

    fn build_bias_gradient(&self, bias: View, d_result: Matrix) -> Op {
        self.build_row_sum(d_result, None, bias.matrix(1, bias.len))
    }
}

impl Pass {
    /// Returns whether `gradient` is that of the logits. Each row of it has one large value and
    /// many small ones of the opposite sign, and int8 would bias it by rounding those to zero.
    fn is_logit_gradient(&self, gradient: Matrix) -> bool {
        gradient.view == self.logits.view
    }
}

impl Backward {
    pub fn new(plan: &mut MemoryPlan, pass: &Pass) -> Self {
        let compute_dtype = pass.parameters.compute_copy.dtype;
        let (FirstInput::ByToken(input) | FirstInput::Embedded(input)) = pass.first_input;
        Self {
            gradient: plan.add("gradients", Dtype::F32, pass.parameters.layout.len),
            d_first_input: plan.add_matrix("activations", compute_dtype, input.rows, input.cols),
        }
    }

    /// Returns the forward and backward pass. With `accumulate`, it adds to the gradient of earlier
    /// micro-batches.
    pub fn build_ops(&self, pass: &Pass, dropout: f32, accumulate: bool) -> Vec<Op> {
        let layout = &pass.parameters.layout;
        let builder = GradientOpBuilder {
            pass,
            gradient: self.gradient,
            accumulate,
        };
        let mut ops = pass.build_forward_ops(dropout, Some(LOSS_SCALE));

        // The head. Afterwards the last layer's output buffer is reused for each layer's output
        // gradient.
        let top_layer = pass.layers.len() - 1;
        let d_output = pass.layers[top_layer].output;
        ops.push(builder.build_weight_gradient(
            TensorRole::HeadWeights,
            pass.logits,
            pass.view_as_activations(d_output),
        ));
        // Weight gradients are deferred behind the critical path through the layers, so that a
        // device can run them concurrently with it.
        let mut deferred =
            vec![builder.build_bias_gradient(layout.head_bias(self.gradient), pass.logits)];

        // The layers, last to first. "Above" a layer is the head or the next layer's input
        // projection.
        let mut d_above = pass.logits;
        let mut above_weights = TensorRole::HeadWeights;
        for (index, layer) in pass.layers.iter().enumerate().rev() {
            let weights = pass.parameters.matrix(above_weights);
            ops.push(Op::Matmul(Matmul {
                requires_16_bit_inputs: pass.is_logit_gradient(d_above),
                ..Matmul::new(d_above, weights, pass.view_as_activations(d_output))
            }));
            ops.extend(pass.build_dropout_op(d_output, index, dropout));
            ops.push(Op::RecurrentBackward(Recurrence {
                output: d_output,
                ..layer.clone()
            }));
            if index < top_layer {
                ops.push(builder.build_weight_gradient(
                    above_weights,
                    d_above,
                    pass.view_as_activations(layer.output),
                ));
            }
            ops.append(&mut deferred);

            let prev_hidden = pass.view_as_activations(layer.prev_hidden);
            deferred = vec![
                builder.build_weight_gradient(
                    TensorRole::HiddenWeights(index),
                    pass.get_hidden_slots(index),
                    prev_hidden,
                ),
                builder
                    .build_bias_gradient(layout.bias(self.gradient, index), pass.get_slots(index)),
            ];
            d_above = pass.get_input_slots(index);
            above_weights = TensorRole::InputWeights(index);
        }

        ops.extend(self.build_first_input_ops(pass, &builder));
        ops.append(&mut deferred);
        ops
    }

    /// Builds the gradients of the first layer's input weights and of the embedding.
    fn build_first_input_ops(&self, pass: &Pass, builder: &GradientOpBuilder) -> Vec<Op> {
        let d_slots = pass.get_input_slots(0);
        let d_input = self.d_first_input;
        let tokens = Some(pass.inputs);
        let input_weights = pass.parameters.matrix(TensorRole::InputWeights(0));
        match pass.first_input {
            FirstInput::ByToken(_) => {
                let embedding = pass.parameters.matrix(TensorRole::Embedding);
                let divisor = (pass.dims.token_count() as f32 / MAX_SUMMED_POSITIONS).max(1.0);
                let by_token = SumRows {
                    source: d_slots,
                    tokens,
                    result: d_input,
                    scale: 1.0 / divisor,
                    accumulate: false,
                };
                vec![
                    Op::SumRows(by_token),
                    builder.build_matmul(
                        TensorRole::InputWeights(0),
                        d_input.t(),
                        embedding,
                        divisor,
                    ),
                    builder.build_matmul(TensorRole::Embedding, d_input, input_weights, divisor),
                ]
            }
            FirstInput::Embedded(embedded) => {
                let d_embedding = pass
                    .parameters
                    .layout
                    .matrix(self.gradient, TensorRole::Embedding);
                vec![
                    Op::matmul(d_slots, input_weights, d_input),
                    builder.build_row_sum(d_input, tokens, d_embedding),
                    builder.build_weight_gradient(TensorRole::InputWeights(0), d_slots, embedded),
                ]
            }
        }
    }
}
