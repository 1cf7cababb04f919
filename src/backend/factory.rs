//! What a backend reports about itself and its devices before any is opened.

use std::fmt;

use super::device_options::DeviceOptions;
use super::interface::Backend;
use super::kind::BackendKind;
use super::pci::PciBus;
use crate::error::Result;

/// A backend's entry points. Each backend's module exports one, named `FACTORY`.
pub struct BackendFactory {
    /// Returns the backend's devices in order of preference, or why it has none.
    pub enumerate_devices: fn() -> Result<Vec<DeviceHandle>>,
    /// Returns false where enumeration would certainly find nothing, so that `auto` can skip it.
    pub may_have_device: fn() -> bool,
    /// Returns whether the machine has hardware for the backend. If so, `auto` reports why it does
    /// not use it.
    pub is_expected: fn() -> bool,
}

type Opener = Box<dyn Fn(&DeviceOptions) -> Result<Box<dyn Backend>>>;

/// A device that has been enumerated but not opened.
pub struct DeviceHandle {
    pub kind: BackendKind,
    pub index: usize,
    pub name: String,
    /// Whether it is a GPU driver that computes on the CPU.
    pub is_software: bool,
    /// The PCI bus, which identifies a card across the backends and NVML.
    pub bus: Option<PciBus>,
    pub(super) opener: Opener,
}

impl DeviceHandle {
    pub fn open(&self, options: &DeviceOptions) -> Result<Box<dyn Backend>> {
        (self.opener)(options)
    }
}

impl fmt::Display for DeviceHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} device {} ({})",
            self.kind, self.index, self.name
        )
    }
}
