//! The list of backends.

use std::fmt;

/// A backend: one way of computing on a class of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BackendKind {
    /// NVIDIA cards, through CUDA.
    Cuda,
    /// Any GPU, through Vulkan, Metal or DX12.
    Wgpu,
    /// The CPU.
    Cpu,
}

impl BackendKind {
    /// Every backend, in order of preference.
    pub const ALL: &[Self] = &[Self::Cuda, Self::Wgpu, Self::Cpu];

    /// Returns the backend's name in options and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
            Self::Cpu => "cpu",
        }
    }

    /// Returns about how long opening a device and compiling one job's kernels takes, when the
    /// driver has none of them cached.
    pub(crate) const fn get_cold_start_seconds(self) -> f64 {
        match self {
            Self::Cuda => 2.5,
            Self::Wgpu => 2.0,
            Self::Cpu => 0.0,
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
