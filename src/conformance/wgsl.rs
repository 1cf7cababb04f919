//! Lists the WGSL shaders of a job without opening an adapter.

use super::training_step::build_training_ops;
use crate::backend::{WgslShader, WgslTarget};
use crate::error::Result;
use crate::model::{Parameters, Pass, Sampler, Shape};
use crate::ops::{MemoryPlan, Op};

/// The sizes that determine the shaders for training a model and sampling from it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct WgslJob {
    pub shape: Shape,
    pub ngram_count: usize,
    pub batch_size: usize,
    pub seq_len: usize,
    pub sample_count: usize,
}

impl WgslJob {
    /// Returns the shaders of a training step with dropout and Muon, under every variant that
    /// `target` supports. Fails if a dispatch exceeds the limits of `target`.
    pub fn list_training_shaders(&self, target: &WgslTarget) -> Result<Vec<WgslShader>> {
        let mut plan = MemoryPlan::default();
        let parameters = self.plan_parameters(&mut plan, target, true);
        let pass = Pass::new(&mut plan, &parameters, self.batch_size, self.seq_len, true);
        let ops = build_training_ops(&mut plan, &pass, 1);
        target.list_shaders(&ops, &target.list_variants(pass.dims))
    }

    /// Returns the shaders of the unfused sampling loop, and of the fused one if `target` supports
    /// it. Fails if a dispatch exceeds the limits of `target`.
    pub fn list_sampling_shaders(&self, target: &WgslTarget) -> Result<Vec<WgslShader>> {
        let mut plan = MemoryPlan::default();
        let parameters = self.plan_parameters(&mut plan, target, false);
        let sampler = Sampler::new(&mut plan, &parameters, self.sample_count, 1);

        let mut ops = sampler.build_setup_ops();
        ops.extend(sampler.build_unfused_ops());
        let fused_op = sampler.build_fused_op();
        if target.supports_fused_generate(&fused_op) {
            ops.push(Op::Generate(fused_op));
        }
        target.list_shaders(&ops, &target.list_variants(sampler.pass.dims))
    }

    fn plan_parameters(
        &self,
        plan: &mut MemoryPlan,
        target: &WgslTarget,
        is_trainable: bool,
    ) -> Parameters {
        Parameters::new(plan, self.shape, target.get_layout_rules(), is_trainable)
            .with_ngrams(plan, self.ngram_count)
    }
}
