//! Prefetches what a task will use next, a few cache lines between the tiles of a matmul, so that
//! memory accesses overlap the arithmetic.

pub const CACHE_LINE_BYTES: usize = 64;
/// As many buffers as the recurrence reads and writes.
const MAX_REGIONS: usize = 4;

/// Prefetches the cache line at `address`, which need not be valid, into L2.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, whatever its address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    let _ = address;
}

/// The addresses of some rows of a matrix.
#[derive(Clone, Copy, Default)]
pub struct Region {
    pub start: *const u8,
    pub rows: usize,
    pub row_bytes: usize,
    pub stride_bytes: usize,
}

#[derive(Default)]
pub struct Prefetcher {
    /// What remains of each region. The last is prefetched first.
    regions: [Region; MAX_REGIONS],
    count: usize,
    /// Within the last region's first row.
    prefetched_bytes: usize,
}

impl Prefetcher {
    /// Adds `region`, to be prefetched before the regions added so far.
    pub fn with(mut self, region: Region) -> Self {
        if region.rows > 0 {
            self.regions[self.count] = region;
            self.count += 1;
        }
        self
    }

    pub fn lines(&self) -> usize {
        let lines = |region: &Region| region.rows * region.row_bytes.div_ceil(CACHE_LINE_BYTES);
        self.regions[..self.count].iter().map(lines).sum()
    }

    #[inline(always)]
    pub fn prefetch_lines(&mut self, mut lines: usize) {
        let mut prefetched_bytes = self.prefetched_bytes;
        while lines > 0 && self.count > 0 {
            let mut region = self.regions[self.count - 1];
            while lines > 0 && region.rows > 0 {
                prefetch(region.start.wrapping_add(prefetched_bytes));
                lines -= 1;
                prefetched_bytes += CACHE_LINE_BYTES;
                if prefetched_bytes >= region.row_bytes {
                    prefetched_bytes = 0;
                    region.start = region.start.wrapping_add(region.stride_bytes);
                    region.rows -= 1;
                }
            }
            self.regions[self.count - 1] = region;
            self.count -= usize::from(region.rows == 0);
        }
        self.prefetched_bytes = prefetched_bytes;
    }
}
