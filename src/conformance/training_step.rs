//! The operations of one training step, without a dataset or a schedule.

use crate::model::{Backward, Pass};
use crate::ops::{MemoryPlan, Op};
use crate::optim::{NgramOptimizer, Optimizer, OptimizerConfig, OptimizerState};

/// Muon leaves some tensors to AdamW, so it runs every optimizer kernel.
const CONFIG: OptimizerConfig = OptimizerConfig {
    optimizer: Optimizer::Muon,
    lr: 1e-3,
    weight_decay: 0.01,
    clip: 1.0,
};
const DROPOUT: f32 = 0.1;

/// Returns the operations that compute the gradient of `pass` and update its weights.
pub fn build_training_ops(
    memory: &mut MemoryPlan,
    pass: &Pass,
    max_concurrent_ops: usize,
) -> Vec<Op> {
    let parameters = &pass.parameters;
    let backward = Backward::new(memory, pass);
    let state = OptimizerState::new(memory, parameters, CONFIG.optimizer, max_concurrent_ops);
    let ngrams = NgramOptimizer::new(memory, pass, pass.dims.batch_size);

    let mut ops = backward.build_ops(pass, DROPOUT, false);
    ops.extend(ngrams.map(|ngrams| ngrams.build_record_op(pass, &backward)));
    ops.extend(state.build_update_ops(parameters, backward.gradient, pass.params, &CONFIG));
    ops.extend(ngrams.map(|ngrams| ngrams.build_update_op(pass, state.squared_norm, CONFIG.lr)));
    ops
}
