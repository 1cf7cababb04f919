//! The operations that a program is made of.

use super::buffer::{Matrix, View};
use super::cell::RnnDims;
use super::ngrams::{AddNgrams, FindNgrams, NgramBuffers, RecordNgramGradients, UpdateNgrams};

/// `result = scale * lhs * rhs + addend`
#[derive(Clone, Debug)]
pub struct Matmul {
    pub lhs: Matrix,
    pub rhs: Matrix,
    pub result: Matrix,
    pub scale: f32,
    pub addend: Option<Addend>,
    /// Whether values far smaller than their neighbors matter, which rules out int8 quantization.
    pub requires_16_bit_inputs: bool,
}

impl Matmul {
    pub fn new(lhs: Matrix, rhs: Matrix, result: Matrix) -> Self {
        Self {
            lhs,
            rhs,
            result,
            scale: 1.0,
            addend: None,
            requires_16_bit_inputs: false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Addend {
    pub factor: f32,
    /// A matrix laid out like the result. It may be the result itself.
    pub view: View,
}

/// Copies row `token` of `table` into each row of `result`.
#[derive(Clone, Debug)]
pub struct Gather {
    pub table: Matrix,
    pub tokens: View,
    pub result: Matrix,
}

/// Adds each row of `source`, times `scale`, to row `token` of `result`, or to row 0 if `tokens` is
/// `None`.
#[derive(Clone, Debug)]
pub struct SumRows {
    pub source: Matrix,
    pub tokens: Option<View>,
    pub result: Matrix,
    pub scale: f32,
    pub accumulate: bool,
}

/// The forward or backward pass of one recurrent layer over whole sequences.
#[derive(Clone, Debug)]
pub struct Recurrence {
    pub dims: RnnDims,
    /// The hidden weights, `[gate_width][hidden_size]`.
    pub weights: View,
    /// `[slot][unit]`, f32.
    pub bias: View,
    /// The input tokens, of which only the [`RESET`](super::RESET) flags are read.
    pub tokens: View,
    /// The forward pass replaces the input projection with the activated gates, and the backward
    /// pass replaces those with the gradients of the pre-activations.
    pub gate_buffer: View,
    /// The hidden state before each time step.
    pub prev_hidden: View,
    /// The cell state before each time step: `c` for the LSTM, `h` for the GRU.
    pub prev_cell_state: View,
    /// The forward pass writes each time step's hidden state here; the backward pass reads its
    /// gradient.
    pub output: View,
    /// `[hidden state, cell state][sequence][unit]`, f32. The forward pass updates it.
    pub state: View,
}

/// Inverted dropout. Equal values of `salt` and [`RuntimeParams`](super::RuntimeParams) give the
/// same mask.
#[derive(Clone, Debug)]
pub struct Dropout {
    pub values: Matrix,
    pub batch_size: usize,
    pub probability: f32,
    pub salt: u32,
    pub params: View,
}

impl Dropout {
    /// Returns the threshold below which a random `u32` drops its value.
    pub fn threshold(&self) -> u32 {
        (f64::from(self.probability) * 2f64.powi(32)) as u32
    }

    pub fn keep_scale(&self) -> f32 {
        1.0 / (1.0 - self.probability)
    }
}

/// Softmax cross-entropy of `logits + bias` over the first `vocab` columns.
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    pub logits: Matrix,
    pub bias: View,
    pub vocab: usize,
    pub targets: View,
    /// One loss per row of `logits`.
    pub losses: View,
    /// If set, the logits are replaced by their gradient times this, and `losses` is accumulated
    /// instead of overwritten.
    pub gradient_scale: Option<f32>,
}

/// The sum of the squares of an f32 buffer.
#[derive(Clone, Debug)]
pub struct SquaredNorm {
    pub source: View,
    pub result: View,
}

/// An element-wise part of an optimizer step. It does nothing if `squared_norm` is not finite.
#[derive(Clone, Debug)]
pub struct Update {
    pub optimizer_op: OptimizerOp,
    pub gradient: View,
    /// The squared norm of the whole gradient or, for [`OptimizerOp::Normalize`], of `gradient`.
    pub squared_norm: View,
    pub params: View,
}

/// The f32 master weights, and their copy in the compute dtype if that is not f32.
#[derive(Clone, Copy, Debug)]
pub struct UpdateTarget {
    pub master: View,
    pub compute_copy: Option<View>,
    /// The peak learning rate, which the runtime parameter `lr_scale` multiplies.
    pub learning_rate: f32,
    pub weight_decay: f32,
}

/// The decay rate of Adam's first moment.
pub const ADAM_BETA1: f32 = 0.9;
/// The decay rate of Adam's second moment. It is below the usual 0.999 because runs are short.
pub const ADAM_BETA2: f32 = 0.99;
pub const ADAM_EPSILON: f32 = 1e-8;

#[derive(Clone, Debug)]
pub enum OptimizerOp {
    AdamW {
        weights: UpdateTarget,
        mean: View,
        variance: View,
        clip: f32,
    },
    /// Replaces the gradient with its Nesterov momentum.
    Momentum { mean: View, beta: f32, clip: f32 },
    /// Writes the gradient, scaled to unit norm, in the compute dtype.
    Normalize { result: View },
    /// Applies weight decay and subtracts `learning_rate * gain * gradient`, where `gradient` is in
    /// the compute dtype.
    ApplyUpdate { weights: UpdateTarget, gain: f32 },
}

/// Samples one token per row of `logits`.
#[derive(Clone, Debug)]
pub struct SampleToken {
    pub logits: Matrix,
    pub bias: View,
    pub vocab: usize,
    /// Receives `logits + bias` in f32.
    pub biased_logits: View,
    /// Receives the tokens, as the next input.
    pub tokens: View,
    /// Also receives the tokens, in row `step`.
    pub sampled_tokens: View,
    pub step: usize,
    pub params: View,
}

#[derive(Clone, Copy, Debug)]
pub struct GenerateLayer {
    /// `[gate][unit][input]`. Without an [`NgramInput`], the first layer instead has each token's
    /// input projection: `[token][gate][unit]`.
    pub input_weights: View,
    pub hidden_weights: View,
    pub bias: View,
    pub state: View,
}

/// The first layer's input in a model with n-grams: the token's embedding plus its n-gram rows.
#[derive(Clone, Copy, Debug)]
pub struct NgramInput {
    /// `[token][embed]`
    pub embedding: Matrix,
    pub ngrams: NgramBuffers,
}

/// A fused sampling loop. Only a backend that supports these dimensions receives this operation.
#[derive(Clone, Debug)]
pub struct Generate {
    pub dims: RnnDims,
    pub ngram_input: Option<NgramInput>,
    pub layers: Vec<GenerateLayer>,
    pub head: Matrix,
    pub sample: SampleToken,
}

#[derive(Clone, Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "programs are short and built once"
)]
pub enum Op {
    Gather(Gather),
    FindNgrams(FindNgrams),
    AddNgrams(AddNgrams),
    RecordNgramGradients(RecordNgramGradients),
    UpdateNgrams(UpdateNgrams),
    SumRows(SumRows),
    Matmul(Matmul),
    RecurrentForward(Recurrence),
    RecurrentBackward(Recurrence),
    Dropout(Dropout),
    CrossEntropy(CrossEntropy),
    SquaredNorm(SquaredNorm),
    Update(Update),
    SampleToken(SampleToken),
    Generate(Generate),
}

impl Op {
    pub fn matmul(lhs: Matrix, rhs: Matrix, result: Matrix) -> Self {
        Self::Matmul(Matmul::new(lhs, rhs, result))
    }
}
