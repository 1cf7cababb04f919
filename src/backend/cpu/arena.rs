//! The plan's buffers in host memory, and typed access to them from many threads.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use bytesize::ByteSize;
use memmap2::{MmapMut, MmapRaw};

use super::prefetch::{CACHE_LINE_BYTES, Region, prefetch};
use crate::error::{Error, Result};
use crate::ops::{Matrix, MemoryPlan, RuntimeParams, View};

/// No system has smaller pages.
const PAGE_BYTES: usize = 4096;

/// One mapping holds everything, so that small buffers share huge pages too.
#[derive(Default)]
pub struct Arena {
    mapping: Option<MmapRaw>,
    /// The bytes of each buffer within the mapping.
    buffers: Vec<Range<usize>>,
    /// The bytes after the last buffer.
    scratch: Range<usize>,
}

impl Arena {
    pub fn new(plan: &MemoryPlan) -> Result<Self> {
        let mut buffers = Vec::new();
        let mut end = 0;
        for buffer in &plan.buffers {
            buffers.push(end..end + buffer.bytes);
            end += buffer.bytes;
        }
        let scratch = end..end + plan.scratch_bytes;

        let mut mapping = MmapMut::map_anon(scratch.end).map_err(|error| {
            let requested = ByteSize(scratch.end as u64);
            Error::out_of_memory(format!("cannot allocate {requested} of RAM: {error}"))
        })?;
        // Only a hint: matmuls stride through more small pages than the TLB holds.
        #[cfg(target_os = "linux")]
        mapping.advise(memmap2::Advice::HugePage).ok();
        // Touching each page commits the memory now instead of in the middle of a run.
        for byte in mapping.iter_mut().step_by(PAGE_BYTES) {
            *byte = std::hint::black_box(0);
        }
        Ok(Self {
            mapping: Some(mapping.into()),
            buffers,
            scratch,
        })
    }

    pub fn bytes(&self) -> usize {
        self.scratch.end
    }

    fn address<T>(&self, byte: usize) -> *mut T {
        let mapping = self.mapping.as_ref().expect("allocated before use");
        let address = mapping.as_mut_ptr().wrapping_add(byte).cast::<T>();
        assert!(address.is_aligned());
        address
    }

    /// Returns the address of `view`, after checking that it lies within its buffer.
    fn get_view_address<T>(&self, view: View) -> *mut T {
        let buffer = &self.buffers[view.buffer];
        assert!(view.byte_offset() + view.bytes() <= buffer.len());
        self.address(buffer.start + view.byte_offset())
    }

    pub fn host_bytes(&mut self, view: View) -> &mut [u8] {
        // SAFETY: in bounds by `get_view_address`, and `&mut self` makes it the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.get_view_address(view), view.bytes()) }
    }

    /// # Safety
    /// At most one such slice may be alive.
    #[expect(clippy::mut_from_ref, reason = "the buffers stay in use beside it")]
    pub unsafe fn scratch(&self) -> &mut [u32] {
        let words = self.scratch.len() / size_of::<u32>();
        // SAFETY: it lies in the mapping, no view reaches it, and the contract makes it unique.
        unsafe { std::slice::from_raw_parts_mut(self.address(self.scratch.start), words) }
    }

    /// # Safety
    /// Nothing may write to `view` while the slice lives.
    pub unsafe fn slice<T: Pod>(&self, view: View) -> &[T] {
        // SAFETY: the view is one row, which nothing writes.
        unsafe { self.get_single_row(view).row(0) }
    }

    /// # Safety
    /// Nothing else may use `view` while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "tasks write disjoint views")]
    pub unsafe fn slice_mut<T: Pod>(&self, view: View) -> &mut [T] {
        // SAFETY: the view is one row, which nothing else uses.
        unsafe { self.get_single_row(view).row_mut(0) }
    }

    /// # Safety
    /// Nothing may write to `view` meanwhile.
    pub unsafe fn read_params(&self, view: View) -> RuntimeParams {
        // SAFETY: the contract is passed on.
        let words = unsafe { self.slice::<u32>(view) };
        bytemuck::cast_slice(words)[0]
    }

    /// Returns the rows of `matrix` in storage order, whether or not it is transposed.
    pub fn get_matrix<T: Pod>(&self, matrix: Matrix) -> SharedRows<'_, T> {
        let stored = if matrix.transposed {
            matrix.t()
        } else {
            matrix
        };
        assert!(size_of::<T>() == stored.view.dtype.bytes());
        assert!((stored.rows - 1) * stored.stride + stored.cols <= stored.view.len);
        SharedRows {
            start: self.get_view_address(stored.view),
            rows: stored.rows,
            cols: stored.cols,
            stride: stored.stride,
            arena: PhantomData,
        }
    }

    /// Returns `view` as rows of `cols` elements.
    pub fn rows<T: Pod>(&self, view: View, cols: usize) -> SharedRows<'_, T> {
        self.get_matrix(view.matrix(view.len / cols, cols))
    }

    fn get_single_row<T: Pod>(&self, view: View) -> SharedRows<'_, T> {
        self.get_matrix(view.matrix(1, view.len))
    }
}

/// Rows that several threads use at once, each writing only its own.
#[derive(Clone, Copy)]
pub struct SharedRows<'a, T> {
    start: *mut T,
    rows: usize,
    cols: usize,
    stride: usize,
    arena: PhantomData<&'a Arena>,
}

// SAFETY: the pointer is only used through the methods below, whose contracts rule out races.
unsafe impl<T: Send + Sync> Send for SharedRows<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for SharedRows<'_, T> {}

impl<'a, T> SharedRows<'a, T> {
    pub fn from_slice(values: &'a mut [T], cols: usize) -> Self {
        Self {
            start: values.as_mut_ptr(),
            rows: values.len() / cols,
            cols,
            stride: cols,
            arena: PhantomData,
        }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.cols);
        Self {
            start: self.start.wrapping_add(range.start),
            cols: range.len(),
            ..self
        }
    }

    /// # Safety
    /// Nothing may write to the row while the slice lives.
    #[inline(always)]
    pub unsafe fn row(self, row: usize) -> &'a [T] {
        assert!(row < self.rows);
        // SAFETY: the constructors keep every row in bounds, and the contract rules out a race.
        unsafe { std::slice::from_raw_parts(self.start.add(row * self.stride), self.cols) }
    }

    /// # Safety
    /// Nothing else may use the row while the slice lives.
    #[inline(always)]
    pub unsafe fn row_mut(self, row: usize) -> &'a mut [T] {
        assert!(row < self.rows);
        // SAFETY: the constructors keep every row in bounds, and the contract rules out a race.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.cols) }
    }

    /// Returns the addresses of `rows`, clipped to the rows that exist.
    pub fn get_region(self, rows: Range<usize>) -> Region {
        Region {
            start: self.start.wrapping_add(rows.start * self.stride).cast(),
            rows: rows.end.min(self.rows).saturating_sub(rows.start),
            row_bytes: self.cols * size_of::<T>(),
            stride_bytes: self.stride * size_of::<T>(),
        }
    }

    /// Prefetches `row`. A row past the end is harmless.
    #[inline(always)]
    pub fn prefetch(self, row: usize) {
        let start = self.start.wrapping_add(row * self.stride).cast::<u8>();
        for byte in (0..self.cols * size_of::<T>()).step_by(CACHE_LINE_BYTES) {
            prefetch(start.wrapping_add(byte));
        }
    }
}
