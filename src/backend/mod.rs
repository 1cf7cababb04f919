//! The backends, the trait that they implement, and what the machine reports about its devices.
#![allow(unsafe_code)]

mod access_restriction;
mod cache;
mod cgroup;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device_options;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod embedded;
mod factory;
mod host;
mod interface;
mod kind;
mod nvml;
mod pci;
mod process_setup;
mod registry;
mod thread_count;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use access_restriction::find_access_restriction;
pub use cache::Cache;
#[cfg(feature = "cuda")]
pub use cuda::{Catalog as CudaCatalog, build_catalog as build_cuda_catalog};
pub use device_options::{BackendChoice, DeviceOptions, Precision};
pub use factory::DeviceHandle;
pub use host::get_host_memory;
pub use interface::*;
pub use kind::BackendKind;
pub use nvml::{GpuProcess, NvidiaCard, list_nvidia_cards};
pub use pci::PciBus;
#[cfg(feature = "cuda")]
pub use pci::encode_pci_bus;
pub use process_setup::prepare_process;
#[cfg(feature = "wgpu")]
pub use wgpu::{WgslShader, WgslTarget};
