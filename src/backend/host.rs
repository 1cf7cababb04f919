//! What the operating system reports about this machine's CPU and memory.

use std::path::Path;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::cgroup::read_cgroup_memory;
use super::interface::MemoryInfo;

/// Returns the CPU's brand or, where the system reports none, its architecture.
pub fn get_processor_name() -> String {
    let refresh = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    if let Ok(system) = System::new_with_specifics(refresh)
        && let Some(processor) = system.cpus().first()
        && !processor.brand().trim().is_empty()
    {
        return processor.brand().trim().to_owned();
    }
    std::env::consts::ARCH.to_owned()
}

/// Returns the available RAM, within the limits of the process's control groups.
pub fn get_host_memory() -> MemoryInfo {
    let Ok(mut system) = System::new() else {
        return MemoryInfo::UNKNOWN;
    };
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    // On macOS, "available" includes the pages that other processes are using.
    let unused = system.total_memory().saturating_sub(system.used_memory());
    let machine = MemoryInfo {
        free: system.available_memory().min(unused) as usize,
        total: system.total_memory() as usize,
        source: "available RAM",
    };
    let group = cfg!(target_os = "linux").then(|| read_cgroup_memory(Path::new("/")));
    match group.flatten() {
        Some(group) if group.total < machine.total => MemoryInfo {
            free: group.free.min(machine.free),
            ..group
        },
        _ => machine,
    }
}
