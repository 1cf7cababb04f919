//! Selects a job's kernels on one device: it ranks the variants, checks the best, and falls back to
//! the next one until a check passes.

use std::time::Instant;

use super::autotune::{SELECTION_TIME_SHARE, StepBenchmark, Throughput, find_fastest};
use super::crash_record::{CrashRecord, is_device_lost};
use super::job::{DeviceJob, JobSpec, WorkloadKind};
use super::job_plan::{JobPlan, KernelSelection, Planned};
use super::memory_budget::MemoryBudget;
use crate::backend::{Backend, Variant};
use crate::error::{Error, Result};
use crate::message::{Message, message};
use crate::ops::Op;

const FUSED_SAMPLING: &str = "fused sampling";

/// Runs the kernels of a plan against a reference, and returns the first failure.
pub type StartupCheck = fn(&mut dyn Backend, &JobPlan) -> Result<Option<CheckFailure>>;

pub struct CheckFailure {
    pub kernel: FailedKernel,
    pub cause: Message,
}

#[derive(Clone, Copy)]
pub enum FailedKernel {
    /// The plan's variant, which the next variant can replace.
    Variant,
    /// The fused sampling loop, which the unfused one can replace.
    FusedSampling,
    /// A kernel with this name, which nothing on the device can replace.
    WithoutFallback(&'static str),
}

pub struct KernelSelector<'a, J: DeviceJob> {
    job: &'a J,
    spec: JobSpec<'a>,
    size: &'a J::Size,
    backend: &'a mut dyn Backend,
    /// The variants that remain, the best first. Never empty.
    variants: Vec<Variant>,
    fused_sampling: bool,
    /// One line for each kernel that was ruled out.
    pub notices: Vec<String>,
}

impl<'a, J: DeviceJob> KernelSelector<'a, J> {
    /// Starts from the backend's order, with a pinned variant first and without crashed kernels.
    pub fn new(
        job: &'a J,
        spec: JobSpec<'a>,
        size: &'a J::Size,
        backend: &'a mut dyn Backend,
    ) -> Self {
        let plan = job.build_plan(backend, size, KernelSelection::DEFAULT).plan;
        let mut variants = backend.list_variants(plan.get_recurrent_dims());
        variants.sort_by_key(|variant| Some(*variant) != spec.pinned_variant);

        let mut notices = Vec::new();
        let mut has_crashed = |kernel_name: String| {
            let device = backend.get_properties();
            let has_crashed =
                !device.is_host && CrashRecord::new(device, &kernel_name, spec.shape).exists();
            notices.extend(has_crashed.then(|| {
                format!(
                    "not using the {kernel_name} kernel: it crashed the device in an earlier run"
                )
            }));
            has_crashed
        };
        // The last variant is kept even after a crash, which may have had another cause.
        let other_count = variants.len() - 1;
        (variants.extract_if(..other_count, |variant| has_crashed(quote_variant(variant))))
            .for_each(drop);
        let fused_sampling = has_fused_sampling(&plan) && !has_crashed(FUSED_SAMPLING.into());
        Self {
            job,
            spec,
            size,
            backend,
            variants,
            fused_sampling,
            notices,
        }
    }

    fn build_plan(&self, variant: Variant) -> Planned<J::Handles> {
        let kernels = KernelSelection {
            variant: Some(variant),
            fused_sampling: self.fused_sampling,
        };
        self.job.build_plan(self.backend, self.size, kernels)
    }

    /// Times the job's step with the best variant so far. Returns `None` if the job is too short for
    /// that, or if the step fails without losing the device.
    pub fn measure_throughput(&mut self, budget: MemoryBudget) -> Result<Option<Throughput>> {
        self.time_variant(self.variants[0], budget)
    }

