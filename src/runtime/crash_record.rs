//! Records the kernels that have crashed a device, so that later runs use other ones.

use crate::backend::{Backend, Cache, DeviceProperties, MemoryInfo, ProgramId, Variant};
use crate::error::{Error, Result};
use crate::model::Shape;
use crate::ops::{Generate, MemoryPlan, Op, Program, RnnDims, View};

/// The cache entry whose presence says that a kernel crashed a device.
pub struct CrashRecord(Cache);

impl CrashRecord {
    /// Kernels are specialised by cell and width, so the record applies to those of `shape` only.
    pub fn new(device: &DeviceProperties, kernel_name: &str, shape: Shape) -> Self {
        let key = format!("{kernel_name} {} {}", shape.cell, shape.hidden);
        Self(Cache::for_device("crashed", device, &key))
    }

    pub fn exists(&self) -> bool {
        self.0.read::<()>().is_some()
    }

    pub fn write(&self) {
        self.0.write(&());
    }
}

/// Frees the device's buffers, and returns whether that failed because the device is lost.
pub fn is_device_lost(backend: &mut dyn Backend) -> bool {
    backend.allocate(&MemoryPlan::default()).is_err()
}

/// A backend that writes `record` if the device fails while the job runs.
pub struct CrashRecorder {
    pub backend: Box<dyn Backend>,
    pub record: CrashRecord,
}

impl CrashRecorder {
    fn record_device_error(&self, result: Result<()>) -> Result<()> {
        if let Err(Error::Device(_)) = result {
            self.record.write();
        }
        result
    }
}

impl Backend for CrashRecorder {
    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        let result = self.backend.write(view, bytes);
        self.record_device_error(result)
    }

    fn run(&mut self, program: ProgramId) -> Result<()> {
        let result = self.backend.run(program);
        self.record_device_error(result)
    }

    fn read(&mut self, view: View, bytes: &mut [u8]) -> Result<()> {
        let result = self.backend.read(view, bytes);
        self.record_device_error(result)
    }

    fn get_properties(&self) -> &DeviceProperties {
        self.backend.get_properties()
    }

    fn get_memory_info(&self) -> Result<MemoryInfo> {
        self.backend.get_memory_info()
    }

    fn shares_host_memory(&self) -> bool {
        self.backend.shares_host_memory()
    }

    fn list_variants(&self, dims: RnnDims) -> Vec<Variant> {
        self.backend.list_variants(dims)
    }

    fn uses_int8_matmul(&self, variant: Variant) -> bool {
        self.backend.uses_int8_matmul(variant)
    }

    fn supports_fused_generate(&self, generate: &Generate) -> bool {
        self.backend.supports_fused_generate(generate)
    }

    fn get_scratch_bytes(&self, ops: &[Op], variant: Option<Variant>) -> usize {
        self.backend.get_scratch_bytes(ops, variant)
    }

    fn allocate(&mut self, plan: &MemoryPlan) -> Result<usize> {
        self.backend.allocate(plan)
    }

    fn prepare(&mut self, program: &Program, variant: Option<Variant>) -> Result<()> {
        self.backend.prepare(program, variant)
    }

    fn get_dispatch_count(&self) -> Option<u64> {
        self.backend.get_dispatch_count()
    }
}
