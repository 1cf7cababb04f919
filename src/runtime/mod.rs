//! Starts a job on a device, and moves data to and from it.
//!
//! `launch` drives the start: `device_selection` picks a device, `memory_budget` bounds the job's
//! size, and `kernel_selection` picks the kernels. Every timing is made by `autotune`.

mod autotune;
pub mod batch;
mod crash_record;
pub mod device_filter;
pub mod device_list;
mod device_selection;
mod job;
mod job_plan;
mod kernel_selection;
mod launch;
mod memory_budget;
pub mod sampler_programs;
pub mod startup_progress;
mod transfer;

pub use job::{DeviceJob, JobSpec, WorkloadKind};
pub use job_plan::{JobPlan, KernelSelection, Planned};
pub use kernel_selection::{CheckFailure, FailedKernel};
pub use launch::{SelectedDevice, launch_job, measure_throughput, preview_launch};
pub use memory_budget::{MemoryBudget, require_host_memory};
