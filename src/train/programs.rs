//! The device buffers and programs of a training run.

use super::plan::Hyperparameters;
use crate::backend::{Backend, ProgramId, Variant};
use crate::error::Result;
use crate::model::{Backward, Parameters, Pass};
use crate::ops::{MemoryPlan, Op, Program};
use crate::optim::{NgramOptimizer, OptimizerState};
use crate::runtime::{JobPlan, KernelSelection, Planned};

/// Adagrad's learning rate for the n-gram rows. Half or twice this learns nearly as well.
const NGRAM_LR: f32 = 0.04;

/// The views and programs through which training drives its device.
pub struct Handles {
    pub pass: Pass,
    pub optimizer_state: OptimizerState,
    pub ngram_optimizer: Option<NgramOptimizer>,
    /// The forward pass and the loss, without dropout.
    pub loss_program: ProgramId,
    /// The programs of [`Self::build_step_ops`]. They are the last on the device.
    pub step_programs: [ProgramId; 3],
    backward: Backward,
    /// The buffers that later programs are checked against.
    memory: MemoryPlan,
    variant: Option<Variant>,
}

impl Handles {
    /// Returns the operations that compute the first micro-batch's gradient, accumulate a later
    /// micro-batch's, and update the weights. They embed the dropout and the optimizer's constants.
    fn build_step_ops(&self, hyperparameters: &Hyperparameters) -> [Vec<Op>; 3] {
        let (pass, backward, optimizer) = (&self.pass, &self.backward, &self.optimizer_state);
        let ngrams = self.ngram_optimizer;
        let build_gradient_ops = |accumulate| {
            let mut ops = backward.build_ops(pass, hyperparameters.dropout, accumulate);
            ops.extend(ngrams.map(|ngrams| ngrams.build_record_op(pass, backward)));
            ops
        };
        let accumulate_ops = if pass.dims.batch_size < hyperparameters.batch_size {
            build_gradient_ops(true)
        } else {
            Vec::new()
        };
        let config = &hyperparameters.optimizer_config;
        let mut update_ops =
            optimizer.build_update_ops(&pass.parameters, backward.gradient, pass.params, config);
        update_ops.extend(
            ngrams.map(|ngrams| ngrams.build_update_op(pass, optimizer.squared_norm, NGRAM_LR)),
        );
        [build_gradient_ops(false), accumulate_ops, update_ops]
    }

    /// Rebuilds the step's programs for `hyperparameters`, which must need the same buffers.
    pub fn rebuild_step_programs(
        &mut self,
        backend: &mut dyn Backend,
        hyperparameters: &Hyperparameters,
    ) -> Result<()> {
        for ops in self.build_step_ops(hyperparameters) {
            backend.prepare(&Program::new(ops, &self.memory), self.variant)?;
        }
        let program_count = self.step_programs.len();
        self.step_programs = self.step_programs.map(|id| ProgramId(id.0 + program_count));
        Ok(())
    }
}

/// Plans the buffers and programs for `micro_batch_size` sequences on the device at once.
pub fn build_job_plan(
    backend: &dyn Backend,
    hyperparameters: &Hyperparameters,
    micro_batch_size: usize,
    kernels: KernelSelection,
) -> Planned<Handles> {
    let rules = backend.get_properties().layout_rules;
    let mut memory = MemoryPlan::default();
    let parameters = Parameters::new(&mut memory, hyperparameters.shape, rules, true)
        .with_ngrams(&mut memory, hyperparameters.ngram_rows);
    let pass = Pass::new(
        &mut memory,
        &parameters,
        micro_batch_size,
        hyperparameters.seq_len,
        true,
    );
    let backward = Backward::new(&mut memory, &pass);
    let optimizer = hyperparameters.optimizer_config.optimizer;
    let optimizer_state = OptimizerState::new(
        &mut memory,
        &parameters,
        optimizer,
        rules.max_concurrent_ops,
    );
    let ngram_optimizer = NgramOptimizer::new(&mut memory, &pass, hyperparameters.batch_size);
    // The weight average is kept on the host.
    memory.host_bytes += hyperparameters.shape.parameters() * size_of::<f32>();

    let mut plan = JobPlan::new(backend, memory.clone(), &parameters.layout, kernels.variant);
    let loss_program = plan.add_program(backend, pass.build_loss_ops());
    let mut handles = Handles {
        pass,
        optimizer_state,
        ngram_optimizer,
        loss_program,
        step_programs: [loss_program; 3],
        backward,
        memory,
        variant: kernels.variant,
    };
    let step_ops = handles.build_step_ops(hyperparameters);
    handles.step_programs = step_ops.map(|ops| plan.add_program(backend, ops));
    Planned { plan, handles }
}
