//! The interface that training, evaluation and generation implement to be started on a device.

use std::fmt;

use super::job_plan::{KernelSelection, Planned};
use super::memory_budget::MemoryBudget;
use crate::backend::{Backend, DeviceProperties};
use crate::error::Result;
use crate::model::Shape;

/// One core does this many multiply-accumulates in about a second.
const SMALL_JOB_MACS: f64 = 2e10;
/// Replaces the token count of an unbounded job, so that its times on two devices can be compared.
const MAX_TOKENS: f64 = 1e15;

/// A job that [`launch_job`](super::launch_job) can size for a device and start on it.
pub trait DeviceJob {
    /// How much of the job is on the device at once, such as a batch size.
    type Size;
    /// The views and programs through which the job drives the device.
    type Handles;

    fn get_spec(&self) -> JobSpec<'_>;

    /// Returns the largest useful size whose plan, with [`KernelSelection::DEFAULT`], fits `budget`.
    fn fit_to_budget(&self, backend: &dyn Backend, budget: MemoryBudget) -> Result<Self::Size>;

    fn build_plan(
        &self,
        backend: &dyn Backend,
        size: &Self::Size,
        kernels: KernelSelection,
    ) -> Planned<Self::Handles>;

    /// Writes the job's initial data, such as weights, once the plan is loaded.
    fn upload_inputs(&self, _: &mut dyn Backend, _: &Self::Handles) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadKind {
    Training,
    Scoring,
    Sampling,
}

/// The properties of a job that do not depend on its device.
#[derive(Clone, Copy, Debug)]
pub struct JobSpec<'a> {
    pub kind: WorkloadKind,
    pub shape: Shape,
    /// The tokens that the whole job processes. Infinite for an unbounded job.
    pub total_tokens: f64,
    /// The job's cost, in the unit of [`DeviceProperties::estimated_throughput`] times seconds.
    pub total_macs: f64,
    /// The variant that a resumed job has used so far. It is kept if the device has it.
    pub pinned_variant: Option<&'a str>,
}

impl JobSpec<'_> {
    /// Returns whether the job ends on the CPU before any GPU has started. Such a job neither makes
    /// nor reads a timing.
    pub(super) fn is_small(&self) -> bool {
        self.total_macs < SMALL_JOB_MACS
    }

    pub(super) fn estimate_seconds(&self, tokens_per_second: f64) -> f64 {
        self.total_tokens.min(MAX_TOKENS) / tokens_per_second
    }

    /// Estimates the job's time on `device` without a timing.
    pub(super) fn estimate_seconds_untimed(&self, device: &DeviceProperties) -> f64 {
        let max_macs = MAX_TOKENS * self.shape.parameters() as f64;
        self.total_macs.min(max_macs) / device.estimated_throughput
    }
}

impl fmt::Display for JobSpec<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let activity = match self.kind {
            WorkloadKind::Training => "training",
            WorkloadKind::Scoring => "evaluating",
            WorkloadKind::Sampling => "sampling",
        };
        write!(formatter, "{activity} {}", self.shape)
    }
}
