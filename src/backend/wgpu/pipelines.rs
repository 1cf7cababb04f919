//! Creates the pipeline and the bind group of each dispatch. Pipelines are cached by shader.

use std::collections::HashMap;
use std::num::NonZero;
use std::ops::Range;

use super::binding::SCRATCH_BUFFER;
use super::dispatch::{Dispatch, Grid, ShaderKey};

/// A dispatch that has been compiled and bound.
pub struct PreparedDispatch {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    arguments: Vec<u32>,
    grid: Grid,
    pub chunk_count: usize,
    pub macs_per_chunk: usize,
}

impl PreparedDispatch {
    pub fn encode(&self, pass: &mut wgpu::ComputePass, chunks: Range<usize>) {
        let Grid { x, y, z } = self.grid;
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&self.arguments));
        for chunk in chunks {
            if chunk > 0 {
                pass.set_immediates(0, &(chunk as u32).to_le_bytes());
            }
            pass.dispatch_workgroups(x as u32, y as u32, z as u32);
        }
    }
}

struct CompiledShader {
    pipeline: wgpu::ComputePipeline,
    bind_group_layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub struct PipelineCache {
    shaders: HashMap<ShaderKey, CompiledShader>,
}

impl PipelineCache {
    /// `buffers` holds the plan's buffers, followed by the scratch buffer.
    pub fn prepare_dispatch(
        &mut self,
        device: &wgpu::Device,
        buffers: &[wgpu::Buffer],
        dispatch: &Dispatch,
    ) -> PreparedDispatch {
        let shader = self
            .shaders
            .entry(dispatch.build_shader_key())
            .or_insert_with_key(|key| compile_shader(device, key, dispatch));

        let mut entries = Vec::new();
        for (binding_index, binding) in dispatch.bindings.iter().enumerate() {
            let buffer_index = match binding.view.buffer {
                SCRATCH_BUFFER => buffers.len() - 1,
                index => index,
            };
            let byte_range = binding.byte_range();
            entries.push(wgpu::BindGroupEntry {
                binding: binding_index as u32,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer: &buffers[buffer_index],
                    offset: byte_range.start as u64,
                    size: NonZero::new(byte_range.len() as u64),
                }),
            });
        }
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &shader.bind_group_layout,
            entries: &entries,
        });
        PreparedDispatch {
            pipeline: shader.pipeline.clone(),
            bind_group,
            arguments: dispatch.encode_arguments(),
            grid: dispatch.grid,
            chunk_count: dispatch.chunk_count,
            macs_per_chunk: dispatch.macs_per_chunk,
        }
    }
}

pub fn create_storage_buffer(device: &wgpu::Device, bytes: usize) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: bytes as u64,
        usage: wgpu::BufferUsages::STORAGE
            | wgpu::BufferUsages::COPY_SRC
            | wgpu::BufferUsages::COPY_DST,
        mapped_at_creation: false,
    })
}

fn create_bind_group_layout(device: &wgpu::Device, dispatch: &Dispatch) -> wgpu::BindGroupLayout {
    let mut entries = Vec::new();
    for (binding_index, binding) in dispatch.bindings.iter().enumerate() {
        entries.push(wgpu::BindGroupLayoutEntry {
            binding: binding_index as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage {
                    read_only: !dispatch.is_writable(binding),
                },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        });
    }
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

fn compile_shader(device: &wgpu::Device, key: &ShaderKey, dispatch: &Dispatch) -> CompiledShader {
    let bind_group_layout = create_bind_group_layout(device, dispatch);
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(&bind_group_layout)],
        immediate_size: size_of_val(dispatch.encode_arguments().as_slice()) as u32,
    });
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: Some(key.name()),
        source: wgpu::ShaderSource::Wgsl(key.build_source().into()),
    };
    // Bounds checks and loop bounding would keep drivers from unrolling the matmul loops.
    // SAFETY: every loop in `shaders/` terminates, and no divisor is zero. Every index follows from
    // the shapes of a checked program, or from a token that has passed through `clamp_index`.
    let module = unsafe {
        device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
    };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(key.name()),
        layout: Some(&pipeline_layout),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    CompiledShader {
        pipeline,
        bind_group_layout,
    }
}
