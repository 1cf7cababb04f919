//! Runs the sampling loop for a batch of sequences on a device.

use super::batch::Batch;
use super::job_plan::JobPlan;
use crate::backend::{Backend, ProgramId};
use crate::error::Result;
use crate::model::{Sampler, State};
use crate::ops::{IGNORE, Op, RuntimeParams};

/// A sampler and its programs.
pub struct SamplerPrograms {
    pub sampler: Sampler,
    setup: ProgramId,
    sample_tokens: ProgramId,
    batch: Batch,
}

impl SamplerPrograms {
    /// Adds the sampler's programs to `plan`: the fused loop if `allow_fused` and the backend
    /// supports it, or else one pass and one `SampleToken` per time step.
    pub fn plan(
        backend: &dyn Backend,
        plan: &mut JobPlan,
        sampler: Sampler,
        allow_fused: bool,
    ) -> Self {
        let fused = sampler.build_fused_op();
        let sampling_ops = if allow_fused && backend.supports_fused_generate(&fused) {
            vec![Op::Generate(fused)]
        } else {
            sampler.build_unfused_ops()
        };
        Self {
            setup: plan.add_program(backend, sampler.build_setup_ops()),
            sample_tokens: plan.add_program(backend, sampling_ops),
            batch: Batch::new(&sampler.pass),
            sampler,
        }
    }

    pub fn batch_size(&self) -> usize {
        self.sampler.pass.dims.batch_size
    }

    /// Recomputes what depends on the weights alone. Call it after they change.
    pub fn refresh(&self, backend: &mut dyn Backend) -> Result<()> {
        backend.run(self.setup)
    }

    /// Returns the state of every sequence.
    pub fn read_state(&self, backend: &mut dyn Backend) -> Result<State> {
        backend.read_state(&self.sampler.pass)
    }

    pub fn write_state(&self, backend: &mut dyn Backend, state: &State) -> Result<()> {
        backend.write_state(&self.sampler.pass, state)
    }

    /// Returns, for each sequence, the logits that its last token was sampled from.
    pub fn read_logits(&self, backend: &mut dyn Backend) -> Result<Vec<Vec<f32>>> {
        let pass = &self.sampler.pass;
        let vocab = pass.parameters.layout.shape.vocab;
        let padded = backend.read_floats(self.sampler.biased_logits)?;
        let rows = padded.chunks(pass.logits.cols);
        Ok(rows.map(|row| row[..vocab].to_vec()).collect())
    }

    /// Feeds each sequence its token and samples from there. Returns `[seq_len][batch_size]`.
    pub fn sample_tokens(
        &mut self,
        backend: &mut dyn Backend,
        tokens: &[u32],
        params: RuntimeParams,
    ) -> Result<Vec<u32>> {
        for (row, token) in tokens.iter().enumerate() {
            self.batch.set(0, row, *token, IGNORE);
        }
        self.batch.upload(backend, params)?;
        backend.run(self.sample_tokens)?;
        backend.read_words(self.sampler.sampled_tokens)
    }
}
