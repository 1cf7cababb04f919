//! Lists the devices with their memory, for `charrnn devices`.

use super::device_filter::list_allowed_backends;
use super::memory_budget::query_device_memory;
use crate::backend::{
    BackendKind, Cache, DeviceHandle, DeviceOptions, GpuProcess, MemoryInfo, NvidiaCard,
    find_access_restriction, list_nvidia_cards,
};
use crate::error::{Error, Result};

/// One device, as [`devices`] lists it.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The device's backend.
    pub backend: BackendKind,
    /// The value of [`DeviceOptions::device`] that selects it.
    pub index: usize,
    /// The device's name.
    pub name: String,
    /// Whether it is a GPU driver that computes on the CPU.
    pub software: bool,
    /// The memory that is free now.
    pub free_bytes: u64,
    /// The device's total memory.
    pub total_bytes: u64,
    /// The source of `free_bytes` and `total_bytes`.
    pub free_source: &'static str,
    /// The other processes that have memory on it. Known on NVIDIA cards only.
    pub holders: Vec<GpuProcess>,
    /// Why the device cannot be used now.
    pub problem: Option<String>,
    /// The job and the reason, if [`Auto`](crate::BackendChoice::Auto) last selected this device by
    /// comparing times.
    pub last_chosen: Option<String>,
}

/// The result of [`devices`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Devices {
    /// The devices, in order of preference.
    pub found: Vec<DeviceInfo>,
    /// The backends without any device, each with the cause.
    pub unavailable: Vec<(BackendKind, String)>,
}

/// Lists every device of the backends that `options` allow.
pub fn devices(options: &DeviceOptions) -> Result<Devices> {
    options.validate()?;
    let cards = list_nvidia_cards();
    let mut devices = Devices::default();
    for kind in list_allowed_backends(options) {
        match kind.enumerate_devices() {
            Ok(handles) => {
                let describe = |handle| describe_device(handle, &cards, options);
                devices.found.extend(handles.iter().map(describe));
            }
            Err(error) => devices.unavailable.push((kind, error.to_string())),
        }
    }
    Ok(devices)
}

/// Opens the device to query its memory. If it does not open, NVML may still report that.
fn describe_device(
    handle: &DeviceHandle,
    cards: &[NvidiaCard],
    options: &DeviceOptions,
) -> DeviceInfo {
    let card = cards.iter().find(|card| card.is_on_bus(handle.bus));
    let mut name = handle.name.clone();
    let opened = match find_access_restriction(handle) {
        Some(cause) => Err(Error::device(cause)),
        None => handle.open(options),
    };
    let queried = opened.and_then(|backend| {
        name.clone_from(&backend.get_properties().name);
        query_device_memory(&*backend)
    });
    let memory = (queried.as_ref().ok().copied())
        .or_else(|| card?.memory)
        .unwrap_or(MemoryInfo::UNKNOWN);
    DeviceInfo {
        backend: handle.kind,
        index: handle.index,
        name,
        software: handle.is_software,
        free_bytes: memory.free as u64,
        total_bytes: memory.total as u64,
        free_source: memory.source,
        holders: card.map_or_default(|card| card.processes.clone()),
        problem: queried.err().map(|error| error.to_string()),
        last_chosen: read_last_selection(handle),
    }
}

fn open_last_selection() -> Cache {
    Cache::new("timed", "last selection")
}

pub fn write_last_selection(device: &DeviceHandle, explanation: &str) {
    open_last_selection().write(&(device.to_string(), explanation));
}

fn read_last_selection(device: &DeviceHandle) -> Option<String> {
    let (name, explanation): (String, String) = open_last_selection().read()?;
    (name == device.to_string()).then_some(explanation)
}
