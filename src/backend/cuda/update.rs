//! Launches the gradient norm and the optimizers' element-wise operations.

use super::arguments::{Address, arguments};
use super::kernel::{DEFAULT_BLOCK_THREADS, Grid, Kernel, Launch, Task};
use super::lowering::Lowering;
use crate::ops::{
    ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON, OptimizerOp, SquaredNorm, Update, UpdateTarget,
};

/// Enough blocks to fill any device, and few enough for one block to add up quickly.
const MAX_NORM_PARTIALS: usize = 512;
/// A thread keeps four loads of four values in flight.
const NORM_VALUES_PER_THREAD: usize = 16;
pub const NORM_SCRATCH_BYTES: usize = MAX_NORM_PARTIALS * size_of::<f32>();

arguments! {
    struct NormArguments {
        source: Address,
        result: Address,
        len: u64,
        sums_partials: i32,
    }
}

pub fn squared_norm(lowering: &Lowering, op: &SquaredNorm) -> Task {
    let kernel = Kernel::new(
        lowering.attributes,
        "squared_norm.cu",
        "squared_norm",
        DEFAULT_BLOCK_THREADS,
    )
    .without_compute_dtype()
    .with_block_reduction();
    let block_values = NORM_VALUES_PER_THREAD * kernel.threads;
    let partials = op.source.len.div_ceil(block_values).min(MAX_NORM_PARTIALS);
    let split = NormArguments {
        source: lowering.address(op.source),
        result: lowering.scratch,
        len: op.source.len as u64,
        sums_partials: false.into(),
    };
    let reduce = NormArguments {
        source: lowering.scratch,
        result: lowering.address(op.result),
        len: partials as u64,
        sums_partials: true.into(),
    };
    Task::Launches(vec![
        kernel.launch(Grid::linear(partials), &split),
        kernel.launch(Grid::linear(1), &reduce),
    ])
}

arguments! {
    #[derive(Default)]
    struct UpdateArguments {
        gradient: Address,
        squared_norm: Address,
        params: Address,
        master: Address,
        first_moment: Address,
        second_moment: Address,
        compute_copy: Address,
        pairs: u64,
        learning_rate: f32,
        weight_decay: f32,
        clip: f32,
        gain: f32,
        beta: f32,
        beta2: f32,
        epsilon: f32,
    }
}

impl UpdateArguments {
    fn set_target(&mut self, lowering: &Lowering, weights: UpdateTarget) {
        self.master = lowering.address(weights.master);
        self.compute_copy = lowering.address_or_null(weights.compute_copy);
        self.learning_rate = weights.learning_rate;
        self.weight_decay = weights.weight_decay;
    }
}

pub fn update(lowering: &Lowering, op: &Update) -> Launch {
    let pairs = op.gradient.len / 2;
    let mut arguments = UpdateArguments {
        gradient: lowering.address(op.gradient),
        squared_norm: lowering.address(op.squared_norm),
        params: lowering.address(op.params),
        pairs: pairs as u64,
        ..Default::default()
    };
    let entry = match op.optimizer_op {
        OptimizerOp::AdamW {
            weights,
            mean,
            variance,
            clip,
        } => {
            arguments.set_target(lowering, weights);
            arguments.first_moment = lowering.address(mean);
            arguments.second_moment = lowering.address(variance);
            arguments.clip = clip;
            arguments.beta = ADAM_BETA1;
            arguments.beta2 = ADAM_BETA2;
            arguments.epsilon = ADAM_EPSILON;
            "adamw"
        }
        OptimizerOp::Momentum { mean, beta, clip } => {
            arguments.first_moment = lowering.address(mean);
            arguments.clip = clip;
            arguments.beta = beta;
            "momentum"
        }
        OptimizerOp::Normalize { result } => {
            arguments.compute_copy = lowering.address(result);
            "normalize"
        }
        OptimizerOp::ApplyUpdate { weights, gain } => {
            arguments.set_target(lowering, weights);
            arguments.gain = gain;
            "apply_update"
        }
    };
    let kernel = Kernel::new(
        lowering.attributes,
        "update.cu",
        entry,
        DEFAULT_BLOCK_THREADS,
    );
    kernel.launch(kernel.create_grid(pairs), &arguments)
}
