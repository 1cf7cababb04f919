//! Submits work to the device, in as few submissions as the watchdog timeout allows.

use std::collections::VecDeque;
use std::ops::Range;

use super::checksum::{CHECKSUM_BYTES, SubmissionChecksum};
use super::dispatch::MAX_SUBMISSION_MACS;
use super::errors::{ErrorMonitor, wrap_error};
use super::pipelines::PreparedDispatch;
use crate::error::Result;

/// This many unfinished submissions keep the device busy while the host encodes the next.
const MAX_IN_FLIGHT: usize = 2;
/// Reads and large writes pass through staging memory in blocks of this size.
const STAGING_BYTES: usize = 4 << 20;
const EXPECT_WGPU_CORE: &str = "native builds of wgpu use wgpu-core";

/// Consecutive chunks of one dispatch.
struct ChunkRange<'a> {
    dispatch: &'a PreparedDispatch,
    chunks: Range<usize>,
}

/// Splits `program` between chunks, each time a submission reaches [`MAX_SUBMISSION_MACS`].
fn split_into_submissions(program: &[PreparedDispatch]) -> Vec<Vec<ChunkRange<'_>>> {
    let mut submissions = Vec::new();
    let mut submission = Vec::new();
    let mut macs = 0;
    for dispatch in program {
        let mut first_chunk = 0;
        while first_chunk < dispatch.chunk_count {
            let max_chunks = (MAX_SUBMISSION_MACS - macs).div_ceil(dispatch.macs_per_chunk.max(1));
            let chunks = first_chunk..dispatch.chunk_count.min(first_chunk + max_chunks);
            first_chunk = chunks.end;
            macs += chunks.len() * dispatch.macs_per_chunk;
            submission.push(ChunkRange { dispatch, chunks });
            if macs >= MAX_SUBMISSION_MACS {
                submissions.push(std::mem::take(&mut submission));
                macs = 0;
            }
        }
    }
    if !submission.is_empty() {
        submissions.push(submission);
    }
    submissions
}

pub struct Queue {
    device: wgpu::Device,
    queue: wgpu::Queue,
    error_monitor: ErrorMonitor,
    checksum: SubmissionChecksum,
    /// Receives the checksum, followed by one block of a read.
    staging_buffer: wgpu::Buffer,
    /// The indices of the submissions that may be unfinished, oldest first.
    in_flight: VecDeque<Option<u64>>,
    /// Whether writes are queued for the next submission.
    has_pending_writes: bool,
    dispatch_count: u64,
}

impl Queue {
    pub fn new(device: &wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let error_monitor = ErrorMonitor::attach(device);
        let checksum = SubmissionChecksum::new(device, &queue);
        let staging_buffer = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: (CHECKSUM_BYTES + STAGING_BYTES) as u64,
            usage: wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        error_monitor.check()?;
        Ok(Self {
            device: device.clone(),
            queue,
            error_monitor,
            checksum,
            staging_buffer,
            in_flight: VecDeque::new(),
            has_pending_writes: false,
            dispatch_count: 0,
        })
    }

    /// Fails if the device is lost, or has reported an error since the last check.
    pub fn check_errors(&self) -> Result<()> {
        self.error_monitor.check()
    }

    /// Returns the number of dispatches submitted, including the checksum's.
    pub fn dispatch_count(&self) -> u64 {
        self.dispatch_count
    }

    /// Queues a write, which takes effect before the next submission.
    pub fn write(&mut self, buffer: &wgpu::Buffer, mut offset: usize, bytes: &[u8]) -> Result<()> {
        for block in bytes.chunks(STAGING_BYTES) {
            self.queue.write_buffer(buffer, offset as u64, block);
            self.has_pending_writes = true;
            offset += block.len();
            // wgpu keeps a staging copy of each block until a submission has consumed it.
            if block.len() == STAGING_BYTES {
                self.submit_chunks(Vec::new())?;
            }
        }
        self.check_errors()
    }

    /// Submits `program`. It blocks only while more than [`MAX_IN_FLIGHT`] submissions are pending.
    pub fn run(&mut self, program: &[PreparedDispatch]) -> Result<()> {
        for submission in split_into_submissions(program) {
            self.submit_chunks(submission)?;
        }
        Ok(())
    }

