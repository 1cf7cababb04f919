//! The implementation of [`Backend`] for one adapter.

use super::context::DeviceContext;
use super::errors::wrap_error;
use super::limits::Limits;
use super::lower::Lowering;
use super::memory_info::query_memory_info;
use super::{generate, shaders, step, variants};
use crate::backend::{
    Backend, DeviceOptions, DeviceProperties, MaxBatchSizes, MemoryInfo, Precision, ProgramId,
    Variant,
};
use crate::error::{Error, Result};
use crate::ops::{Dtype, Generate, LayoutRules, MemoryPlan, Op, Program, RnnDims, View};

/// The shaders process 4 x 4 blocks, four at a time.
const WIDTH_MULTIPLE: usize = 16;
/// Memory left free for pipelines, command buffers and the rounding of allocations.
const RESERVE_BYTES: usize = 128 << 20;
/// The training throughput of a small GPU, in parameters times characters per second.
const HARDWARE_THROUGHPUT: f64 = 3e11;
/// The training throughput of a software driver, in parameters times characters per second.
const SOFTWARE_THROUGHPUT: f64 = 1e8;

pub struct WgpuBackend {
    properties: DeviceProperties,
    limits: Limits,
    adapter: wgpu::Adapter,
    required_features: wgpu::Features,
    /// `None` only if reopening the device failed.
    context: Option<DeviceContext>,
}

impl WgpuBackend {
    pub fn new(index: usize, adapter: wgpu::Adapter, options: &DeviceOptions) -> Result<Self> {
        let has_f16 = adapter.features().contains(wgpu::Features::SHADER_F16);
        let uses_f16 = has_f16 && options.precision == Precision::Auto;
        let limits = Limits::from_adapter(&adapter);
        let mut required_features = wgpu::Features::IMMEDIATES;
        required_features.set(wgpu::Features::SUBGROUP, limits.min_subgroup_size.is_some());
        required_features.set(wgpu::Features::SHADER_F16, uses_f16);
        Ok(Self {
            properties: build_properties(index, &adapter, get_layout_rules(uses_f16), limits),
            context: Some(DeviceContext::open(&adapter, required_features)?),
            limits,
            adapter,
            required_features,
        })
    }

    fn get_context(&mut self) -> Result<&mut DeviceContext> {
        self.context.as_mut().ok_or_else(create_closed_error)
    }

    fn get_lowering(&self, variant: Option<Variant>) -> Lowering {
        Lowering {
            limits: self.limits,
            variant,
        }
    }
}

fn create_closed_error() -> Error {
    wrap_error("the device was lost when it ran out of memory, and could not be reopened")
}

pub fn get_layout_rules(uses_f16: bool) -> LayoutRules {
    LayoutRules {
        compute_dtype: if uses_f16 { Dtype::F16 } else { Dtype::F32 },
        width_multiple: WIDTH_MULTIPLE,
        max_concurrent_ops: 1,
    }
}

fn build_properties(
    index: usize,
    adapter: &wgpu::Adapter,
    layout_rules: LayoutRules,
    limits: Limits,
) -> DeviceProperties {
    let info = adapter.get_info();
    let is_software = info.device_type == wgpu::DeviceType::Cpu;
    let compute_dtype = layout_rules.compute_dtype;
    DeviceProperties {
        index,
        name: format!("{} ({:?})", info.name, info.backend),
        fingerprint: format!("{info:?} {compute_dtype:?} {}", shaders::hash_sources()),
        layout_rules,
        max_buffer_bytes: adapter.limits().max_buffer_size as usize,
        max_binding_bytes: limits.max_binding_bytes,
        max_batch_sizes: MaxBatchSizes {
            training: step::MAX_BATCH_SIZE,
            evaluation: 512,
            sampling: 4096,
        },
        is_host: false,
        reserve_bytes: RESERVE_BYTES,
        max_fused_steps: 1024,
        estimated_throughput: if is_software {
            SOFTWARE_THROUGHPUT
        } else {
            HARDWARE_THROUGHPUT
        },
    }
}

impl Backend for WgpuBackend {
    fn get_properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn get_memory_info(&self) -> Result<MemoryInfo> {
        let context = self.context.as_ref().ok_or_else(create_closed_error)?;
        Ok(query_memory_info(&self.adapter, &context.device))
    }

    /// wgpu reports Metal adapters with unified memory as integrated.
    fn shares_host_memory(&self) -> bool {
        matches!(
            self.adapter.get_info().device_type,
            wgpu::DeviceType::IntegratedGpu | wgpu::DeviceType::Cpu
        )
    }

    fn list_variants(&self, dims: RnnDims) -> Vec<Variant> {
        let compute_dtype = self.properties.layout_rules.compute_dtype;
        let kernels = variants::list_kernels(dims, compute_dtype, self.limits);
        kernels.iter().map(|kernel| kernel.variant).collect()
    }

    fn supports_fused_generate(&self, op: &Generate) -> bool {
        generate::lower_generate(op, self.limits).is_some()
    }

    fn get_scratch_bytes(&self, ops: &[Op], variant: Option<Variant>) -> usize {
        self.get_lowering(variant).compute_scratch_bytes(ops)
    }

    fn allocate(&mut self, plan: &MemoryPlan) -> Result<usize> {
        // wgpu invalidates the device on most out-of-memory errors. A new one lets the job shrink.
        if let Err(error) = self.get_context()?.release_buffers() {
            if !matches!(error, Error::OutOfMemory(_)) {
                return Err(error);
            }
            // The old device must free its memory first.
            self.context = None;
            self.context = Some(DeviceContext::open(&self.adapter, self.required_features)?);
        }
        self.get_context()?.create_buffers(plan)
    }

    fn prepare(&mut self, program: &Program, variant: Option<Variant>) -> Result<()> {
        let dispatches = self
            .get_lowering(variant)
            .lower_and_validate(program.ops())?;
        self.get_context()?.add_program(&dispatches)
    }

    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), view.bytes());
        let DeviceContext { queue, buffers, .. } = self.get_context()?;
        queue.write(&buffers[view.buffer], view.byte_offset(), bytes)
    }

    fn run(&mut self, program: ProgramId) -> Result<()> {
        let context = self.get_context()?;
        context.queue.run(&context.programs[program.0])
    }

    fn read(&mut self, view: View, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), view.bytes());
        let DeviceContext { queue, buffers, .. } = self.get_context()?;
        queue.read(&buffers[view.buffer], view.byte_offset(), bytes)
    }

    fn get_dispatch_count(&self) -> Option<u64> {
        Some(self.context.as_ref()?.queue.dispatch_count())
    }
}
