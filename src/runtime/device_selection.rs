//! Orders the devices that a job could run on, by the options or by estimated time.

use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::autotune::{SELECTION_TIME_SHARE, find_fastest};
use super::device_filter::list_allowed_backends;
use crate::backend::{
    Backend, BackendChoice, BackendKind, DeviceHandle, DeviceOptions, PciBus, list_nvidia_cards,
};
use crate::error::{Error, Result};
use crate::message::{Message, message};

/// The CPU's untimed estimate can be too slow by this factor.
const CPU_ESTIMATE_ERROR: f64 = 3.0;
/// An out-of-memory error lists this many of the processes that use the card, the largest first.
const MAX_LISTED_PROCESSES: usize = 5;

/// What device selection needs from the machine and the cache, for one job.
pub trait DeviceProbe {
    fn enumerate_devices(&self, kind: BackendKind) -> Result<Vec<DeviceHandle>>;

    /// Returns the job's time on a device of `kind`, start-up included, if an earlier run recorded
    /// it. The driver has then cached the compiled kernels.
    fn read_recorded_seconds(&self, kind: BackendKind) -> Option<f64>;

    /// Opens `candidate` and estimates the job's time there, with a timing if `should_time`.
    fn estimate_seconds(&self, candidate: &mut DeviceCandidate, should_time: bool) -> Result<f64>;

    /// Records that `device` won a comparison, for `charrnn devices` to show.
    fn record_selection(&self, device: &DeviceHandle, reason: &str);
}

/// A device that has not been rejected.
pub struct DeviceCandidate {
    pub handle: DeviceHandle,
    /// The time spent so far on enumerating and opening it.
    pub startup_duration: Duration,
    /// The open device, which stays open from its timing until the job starts.
    pub backend: Option<Box<dyn Backend>>,
}

impl DeviceCandidate {
    /// Opens the device unless it is open.
    pub fn open(&mut self, options: &DeviceOptions) -> Result<&mut dyn Backend> {
        let start = Instant::now();
        let backend = self.backend.take();
        let backend = backend.map_or_else(|| self.handle.open(options), Ok)?;
        self.startup_duration += start.elapsed();
        Ok(&mut **self.backend.insert(backend))
    }
}

pub struct DeviceSelector<'a> {
    options: &'a DeviceOptions,
    probe: &'a dyn DeviceProbe,
    /// Why the devices are taken in order of preference. With `None` they are taken by time.
    fixed_order_reason: Option<&'static str>,
    /// Enumerating a backend loads its driver, so that is deferred until its devices matter.
    pending_backends: Vec<BackendKind>,
    candidates: Vec<DeviceCandidate>,
    timed_cpu_seconds: Option<f64>,
    /// The cards without enough free memory. Another backend would only make them swap.
    full_cards: Vec<PciBus>,
    /// The name of each rejected device or backend, with the cause.
    rejections: Vec<(String, Error)>,
}

impl<'a> DeviceSelector<'a> {
    pub fn new(options: &'a DeviceOptions, is_small_job: bool, probe: &'a dyn DeviceProbe) -> Self {
        let mut pending_backends = list_allowed_backends(options);
        let mut fixed_order_reason = None;
        if options.backend != BackendChoice::Auto || options.device.is_some() {
            fixed_order_reason = Some("it is the first that the options allow");
        } else if is_small_job {
            pending_backends = vec![BackendKind::Cpu];
            fixed_order_reason = Some("the job is over before a GPU would have started");
        }
        Self {
            options,
            probe,
            fixed_order_reason,
            pending_backends,
            candidates: Vec::new(),
            timed_cpu_seconds: None,
            full_cards: Vec::new(),
            rejections: Vec::new(),
        }
    }

    /// Removes the best remaining device, and returns it with the reason. Fails if none remains.
    pub fn take_best(&mut self) -> Result<(DeviceCandidate, String)> {
        let (index, reason) = match self.fixed_order_reason {
            Some(reason) => (0, reason.into()),
            None => self.compare_devices()?,
        };
        while self.candidates.is_empty() {
            let Some(&kind) = self.pending_backends.first() else {
                return Err(self.take_error());
            };
            self.enumerate_backend(kind);
        }
        Ok((self.candidates.remove(index), reason))
    }

    /// Compares the CPU with the first GPU that is worth starting. Returns the winner's index among
    /// the candidates, and the reason.
    fn compare_devices(&mut self) -> Result<(usize, String)> {
        let mut reason = "there is no usable GPU".into();
        for kind in [BackendKind::Cuda, BackendKind::Wgpu] {
            let recorded_seconds = self
                .probe
                .read_recorded_seconds(kind)
                .unwrap_or(f64::INFINITY);
            let cpu_seconds = self.estimate_cpu_against(recorded_seconds)?;
            if cpu_seconds < recorded_seconds.min(get_min_seconds_for_cold_start(kind)) {
                reason = format!(
                    "the job takes about {cpu_seconds:.1} s on it, too little to start a GPU"
                );
            } else if let Some(gpu_seconds) = self.estimate_first(kind, true)? {
                let cpu_seconds = self.estimate_cpu_against(gpu_seconds)?;
                let is_gpu_faster = find_fastest([cpu_seconds, gpu_seconds]) == Some(1);
                let winner = if is_gpu_faster {
                    kind
                } else {
                    BackendKind::Cpu
                };
                let index = self.find_first(winner).expect("it has a finite estimate");
                let reason = format!(
                    "it should finish first ({gpu_seconds:.2} s on {kind}, {cpu_seconds:.2} s on cpu)"
                );
                self.probe
                    .record_selection(&self.candidates[index].handle, &reason);
                return Ok((index, reason));
            }
        }
        // The CPU is enumerated first.
        Ok((0, reason))
    }

