//! Tests of `src/backend`.

#[cfg(target_os = "linux")]
mod cuda_cards;
#[cfg(target_os = "linux")]
mod cuda_conformance;
#[cfg(target_os = "linux")]
mod cuda_faults;
mod cuda_ptx;
#[cfg(target_os = "linux")]
mod cuda_report;
#[cfg(target_os = "linux")]
pub mod cuda_simulator;
#[cfg(target_os = "linux")]
mod cuda_startup_check;
mod wgpu;
mod wgpu_adapters;
#[cfg(target_os = "linux")]
mod wgpu_proxy;
mod wgsl_translation;
