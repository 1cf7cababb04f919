//! Queries free device memory, which wgpu does not report. With unified memory, the result is only
//! the driver's budget, and the job's memory budget also limits it to the host's free memory.

use crate::backend::MemoryInfo;

/// The memory assumed if the driver reports none. Few GPUs have less.
const FALLBACK_BYTES: usize = 1 << 30;

pub fn query_memory_info(adapter: &wgpu::Adapter, device: &wgpu::Device) -> MemoryInfo {
    let reported = match adapter.get_info().backend {
        #[cfg(not(target_vendor = "apple"))]
        wgpu::Backend::Vulkan => super::vulkan::query_memory_info(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => query_dxgi(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => query_metal(device),
        _ => None,
    };
    #[cfg(not(target_vendor = "apple"))]
    let _ = device;
    reported.unwrap_or(MemoryInfo {
        free: FALLBACK_BYTES,
        total: FALLBACK_BYTES,
        source: "an estimate: the driver reports no memory size",
    })
}

#[cfg(windows)]
fn query_dxgi(adapter: &wgpu::Adapter) -> Option<MemoryInfo> {
    // SAFETY: the handle is only queried, and `adapter` keeps it alive.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    let raw_adapter = adapter.raw_adapter();
    // The default segment group is the device-local one.
    let info = raw_adapter
        .query_video_memory_info(Default::default())
        .ok()?;
    // SAFETY: a query on a live handle.
    let description = unsafe { raw_adapter.GetDesc1() }.ok()?;
    Some(MemoryInfo {
        free: info.Budget.saturating_sub(info.CurrentUsage) as usize,
        total: description.DedicatedVideoMemory.max(info.Budget as usize),
        source: "DXGI's memory budget",
    })
}

#[cfg(target_vendor = "apple")]
fn query_metal(device: &wgpu::Device) -> Option<MemoryInfo> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only queried, and `device` keeps it alive.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Metal>() }?;
    let total = device.raw_device().recommendedMaxWorkingSetSize() as usize;
    Some(MemoryInfo {
        free: total.saturating_sub(device.raw_device().currentAllocatedSize()),
        total,
        source: "Metal's recommended working set",
    })
}
