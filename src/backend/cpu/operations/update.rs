//! The gradient norm and the optimizers' element-wise operations. Mirrors the CUDA and WGSL ones.
//!
//! Each loop is a function that takes its factors by value. Read through a closure's references
//! they might alias the weights, and the loop would not vectorize.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::backend::cpu::context::Context;
use crate::backend::cpu::math::{self, Element, LANES, vectorized};
use crate::backend::cpu::tasks;
use crate::ops::{
    ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON, OptimizerOp, RuntimeParams, SquaredNorm, Update,
    UpdateTarget, View,
};

/// The fewest weights that are worth a task.
const TASK_LEN: usize = 1 << 13;
/// Summing is so cheap that a task needs more.
const NORM_TASK_LEN: usize = 4 * TASK_LEN;
/// The norm is summed in at most this many partials. A fixed count makes it independent of the
/// thread count.
const NORM_PARTIALS: usize = 64;
/// Added to the norm that clipping divides by, as PyTorch does.
const CLIP_EPSILON: f32 = 1e-6;
/// Lets a gradient of zeros be normalized.
const NORMALIZE_EPSILON: f32 = 1e-12;
/// The moments of an unused weight decay towards subnormal numbers, which some processors are very
/// slow with. Below this they become zero.
const MIN_MOMENT: f32 = 1e-30;

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn squared_norm(context: Context, op: &SquaredNorm) {
    // SAFETY: the operation only reads it.
    let source = unsafe { context.arena.slice::<f32>(op.source) };
    let chunk_len = source.len().div_ceil(NORM_PARTIALS).max(NORM_TASK_LEN);
    let chunk_len = chunk_len.next_multiple_of(LANES);
    let sums = [const { AtomicU32::new(0) }; NORM_PARTIALS];
    tasks::split(source.len(), chunk_len, |range| {
        let part = range.start / chunk_len;
        let sum = vectorized!(math::sum_by(&source[range], |value| value * value));
        sums[part].store(sum.to_bits(), Ordering::Relaxed);
    });
    // SAFETY: the result overlaps no other view, and only this thread uses it.
    let result = unsafe { context.arena.slice_mut::<f32>(op.result) };
    result[0] = sums
        .map(|sum| f32::from_bits(sum.into_inner()))
        .iter()
        .sum();
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn run<E: Element>(context: Context, op: &Update) {
    // SAFETY: the operation only reads them.
    let params = unsafe { context.arena.read_params(op.params) };
    // SAFETY: the operation only reads it.
    let norm = unsafe { context.arena.slice::<f32>(op.squared_norm) }[0].sqrt();
    if !norm.is_finite() {
        return;
    }
    tasks::split(op.gradient.len, TASK_LEN, |range| {
        // SAFETY: the range is this task's own, in every view.
        unsafe { update_range::<E>(context, op, &params, norm, range) };
    });
}

/// # Safety
/// As for [`run`], and no other task may have any of `range`.
unsafe fn update_range<E: Element>(
    context: Context,
    op: &Update,
    params: &RuntimeParams,
    norm: f32,
    range: Range<usize>,
) {
    let arena = context.arena;
    let part = |view: View| view.slice(range.start, range.len());
    // The factor from the stored gradient to the clipped gradient of the mean loss.
    let clipped_scale = |clip: f32| {
        let true_norm = norm * params.gradient_scale;
        params.gradient_scale * (clip / (true_norm + CLIP_EPSILON)).min(1.0)
    };
    // SAFETY: what an operation writes overlaps none of its other views, is borrowed once at a
    // time, and lies in this task's range.
    unsafe {
        match op.optimizer_op {
            OptimizerOp::AdamW {
                weights,
                mean,
                variance,
                clip,
            } => {
                let step = Step::new(&weights, params).with_gain(params.first_moment_correction);
                let moments = Moments {
                    mean: arena.slice_mut(part(mean)),
                    variance: arena.slice_mut(part(variance)),
                    second_moment_correction: params.second_moment_correction,
                };
                let gradient = arena.slice(part(op.gradient));
                let master = arena.slice_mut(part(weights.master));
                let scale = clipped_scale(clip);
                vectorized!(adamw(gradient, scale, moments, step, master));
            }
            OptimizerOp::Momentum { mean, beta, clip } => {
                let gradient = arena.slice_mut(part(op.gradient));
                let mean = arena.slice_mut(part(mean));
                let scale = clipped_scale(clip);
                vectorized!(nesterov_momentum(gradient, scale, beta, mean));
            }
            OptimizerOp::Normalize { result } => {
                let gradient = arena.slice(part(op.gradient));
                let result = arena.slice_mut::<E>(part(result));
                let scale = 1.0 / (norm + NORMALIZE_EPSILON);
                vectorized!(math::write_scaled(gradient, scale, result));
            }
            OptimizerOp::ApplyUpdate { weights, gain } => {
                let step = Step::new(&weights, params).with_gain(gain);
                let direction = arena.slice::<E>(part(op.gradient));
                let master = arena.slice_mut(part(weights.master));
                vectorized!(apply_update(direction, step, master));
            }
        }
        if let OptimizerOp::AdamW { weights, .. } | OptimizerOp::ApplyUpdate { weights, .. } =
            op.optimizer_op
            && let Some(compute_copy) = weights.compute_copy
        {
            let master = arena.slice::<f32>(part(weights.master));
            let compute_copy = arena.slice_mut::<E>(part(compute_copy));
            vectorized!(math::convert(master, compute_copy));
        }
    }
}

/// `weight = decay_factor * weight - step_size * direction`
#[derive(Clone, Copy)]
struct Step {
    step_size: f32,
    decay_factor: f32,
}

impl Step {
    fn new(weights: &UpdateTarget, params: &RuntimeParams) -> Self {
        let step_size = weights.learning_rate * params.lr_scale;
        Self {
            step_size,
            decay_factor: 1.0 - step_size * weights.weight_decay,
        }
    }

    /// Scales the step size, and leaves the weight decay unchanged.
    fn with_gain(self, gain: f32) -> Self {
        Self {
            step_size: self.step_size * gain,
            ..self
        }
    }
}

struct Moments<'a> {
    mean: &'a mut [f32],
    variance: &'a mut [f32],
    second_moment_correction: f32,
}

