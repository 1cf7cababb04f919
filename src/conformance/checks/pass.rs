//! Checks the forward and backward passes on one random batch.

use super::PHASE_CYCLE_LEN;
use crate::backend::{Backend, Variant};
use crate::conformance::comparison::{
    compute_relative_error, gather, list_compared_rows, open_reference_backend, spread_indices,
};
use crate::conformance::random_model::{RandomModel, create_random_tokens, zero_redundant_biases};
use crate::error::Result;
use crate::model::{Backward, LOSS_SCALE, Parameters, Pass, State, Weights, reference};
use crate::ops::{IGNORE, KEYS_PER_TOKEN, MemoryPlan, Op, RESET, RuntimeParams};
use crate::random;
use crate::runtime::JobPlan;
use crate::runtime::batch::Batch;

/// About one position in this many has a reset, and one in this many has no target.
const FLAG_PERIOD: u32 = 11;
/// The CPU computes at most this many positions of a batch, whatever the batch's size.
const MAX_COMPARED_TOKENS: usize = 512;

// Each random quantity has its own key.
const RESET_KEY: u32 = 2;
const IGNORE_KEY: u32 = 3;
const TARGET_KEY: u32 = 4;

/// `seed` and `first_row` are nonzero, so that a dropout kernel that ignores either fails.
pub const DROPOUT_PARAMS: RuntimeParams = RuntimeParams {
    seed: 7,
    first_row: 2,
    ..RuntimeParams::UNFILTERED
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassKind {
    Loss,
    Gradient,
    /// The mean gradient of two identical micro-batches, which equals `Gradient`.
    AccumulatedGradient,
}

pub struct PassInput {
    pub weights: Weights,
    pub dropout: f32,
    batch_size: usize,
    /// `[seq_len][batch_size]`
    inputs: Vec<u32>,
    /// `[seq_len][batch_size]`
    targets: Vec<u32>,
    state: State,
}

pub struct PassOutput {
    /// `[seq_len][batch_size]`
    losses: Vec<f32>,
    /// The gradient of the mean loss.
    gradient: Option<Weights>,
    /// `[batch_size][key]`: the n-gram contexts after the last time step.
    contexts: Vec<u32>,
    /// The last row's state after the last time step. The burn reference does not return it.
    last_row_state: Option<Vec<f32>>,
}

impl PassOutput {
    /// Returns the largest relative error among the losses, the state and the gradient's tensors, or
    /// infinity if the contexts differ.
    pub fn compute_error(&self, expected: &Self) -> f64 {
        if self.contexts != expected.contexts {
            return f64::INFINITY;
        }
        let mut max_error = compute_relative_error(&self.losses, &expected.losses);
        if let (Some(state), Some(expected)) = (&self.last_row_state, &expected.last_row_state) {
            max_error = max_error.max(compute_relative_error(state, expected));
        }
        if let Some(gradient) = &self.gradient {
            let expected = expected
                .gradient
                .as_ref()
                .expect("both passes have a gradient");
            for (role, tensor) in gradient.iter() {
                max_error = max_error.max(compute_relative_error(tensor, &expected[role]));
            }
        }
        max_error
    }
}

impl PassInput {
    /// Creates a batch with a nonzero initial state, some resets and some positions without a target.
    pub fn new(model: RandomModel, batch_size: usize, seq_len: usize) -> Self {
        let weights = model.create_weights();
        let token_count = batch_size * seq_len;
        let mut inputs = model.create_inputs(batch_size, seq_len);
        let mut targets = create_random_tokens(TARGET_KEY, token_count, model.shape.vocab);
        // Position 0 keeps its target, so that there is always a loss.
        for position in 1..token_count {
            let has_flag =
                |key| random::hash_index(key, position as u32).is_multiple_of(FLAG_PERIOD);
            if has_flag(RESET_KEY) {
                inputs[position] |= RESET;
            }
            if has_flag(IGNORE_KEY) {
                targets[position] = IGNORE;
            }
        }
        Self {
            state: model.create_state(&weights, batch_size),
            weights,
            dropout: 0.0,
            batch_size,
            inputs,
            targets,
        }
    }

    /// Computes the output with burn's autodiff, without dropout.
    pub fn compute_burn_reference(&self) -> PassOutput {
        let output =
            reference::compute_reference(&self.weights, &self.inputs, &self.targets, &self.state);
        PassOutput {
            losses: output.losses,
            gradient: Some(zero_redundant_biases(output.gradient)),
            contexts: self.compute_final_contexts(),
            last_row_state: None,
        }
    }

    fn compute_final_contexts(&self) -> Vec<u32> {
        let mut contexts = self.state.contexts.clone();
        let Some(ngrams) = &self.weights.ngrams else {
            return contexts;
        };
        for inputs in self.inputs.chunks(self.batch_size) {
            for (context, input) in contexts.as_chunks_mut().0.iter_mut().zip(inputs) {
                if input & RESET != 0 {
                    *context = [0; KEYS_PER_TOKEN];
                }
                ngrams.trie.advance(context, input & !RESET);
            }
        }
        contexts
    }

    pub fn run(
        &self,
        backend: &mut dyn Backend,
        variant: Option<Variant>,
        kind: PassKind,
    ) -> Result<PassOutput> {
        let seq_len = self.inputs.len() / self.batch_size;
        let has_gradient = kind != PassKind::Loss;
        let rules = backend.get_properties().layout_rules;
        let mut memory = MemoryPlan::default();
        let parameters = Parameters::new(&mut memory, self.weights.shape, rules, false)
            .with_ngrams(&mut memory, self.weights.ngram_rows());
        let pass = Pass::new(
            &mut memory,
            &parameters,
            self.batch_size,
            seq_len,
            has_gradient,
        );
        let backward = has_gradient.then(|| Backward::new(&mut memory, &pass));

        // Sums over positions are scaled for a batch in which every position has a target. With few
        // targets they would underflow f16, so the loss is scaled to give them the same magnitude.
        let target_count = self
            .targets
            .iter()
            .filter(|target| **target != IGNORE)
            .count();
        let loss_scale = LOSS_SCALE * (self.targets.len() / target_count).isqrt() as f32;

        let mut plan = JobPlan::new(backend, memory, &parameters.layout, variant);
        let micro_batch_count = if kind == PassKind::AccumulatedGradient {
            2
        } else {
            1
        };
        let programs = Vec::from_iter((0..micro_batch_count).map(|index| {
            let mut ops = match &backward {
                Some(backward) => backward.build_ops(&pass, self.dropout, index > 0),
                None => pass.build_loss_ops(),
            };
            for op in &mut ops {
                if let Op::CrossEntropy(op) = op {
                    op.gradient_scale = has_gradient.then_some(loss_scale);
                }
            }
            plan.add_program(backend, ops)
        }));
        plan.load(backend)?;

        if seq_len < PHASE_CYCLE_LEN {
            // A short sequence could accept flags that an earlier run left in the scratch, unless the
            // kernel clears them. This run on zeros leaves such flags.
            backend.run(programs[0])?;
            backend.write_floats(pass.losses, &vec![0.0; pass.losses.len])?;
        }
        backend.write_weights(&parameters, &self.weights)?;
        let mut batch = Batch::new(&pass);
        for (position, (input, target)) in self.inputs.iter().zip(&self.targets).enumerate() {
            batch.set(
                position / self.batch_size,
                position % self.batch_size,
                *input,
                *target,
            );
        }
        batch.upload(backend, DROPOUT_PARAMS)?;
        for program in programs {
            backend.write_state(&pass, &self.state)?;
            backend.run(program)?;
        }

        // Each micro-batch has added its losses and its gradient.
        let losses = divide(&backend.read_floats(pass.losses)?, micro_batch_count as f32);
        let mut gradient = None;
        if let Some(backward) = backward {
            let sums = backend.read_tensors(&parameters.layout, backward.gradient)?;
            let divisor = loss_scale * (micro_batch_count * target_count) as f32;
            gradient = Some(Weights::from_fn(sums.shape, |role| {
                divide(&sums[role], divisor)
            }));
        }
        let state = backend.read_state(&pass)?;
        Ok(PassOutput {
            losses,
            gradient,
            last_row_state: Some(state.select(&[self.batch_size - 1]).values),
            contexts: state.contexts,
        })
    }

    /// Runs the whole batch on `backend`, and returns its error against the CPU.
    ///
    /// Only one window of time steps in each compared row keeps its targets, and a reset cuts it off
    /// from earlier steps. The gradient is then that of the windows alone, which the CPU computes as a
    /// small batch. The windows lie on a diagonal, so that they cover the whole sequence.
    pub fn compute_error_against_cpu(
        mut self,
        backend: &mut dyn Backend,
        variant: Option<Variant>,
        kind: PassKind,
    ) -> Result<f64> {
        let seq_len = self.inputs.len() / self.batch_size;
        let rows = list_compared_rows(self.batch_size);
        let window_len = seq_len.min(MAX_COMPARED_TOKENS / rows.len());
        let window_starts = spread_indices(rows.len(), seq_len - window_len + 1);

        let mut positions = Vec::new(); // [window_len][compared row]
        for offset in 0..window_len {
            for (row, start) in rows.iter().zip(&window_starts) {
                let position = (start + offset) * self.batch_size + row;
                if offset == 0 && *start > 0 {
                    self.inputs[position] |= RESET;
                }
                positions.push(position);
            }
        }
        let windows = Self {
            weights: self.weights.clone(),
            dropout: 0.0,
            batch_size: rows.len(),
            inputs: gather(&self.inputs, &positions),
            targets: gather(&self.targets, &positions),
            state: self.state.select(&rows),
        };
        self.targets.fill(IGNORE);
        for (position, target) in positions.iter().zip(&windows.targets) {
            self.targets[*position] = *target;
        }

        let mut actual = self.run(backend, variant, kind)?;
        actual.losses = gather(&actual.losses, &positions);
        let cpu_kind = if kind == PassKind::Loss {
            kind
        } else {
            PassKind::Gradient
        };
        let expected = PassOutput {
            contexts: self.compute_final_contexts(),
            ..windows.run(&mut *open_reference_backend()?, None, cpu_kind)?
        };
        Ok(actual.compute_error(&expected))
    }
}

fn divide(values: &[f32], divisor: f32) -> Vec<f32> {
    values.iter().map(|value| value / divisor).collect()
}
