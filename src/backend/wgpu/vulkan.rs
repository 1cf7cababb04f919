//! Vulkan queries for what wgpu does not report. Each returns `None` for an adapter on another API.

use std::ffi::CStr;

use ash::vk;

use crate::backend::MemoryInfo;
use crate::backend::pci::{PciBus, encode_pci_bus};

type HalAdapter = wgpu::hal::vulkan::Adapter;

/// Returns whether the properties of extension `name` can be queried. wgpu's own list of extensions
/// omits some that the driver has.
fn can_query_extension(adapter: &HalAdapter, name: &CStr) -> bool {
    let instance = adapter.shared_instance();
    let device = adapter.raw_physical_device();
    // SAFETY: a query on live handles.
    let extensions = unsafe {
        instance
            .raw_instance()
            .enumerate_device_extension_properties(device)
    };
    let has_name =
        |extension: &vk::ExtensionProperties| extension.extension_name_as_c_str() == Ok(name);
    instance.instance_api_version() >= vk::API_VERSION_1_1
        && extensions.is_ok_and(|extensions| extensions.iter().any(has_name))
}

/// Returns the memory of the largest device-local heap.
pub fn query_memory_info(adapter: &wgpu::Adapter) -> Option<MemoryInfo> {
    // SAFETY: the handle is only queried, and `adapter` keeps it alive.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = adapter.shared_instance().raw_instance();
    let device = adapter.raw_physical_device();

    // SAFETY: a query on live handles.
    let properties = unsafe { instance.get_physical_device_memory_properties(device) };
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let (heap_index, heap) = heaps
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .max_by_key(|(_, heap)| heap.size)?;
    let total = heap.size as usize;
    if !can_query_extension(&adapter, ash::ext::memory_budget::NAME) {
        return Some(MemoryInfo {
            free: total / 2,
            total,
            source: "an estimate: half of the Vulkan heap",
        });
    }

    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: a query on live handles. `can_query_extension` found its function and extension.
    unsafe { instance.get_physical_device_memory_properties2(device, &mut query) };
    Some(MemoryInfo {
        free: budget.heap_budget[heap_index].saturating_sub(budget.heap_usage[heap_index]) as usize,
        total,
        source: "Vulkan's memory budget",
    })
}

/// Returns the adapter's PCI bus. wgpu leaves the address empty at bus 0, device 0, which is where
/// some cloud hosts put every GPU, each in its own PCI domain.
pub fn query_pci_bus(adapter: &wgpu::Adapter) -> Option<PciBus> {
    // SAFETY: the handle is only queried, and `adapter` keeps it alive.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    if !can_query_extension(&adapter, ash::ext::pci_bus_info::NAME) {
        return None;
    }
    let instance = adapter.shared_instance().raw_instance();
    let mut info = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut info);
    // SAFETY: a query on live handles. `can_query_extension` found its function and extension.
    unsafe { instance.get_physical_device_properties2(adapter.raw_physical_device(), &mut query) };
    // Address 0000:00:00 is the host bridge, so a driver that reports it does not know the address.
    let is_known = [info.pci_domain, info.pci_bus, info.pci_device] != [0; 3];
    is_known.then(|| encode_pci_bus(info.pci_domain, info.pci_bus))
}
