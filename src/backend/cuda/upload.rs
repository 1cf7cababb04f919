//! Uploads through a ring of pinned memory, so that the host prepares the next steps while the
//! device computes.

use super::arguments::Address;
use super::driver::{Event, Stream};
use super::driver_api::get_api;
use super::dynamic_api::handle;
use crate::error::Result;

/// This also bounds how many steps the host can run ahead, and so how soon Ctrl-C takes effect.
const RING_SLOTS: usize = 3;
const SLOT_BYTES: usize = 1 << 20;

handle!(Pinned, *mut std::ffi::c_void, free_pinned);

pub struct Uploader {
    /// `[RING_SLOTS][SLOT_BYTES]`
    ring: Pinned,
    /// Each event marks the end of the last copy from its slot.
    copied: Vec<Event>,
    next: usize,
}

impl Uploader {
    pub fn new() -> Result<Self> {
        let mut ring = std::ptr::null_mut();
        // SAFETY: the memory is uninitialized, and `upload` copies only what it has just written.
        unsafe { (get_api().allocate_pinned)(&mut ring, RING_SLOTS * SLOT_BYTES, 0) }.check()?;
        Ok(Self {
            ring: Pinned(ring),
            copied: (0..RING_SLOTS)
                .map(|_| Event::new())
                .collect::<Result<_>>()?,
            next: 0,
        })
    }

    /// # Safety
    /// `address` must point to `bytes.len()` bytes of device memory.
    pub unsafe fn upload(&mut self, address: Address, bytes: &[u8], stream: &Stream) -> Result<()> {
        for (index, chunk) in bytes.chunks(SLOT_BYTES).enumerate() {
            self.copied[self.next].synchronize()?;
            // SAFETY: the slot lies in the ring and can hold a chunk, and the last copy from it has
            // completed.
            let staged = unsafe {
                let slot = self.ring.0.cast::<u8>().add(self.next * SLOT_BYTES);
                slot.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                slot
            };
            let target = address.add_bytes(index * SLOT_BYTES);
            // SAFETY: the caller guarantees the target's size, and the slot is not rewritten until
            // the event below has completed.
            unsafe { (get_api().upload)(target.0, staged.cast(), chunk.len(), stream.0) }
                .check()?;
            stream.record(&self.copied[self.next])?;
            self.next = (self.next + 1) % RING_SLOTS;
        }
        Ok(())
    }
}
