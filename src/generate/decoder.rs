//! A model on a device, with the programs that prefill a prompt and sample tokens.

use super::logits_processor::compute_log_softmax;
use crate::backend::{Backend, DeviceOptions};
use crate::conformance::run_startup_check;
use crate::error::Result;
use crate::eval::loss::{
    BATCHING_SPEEDUP, EVAL_SEQ_LEN, INFERENCE_OUT_OF_MEMORY_HINT, LossProgram,
};
use crate::model::{Parameters, Pass, Sampler, State, Weights};
use crate::ops::{MemoryPlan, RuntimeParams};
use crate::runtime::sampler_programs::SamplerPrograms;
use crate::runtime::{
    DeviceJob, JobPlan, JobSpec, KernelSelection, MemoryBudget, Planned, SelectedDevice,
    WorkloadKind, launch_job,
};

/// Short runs stream text sooner, and have no overhead unless the loop is fused.
const MAX_UNFUSED_STEPS: usize = 64;
/// The maximum `seq_len` of the prefill pass.
const MAX_PREFILL_SEQ_LEN: usize = 1024;
/// The same on the CPU, which overlaps the layers within a run.
const MAX_HOST_PREFILL_SEQ_LEN: usize = 4096;
/// From this sample length on, the padding in the last scoring run is negligible.
const LONG_SAMPLE_LEN: usize = 4 * MAX_PREFILL_SEQ_LEN;
/// Replaying a sequence is rare, so its pass is small.
const REPLAY_SEQ_LEN: usize = 32;
/// The narrow sampler runs while the rows are at most this fraction of the full batch.
const MAX_NARROW_FRACTION: f64 = 0.25;

/// Everything that determines a decoder's device and plan, besides the weights.
#[derive(Clone, Copy, PartialEq)]
pub struct DecoderConfig {
    /// The prompt's length, rounded up so that prompts of similar lengths share a plan.
    pub prefill_len: usize,
    /// The batch is smaller if this many rows do not fit, or gain no speed.
    pub max_batch_size: usize,
    /// A second batch size for steps with few rows, on devices where padding rows cost time.
    pub narrow_batch_size: Option<usize>,
    pub steps_per_run: usize,
    pub total_macs: f64,
    /// Whether to plan [`DecoderPrograms::replay`].
    pub has_replay: bool,
    scoring_seq_len: Option<usize>,
}

impl DecoderConfig {
    /// Returns the configuration for one row and one step per run.
    pub fn new(prefill_len: usize) -> Self {
        Self {
            prefill_len: match prefill_len {
                0 => 0,
                len => len.next_power_of_two(),
            },
            max_batch_size: 1,
            narrow_batch_size: None,
            steps_per_run: 1,
            total_macs: 0.0,
            has_replay: false,
            scoring_seq_len: None,
        }
    }

    /// Plans [`DecoderPrograms::scoring`] for samples of about `sample_len` tokens.
    pub fn enable_scoring(&mut self, sample_len: usize) {
        self.scoring_seq_len = Some(match sample_len >= LONG_SAMPLE_LEN {
            // With few rows, a short run would not amortise its overhead.
            true => EVAL_SEQ_LEN.max(MAX_PREFILL_SEQ_LEN / self.max_batch_size),
            false => EVAL_SEQ_LEN.min(sample_len),
        });
    }
}

pub struct DecoderPrograms {
    pub sampler: SamplerPrograms,
    narrow_sampler: Option<SamplerPrograms>,
    prefill: LossProgram,
    /// A pass of one row that recomputes the state of a rewound sequence.
    pub replay: Option<LossProgram>,
    /// A pass that computes the log-probabilities of finished samples.
    pub scoring: Option<LossProgram>,
}

pub struct DecoderJob<'a> {
    pub weights: &'a Weights,
    pub prefill_tokens: &'a [u32],
    pub config: DecoderConfig,
}

