//! Device selection on mock machines.

use std::cell::RefCell;

use super::*;
use crate::backend::BackendKind::{Cpu, Cuda, Wgpu};

// These replace a device's job time.
const OUT_OF_MEMORY: f64 = -1.0;
const BROKEN: f64 = -2.0;

/// A GPU's backend, PCI bus and job time.
type MockGpu = (BackendKind, PciBus, f64);

#[derive(Default)]
struct MockMachine {
    /// The CPU's job time: untimed, then timed.
    cpu_seconds: [f64; 2],
    gpus: Vec<MockGpu>,
    recorded_seconds: Option<(BackendKind, f64)>,
    /// Every enumeration of GPUs and every timing, in order.
    events: RefCell<Vec<String>>,
}

fn format_name(handle: &DeviceHandle) -> String {
    format!("{} {}", handle.kind, handle.index)
}

impl MockMachine {
    fn new(cpu_seconds: f64, gpus: &[MockGpu]) -> Self {
        Self {
            cpu_seconds: [cpu_seconds; 2],
            gpus: gpus.to_vec(),
            ..Self::default()
        }
    }

    fn list_gpus(&self, kind: BackendKind) -> impl Iterator<Item = &MockGpu> {
        self.gpus.iter().filter(move |gpu| gpu.0 == kind)
    }

    /// Asserts the devices that a job would try in turn, and what selecting them cost.
    #[track_caller]
    fn assert_selects(&self, expected_devices: &[&str], expected_events: &[&str]) {
        let options = DeviceOptions::default();
        let mut selector = DeviceSelector::new(&options, false, self);
        for expected in expected_devices {
            assert_eq!(
                format_name(&selector.take_best().unwrap().0.handle),
                *expected
            );
        }
        assert_eq!(self.events.take(), expected_events);
    }
}

impl DeviceProbe for MockMachine {
    fn enumerate_devices(&self, kind: BackendKind) -> Result<Vec<DeviceHandle>> {
        if kind == Cpu {
            return Cpu.enumerate_devices();
        }
        self.events.borrow_mut().push(format!("load {kind}"));
        let mut handles = Vec::new();
        for (index, (_, bus, _)) in self.list_gpus(kind).enumerate() {
            let mut handle = Cpu.enumerate_devices()?.remove(0);
            (handle.kind, handle.index) = (kind, index);
            handle.bus = Some(*bus);
            handles.push(handle);
        }
        Ok(handles)
    }

    fn read_recorded_seconds(&self, kind: BackendKind) -> Option<f64> {
        let (recorded_kind, seconds) = self.recorded_seconds?;
        (recorded_kind == kind).then_some(seconds)
    }

    fn estimate_seconds(&self, candidate: &mut DeviceCandidate, should_time: bool) -> Result<f64> {
        let handle = &candidate.handle;
        if should_time {
            self.events
                .borrow_mut()
                .push(format!("time {}", format_name(handle)));
        }
        let gpu = self.list_gpus(handle.kind).nth(handle.index);
        match gpu.map_or(self.cpu_seconds[usize::from(should_time)], |gpu| gpu.2) {
            OUT_OF_MEMORY => Err(Error::out_of_memory("out of memory")),
            BROKEN => Err(Error::device("broken")),
            seconds => Ok(seconds),
        }
    }

    fn record_selection(&self, _: &DeviceHandle, _: &str) {}
}

#[test]
fn machine_without_gpu_times_nothing() {
    MockMachine::new(600.0, &[]).assert_selects(&["cpu 0"], &["load cuda", "load wgpu"]);
}

#[test]
fn short_cold_job_loads_no_driver() {
    let gpus = [(Cuda, 1, 0.1), (Wgpu, 2, 0.1)];
    MockMachine::new(2.5, &gpus).assert_selects(&["cpu 0"], &[]);
}

#[test]
fn cold_wgpu_start_costs_at_most_a_tenth_of_the_job() {
    let min_seconds = 10.0 * Wgpu.get_cold_start_seconds();
    let gpus = [(Wgpu, 1, 1.0)];
    MockMachine::new(0.99 * min_seconds, &gpus).assert_selects(&["cpu 0"], &["load cuda"]);
    MockMachine::new(1.01 * min_seconds, &gpus)
        .assert_selects(&["wgpu 0"], &["load cuda", "load wgpu", "time wgpu 0"]);
}

#[test]
fn short_warm_job_takes_gpu_only_if_recorded_time_beats_timed_cpu() {
    let mut machine = MockMachine::new(0.4, &[(Cuda, 1, 0.2)]);
    machine.recorded_seconds = Some((Cuda, 0.6));
    machine.assert_selects(&["cpu 0"], &["time cpu 0"]);
    machine.cpu_seconds[1] = 1.2;
    machine.assert_selects(&["cuda 0"], &["time cpu 0", "load cuda", "time cuda 0"]);
}

#[test]
fn cpu_is_not_timed_against_much_faster_gpu() {
    MockMachine::new(600.0, &[(Cuda, 1, 4.0)])
        .assert_selects(&["cuda 0"], &["load cuda", "time cuda 0"]);
}

#[test]
fn gpu_wins_only_if_clearly_faster_and_loser_is_the_fallback() {
    let events = ["load cuda", "load wgpu", "time wgpu 0", "time cpu 0"];
    let create_machine = |seconds| MockMachine::new(600.0, &[(Wgpu, 1, seconds)]);
    create_machine(300.0).assert_selects(&["wgpu 0", "cpu 0"], &events);
    create_machine(590.0).assert_selects(&["cpu 0"], &events);
    create_machine(900.0).assert_selects(
        &["cpu 0", "wgpu 0"],
        &[&events[..], &["time wgpu 0"]].concat(),
    );
}

#[test]
fn second_gpu_is_timed_only_after_first_is_taken() {
    let gpus = [(Cuda, 1, 90.0), (Cuda, 2, 90.0), (Wgpu, 1, 90.0)];
    let machine = MockMachine::new(600.0, &gpus);
    let events = ["load cuda", "time cuda 0", "time cuda 1"];
    machine.assert_selects(&["cuda 0"], &events[..2]);
    machine.assert_selects(&["cuda 0", "cuda 1"], &events);
}

#[test]
fn wgpu_takes_card_with_broken_cuda_but_not_full_card() {
    let create_machine = |seconds| MockMachine::new(600.0, &[(Cuda, 1, seconds), (Wgpu, 1, 10.0)]);
    let events = ["load cuda", "time cuda 0", "load wgpu", "time wgpu 0"];
    create_machine(BROKEN).assert_selects(&["wgpu 0"], &events);
    create_machine(OUT_OF_MEMORY).assert_selects(&["cpu 0"], &events[..3]);
}

#[test]
fn gpu_takes_short_job_that_exceeds_host_memory() {
    MockMachine::new(OUT_OF_MEMORY, &[(Wgpu, 1, 1.0)])
        .assert_selects(&["wgpu 0"], &["load cuda", "load wgpu", "time wgpu 0"]);
}

#[test]
fn reason_lists_estimates_and_small_job_stays_on_cpu() {
    let machine = MockMachine::new(10.0, &[(Cuda, 1, 1.0)]);
    let options = DeviceOptions::default();
    let select = |is_small| {
        DeviceSelector::new(&options, is_small, &machine)
            .take_best()
            .unwrap()
    };
    assert_eq!(select(true).0.handle.kind, Cpu);
    assert!(machine.events.borrow().is_empty());
    assert_eq!(
        select(false).1,
        "it should finish first (1.00 s on cuda, 10.00 s on cpu)"
    );
}
