//! An open `wgpu::Device` and every object that is lost with it.

use super::dispatch::Dispatch;
use super::errors::wrap_error;
use super::pipelines::{PipelineCache, PreparedDispatch, create_storage_buffer};
use super::queue::Queue;
use crate::error::Result;
use crate::ops::MemoryPlan;

pub struct DeviceContext {
    pub device: wgpu::Device,
    pub queue: Queue,
    pipeline_cache: PipelineCache,
    /// The plan's buffers, followed by the scratch buffer.
    pub buffers: Vec<wgpu::Buffer>,
    pub programs: Vec<Vec<PreparedDispatch>>,
}

impl DeviceContext {
    pub fn open(adapter: &wgpu::Adapter, required_features: wgpu::Features) -> Result<Self> {
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (device, queue) = pollster::block_on(request).map_err(wrap_error)?;
        Ok(Self {
            queue: Queue::new(&device, queue)?,
            device,
            pipeline_cache: PipelineCache::default(),
            buffers: Vec::new(),
            programs: Vec::new(),
        })
    }

    /// Drops all programs and buffers, and waits until the device has released their memory.
    pub fn release_buffers(&mut self) -> Result<()> {
        self.programs.clear();
        for buffer in self.buffers.drain(..) {
            buffer.destroy();
        }
        self.queue.synchronize()
    }

    /// Creates the buffers of `plan`, and returns their total size.
    pub fn create_buffers(&mut self, plan: &MemoryPlan) -> Result<usize> {
        let sizes = plan.buffers.iter().map(|buffer| buffer.bytes);
        let create_buffer = |bytes| create_storage_buffer(&self.device, bytes);
        self.buffers = sizes
            .chain([plan.scratch_bytes])
            .map(create_buffer)
            .collect();
        // A driver may commit memory on first use. That must fail here, where the job can shrink.
        self.queue.clear_buffers(&self.buffers)?;
        Ok(self.buffers.iter().map(wgpu::Buffer::size).sum::<u64>() as usize)
    }

    /// Compiles and binds `dispatches`, as the next program.
    pub fn add_program(&mut self, dispatches: &[Dispatch]) -> Result<()> {
        let cache = &mut self.pipeline_cache;
        let prepare = |dispatch| cache.prepare_dispatch(&self.device, &self.buffers, dispatch);
        let program = dispatches.iter().map(prepare).collect();
        self.queue.check_errors()?;
        self.programs.push(program);
        Ok(())
    }
}
