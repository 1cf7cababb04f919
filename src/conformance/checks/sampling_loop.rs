//! Checks the sampling loop by replaying its tokens on the CPU, one time step at a time.

use super::PHASE_CYCLE_LEN;
use crate::backend::Backend;
use crate::conformance::comparison::{
    compute_relative_error, gather, list_compared_rows, open_reference_backend,
};
use crate::conformance::random_model::RandomModel;
use crate::error::Result;
use crate::model::ngram_trie::FIRST_KEY;
use crate::model::{Parameters, Sampler, Weights};
use crate::ops::{MemoryPlan, RuntimeParams};
use crate::runtime::sampler_programs::SamplerPrograms;
use crate::runtime::{JobPlan, KernelSelection, Planned};

/// The sampling loop as one pass and one `SampleToken` per time step.
pub const UNFUSED: KernelSelection = KernelSelection {
    variant: None,
    fused_sampling: false,
};

#[derive(Clone, Copy, Debug)]
pub struct SamplingLoop {
    pub model: RandomModel,
    pub batch_size: usize,
    /// The tokens that each sequence samples in one run.
    pub seq_len: usize,
    pub kernels: KernelSelection,
}

impl SamplingLoop {
    pub fn build_plan(self, backend: &dyn Backend, ngram_rows: usize) -> Planned<SamplerPrograms> {
        let rules = backend.get_properties().layout_rules;
        let mut memory = MemoryPlan::default();
        let parameters = Parameters::new(&mut memory, self.model.shape, rules, false)
            .with_ngrams(&mut memory, ngram_rows);
        let sampler = Sampler::new(&mut memory, &parameters, self.batch_size, self.seq_len);
        let mut plan = JobPlan::new(backend, memory, &parameters.layout, self.kernels.variant);
        let handles =
            SamplerPrograms::plan(backend, &mut plan, sampler, self.kernels.fused_sampling);
        Planned { plan, handles }
    }

    /// Returns whether the backend has a fused loop of these dimensions.
    pub fn can_fuse(self, backend: &dyn Backend) -> bool {
        // The table's size does not affect the answer.
        let ngram_rows = if self.model.has_ngrams { FIRST_KEY } else { 0 };
        let programs = self.build_plan(backend, ngram_rows).handles;
        backend.supports_fused_generate(&programs.sampler.build_fused_op())
    }

    /// Replaces the device's buffers with this loop and `weights`.
    pub fn load(self, backend: &mut dyn Backend, weights: &Weights) -> Result<SamplerPrograms> {
        let Planned { plan, handles } = self.build_plan(backend, weights.ngram_rows());
        plan.load(backend)?;
        backend.write_weights(&handles.sampler.pass.parameters, weights)?;
        handles.refresh(backend)?;
        Ok(handles)
    }

    /// Samples on `backend`, then feeds the compared rows' tokens to the CPU. Returns the larger
    /// relative error of the final state and the final logits, or infinity if the contexts differ.
    pub fn compute_replay_error(self, backend: &mut dyn Backend) -> Result<f64> {
        let weights = self.model.create_weights();
        let state = self.model.create_state(&weights, self.batch_size);
        let mut tokens = self.model.create_inputs(self.batch_size, 1); // [1 + seq_len][batch_size]

        let mut programs = self.load(backend, &weights)?;
        if self.seq_len < PHASE_CYCLE_LEN {
            // This run from the zero state leaves stale flags in the scratch, for the kernel to clear.
            programs.sample_tokens(backend, &tokens, RuntimeParams::UNFILTERED)?;
        }
        programs.write_state(backend, &state)?;
        tokens.extend(programs.sample_tokens(backend, &tokens, RuntimeParams::UNFILTERED)?);
        if tokens
            .iter()
            .any(|token| *token as usize >= self.model.shape.vocab)
        {
            return Ok(f64::INFINITY);
        }

        let rows = list_compared_rows(self.batch_size);
        let cpu = &mut *open_reference_backend()?;
        let single_step = Self {
            batch_size: rows.len(),
            seq_len: 1,
            kernels: UNFUSED,
            ..self
        };
        let mut replay = single_step.load(cpu, &weights)?;
        replay.write_state(cpu, &state.select(&rows))?;
        // The last tokens were sampled but never fed.
        for inputs in tokens.chunks(self.batch_size).take(self.seq_len) {
            replay.sample_tokens(cpu, &gather(inputs, &rows), RuntimeParams::UNFILTERED)?;
        }

        let actual = programs.read_state(backend)?.select(&rows);
        let expected = replay.read_state(cpu)?;
        if actual.contexts != expected.contexts {
            return Ok(f64::INFINITY);
        }
        let logits = programs.read_logits(backend)?;
        let logits = Vec::from_iter(rows.iter().flat_map(|row| &logits[*row]).copied());
        let logits_error = compute_relative_error(&logits, &replay.read_logits(cpu)?.concat());
        Ok(compute_relative_error(&actual.values, &expected.values).max(logits_error))
    }
}
