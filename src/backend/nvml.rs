//! What NVIDIA's management library (NVML) reports about each card. It answers even when the card
//! is too full for a CUDA context.

use std::cmp::Reverse;

use bytesize::ByteSize;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;

use super::interface::MemoryInfo;
use super::pci::{PciBus, encode_pci_bus};

/// Longer process names are truncated.
const MAX_NAME_BYTES: usize = 256;

/// Another process that has memory on a card.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct GpuProcess {
    /// The process id, as the driver sees it.
    pub pid: u32,
    /// The process's name, if it is visible from this PID namespace.
    pub name: Option<String>,
    /// The memory that it has allocated, where the driver reports that.
    pub bytes: Option<u64>,
}

impl std::fmt::Display for GpuProcess {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = self.name.as_deref().unwrap_or("a process");
        match self.bytes {
            Some(bytes) => write!(formatter, "{name} (pid {}, {})", self.pid, ByteSize(bytes)),
            None => write!(formatter, "{name} (pid {})", self.pid),
        }
    }
}

/// A card is listed even if some of its queries fail, because access restrictions still apply to it.
pub struct NvidiaCard {
    pub name: String,
    /// `None` on an SoC, whose GPU is not on a PCI bus.
    pub bus: Option<PciBus>,
    /// `None` where the query fails, as it does in MIG mode and on some SoCs.
    pub memory: Option<MemoryInfo>,
    /// Whether its compute mode admits no process, or only one that is already there.
    pub is_reserved: bool,
    /// The other processes that have memory on it, the largest first.
    pub processes: Vec<GpuProcess>,
}

impl NvidiaCard {
    pub fn is_on_bus(&self, bus: Option<PciBus>) -> bool {
        bus.is_some() && self.bus == bus
    }
}

/// Returns every card, or none without an NVIDIA driver.
pub fn list_nvidia_cards() -> Vec<NvidiaCard> {
    let Ok(nvml) = Nvml::init() else {
        return Vec::new();
    };
    let count = nvml.device_count().unwrap_or(0);
    (0..count)
        .filter_map(|index| query_card(&nvml, index))
        .collect()
}

fn query_card(nvml: &Nvml, index: u32) -> Option<NvidiaCard> {
    let device = nvml.device_by_index(index).ok()?;
    let mut compute_processes = Vec::new();
    let mut graphics_processes = Vec::new();
    if nvml
        .sys_driver_version()
        .is_ok_and(|version| has_standard_process_records(&version))
    {
        compute_processes = device.running_compute_processes().unwrap_or_default();
        graphics_processes = device.running_graphics_processes().unwrap_or_default();
    }
    let is_reserved = match device.compute_mode() {
        Ok(ComputeMode::Prohibited) => true,
        Ok(ComputeMode::ExclusiveProcess) => compute_processes
            .iter()
            .any(|process| process.pid != std::process::id()),
        _ => false,
    };
    Some(NvidiaCard {
        name: device.name().unwrap_or_default(),
        bus: (device.pci_info().ok()).map(|pci| encode_pci_bus(pci.domain, pci.bus)),
        memory: device.memory_info().ok().map(|memory| MemoryInfo {
            free: memory.free as usize,
            total: memory.total as usize,
            source: "NVML",
        }),
        is_reserved,
        processes: describe_other_processes(nvml, [compute_processes, graphics_processes].concat()),
    })
}

/// The drivers of the 535 series before 535.98 write larger records than the API version
/// specifies, which overflows the caller's array. On Windows the series continues as 536.
fn has_standard_process_records(driver_version: &str) -> bool {
    let mut numbers = driver_version.split('.').map(str::parse::<u32>);
    !matches!(
        (numbers.next(), numbers.next()),
        (Some(Ok(535)), Some(Ok(..98))) | (Some(Ok(536)), _)
    )
}

fn describe_other_processes(nvml: &Nvml, mut processes: Vec<ProcessInfo>) -> Vec<GpuProcess> {
    processes.retain(|process| process.pid != std::process::id());

    let mut described = Vec::new();
    for process in processes {
        described.push(GpuProcess {
            pid: process.pid,
            name: nvml.sys_process_name(process.pid, MAX_NAME_BYTES).ok(),
            bytes: match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            },
        });
    }
    described.sort_by_key(|process| (Reverse(process.bytes), process.pid));
    // A process may use both compute and graphics.
    described.dedup_by_key(|process| process.pid);
    described
}

/// Corrects CUDA's `memory` for the card on `bus` under Windows and WSL2, where it omits other
/// processes' allocations. Elsewhere it is right, and NVML is not loaded.
#[cfg(feature = "cuda")]
pub fn subtract_other_processes(memory: MemoryInfo, bus: PciBus) -> MemoryInfo {
    let has_windows_driver = cfg!(windows) || std::path::Path::new("/dev/dxg").exists();
    if !has_windows_driver {
        return memory;
    }
    let card = list_nvidia_cards()
        .into_iter()
        .find(|card| card.bus == Some(bus));
    match card.and_then(|card| card.memory) {
        Some(reported) if reported.free < memory.free => MemoryInfo {
            total: memory.total,
            ..reported
        },
        _ => memory,
    }
}

/// Returns whether the machine has an NVIDIA GPU, even one whose driver is missing or broken.
#[cfg(feature = "cuda")]
pub fn has_nvidia_card() -> bool {
    const NVIDIA_VENDOR: &str = "0x10de";
    const DISPLAY_CLASS: &str = "0x03";

    let is_nvidia_gpu = |device: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(device.path().join(file)).unwrap_or_default();
        read("vendor").starts_with(NVIDIA_VENDOR) && read("class").starts_with(DISPLAY_CLASS)
    };
    let is_on_pci_bus = std::fs::read_dir("/sys/bus/pci/devices")
        .is_ok_and(|devices| devices.flatten().any(is_nvidia_gpu));
    is_on_pci_bus || !list_nvidia_cards().is_empty()
}

#[cfg(test)]
mod tests {
    use super::has_standard_process_records;

    #[test]
    fn processes_are_not_queried_on_drivers_with_larger_records() {
        for version in ["535.43.02", "535.54.03", "535.86.10", "536.23"] {
            assert!(!has_standard_process_records(version), "{version}");
        }
        for version in ["530.41.03", "535.98", "535.104.05", "580.65.06"] {
            assert!(has_standard_process_records(version), "{version}");
        }
    }
}
