//! Detects submissions that were not executed. When Metal aborts one, wgpu reports no error, and a
//! job would continue with stale buffers.
//!
//! Each submission ends by adding an increment to a sum on the device. The host computes the same
//! sum, and every read compares the two. Writes reach the device separately from dispatches, so a
//! new increment is written with them, and their loss changes the sum too.

use super::dispatch::{Dispatch, Grid};
use super::pipelines::{PipelineCache, PreparedDispatch, create_storage_buffer};
use crate::ops::{Dtype, View};

/// The sum, followed by the increment.
const CHECKSUM_VIEW: View = View {
    buffer: 0,
    offset: 0,
    len: 2,
    dtype: Dtype::U32,
};
pub const CHECKSUM_BYTES: usize = size_of::<u32>();

pub fn create_dispatch() -> Dispatch {
    Dispatch::new("submission_checksum", 1, Grid::linear(1))
        .write_scalars("checksum", CHECKSUM_VIEW)
}

pub struct SubmissionChecksum {
    /// Its first [`CHECKSUM_BYTES`] are the device's sum.
    pub buffer: wgpu::Buffer,
    dispatch: PreparedDispatch,
    increment: u32,
    expected_sum: u32,
}

impl SubmissionChecksum {
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        let buffer = create_storage_buffer(device, CHECKSUM_VIEW.bytes());
        let buffers = std::slice::from_ref(&buffer);
        let dispatch =
            PipelineCache::default().prepare_dispatch(device, buffers, &create_dispatch());
        let mut checksum = Self {
            buffer,
            dispatch,
            increment: 0,
            expected_sum: 0,
        };
        checksum.write_next_increment(queue);
        checksum
    }

    /// Must be called for each submission that has other writes.
    pub fn write_next_increment(&mut self, queue: &wgpu::Queue) {
        self.increment = self.increment.wrapping_add(1);
        let bytes = self.increment.to_le_bytes();
        queue.write_buffer(&self.buffer, CHECKSUM_BYTES as u64, &bytes);
    }

    /// Ends `pass` with the checksum's dispatch. The pass must then be submitted.
    pub fn end_pass(&mut self, mut pass: wgpu::ComputePass) {
        self.dispatch.encode(&mut pass, 0..1);
        self.expected_sum = self.expected_sum.wrapping_add(self.increment);
    }

    pub fn matches(&self, device_sum: &[u8]) -> bool {
        device_sum == self.expected_sum.to_le_bytes()
    }
}
