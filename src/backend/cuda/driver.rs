//! Owned streams, events, graphs and allocations. Their context must be current.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::arguments::Address;
use super::driver_api::get_api;
use super::dynamic_api::handle;
use crate::error::Result;

handle!(Stream, sys::CUstream, destroy_stream);

impl Stream {
    pub fn new() -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut raw = null_mut();
        // SAFETY: the call only writes `raw`.
        unsafe { (get_api().create_stream)(&mut raw, flags) }.check()?;
        Ok(Self(raw))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { (get_api().synchronize_stream)(self.0) }.check()
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { (get_api().record_event)(event.0, self.0) }.check()
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { (get_api().wait_for_event)(self.0, event.0, 0) }.check()
    }

    /// # Safety
    /// `address` must point to `bytes.len()` bytes of device memory.
    pub unsafe fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: by this function's contract. The copy completes below, within the borrow.
        unsafe { (get_api().download)(bytes.as_mut_ptr().cast(), address.0, bytes.len(), self.0) }
            .check()?;
        self.synchronize()
    }

    /// Records, instead of running, what `enqueue` submits to this stream and to streams that wait
    /// for it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let api = get_api();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive.
        unsafe { (api.begin_capture)(self.0, mode) }.check()?;
        let enqueued = enqueue();
        let mut raw_template = null_mut();
        // SAFETY: the stream is alive and capturing. The capture must end even after a failure.
        let ended = unsafe { (api.end_capture)(self.0, &mut raw_template) }.check();
        let template = ended.map(|()| GraphTemplate(raw_template));
        enqueued?;
        let template = template?;

        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        let mut raw = null_mut();
        // SAFETY: the template is alive, and the result does not depend on it.
        unsafe { (api.instantiate_graph)(&mut raw, template.0, flags.0.into()) }.check()?;
        let graph = Graph(raw);
        // Uploading now allocates the graph's own memory before the first step.
        // SAFETY: both handles are alive.
        unsafe { (api.upload_graph)(graph.0, self.0) }.check()?;
        Ok(graph)
    }
}

handle!(Event, sys::CUevent, destroy_event);

impl Event {
    pub fn new() -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut raw = null_mut();
        // SAFETY: the call only writes `raw`.
        unsafe { (get_api().create_event)(&mut raw, flags) }.check()?;
        Ok(Self(raw))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { (get_api().synchronize_event)(self.0) }.check()
    }
}

handle!(GraphTemplate, sys::CUgraph, destroy_graph_template);
handle!(Graph, sys::CUgraphExec, destroy_graph);

impl Graph {
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the backend drops its graphs before the buffers and modules that they refer to.
        unsafe { (get_api().launch_graph)(self.0, stream.0) }.check()
    }
}

handle!(DeviceMemory, sys::CUdeviceptr, free);

pub struct Allocation {
    memory: DeviceMemory,
    bytes: usize,
}

impl Allocation {
    pub fn zeroed(bytes: usize, stream: &Stream) -> Result<Self> {
        let mut raw = 0;
        // The driver rejects an empty allocation.
        // SAFETY: the call only writes `raw`.
        unsafe { (get_api().allocate)(&mut raw, bytes.max(1)) }.check()?;
        let memory = DeviceMemory(raw);
        // SAFETY: `bytes` bytes have just been allocated at that address.
        unsafe { (get_api().fill)(memory.0, 0, bytes, stream.0) }.check()?;
        Ok(Self { memory, bytes })
    }

    pub fn address(&self) -> Address {
        Address(self.memory.0)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
