//! Starts a job: selects a device, sizes the job for it, selects and checks the kernels, and loads
//! the plan.

use std::time::{Duration, Instant};

use super::autotune::Throughput;
use super::crash_record::CrashRecorder;
use super::device_filter::list_allowed_devices;
use super::device_list::write_last_selection;
use super::device_selection::{DeviceCandidate, DeviceProbe, DeviceSelector};
use super::job::{DeviceJob, JobSpec};
use super::job_plan::{KernelSelection, Planned};
use super::kernel_selection::{KernelSelector, StartupCheck};
use super::memory_budget::MemoryBudget;
use super::startup_progress::StartupProgress;
use crate::backend::{Backend, BackendKind, Cache, DeviceHandle, DeviceOptions};
use crate::error::{Error, Result};
use crate::message::message;
use crate::model::Shape;
use crate::ops::MemoryPlan;

/// After a failed allocation, the next plan is limited to this share of the failed plan's bytes.
const RETRY_SHARE: f64 = 0.875;

/// The device that runs a job.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct SelectedDevice {
    /// The device's backend.
    pub backend: BackendKind,
    /// The device's name.
    pub device: String,
    /// Why the device was selected.
    pub reason: String,
    /// The implementation of the recurrent layers, as `charrnn check` names it. A dry run has none.
    pub variant: Option<&'static str>,
    /// One line for each rejected device and for each kernel that failed its check.
    pub notices: Vec<String>,
}

/// A job whose plan is loaded on its device.
pub struct Launched<J: DeviceJob> {
    pub backend: Box<dyn Backend>,
    pub selected_device: SelectedDevice,
    pub budget: MemoryBudget,
    pub size: J::Size,
    pub handles: J::Handles,
}

/// The device and size that a job would be launched with.
pub struct LaunchPreview<J: DeviceJob> {
    pub backend: Box<dyn Backend>,
    pub selected_device: SelectedDevice,
    pub budget: MemoryBudget,
    pub size: J::Size,
}

/// Starts `job` on the best device that `options` allow, with kernels that pass `check`.
pub fn launch_job<J: DeviceJob>(
    job: &J,
    options: &DeviceOptions,
    check: StartupCheck,
) -> Result<Launched<J>> {
    let launcher = Launcher::new(job, options);
    launcher.try_devices(|candidate, device| launcher.load_or_shrink(candidate, device, check))
}

/// Selects the device and size as [`launch_job`] does, without loading the job.
pub fn preview_launch<J: DeviceJob>(job: &J, options: &DeviceOptions) -> Result<LaunchPreview<J>> {
    Launcher::new(job, options).try_devices(|candidate, selected_device| {
        let backend = candidate.open(options)?;
        let budget = MemoryBudget::query(backend, options)?;
        let size = job.fit_to_budget(backend, budget)?;
        Ok(LaunchPreview {
            backend: candidate.backend.take().expect("it was just opened"),
            selected_device,
            budget,
            size,
        })
    })
}

/// Returns the tokens per second of `job`'s step, on the device that [`launch_job`] would select.
pub fn measure_throughput<J: DeviceJob>(job: &J, options: &DeviceOptions) -> Result<f64> {
    let launcher = Launcher::new(job, options);
    // An unbounded job is always long enough to be timed.
    let unbounded = JobSpec {
        total_tokens: f64::INFINITY,
        ..launcher.spec
    };
    launcher.try_devices(|candidate, _| {
        let throughput = launcher.time_device(candidate, unbounded)?;
        let throughput = throughput.ok_or_else(|| Error::device("the timed step failed"))?;
        Ok(throughput.tokens_per_second)
    })
}

/// The start-up time and throughput of a job's last run on a GPU. With it, `auto` compares that GPU
/// with the CPU without loading its driver.
#[derive(serde::Serialize, serde::Deserialize)]
struct GpuRunRecord {
    startup_seconds: f64,
    tokens_per_second: f64,
}

struct Launcher<'a, J> {
    job: &'a J,
    spec: JobSpec<'a>,
    options: &'a DeviceOptions,
    progress: StartupProgress,
}

impl<'a, J: DeviceJob> Launcher<'a, J> {
    fn new(job: &'a J, options: &'a DeviceOptions) -> Self {
        Self {
            job,
            spec: job.get_spec(),
            options,
            progress: StartupProgress::default(),
        }
    }

    /// Calls `start` on each allowed device, the best first, until it succeeds.
    fn try_devices<T>(
        &self,
        start: impl Fn(&mut DeviceCandidate, SelectedDevice) -> Result<T>,
    ) -> Result<T> {
        self.options.validate()?;
        let mut selector = DeviceSelector::new(self.options, self.spec.is_small(), self);
        loop {
            let (mut candidate, reason) = selector.take_best()?;
            let handle = &candidate.handle;
            let mut notices =
                Vec::from_iter(selector.list_rejections().map(|line| line.to_string()));
            if handle.is_software {
                notices.push(format!(
                    "{handle} is a software driver; the cpu backend is much faster"
                ));
            }
            let kind = handle.kind;
            self.progress
                .set_activity(kind, format!("compiling and checking kernels on {handle}"));
            let name = candidate
                .open(self.options)
                .map(|backend| backend.get_properties().name.clone());
            let result = name.and_then(|device| {
                let selected_device = SelectedDevice {
                    backend: kind,
                    device,
                    reason,
                    variant: None,
                    notices,
                };
                start(&mut candidate, selected_device)
            });
            match result {
                Err(error) => selector.reject(candidate, error)?,
                success => return success,
            }
        }
    }

