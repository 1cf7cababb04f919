//! How much memory a job may allocate, and the search for the largest batch that fits in it.

use bytesize::ByteSize;

use super::job_plan::JobPlan;
use crate::backend::{Backend, DeviceOptions, MemoryInfo, get_host_memory};
use crate::error::{Error, Result};
use crate::message::{Message, OptionName, message};
use crate::model::Shape;

/// The free memory divided by this stays unallocated, since other processes grow.
const RESERVE_DIVISOR: usize = 20;

fn to_byte_size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

/// Rejects a model whose weights, which every job keeps on the host, do not fit there.
pub fn require_host_memory(shape: Shape) -> Result<()> {
    let required = to_byte_size(shape.parameters() * size_of::<f32>());
    let free = to_byte_size(get_host_memory().free);
    if required < free {
        return Ok(());
    }
    Err(Error::out_of_memory(message![
        format!("the weights alone need {required} of RAM, but only {free} is free; lower "),
        OptionName("hidden"),
        " or ",
        OptionName("layers"),
    ]))
}

/// Returns the device's memory. An integrated GPU's driver reports a budget that may exceed the
/// host's free memory, so the smaller of the two applies.
pub fn query_device_memory(backend: &dyn Backend) -> Result<MemoryInfo> {
    let device = backend.get_memory_info()?;
    if !backend.shares_host_memory() || backend.get_properties().is_host {
        return Ok(device);
    }
    let host = get_host_memory();
    if device.free <= host.free {
        return Ok(device);
    }
    Ok(MemoryInfo {
        total: device.total,
        ..host
    })
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryBudget {
    /// The device's free memory, or `max_memory` if that is less.
    pub free_bytes: usize,
    /// The bytes that a plan may allocate: `free_bytes` less the reserve.
    usable_bytes: usize,
    is_limited_by_option: bool,
}

impl MemoryBudget {
    pub fn query(backend: &dyn Backend, options: &DeviceOptions) -> Result<Self> {
        let free_bytes = query_device_memory(backend)?.free;
        let reserve_bytes = free_bytes / RESERVE_DIVISOR + backend.get_properties().reserve_bytes;
        let max_bytes = options
            .max_memory
            .map_or(usize::MAX, |bytes| bytes as usize);
        Ok(Self {
            free_bytes: free_bytes.min(max_bytes),
            usable_bytes: free_bytes.saturating_sub(reserve_bytes).min(max_bytes),
            is_limited_by_option: max_bytes < free_bytes,
        })
    }

    pub(super) fn limit_to(self, max_bytes: usize) -> Self {
        if self.usable_bytes <= max_bytes {
            return self;
        }
        Self {
            free_bytes: max_bytes,
            usable_bytes: max_bytes,
            is_limited_by_option: false,
        }
    }

    pub fn fits(self, backend: &dyn Backend, plan: &JobPlan) -> bool {
        plan.bytes() <= self.usable_bytes && plan.is_within_limits(backend)
    }

    /// Returns the largest batch size in `1..=requested_batch_size` whose plan fits this budget.
    ///
    /// # Errors
    /// `Error::OutOfMemory`, ending in `out_of_memory_hint`, if batch size 1 does not fit.
    pub fn find_max_batch_size(
        self,
        backend: &dyn Backend,
        requested_batch_size: usize,
        out_of_memory_hint: impl Into<Message>,
        build_plan: impl Fn(usize) -> JobPlan,
    ) -> Result<usize> {
        let fits = |batch_size| self.fits(backend, &build_plan(batch_size));
        if fits(requested_batch_size) {
            return Ok(requested_batch_size);
        }
        if !fits(1) {
            return Err(Error::out_of_memory(message![
                "not enough memory: batch size 1 ",
                self.describe_shortfall(backend, &build_plan(1)),
                "; ",
                out_of_memory_hint,
            ]));
        }
        // Invariant: `low` fits and `high` does not.
        let (mut low, mut high) = (1, requested_batch_size);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if fits(middle) {
                low = middle;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }

    /// Returns why `plan` does not fit, as a predicate that begins with "needs".
    pub(super) fn describe_shortfall(self, backend: &dyn Backend, plan: &JobPlan) -> Message {
        let required = to_byte_size(plan.bytes());
        let free = to_byte_size(self.free_bytes);
        if plan.bytes() <= self.usable_bytes {
            let limit = to_byte_size(backend.get_properties().max_binding_bytes);
            format!("needs a buffer over the device's limit of {limit}").into()
        } else if self.is_limited_by_option {
            message![
                format!("needs {required} but "),
                OptionName("max_memory"),
                format!(" allows {free}"),
            ]
        } else {
            format!("needs {required} and a reserve, but only {free} is free").into()
        }
    }
}
