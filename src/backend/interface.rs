//! The trait that every backend implements. No backend's own type appears above it.

use crate::error::Result;
use crate::ops::{Generate, LayoutRules, MemoryPlan, Op, Program, RnnDims, View};

/// A matmul of at least this many multiply-accumulates may use a vendor's library. Below it, the
/// gain is less than the cost of loading the library.
#[cfg(feature = "cuda")]
pub const MIN_LIBRARY_MATMUL_MACS: usize = 1 << 30;

/// The CPU variant that multiplies through Accelerate or another CBLAS.
pub const CBLAS_VARIANT: Variant = "library";

/// The batch sizes above which a device uses more memory and gains no speed.
#[derive(Clone, Copy, Debug)]
pub struct MaxBatchSizes {
    pub training: usize,
    pub evaluation: usize,
    pub sampling: usize,
}

/// The properties of an open device.
#[derive(Clone, Debug)]
pub struct DeviceProperties {
    pub index: usize,
    pub name: String,
    /// A cache key that changes whenever the driver, the compiler or the kernels do.
    pub fingerprint: String,
    pub layout_rules: LayoutRules,
    pub max_buffer_bytes: usize,
    /// The largest view that one operation can bind.
    pub max_binding_bytes: usize,
    pub max_batch_sizes: MaxBatchSizes,
    /// Whether it is the CPU.
    pub is_host: bool,
    /// The memory to leave free for the driver's code and rounding, or for the program itself.
    pub reserve_bytes: usize,
    /// The maximum tokens per sequence of one fused sampling run. A GPU loads its weights in each
    /// run, so its runs are long; shorter runs show text sooner.
    pub max_fused_steps: usize,
    /// A rough training speed, in parameters times tokens per second, for use without a timing.
    pub estimated_throughput: f64,
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct MemoryInfo {
    pub free: usize,
    pub total: usize,
    /// The source of the values, as `charrnn devices` prints it.
    pub source: &'static str,
}

impl MemoryInfo {
    pub const UNKNOWN: Self = Self {
        free: 0,
        total: 0,
        source: "unknown",
    };
}

/// The name of one implementation of the recurrent operations or, on the CPU, of one kernel set.
pub type Variant = &'static str;

/// A program's index among those prepared since the last allocation.
#[derive(Clone, Copy, Debug)]
pub struct ProgramId(pub usize);

pub trait Backend: Send {
    fn get_properties(&self) -> &DeviceProperties;

    /// Returns the memory that is free now.
    fn get_memory_info(&self) -> Result<MemoryInfo>;

    /// Returns whether the device allocates from the host's memory.
    fn shares_host_memory(&self) -> bool {
        self.get_properties().is_host
    }

    /// Returns the variants that can run a layer of `dims`, the likely fastest first. Never empty.
    fn list_variants(&self, dims: RnnDims) -> Vec<Variant>;

    /// Returns whether the variant multiplies in 8 bits, whatever type its inputs are stored in.
    fn uses_int8_matmul(&self, _: Variant) -> bool {
        false
    }

    /// Returns whether the backend can run `generate` as one [`Op::Generate`].
    fn supports_fused_generate(&self, generate: &Generate) -> bool;

    /// Returns the scratch memory that a program of `ops` needs in addition to their views.
    fn get_scratch_bytes(&self, ops: &[Op], variant: Option<Variant>) -> usize;

    /// Frees all buffers and programs, then allocates the plan's buffers, zeroed, and returns their
    /// bytes. Once the device is lost, it fails even for an empty plan.
    fn allocate(&mut self, plan: &MemoryPlan) -> Result<usize>;

    /// Compiles `program`, which must have been validated against the last allocated plan. It uses
    /// `variant` wherever that applies or, with `None`, the default for each operation.
    fn prepare(&mut self, program: &Program, variant: Option<Variant>) -> Result<()>;

    /// Queues a write. Writes, runs and reads take effect in the order of the calls.
    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()>;

    /// Queues a run of a prepared program.
    fn run(&mut self, program: ProgramId) -> Result<()>;

    /// Waits for the queued work, and reads `view`.
    fn read(&mut self, view: View, bytes: &mut [u8]) -> Result<()>;

    /// Returns the number of dispatches so far, on a backend that counts them.
    fn get_dispatch_count(&self) -> Option<u64> {
        None
    }
}
