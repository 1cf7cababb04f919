//! The options that select a job's device and number format.

use super::kind::BackendKind;
use super::thread_count::get_default_thread_count;
use crate::error::{Error, Result, require_within};
use crate::message::{OptionName, message};

/// More threads than any machine has cores. A larger value would exhaust the system.
const MAX_THREADS: usize = 1024;

/// Which backend to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendChoice {
    /// The device that should finish first, by cached timings. A job that is too short to amortise a
    /// GPU's start-up runs on the CPU.
    #[default]
    Auto,
    /// This backend, or an error.
    Only(BackendKind),
}

/// The number format of matrix multiplications.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// 16 or 8 bits where the device supports them. State and master weights stay f32.
    #[default]
    Auto,
    /// f32 throughout.
    F32,
}

/// Where and how a job computes.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// The backend.
    pub backend: BackendChoice,
    /// The device's index within its backend, as [`devices`](crate::devices) lists it.
    pub device: Option<usize>,
    /// The number format.
    pub precision: Precision,
    /// The maximum bytes of device memory to allocate, even if more are free.
    pub max_memory: Option<u64>,
    /// The number of CPU threads. The default is one for each core that adds speed.
    pub threads: Option<usize>,
}

impl DeviceOptions {
    pub(crate) fn build_thread_pool(&self) -> Result<rayon::ThreadPool> {
        let threads = self.threads.unwrap_or_else(get_default_thread_count);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        pool.map_err(|error| Error::device(format!("cannot start {threads} threads: {error}")))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        require_within("threads", self.threads.unwrap_or(1), 1..=MAX_THREADS)?;
        if self.max_memory == Some(0) {
            return Err(Error::usage(message![
                OptionName("max_memory"),
                " must be more than zero"
            ]));
        }
        Ok(())
    }
}