    fn time_variant(
        &mut self,
        variant: Variant,
        budget: MemoryBudget,
    ) -> Result<Option<Throughput>> {
        let plan = self.build_plan(variant).plan;
        let benchmark = StepBenchmark::new(self.backend.get_properties(), self.spec.kind, &plan);
        if !(budget.fits(self.backend, &plan) && benchmark.is_affordable(&self.spec)) {
            return Ok(None);
        }
        match benchmark.measure_throughput(self.backend) {
            Err(Error::Device(cause)) => {
                // If the device survives, the startup check reports the failure.
                self.require_device(&self.name_step_kernel(variant), "timed", &cause)?;
                Ok(None)
            }
            Err(Error::OutOfMemory(_)) if !is_device_lost(self.backend) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Sorts the variants by their measured speed, if the job is long enough to amortise
    /// `compile_seconds` for the others. `first` is the throughput of the first.
    pub fn autotune(
        &mut self,
        first: Throughput,
        compile_seconds: f64,
        budget: MemoryBudget,
    ) -> Result<()> {
        let first_seconds = self.spec.estimate_seconds(first.tokens_per_second);
        let max_seconds = SELECTION_TIME_SHARE * first_seconds;
        // A sampling job's variant only reads the prompt.
        let is_fixed = self.spec.kind == WorkloadKind::Sampling
            || self.spec.pinned_variant == Some(self.variants[0]);
        // Any variant would look faster than a disturbed first one.
        if is_fixed || first.is_disturbed || max_seconds < compile_seconds {
            return Ok(());
        }
        let start = Instant::now();
        let mut timings = vec![(self.variants[0], first_seconds)];
        for variant in self.variants.split_off(1) {
            let mut seconds = f64::INFINITY;
            if start.elapsed().as_secs_f64() < max_seconds
                && let Some(throughput) = self.time_variant(variant, budget)?
            {
                seconds = self.spec.estimate_seconds(throughput.tokens_per_second);
            }
            timings.push((variant, seconds));
        }
        self.variants.clear();
        while let Some(index) = find_fastest(timings.iter().map(|(_, seconds)| *seconds)) {
            self.variants.push(timings.remove(index).0);
        }
        Ok(())
    }

    /// Returns the job's plan with the best kernels that pass `check`.
    pub fn find_passing_plan(&mut self, check: StartupCheck) -> Result<Planned<J::Handles>> {
        loop {
            let variant = self.variants[0];
            let planned = self.build_plan(variant);
            let Some(CheckFailure { kernel, cause }) = check(self.backend, &planned.plan)? else {
                return Ok(planned);
            };
            let kernel_name = match kernel {
                FailedKernel::Variant => quote_variant(variant),
                FailedKernel::FusedSampling => FUSED_SAMPLING.into(),
                FailedKernel::WithoutFallback(name) => name.into(),
            };
            self.require_device(&kernel_name, "checked", &cause)?;
            match kernel {
                FailedKernel::FusedSampling => self.fused_sampling = false,
                FailedKernel::Variant if self.variants.len() > 1 => drop(self.variants.remove(0)),
                FailedKernel::Variant => {
                    let problem =
                        format!("no kernel passed its check on this device; {kernel_name}: ");
                    return Err(Error::device(message![problem, cause]));
                }
                FailedKernel::WithoutFallback(name) => {
                    let problem = format!("{name} failed its check on this device: ");
                    return Err(Error::device(message![problem, cause]));
                }
            }
            self.notices.push(format!(
                "not using the {kernel_name} kernel, which failed its check: {cause}"
            ));
        }
    }

    /// Returns the record to write if the device fails while the job runs.
    pub fn create_crash_record(&self) -> CrashRecord {
        let kernel_name = self.name_step_kernel(self.variants[0]);
        CrashRecord::new(self.backend.get_properties(), &kernel_name, self.spec.shape)
    }

    /// Returns the name of the replaceable kernel that the job's step runs.
    fn name_step_kernel(&self, variant: Variant) -> String {
        if self.fused_sampling && self.spec.kind == WorkloadKind::Sampling {
            FUSED_SAMPLING.into()
        } else {
            quote_variant(variant)
        }
    }

    /// Fails, and records the crash, if the failure of a kernel with `cause` has lost the device.
    fn require_device(&mut self, kernel_name: &str, activity: &str, cause: &Message) -> Result<()> {
        if !is_device_lost(self.backend) {
            return Ok(());
        }
        CrashRecord::new(self.backend.get_properties(), kernel_name, self.spec.shape).write();
        Err(Error::device(message![
            format!("the device was lost while {kernel_name} was {activity} ("),
            cause.clone(),
            "); the next run uses another kernel if there is one",
        ]))
    }
}

fn quote_variant(variant: Variant) -> String {
    format!("`{variant}`")
}

fn has_fused_sampling(plan: &JobPlan) -> bool {
    plan.iter_ops().any(|op| matches!(op, Op::Generate(_)))
}
