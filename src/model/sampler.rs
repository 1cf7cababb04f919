//! The buffers and operations of sampling.

use super::forward::{FirstInput, Pass};
use super::parameters::Parameters;
use super::shape::TensorRole;
use crate::ops::{
    Dtype, Generate, GenerateLayer, MemoryPlan, NgramInput, Op, RnnDims, SampleToken, View,
};

/// The buffers for sampling `steps` tokens for each sequence of a batch in one run.
#[derive(Clone, Debug)]
pub struct Sampler {
    /// The pass over one time step. Its inputs hold each sequence's last token.
    pub pass: Pass,
    pub steps: usize,
    /// `[sequence][token]`: the last step's logits with their bias, in f32.
    pub biased_logits: View,
    /// `[time step][sequence]`
    pub sampled_tokens: View,
}

impl Sampler {
    pub fn new(
        plan: &mut MemoryPlan,
        parameters: &Parameters,
        batch_size: usize,
        steps: usize,
    ) -> Self {
        // The weights never change during sampling.
        let first_input = FirstInput::new(plan, parameters, batch_size, usize::MAX);
        let pass = Pass::with_input(plan, parameters, batch_size, 1, false, first_input);
        Self {
            steps,
            biased_logits: plan.add("activations", Dtype::F32, pass.logits.view.len),
            sampled_tokens: plan.add("batch", Dtype::U32, batch_size * steps),
            pass,
        }
    }

    /// Limits a run to at most `steps` tokens per sequence.
    pub fn limit_steps(&mut self, steps: usize) {
        self.steps = self.steps.min(steps);
        self.sampled_tokens = self
            .sampled_tokens
            .slice(0, self.steps * self.pass.dims.batch_size);
    }

    /// Returns the operations to run once after the weights change.
    pub fn build_setup_ops(&self) -> Vec<Op> {
        self.pass.build_setup_ops()
    }

    /// Returns a run as alternating one-step passes and sampling operations.
    pub fn build_unfused_ops(&self) -> Vec<Op> {
        let mut ops = Vec::new();
        for step in 0..self.steps {
            ops.extend(self.pass.build_logits_ops(0.0));
            ops.push(Op::SampleToken(self.build_sample_op(step)));
        }
        ops
    }

    /// Returns a run as one operation, for backends that fuse it.
    pub fn build_fused_op(&self) -> Generate {
        let parameters = &self.pass.parameters;
        let mut layers = Vec::new();
        for (index, layer) in self.pass.layers.iter().enumerate() {
            let input_weights = match self.pass.first_input {
                FirstInput::ByToken(projections) if index == 0 => projections,
                _ => parameters.matrix(TensorRole::InputWeights(index)),
            };
            layers.push(GenerateLayer {
                input_weights: input_weights.view,
                hidden_weights: layer.weights,
                bias: layer.bias,
                state: layer.state,
            });
        }
        Generate {
            dims: RnnDims {
                seq_len: self.steps,
                ..self.pass.dims
            },
            ngram_input: self.pass.lookup.map(|lookup| NgramInput {
                embedding: parameters.matrix(TensorRole::Embedding),
                ngrams: lookup.ngrams,
            }),
            layers,
            head: parameters.matrix(TensorRole::HeadWeights),
            sample: self.build_sample_op(0),
        }
    }

    fn build_sample_op(&self, step: usize) -> SampleToken {
        SampleToken {
            logits: self.pass.logits,
            bias: self.pass.parameters.head_bias(),
            vocab: self.pass.parameters.layout.shape.vocab,
            biased_logits: self.biased_logits,
            tokens: self.pass.inputs,
            sampled_tokens: self.sampled_tokens,
            step,
            params: self.pass.params,
        }
    }
}

/// Returns the probabilities for one row of logits.
pub fn softmax(logits: &[f32]) -> Vec<f32> {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let unnormalized_probs: Vec<f32> = logits.iter().map(|logit| (logit - max).exp()).collect();
    let total: f32 = unnormalized_probs.iter().sum();
    unnormalized_probs
        .into_iter()
        .map(|prob| prob / total)
        .collect()
}