    /// Sizes the job for the free memory and loads it. If another process has allocated some of that
    /// memory meanwhile, it retries with a smaller plan.
    fn load_or_shrink(
        &self,
        candidate: &mut DeviceCandidate,
        device: SelectedDevice,
        check: StartupCheck,
    ) -> Result<Launched<J>> {
        let mut max_bytes = usize::MAX;
        loop {
            let backend = candidate.open(self.options)?;
            let available = MemoryBudget::query(backend, self.options)?;
            let budget = available.limit_to(max_bytes);
            let size = self.job.fit_to_budget(backend, budget)?;
            let default_plan = self
                .job
                .build_plan(backend, &size, KernelSelection::DEFAULT)
                .plan;
            match self.load(candidate, device.clone(), size, available, check) {
                Ok(launched) => return Ok(Launched { budget, ..launched }),
                Err(Error::OutOfMemory(_)) => {
                    candidate
                        .open(self.options)?
                        .allocate(&MemoryPlan::default())?;
                    max_bytes = (default_plan.bytes() as f64 * RETRY_SHARE) as usize;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn load(
        &self,
        candidate: &mut DeviceCandidate,
        mut selected_device: SelectedDevice,
        size: J::Size,
        budget: MemoryBudget,
        check: StartupCheck,
    ) -> Result<Launched<J>> {
        let kind = candidate.handle.kind;
        let is_gpu = kind != BackendKind::Cpu;
        let backend = candidate.open(self.options)?;
        let mut kernels = KernelSelector::new(self.job, self.spec, &size, backend);
        // The CPU keeps its fixed order, so that no cache decides a seeded run's number format.
        let mut throughput = None;
        if is_gpu && !self.spec.is_small() {
            throughput = kernels.measure_throughput(budget)?;
        }
        if let Some(throughput) = throughput {
            kernels.autotune(throughput, kind.get_cold_start_seconds(), budget)?;
        }
        let Planned { plan, handles } = kernels.find_passing_plan(check)?;
        let record = kernels.create_crash_record();
        selected_device.variant = plan.variant;
        selected_device.notices.extend(kernels.notices);

        if !budget.fits(backend, &plan) {
            let shortfall = budget.describe_shortfall(backend, &plan);
            return Err(Error::out_of_memory(message![
                "the selected kernels' plan ",
                shortfall
            ]));
        }
        let start = Instant::now();
        plan.load(backend)?;
        self.job.upload_inputs(backend, &handles)?;
        self.record_gpu_run(
            kind,
            candidate.startup_duration + start.elapsed(),
            throughput,
        );

        let backend = candidate.backend.take().expect("it was just opened");
        Ok(Launched {
            backend: Box::new(CrashRecorder { backend, record }),
            selected_device,
            budget,
            size,
            handles,
        })
    }

    /// Times the job's step on `candidate`, at the size and with the default kernels it has there.
    fn time_device(
        &self,
        candidate: &mut DeviceCandidate,
        spec: JobSpec,
    ) -> Result<Option<Throughput>> {
        let kind = candidate.handle.kind;
        self.progress.set_activity(
            kind,
            format!("compiling and timing kernels on {}", candidate.handle),
        );
        let backend = candidate.open(self.options)?;
        let budget = MemoryBudget::query(backend, self.options)?;
        let size = self.job.fit_to_budget(backend, budget)?;
        let throughput =
            KernelSelector::new(self.job, spec, &size, backend).measure_throughput(budget)?;
        self.record_gpu_run(kind, candidate.startup_duration, throughput);
        Ok(throughput)
    }

    fn open_run_record(&self, kind: BackendKind) -> Cache {
        // The vocabulary has little effect on which kernels are compiled.
        let shape = Shape {
            vocab: 0,
            ..self.spec.shape
        };
        let key = format!(
            "{kind} {:?} {:?} {shape:?}",
            self.options.precision, self.spec.kind
        );
        Cache::new("timed", &key)
    }

    fn record_gpu_run(&self, kind: BackendKind, startup: Duration, throughput: Option<Throughput>) {
        if kind != BackendKind::Cpu
            && let Some(throughput) = throughput.filter(|throughput| !throughput.is_disturbed)
        {
            self.open_run_record(kind).write(&GpuRunRecord {
                startup_seconds: startup.as_secs_f64(),
                tokens_per_second: throughput.tokens_per_second,
            });
        }
    }
}

impl<J: DeviceJob> DeviceProbe for Launcher<'_, J> {
    fn enumerate_devices(&self, kind: BackendKind) -> Result<Vec<DeviceHandle>> {
        self.progress
            .set_activity(kind, format!("loading the {kind} driver"));
        list_allowed_devices(kind, self.options)
    }

    fn read_recorded_seconds(&self, kind: BackendKind) -> Option<f64> {
        let record: GpuRunRecord = self.open_run_record(kind).read()?;
        Some(record.startup_seconds + self.spec.estimate_seconds(record.tokens_per_second))
    }

    fn estimate_seconds(&self, candidate: &mut DeviceCandidate, should_time: bool) -> Result<f64> {
        if should_time && let Some(throughput) = self.time_device(candidate, self.spec)? {
            return Ok(self.spec.estimate_seconds(throughput.tokens_per_second));
        }
        let device = candidate.open(self.options)?.get_properties();
        Ok(self.spec.estimate_seconds_untimed(device))
    }

    fn record_selection(&self, device: &DeviceHandle, reason: &str) {
        write_last_selection(device, &format!("{}: {reason}", self.spec));
    }
}
