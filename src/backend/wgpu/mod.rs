//! The wgpu backend, which runs the WGSL in `shaders/` on Vulkan, Metal and DX12.
//!
//! This file enumerates the adapters, and `device` implements the backend for one. `lower` converts
//! operations to dispatches, which are plain data. `pipelines` compiles and binds those, and
//! `queue` submits them.

mod binding;
mod checksum;
mod context;
mod device;
mod dispatch;
mod errors;
mod generate;
mod limits;
mod lower;
mod matmul;
mod memory_info;
mod ngrams;
mod offline;
mod optimizer;
mod pipelines;
mod queue;
mod recurrent;
mod rowwise;
mod sequence;
mod shaders;
mod step;
mod time_loop;
mod variants;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use std::path::Path;

use self::device::WgpuBackend;
pub use self::offline::{WgslShader, WgslTarget};
use super::factory::BackendFactory;
use super::{Backend, BackendKind, DeviceHandle, DeviceOptions};
use crate::backend::pci::{PciBus, encode_pci_bus};
use crate::error::{Error, Result};

/// On Linux, every GPU has one of these device files.
const GPU_DEVICE_FILES: &[&str] = &["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0"];

pub const FACTORY: BackendFactory = BackendFactory {
    enumerate_devices,
    may_have_device: may_have_gpu,
    is_expected: || false,
};

/// Returns false on a Linux machine without a GPU, where Vulkan would only load software drivers.
fn may_have_gpu() -> bool {
    !cfg!(target_os = "linux") || GPU_DEVICE_FILES.iter().any(|file| Path::new(file).exists())
}

/// Returns the adapters, in order of preference.
fn enumerate_devices() -> Result<Vec<DeviceHandle>> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    descriptor.backends = wgpu::Backends::PRIMARY;
    // Applies `WGPU_BACKEND` and wgpu's other environment variables.
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    if adapters.is_empty() {
        return Err(create_no_adapter_error());
    }
    let infos: Vec<wgpu::AdapterInfo> = adapters.iter().map(wgpu::Adapter::get_info).collect();
    adapters.retain(|adapter| !is_dx12_duplicate(&adapter.get_info(), &infos));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 0,
        wgpu::DeviceType::IntegratedGpu => 1,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => 2,
        wgpu::DeviceType::Cpu => 3,
    });
    let indexed_adapters = adapters.into_iter().enumerate();
    Ok(indexed_adapters
        .map(|(index, adapter)| create_device_handle(index, adapter))
        .collect())
}

fn create_no_adapter_error() -> Error {
    Error::device(match std::env::var("WGPU_BACKEND") {
        Ok(value) => format!(
            "no adapter was found for WGPU_BACKEND={value:?}; unset it, or set it to vulkan, metal \
             or dx12"
        ),
        Err(_) => "no Vulkan, Metal or DX12 adapter was found; install the GPU's driver and, on \
                   Linux, the Vulkan loader (`apt install libvulkan1`)"
            .into(),
    })
}

/// Windows exposes a GPU through both Vulkan and DX12. Vulkan is preferred, because FXC, the shader
/// compiler that ships with Windows, is slow and has no f16.
fn is_dx12_duplicate(adapter: &wgpu::AdapterInfo, all_adapters: &[wgpu::AdapterInfo]) -> bool {
    let is_same_gpu_on_vulkan = |other: &wgpu::AdapterInfo| {
        other.backend == wgpu::Backend::Vulkan
            && other.vendor == adapter.vendor
            && other.device == adapter.device
    };
    adapter.backend == wgpu::Backend::Dx12 && all_adapters.iter().any(is_same_gpu_on_vulkan)
}

fn create_device_handle(index: usize, adapter: wgpu::Adapter) -> DeviceHandle {
    let info = adapter.get_info();
    let bus = parse_pci_bus(&info.device_pci_bus_id);
    #[cfg(not(target_vendor = "apple"))]
    let bus = bus.or_else(|| vulkan::query_pci_bus(&adapter));
    let open = move |options: &DeviceOptions| -> Result<Box<dyn Backend>> {
        Ok(Box::new(WgpuBackend::new(index, adapter.clone(), options)?))
    };
    DeviceHandle {
        kind: BackendKind::Wgpu,
        index,
        bus,
        name: info.name,
        is_software: info.device_type == wgpu::DeviceType::Cpu,
        opener: Box::new(open),
    }
}

/// Parses the bus of a PCI address of the form `domain:bus:device.function`.
fn parse_pci_bus(address: &str) -> Option<PciBus> {
    let mut fields = address.split(':');
    let domain = u32::from_str_radix(fields.next()?, 16).ok()?;
    let bus_number = u32::from_str_radix(fields.next()?, 16).ok()?;
    Some(encode_pci_bus(domain, bus_number))
}