#[inline(always)]
fn flush_to_zero(moment: f32) -> f32 {
    if moment.abs() < MIN_MOMENT {
        0.0
    } else {
        moment
    }
}

#[inline(always)]
fn adamw(gradient: &[f32], scale: f32, moments: Moments, step: Step, weights: &mut [f32]) {
    let correction = moments.second_moment_correction;
    let moments = moments.mean.iter_mut().zip(moments.variance);
    for ((weight, gradient), (mean, variance)) in weights.iter_mut().zip(gradient).zip(moments) {
        let gradient = gradient * scale;
        *mean = flush_to_zero(ADAM_BETA1 * *mean + (1.0 - ADAM_BETA1) * gradient);
        *variance =
            flush_to_zero(ADAM_BETA2 * *variance + (1.0 - ADAM_BETA2) * gradient * gradient);
        let deviation = (*variance * correction).sqrt() + ADAM_EPSILON;
        *weight = step.decay_factor * *weight - step.step_size * *mean / deviation;
    }
}

#[inline(always)]
fn nesterov_momentum(gradient: &mut [f32], scale: f32, beta: f32, mean: &mut [f32]) {
    for (gradient, mean) in gradient.iter_mut().zip(mean) {
        let increment = (1.0 - beta) * scale * *gradient;
        *mean = flush_to_zero(beta * *mean + increment);
        *gradient = beta * *mean + increment;
    }
}

#[inline(always)]
fn apply_update<E: Element>(direction: &[E], step: Step, weights: &mut [f32]) {
    for (weight, direction) in weights.iter_mut().zip(direction) {
        *weight = step.decay_factor * *weight - step.step_size * direction.to_f32();
    }
}
