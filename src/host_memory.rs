//! Checked host allocation for data that grows with the input. A shortage becomes an error with
//! sizes, instead of an allocator abort or an out-of-memory kill.

use bytesize::ByteSize;

use crate::backend::get_host_memory;
use crate::error::{Error, Result};

/// Reserved for small, unchecked allocations.
const HEADROOM_BYTES: usize = 32 << 20;
/// Smaller allocations are not checked: a check costs system calls, and they fit in the headroom.
const MIN_CHECKED_BYTES: usize = 2 << 20;

/// Fails unless `bytes` more can be allocated. `purpose` names the data in the error, as in "the
/// text".
pub fn require_available(bytes: usize, purpose: &str) -> Result<()> {
    require_growth(0, bytes, purpose)
}

/// Fails unless an allocation of `held_bytes` can grow to `total_bytes`.
fn require_growth(held_bytes: usize, total_bytes: usize, purpose: &str) -> Result<()> {
    if total_bytes < MIN_CHECKED_BYTES {
        return Ok(());
    }
    let extra_bytes = total_bytes
        .saturating_sub(held_bytes)
        .saturating_add(HEADROOM_BYTES);
    let free_bytes = get_host_memory().free;
    if extra_bytes > free_bytes {
        return Err(create_shortage_error(
            total_bytes,
            held_bytes + free_bytes,
            purpose,
        ));
    }
    if !can_allocate(extra_bytes) {
        return Err(create_shortage_error(
            total_bytes,
            held_bytes + find_max_allocation(extra_bytes),
            purpose,
        ));
    }
    Ok(())
}

/// Attempts the allocation, because free RAM does not reflect process limits such as `ulimit -v`.
fn can_allocate(bytes: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    let is_granted = probe.try_reserve_exact(bytes).is_ok();
    // The compiler may remove an unused allocation and report success.
    std::hint::black_box(&probe);
    is_granted
}

fn find_max_allocation(mut refused_bytes: usize) -> usize {
    let mut granted_bytes = 0;
    while refused_bytes - granted_bytes > MIN_CHECKED_BYTES {
        let middle = granted_bytes.midpoint(refused_bytes);
        if can_allocate(middle) {
            granted_bytes = middle;
        } else {
            refused_bytes = middle;
        }
    }
    granted_bytes
}

fn create_shortage_error(required_bytes: usize, available_bytes: usize, purpose: &str) -> Error {
    Error::out_of_memory(format!(
        "not enough memory for {purpose}: it needs {}, and this process can allocate {}",
        ByteSize(required_bytes as u64),
        ByteSize(available_bytes.saturating_sub(HEADROOM_BYTES) as u64)
    ))
}

/// A collection whose growth can be checked against the available memory.
pub trait TryReserve {
    const ITEM_BYTES: usize;

    fn get_len(&self) -> usize;
    fn get_capacity(&self) -> usize;
    fn try_grow_to(&mut self, capacity: usize) -> bool;

    /// Reserves capacity for `additional` items. If the collection must grow, it grows to at least
    /// `expected_len`.
    fn try_reserve_checked(
        &mut self,
        additional: usize,
        expected_len: usize,
        purpose: &str,
    ) -> Result<()> {
        let required_len = self.get_len() + additional;
        if required_len <= self.get_capacity() {
            return Ok(());
        }
        // Growing by at least an eighth keeps copying amortized linear, and wastes less than
        // doubling.
        let capacity = required_len
            .max(expected_len)
            .max(self.get_len() + self.get_len() / 8);
        let held_bytes = self.get_capacity() * Self::ITEM_BYTES;
        let total_bytes = capacity.saturating_mul(Self::ITEM_BYTES);
        require_growth(held_bytes, total_bytes, purpose)?;
        if self.try_grow_to(capacity) {
            Ok(())
        } else {
            Err(create_shortage_error(total_bytes, held_bytes, purpose))
        }
    }
}

impl<T> TryReserve for Vec<T> {
    const ITEM_BYTES: usize = size_of::<T>();

    fn get_len(&self) -> usize {
        self.len()
    }

    fn get_capacity(&self) -> usize {
        self.capacity()
    }

    fn try_grow_to(&mut self, capacity: usize) -> bool {
        self.try_reserve_exact(capacity - self.len()).is_ok()
    }
}

impl TryReserve for String {
    const ITEM_BYTES: usize = 1;

    fn get_len(&self) -> usize {
        self.len()
    }

    fn get_capacity(&self) -> usize {
        self.capacity()
    }

    fn try_grow_to(&mut self, capacity: usize) -> bool {
        self.try_reserve_exact(capacity - self.len()).is_ok()
    }
}