    /// Returns the job's time on the CPU, or infinity if that is rejected. One step of a large job
    /// takes the CPU many seconds, so it is timed only if it may beat `gpu_seconds`.
    fn estimate_cpu_against(&mut self, gpu_seconds: f64) -> Result<f64> {
        let Some(untimed_seconds) = self.estimate_first(BackendKind::Cpu, false)? else {
            return Ok(f64::INFINITY);
        };
        let may_win = gpu_seconds.is_finite() && untimed_seconds < CPU_ESTIMATE_ERROR * gpu_seconds;
        if may_win && self.timed_cpu_seconds.is_none() {
            self.timed_cpu_seconds = self
                .estimate_first(BackendKind::Cpu, true)?
                .or(Some(f64::INFINITY));
        }
        Ok(self.timed_cpu_seconds.unwrap_or(untimed_seconds))
    }

    /// Returns the job's time on the first usable device of `kind`, and rejects those before it.
    fn estimate_first(&mut self, kind: BackendKind, should_time: bool) -> Result<Option<f64>> {
        self.enumerate_backend(kind);
        while let Some(index) = self.find_first(kind) {
            match self
                .probe
                .estimate_seconds(&mut self.candidates[index], should_time)
            {
                Ok(seconds) => return Ok(Some(seconds)),
                Err(error) => {
                    let candidate = self.candidates.remove(index);
                    self.reject(candidate, error)?;
                }
            }
        }
        Ok(None)
    }

    fn find_first(&self, kind: BackendKind) -> Option<usize> {
        self.candidates
            .iter()
            .position(|candidate| candidate.handle.kind == kind)
    }

    /// Adds the devices of `kind` to the candidates, unless it has been enumerated before.
    fn enumerate_backend(&mut self, kind: BackendKind) {
        if !self.pending_backends.contains(&kind) {
            return;
        }
        self.pending_backends.retain(|other| *other != kind);
        let start = Instant::now();
        let mut handles = self.probe.enumerate_devices(kind).unwrap_or_else(|error| {
            if self.options.backend != BackendChoice::Auto || (kind.get_factory().is_expected)() {
                self.rejections.push((kind.to_string(), error));
            }
            Vec::new()
        });
        // An explicit backend does not fall back from a GPU to a software driver.
        if handles.iter().any(|handle| !handle.is_software) {
            handles.retain(|handle| !handle.is_software);
        }
        self.candidates
            .extend(handles.into_iter().map(|handle| DeviceCandidate {
                handle,
                startup_duration: start.elapsed(),
                backend: None,
            }));
        self.remove_full_cards();
    }

    fn remove_full_cards(&mut self) {
        // The MIG instances of one card share its bus, but each has its own memory.
        self.candidates.retain(|DeviceCandidate { handle, .. }| {
            handle.kind == BackendKind::Cuda
                || handle.bus.is_none_or(|bus| !self.full_cards.contains(&bus))
        });
    }

    /// Records why `candidate` cannot run the job. Returns `error` if no other device could either.
    pub fn reject(&mut self, candidate: DeviceCandidate, error: Error) -> Result<()> {
        let bus = candidate.handle.bus;
        let error = match error {
            Error::OutOfMemory(problem) => {
                self.full_cards.extend(bus);
                self.remove_full_cards();
                Error::out_of_memory(message![
                    problem,
                    describe_card_usage(bus).unwrap_or_default()
                ])
            }
            Error::Device(_) => error,
            _ => return Err(error),
        };
        self.rejections.push((candidate.handle.to_string(), error));
        Ok(())
    }

    /// Returns one line for each rejected device.
    pub fn list_rejections(&self) -> impl Iterator<Item = Message> {
        let rejections = self.rejections.iter();
        rejections.map(|(name, error)| message![format!("not using {name}: "), error.to_message()])
    }

    /// Returns the only rejection's error, or all of them as an error of the last one's kind.
    fn take_error(&mut self) -> Error {
        let lines = self
            .list_rejections()
            .reduce(|lines, line| message![lines, "\n", line]);
        match self.rejections.pop() {
            Some((_, error)) if self.rejections.is_empty() => error,
            Some((_, Error::OutOfMemory(_))) => Error::out_of_memory(lines.unwrap_or_default()),
            _ => Error::device(lines.unwrap_or_default()),
        }
    }
}

/// Returns the job time from which a backend is tried although its kernels may not be compiled yet.
fn get_min_seconds_for_cold_start(kind: BackendKind) -> f64 {
    let cold_start_seconds = kind.get_cold_start_seconds();
    match kind {
        // Every supported CUDA card outruns a CPU, so the start is part of the job, and is amortised
        // once the card halves the job's time.
        BackendKind::Cuda => 2.0 * cold_start_seconds,
        // An integrated GPU may lose, and then its whole start was spent on selection.
        _ => cold_start_seconds / SELECTION_TIME_SHARE,
    }
}

/// Names the processes that use the memory of the card on `bus`, where NVML reports any.
fn describe_card_usage(bus: Option<PciBus>) -> Option<String> {
    bus?;
    let mut cards = list_nvidia_cards().into_iter();
    let card = cards.find(|card| card.is_on_bus(bus) && !card.processes.is_empty())?;
    let listed = card.processes.iter().take(MAX_LISTED_PROCESSES);
    let processes = Vec::from_iter(listed.map(ToString::to_string)).join(", ");
    let memory = card.memory?;
    let [free, total] = [memory.free, memory.total].map(|bytes| ByteSize(bytes as u64));
    Some(format!(
        "; the card has {free} free of {total}, and is used by {processes}"
    ))
}

#[cfg(test)]
mod tests;
