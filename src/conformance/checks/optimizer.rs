//! Checks the gradient norm, clipping and an optimizer over a few consecutive steps.
//!
//! A small model's tensors can be scattered into a larger model of zeros. Zero rows and columns stay
//! zero under AdamW and under Muon's Newton-Schulz iteration, so the device runs its kernels at the
//! large shape while the reference is computed at the small one.

use crate::backend::{Backend, Variant};
use crate::conformance::burn_reference;
use crate::conformance::comparison::{
    compute_relative_error, open_reference_backend, spread_indices,
};
use crate::conformance::random_model::{RandomModel, zero_redundant_biases};
use crate::error::Result;
use crate::model::{Layout, Parameters, Shape, TensorRole, Weights};
use crate::ops::{ADAM_BETA1, ADAM_BETA2, Dtype, MemoryPlan, RuntimeParams, View};
use crate::optim::{Optimizer, OptimizerConfig, OptimizerState};
use crate::runtime::JobPlan;

// Neither is one, so that a kernel that ignores either fails.
const LR_SCALE: f32 = 0.5;
const GRADIENT_SCALE: f32 = 0.25;
/// The bound on each step's gradient values. The second is clipped, and the last must be skipped.
const GRADIENT_BOUNDS: [f32; 4] = [1e-2, 1.0, 1e-2, f32::INFINITY];
/// The small model's widths. Scattered over a width of 2,048, they reach about every tile of 32.
const MAX_REFERENCE_WIDTH: usize = 61;

pub struct OptimizerInput {
    config: OptimizerConfig,
    weights: Weights,
    /// One unscaled gradient for each step.
    gradients: Vec<Weights>,
}

/// The weights after all steps.
pub struct OptimizerOutput {
    master: Weights,
    compute_copy: Weights,
}

/// Runs `optimizer` on `backend` at `shape`, and returns its error against the CPU.
pub fn compute_error_against_cpu(
    backend: &mut dyn Backend,
    variant: Option<Variant>,
    shape: Shape,
    optimizer: Optimizer,
) -> Result<f64> {
    let hidden = shape.hidden.min(MAX_REFERENCE_WIDTH);
    let small_shape = Shape {
        hidden,
        // A nearly square matrix is ill-conditioned, and Muon would amplify its rounding errors.
        embed: shape.embed.min(hidden),
        vocab: shape.vocab.min(MAX_REFERENCE_WIDTH),
        ..shape
    };
    let input = OptimizerInput::new(small_shape, optimizer);
    let expected = input.run(&mut *open_reference_backend()?, None, small_shape)?;
    Ok(input.compute_error(&input.run(backend, variant, shape)?, &expected.master))
}

impl OptimizerInput {
    pub fn new(shape: Shape, optimizer: Optimizer) -> Self {
        let create_gradient =
            |(seed, bound)| zero_redundant_biases(Weights::uniform(shape, seed, |_| bound));
        let model = RandomModel {
            shape,
            has_ngrams: false,
        };
        Self {
            // These are large, so that the update and the decay exceed the weights' rounding error.
            config: OptimizerConfig {
                optimizer,
                lr: 0.1,
                weight_decay: 0.3,
                clip: 1.0,
            },
            weights: zero_redundant_biases(model.create_weights()),
            gradients: (2..).zip(GRADIENT_BOUNDS).map(create_gradient).collect(),
        }
    }

    /// Returns the weights after all steps of burn's optimizers.
    pub fn compute_burn_reference(&self) -> Weights {
        let mut gradients = Vec::new();
        for unscaled in self
            .gradients
            .iter()
            .filter(|gradient| gradient.is_finite())
        {
            gradients.push(Weights::from_fn(unscaled.shape, |role| {
                unscaled[role]
                    .iter()
                    .map(|value| value * GRADIENT_SCALE)
                    .collect()
            }));
        }
        burn_reference::apply_optimizer_steps(&self.weights, &gradients, &self.config, LR_SCALE)
    }

