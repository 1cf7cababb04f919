//! The device job that scores a text.

use super::loss::{BATCHING_SPEEDUP, EVAL_SEQ_LEN, INFERENCE_OUT_OF_MEMORY_HINT, LossProgram};
use crate::backend::Backend;
use crate::error::Result;
use crate::model::{Parameters, Pass, Weights};
use crate::ops::MemoryPlan;
use crate::runtime::{
    DeviceJob, JobPlan, JobSpec, KernelSelection, MemoryBudget, Planned, WorkloadKind,
};

pub struct EvalRequest<'a> {
    pub weights: &'a Weights,
    /// The tokens to process, which may be an estimate.
    pub token_count: usize,
    /// The number of segments that can be scored in parallel.
    pub segment_count: usize,
}

impl EvalRequest<'_> {
    fn get_seq_len(&self) -> usize {
        self.token_count.clamp(1, EVAL_SEQ_LEN)
    }
}

impl DeviceJob for EvalRequest<'_> {
    /// The batch size.
    type Size = usize;
    type Handles = LossProgram;

    fn get_spec(&self) -> JobSpec<'_> {
        let total_tokens = self.token_count as f64;
        let shape = self.weights.shape;
        JobSpec {
            kind: WorkloadKind::Scoring,
            shape,
            total_tokens,
            total_macs: shape.parameters() as f64 * total_tokens / BATCHING_SPEEDUP as f64,
            pinned_variant: None,
        }
    }

    fn fit_to_budget(&self, backend: &dyn Backend, budget: MemoryBudget) -> Result<usize> {
        let requested_batch_size = (backend.get_properties().max_batch_sizes.evaluation)
            .min(self.segment_count)
            .min(self.token_count.div_ceil(self.get_seq_len()))
            .max(1);
        let build_plan = |batch_size| {
            self.build_plan(backend, &batch_size, KernelSelection::DEFAULT)
                .plan
        };
        budget.find_max_batch_size(
            backend,
            requested_batch_size,
            INFERENCE_OUT_OF_MEMORY_HINT,
            build_plan,
        )
    }

    fn build_plan(
        &self,
        backend: &dyn Backend,
        batch_size: &usize,
        kernels: KernelSelection,
    ) -> Planned<LossProgram> {
        let layout_rules = backend.get_properties().layout_rules;
        let mut memory = MemoryPlan::default();
        let parameters = Parameters::new(&mut memory, self.weights.shape, layout_rules, false)
            .with_ngrams(&mut memory, self.weights.ngram_rows());
        let pass = Pass::new(
            &mut memory,
            &parameters,
            *batch_size,
            self.get_seq_len(),
            false,
        );
        let mut plan = JobPlan::new(backend, memory, &parameters.layout, kernels.variant);
        let handles = LossProgram::plan(backend, &mut plan, pass);
        Planned { plan, handles }
    }

    fn upload_inputs(&self, backend: &mut dyn Backend, program: &LossProgram) -> Result<()> {
        backend.write_weights(&program.pass.parameters, self.weights)
    }
}
