//! Maps each [`BackendKind`] to the `FACTORY` in its module.

use super::factory::{BackendFactory, DeviceHandle};
use super::kind::BackendKind;
use crate::error::{Error, Result};

/// The factory of a backend whose Cargo feature is off.
const DISABLED_FACTORY: BackendFactory = BackendFactory {
    enumerate_devices: || Err(Error::device("charrnn was built without its Cargo feature")),
    may_have_device: || false,
    is_expected: || false,
};

impl BackendKind {
    pub(crate) fn get_factory(self) -> &'static BackendFactory {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => &super::cuda::FACTORY,
            #[cfg(feature = "wgpu")]
            Self::Wgpu => &super::wgpu::FACTORY,
            Self::Cpu => &super::cpu::FACTORY,
            #[allow(unreachable_patterns, reason = "reached only when a feature is off")]
            _ => &DISABLED_FACTORY,
        }
    }

    /// Returns the backend's devices in order of preference, or why it has none.
    pub(crate) fn enumerate_devices(self) -> Result<Vec<DeviceHandle>> {
        (self.get_factory().enumerate_devices)()
    }
}
