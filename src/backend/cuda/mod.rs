//! The CUDA backend: kernels from `kernels/`, shipped as PTX, with one CUDA graph per program.
//!
//! `lower` turns an operation into tasks, which are plain data and need no device. `device` loads
//! their modules, and `graph` captures them.

mod arguments;
mod attributes;
mod blas;
mod blas_api;
mod catalog;
mod context;
mod device;
mod driver;
mod driver_api;
mod dynamic_api;
mod function;
mod gemm;
mod generate;
mod graph;
mod kernel;
mod libraries;
mod lower;
mod lowering;
mod matmul;
mod ngrams;
mod persistent;
mod preconditions;
mod ptx;
mod recurrent;
mod rows;
mod sample_token;
mod source;
mod tile;
mod update;
mod upload;

pub use catalog::{Catalog, build_catalog};

use self::device::Cuda;
use super::factory::BackendFactory;
use super::{Backend, BackendKind, DeviceHandle, DeviceOptions};
use crate::error::Result;

pub const FACTORY: BackendFactory = BackendFactory {
    enumerate_devices,
    may_have_device: || true,
    is_expected: super::nvml::has_nvidia_card,
};

fn enumerate_devices() -> Result<Vec<DeviceHandle>> {
    let mut devices = Vec::new();
    for (index, device) in context::list_devices()?.into_iter().enumerate() {
        let open = move |options: &DeviceOptions| -> Result<Box<dyn Backend>> {
            Ok(Box::new(Cuda::new(index, device, options)?))
        };
        devices.push(DeviceHandle {
            kind: BackendKind::Cuda,
            index,
            name: device.get_name()?,
            is_software: false,
            bus: Some(device.get_pci_bus()?),
            opener: Box::new(open),
        });
    }
    Ok(devices)
}