    /// Waits for all submissions and writes.
    pub fn synchronize(&mut self) -> Result<()> {
        self.clear_buffers(&[])
    }

    /// Zeroes `buffers`, and waits for that and for all earlier submissions and writes.
    pub fn clear_buffers(&mut self, buffers: &[wgpu::Buffer]) -> Result<()> {
        let mut encoder = self.encode_chunks(Vec::new())?;
        for buffer in buffers {
            encoder.clear_buffer(buffer, 0, None);
        }
        self.submit(encoder);
        self.wait_until_in_flight(0)
    }

    pub fn read(&mut self, buffer: &wgpu::Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        for (index, block) in bytes.chunks_mut(STAGING_BYTES).enumerate() {
            self.read_block(buffer, offset + index * STAGING_BYTES, block)?;
        }
        Ok(())
    }

    fn read_block(&mut self, buffer: &wgpu::Buffer, offset: usize, block: &mut [u8]) -> Result<()> {
        let checksum_bytes = CHECKSUM_BYTES as u64;
        let block_bytes = block.len() as u64;
        let mut encoder = self.encode_chunks(Vec::new())?;
        let staging = &self.staging_buffer;
        encoder.copy_buffer_to_buffer(buffer, offset as u64, staging, checksum_bytes, block_bytes);
        encoder.copy_buffer_to_buffer(&self.checksum.buffer, 0, staging, 0, checksum_bytes);
        self.submit(encoder);
        // If the mapping fails, so does `get_mapped_range`.
        let range = ..checksum_bytes + block_bytes;
        self.staging_buffer
            .map_async(wgpu::MapMode::Read, range, |_| ());
        self.wait_until_in_flight(0)?;

        let mapped = self.staging_buffer.get_mapped_range(range);
        let mapped = mapped.map_err(wrap_error)?;
        let (device_checksum, values) = mapped.split_at(CHECKSUM_BYTES);
        if self.checksum.matches(device_checksum) {
            block.copy_from_slice(values);
        } else {
            self.error_monitor
                .mark_lost("a submission was not executed".into());
        }
        drop(mapped);
        self.staging_buffer.unmap();
        self.check_errors()
    }

    fn submit_chunks(&mut self, ranges: Vec<ChunkRange>) -> Result<()> {
        let encoder = self.encode_chunks(ranges)?;
        self.submit(encoder);
        self.wait_until_in_flight(MAX_IN_FLIGHT)
    }

    /// The returned encoder is counted in the checksum, so it must be submitted.
    fn encode_chunks(&mut self, ranges: Vec<ChunkRange>) -> Result<wgpu::CommandEncoder> {
        self.check_errors()?;
        if std::mem::take(&mut self.has_pending_writes) {
            self.checksum.write_next_increment(&self.queue);
        }
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for range in ranges {
            self.dispatch_count += range.chunks.len() as u64;
            range.dispatch.encode(&mut pass, range.chunks);
        }
        self.dispatch_count += 1;
        self.checksum.end_pass(pass);
        Ok(encoder)
    }

    /// Submits through wgpu-core, whose submission indices [`Self::wait_until_in_flight`] needs.
    fn submit(&mut self, encoder: wgpu::CommandEncoder) {
        let commands = encoder.finish();
        let queue = self.queue.as_core().expect(EXPECT_WGPU_CORE);
        let submission_index = queue.submit(&[commands.as_core().expect(EXPECT_WGPU_CORE)]);
        self.in_flight.push_back(submission_index);
    }

    /// Waits until at most `max_in_flight` submissions are unfinished.
    fn wait_until_in_flight(&mut self, max_in_flight: usize) -> Result<()> {
        // If the device is lost during the wait, wgpu's `poll` panics and wgpu-core's returns.
        let device = self.device.as_core().expect(EXPECT_WGPU_CORE);
        let excess_count = self.in_flight.len().saturating_sub(max_in_flight);
        for submission_index in self.in_flight.drain(..excess_count) {
            let poll_result = device.poll(wgpu::wgt::PollType::Wait {
                submission_index,
                timeout: None,
            });
            // The monitor's error is more specific than the failed wait that it causes.
            self.error_monitor.check()?;
            poll_result.map_err(wrap_error)?;
        }
        self.check_errors()
    }
}