impl DeviceJob for DecoderJob<'_> {
    /// The batch size.
    type Size = usize;
    type Handles = DecoderPrograms;

    fn get_spec(&self) -> JobSpec<'_> {
        // `total_macs` counts rows that share one read of the weights as one row.
        let rows_per_read = self.config.max_batch_size.min(BATCHING_SPEEDUP) as f64;
        let total_macs = self.config.total_macs;
        JobSpec {
            kind: WorkloadKind::Sampling,
            shape: self.weights.shape,
            total_tokens: rows_per_read * total_macs / self.weights.shape.parameters() as f64,
            total_macs,
            pinned_variant: None,
        }
    }

    fn fit_to_budget(&self, backend: &dyn Backend, budget: MemoryBudget) -> Result<usize> {
        let row_count = self.config.max_batch_size;
        let batch_count = row_count.div_ceil(backend.get_properties().max_batch_sizes.sampling);
        let batch_size = row_count.div_ceil(batch_count);
        budget.find_max_batch_size(backend, batch_size, INFERENCE_OUT_OF_MEMORY_HINT, |size| {
            self.build_plan(backend, &size, KernelSelection::DEFAULT)
                .plan
        })
    }

    fn build_plan(
        &self,
        backend: &dyn Backend,
        batch_size: &usize,
        kernels: KernelSelection,
    ) -> Planned<DecoderPrograms> {
        let config = self.config;
        let device = backend.get_properties();
        let mut memory = MemoryPlan::default();
        let parameters =
            Parameters::new(&mut memory, self.weights.shape, device.layout_rules, false)
                .with_ngrams(&mut memory, self.weights.ngram_rows());
        let mut sampler = Sampler::new(&mut memory, &parameters, *batch_size, config.steps_per_run);
        let is_fused =
            kernels.fused_sampling && backend.supports_fused_generate(&sampler.build_fused_op());
        sampler.limit_steps(match is_fused {
            true => device.max_fused_steps,
            false => MAX_UNFUSED_STEPS,
        });
        // A GPU computes the rows of a step in parallel, so a smaller batch gains nothing there.
        let narrow_sampler = (config.narrow_batch_size)
            .filter(|size| device.is_host && is_narrow(*size, *batch_size))
            .map(|size| Sampler::new(&mut memory, &parameters, size, config.steps_per_run));

        let mut add_pass =
            |size, seq_len| Pass::new(&mut memory, &parameters, size, seq_len, false);
        let max_prefill_seq_len = match device.is_host {
            true => MAX_HOST_PREFILL_SEQ_LEN,
            false => MAX_PREFILL_SEQ_LEN,
        };
        let prefill_pass = add_pass(1, config.prefill_len.clamp(1, max_prefill_seq_len));
        let replay_pass = config.has_replay.then(|| add_pass(1, REPLAY_SEQ_LEN));
        let scoring_batch_size = (*batch_size).min(device.max_batch_sizes.evaluation);
        let scoring_pass = (config.scoring_seq_len).map(|len| add_pass(scoring_batch_size, len));

        let mut plan = JobPlan::new(backend, memory, &parameters.layout, kernels.variant);
        let mut plan_sampler =
            |sampler| SamplerPrograms::plan(backend, &mut plan, sampler, is_fused);
        let handles = DecoderPrograms {
            sampler: plan_sampler(sampler),
            narrow_sampler: narrow_sampler.map(plan_sampler),
            prefill: LossProgram::plan(backend, &mut plan, prefill_pass),
            replay: replay_pass.map(|pass| LossProgram::plan(backend, &mut plan, pass)),
            scoring: scoring_pass.map(|pass| LossProgram::plan(backend, &mut plan, pass)),
        };
        Planned { plan, handles }
    }

    fn upload_inputs(&self, backend: &mut dyn Backend, programs: &DecoderPrograms) -> Result<()> {
        backend.write_weights(&programs.prefill.pass.parameters, self.weights)?;
        programs.prefill.prefill(backend, self.prefill_tokens)?;
        let mut samplers = std::iter::once(&programs.sampler).chain(&programs.narrow_sampler);
        samplers.try_for_each(|sampler| sampler.refresh(backend))
    }
}

fn is_narrow(row_count: usize, batch_size: usize) -> bool {
    row_count as f64 <= MAX_NARROW_FRACTION * batch_size as f64
}

pub struct Decoder {
    pub backend: Box<dyn Backend>,
    pub programs: DecoderPrograms,
    pub selected_device: SelectedDevice,
    pub config: DecoderConfig,
}

/// The result of feeding one token to each row.
pub struct StepOutput {
    pub state: State,
    /// `[row][token]`
    pub logits: Vec<Vec<f32>>,
}

impl Decoder {
    /// Selects a device, uploads the weights and prefills the job's tokens.
    pub fn launch(job: &DecoderJob, options: &DeviceOptions) -> Result<Self> {
        let launched = launch_job(job, options, run_startup_check)?;
        Ok(Self {
            backend: launched.backend,
            programs: launched.handles,
            selected_device: launched.selected_device,
            config: job.config,
        })
    }

    /// Returns the state, of one row, after the tokens that were prefilled last.
    pub fn read_prefill_state(&mut self) -> Result<State> {
        self.backend.read_state(&self.programs.prefill.pass)
    }

    pub fn prefill(&mut self, tokens: &[u32]) -> Result<()> {
        self.programs.prefill.prefill(&mut *self.backend, tokens)
    }

    /// Prefills `tokens`, which must not be empty. Returns the log-probability of all but the first
    /// of them followed by `next_token`.
    pub fn prefill_and_score(&mut self, tokens: &[u32], next_token: u32) -> Result<f64> {
        let (program, backend) = (&self.programs.prefill, &mut *self.backend);
        let losses = program.compute_token_losses(backend, tokens)?;
        let next_log_probs = compute_log_softmax(&program.read_next_logits(backend)?);
        Ok(next_log_probs[next_token as usize] - losses.into_iter().map(f64::from).sum::<f64>())
    }

    /// Feeds one token to each row of `state`, which may have any number of rows. The decoder's
    /// `steps_per_run` must be 1.
    pub fn step(&mut self, state: &State, tokens: &[u32]) -> Result<StepOutput> {
        // Only the logits are used, and greedy sampling is the cheapest.
        let greedy = RuntimeParams {
            temperature: 0.0,
            ..RuntimeParams::UNFILTERED
        };
        let backend = &mut *self.backend;
        let programs = &mut self.programs;
        let sampler = match &mut programs.narrow_sampler {
            Some(narrow) if is_narrow(tokens.len(), programs.sampler.batch_size()) => narrow,
            _ => &mut programs.sampler,
        };
        let batch_size = sampler.batch_size();
        let mut next_state = state.clone();
        let mut logits = Vec::with_capacity(tokens.len());
        for first_row in (0..tokens.len()).step_by(batch_size) {
            // The last row pads the batch.
            let rows = (first_row..first_row + batch_size).map(|row| row.min(tokens.len() - 1));
            let rows: Vec<usize> = rows.collect();
            let inputs: Vec<u32> = rows.iter().map(|row| tokens[*row]).collect();
            sampler.write_state(backend, &state.select(&rows))?;
            sampler.sample_tokens(backend, &inputs, greedy)?;
            next_state.copy_sequences_from(first_row, &sampler.read_state(backend)?);
            logits.extend(sampler.read_logits(backend)?);
        }
        logits.truncate(tokens.len());
        Ok(StepOutput {
            state: next_state,
            logits,
        })
    }
}