    /// Runs all steps with the tensors scattered into a model of `device_shape`.
    pub fn run(
        &self,
        backend: &mut dyn Backend,
        variant: Option<Variant>,
        device_shape: Shape,
    ) -> Result<OptimizerOutput> {
        let rules = backend.get_properties().layout_rules;
        let mut memory = MemoryPlan::default();
        let parameters = Parameters::new(&mut memory, device_shape, rules, true);
        let layout = &parameters.layout;
        let state = OptimizerState::new(
            &mut memory,
            &parameters,
            self.config.optimizer,
            rules.max_concurrent_ops,
        );
        let gradient = memory.add("gradients", Dtype::F32, layout.len);
        let params = memory.add("batch", Dtype::U32, RuntimeParams::WORDS);
        let ops = state.build_update_ops(&parameters, gradient, params, &self.config);
        let mut plan = JobPlan::new(backend, memory, layout, variant);
        let program = plan.add_program(backend, ops);
        plan.load(backend)?;

        backend.write_weights(&parameters, &scatter_tensors(&self.weights, device_shape))?;
        for (step, values) in (1..).zip(&self.gradients) {
            backend.write_tensors(layout, &[gradient], &scatter_tensors(values, device_shape))?;
            backend.write(params, bytemuck::bytes_of(&create_step_params(step)))?;
            backend.run(program)?;
        }
        let shape = self.weights.shape;
        Ok(OptimizerOutput {
            master: gather_tensors(backend, layout, parameters.master, shape)?,
            compute_copy: gather_tensors(backend, layout, parameters.compute_copy, shape)?,
        })
    }

    /// Returns the largest relative error of any tensor's change, or of its compute copy.
    pub fn compute_error(&self, actual: &OptimizerOutput, expected: &Weights) -> f64 {
        let mut max_error: f64 = 0.0;
        for (role, before) in self.weights.iter() {
            let [actual_change, expected_change] = [&actual.master, expected].map(|after| {
                let pairs = after[role].iter().zip(before);
                Vec::from_iter(pairs.map(|(after, before)| after - before))
            });
            let change_error = compute_relative_error(&actual_change, &expected_change);
            let copy_error =
                compute_relative_error(&actual.compute_copy[role], &actual.master[role]);
            max_error = max_error.max(change_error).max(copy_error);
        }
        max_error
    }
}

/// Returns the index in `large`'s tensor of each element of `small`'s. Even spacing keeps each row
/// within its gate.
fn list_scatter_indices(role: TensorRole, small: Shape, large: Shape) -> Vec<usize> {
    let (small, large) = (small.size(role), large.size(role));
    let columns = spread_indices(small.cols, large.cols);
    let rows = spread_indices(small.rows, large.rows).into_iter();
    rows.flat_map(|row| columns.iter().map(move |column| row * large.cols + column))
        .collect()
}

fn scatter_tensors(small: &Weights, shape: Shape) -> Weights {
    Weights::from_fn(shape, |role| {
        let mut tensor = vec![0.0; shape.len(role)];
        for (index, value) in list_scatter_indices(role, small.shape, shape)
            .iter()
            .zip(&small[role])
        {
            tensor[*index] = *value;
        }
        tensor
    })
}

/// Reads the inverse of [`scatter_tensors`]. A tensor with any other nonzero element becomes NaN.
fn gather_tensors(
    backend: &mut dyn Backend,
    layout: &Layout,
    flat: View,
    shape: Shape,
) -> Result<Weights> {
    Weights::try_from_fn(shape, |role| {
        let mut tensor = backend.read_tensor(layout, flat, role)?;
        let indices = list_scatter_indices(role, shape, layout.shape).into_iter();
        let mut gathered = Vec::from_iter(indices.map(|index| std::mem::take(&mut tensor[index])));
        if tensor.iter().any(|value| *value != 0.0) {
            gathered.fill(f32::NAN);
        }
        Ok(gathered)
    })
}

/// `step` counts from one.
fn create_step_params(step: i32) -> RuntimeParams {
    RuntimeParams {
        gradient_scale: GRADIENT_SCALE,
        lr_scale: LR_SCALE,
        first_moment_correction: 1.0 / (1.0 - ADAM_BETA1.powi(step)),
        second_moment_correction: 1.0 / (1.0 - ADAM_BETA2.powi(step)),
        ..RuntimeParams::default()
    }
}
