//! Clipping, AdamW and Muon as burn implements them, configured with this crate's constants.

use burn::tensor::{Device, Tensor, TensorData};
use burn_optim::decay::WeightDecayConfig;
use burn_optim::grad_clipping::GradientClipping;
use burn_optim::momentum::MomentumConfig;
use burn_optim::{AdamWConfig, MuonConfig, Optimizer as _};

use crate::model::{TensorRole, Weights};
use crate::ops::{ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON};
use crate::optim::{Optimizer, OptimizerConfig};

/// Returns `weights` after one step for each of `gradients`, at `lr_scale` times the learning rates.
pub fn apply_optimizer_steps(
    weights: &Weights,
    gradients: &[Weights],
    config: &OptimizerConfig,
    lr_scale: f32,
) -> Weights {
    let shape = weights.shape;
    let gradients = Vec::from_iter(
        gradients
            .iter()
            .map(|gradient| clip_gradient(gradient, config.clip)),
    );
    Weights::from_fn(shape, |role| {
        let before = to_matrix(weights, role);
        let gradients = gradients
            .iter()
            .map(|gradient| to_matrix(gradient, role))
            .collect();
        let after = if config.optimizer == Optimizer::Muon && role.is_recurrent_matrix() {
            let step_size = StepSize {
                lr: f64::from(config.lr * lr_scale),
                weight_decay: config.weight_decay,
            };
            apply_muon(
                before,
                gradients,
                step_size,
                OptimizerConfig::muon_gain(shape.cell),
            )
        } else {
            let step_size = StepSize {
                lr: f64::from(config.adam_lr() * lr_scale),
                weight_decay: config.weight_decay,
            };
            apply_adamw(before, gradients, step_size)
        };
        to_values(after)
    })
}

#[derive(Clone, Copy)]
struct StepSize {
    lr: f64,
    weight_decay: f32,
}

/// Converts one tensor. A bias becomes one column.
fn to_matrix(tensors: &Weights, role: TensorRole) -> Tensor<2> {
    let values = tensors[role].clone();
    let rows = tensors.shape.dims(role)[0];
    let cols = values.len() / rows;
    Tensor::from_data(TensorData::new(values, [rows, cols]), &Device::flex())
}

fn to_values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}

/// burn clips one tensor at a time, so all are joined into one.
fn clip_gradient(gradient: &Weights, clip: f32) -> Weights {
    let shape = gradient.shape;
    let tensors = shape
        .roles()
        .map(|role| to_matrix(gradient, role).flatten(0, 1));
    let joined: Tensor<1> = Tensor::cat(tensors.collect(), 0);
    let mut clipped = to_values(GradientClipping::Norm(clip).clip_gradient(joined)).into_iter();
    Weights::from_fn(shape, |role| {
        clipped.by_ref().take(shape.len(role)).collect()
    })
}

fn apply_adamw(
    mut weights: Tensor<2>,
    gradients: Vec<Tensor<2>>,
    step_size: StepSize,
) -> Tensor<2> {
    let optimizer = AdamWConfig::new()
        .with_beta_1(ADAM_BETA1)
        .with_beta_2(ADAM_BETA2)
        .with_epsilon(ADAM_EPSILON)
        .with_weight_decay(step_size.weight_decay)
        .build();
    let mut state = None;
    for gradient in gradients {
        (weights, state) = optimizer.step(step_size.lr, weights, gradient, state);
    }
    weights
}

/// burn's Muon repeats one Newton-Schulz step, where each of ours has its own coefficients. So an
/// update is a chain of one-step Muons, each taking the direction of the one before as its
/// gradient. The first keeps the momentum, and the last moves the weights.
fn apply_muon(
    mut weights: Tensor<2>,
    gradients: Vec<Tensor<2>>,
    step_size: StepSize,
    gain: f32,
) -> Tensor<2> {
    let [first, middle @ .., last] = OptimizerConfig::NEWTON_SCHULZ;
    let [rows, cols] = weights.dims();
    // burn scales a direction by this, where we scale it by `gain`.
    let burn_gain = (rows as f32 / cols as f32).max(1.0).sqrt();
    // One step at a learning rate of -1 from zero gives a Muon's direction.
    let zeros = weights.zeros_like();
    let momentum = MomentumConfig::new()
        .with_momentum(f64::from(OptimizerConfig::MUON_MOMENTUM))
        .with_dampening(0.0)
        .with_nesterov(true);
    let first = configure_one_step_muon(first, 1.0, 1.0 / burn_gain).with_momentum(momentum);

    let mut state = None;
    for gradient in gradients {
        let mut direction;
        (direction, state) = first.build().step(-1.0, zeros.clone(), gradient, state);
        for coefficients in middle {
            let next =
                configure_one_step_muon(coefficients, compute_norm(&direction), 1.0 / burn_gain);
            (direction, _) = next.build().step(-1.0, zeros.clone(), direction, None);
        }
        let last = configure_one_step_muon(last, compute_norm(&direction), gain / burn_gain)
            .with_weight_decay(Some(WeightDecayConfig::new(step_size.weight_decay)));
        (weights, _) = last.build().step(step_size.lr, weights, direction, None);
    }
    weights
}

/// Configures a Muon without momentum, whose direction is `factor` times one step. It divides its input by
/// the input's norm, and the coefficients multiply that by `input_norm` again.
fn configure_one_step_muon([a, b, c]: [f32; 3], input_norm: f32, factor: f32) -> MuonConfig {
    let coefficients = (
        factor * a * input_norm,
        factor * b * input_norm.powi(3),
        factor * c * input_norm.powi(5),
    );
    MuonConfig::new()
        .with_momentum(MomentumConfig::new().with_momentum(0.0))
        .with_ns_steps(1)
        .with_ns_coefficients(coefficients)
}

fn compute_norm(matrix: &Tensor<2>) -> f32 {
    to_values(matrix.clone().square().sum())[0].sqrt()
}
