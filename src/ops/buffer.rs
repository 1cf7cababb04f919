//! Planned buffers and the views that operations take of them.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

/// Views that start at a multiple of this many elements meet every device's binding alignment.
pub const ALIGN: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    F32,
    #[cfg_attr(
        not(any(feature = "cuda", feature = "wgpu")),
        expect(dead_code, reason = "only GPUs have it")
    )]
    F16,
    Bf16,
    U32,
    /// Fixed point.
    I16,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 | Self::I16 => 2,
        }
    }

    /// Returns the bit patterns of `values` in this type, if it is a 16-bit float.
    pub fn encode_16_bit(self, values: &[f32]) -> Option<Vec<u16>> {
        match self {
            Self::F16 => Some(bytemuck::cast_vec(Vec::<f16>::from_f32_slice(values))),
            Self::Bf16 => Some(bytemuck::cast_vec(Vec::<bf16>::from_f32_slice(values))),
            Self::F32 | Self::U32 | Self::I16 => None,
        }
    }

    /// Decodes the 16-bit patterns `bits` to f32.
    pub fn decode_16_bit(self, bits: &[u16]) -> Vec<f32> {
        match self {
            Self::F16 => bytemuck::cast_slice::<_, f16>(bits).to_f32_vec(),
            _ => bytemuck::cast_slice::<_, bf16>(bits).to_f32_vec(),
        }
    }
}

/// The device properties that determine the layout of a model's buffers.
#[derive(Clone, Copy, Debug)]
pub struct LayoutRules {
    /// The type of activations and of the weights' compute copy.
    pub compute_dtype: Dtype,
    /// Every width is padded with zeros to a multiple of this.
    pub width_multiple: usize,
    /// The number of independent operations that the device can run concurrently.
    pub max_concurrent_ops: usize,
}

/// A contiguous range of elements in one buffer of a [`MemoryPlan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: usize,
    pub offset: usize,
    pub len: usize,
    pub dtype: Dtype,
}

impl View {
    pub fn slice(self, start: usize, len: usize) -> Self {
        assert!(
            start + len <= self.len,
            "slice {start}+{len} of a view of {}",
            self.len
        );
        Self {
            offset: self.offset + start,
            len,
            ..self
        }
    }

    pub fn matrix(self, rows: usize, cols: usize) -> Matrix {
        Matrix {
            view: self.slice(0, rows * cols),
            rows,
            cols,
            stride: cols,
            transposed: false,
        }
    }

    pub fn byte_offset(self) -> usize {
        self.offset * self.dtype.bytes()
    }

    pub fn bytes(self) -> usize {
        self.len * self.dtype.bytes()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer
            && self.offset < other.offset + other.len
            && other.offset < self.offset + self.len
    }
}

/// A logical `rows` by `cols` matrix. Element `(r, c)` is at offset `r * stride + c`, or at `c *
/// stride + r` if `transposed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub view: View,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
    pub transposed: bool,
}

impl Matrix {
    pub fn t(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            transposed: !self.transposed,
            ..self
        }
    }

    pub fn slice_columns(self, start: usize, cols: usize) -> Self {
        assert!(!self.transposed && start + cols <= self.cols);
        Self {
            view: self.view.slice(start, (self.rows - 1) * self.stride + cols),
            cols,
            ..self
        }
    }

    /// Returns the given logical rows and columns.
    pub fn submatrix(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        if self.transposed {
            return self.t().submatrix(cols, rows).t();
        }
        self.slice_rows(rows.start, rows.len())
            .slice_columns(cols.start, cols.len())
    }

    pub fn slice_rows(self, start: usize, rows: usize) -> Self {
        assert!(!self.transposed && start + rows <= self.rows);
        Self {
            view: self
                .view
                .slice(start * self.stride, (rows - 1) * self.stride + self.cols),
            rows,
            ..self
        }
    }
}

#[derive(Clone, Debug)]
pub struct Buffer {
    /// The heading under which `--dry-run` lists it.
    pub purpose: &'static str,
    pub bytes: usize,
}

/// All buffers of a job. Both allocation and batch sizing read it.
#[derive(Clone, Debug, Default)]
pub struct MemoryPlan {
    pub buffers: Vec<Buffer>,
    /// The size of the scratch buffer that operations share.
    pub scratch_bytes: usize,
    /// The host memory that the job needs for copies of these buffers, excluding the dense weights.
    pub host_bytes: usize,
}

impl MemoryPlan {
    pub fn add(&mut self, purpose: &'static str, dtype: Dtype, len: usize) -> View {
        let bytes = len.max(1).next_multiple_of(ALIGN) * dtype.bytes();
        self.buffers.push(Buffer { purpose, bytes });
        View {
            buffer: self.buffers.len() - 1,
            offset: 0,
            len,
            dtype,
        }
    }

    pub fn add_matrix(
        &mut self,
        purpose: &'static str,
        dtype: Dtype,
        rows: usize,
        cols: usize,
    ) -> Matrix {
        self.add(purpose, dtype, rows * cols).matrix(rows, cols)
    }

    pub fn bytes(&self) -> usize {
        self.buffers
            .iter()
            .map(|buffer| buffer.bytes)
            .sum::<usize>()
            + self.scratch_bytes
    }

    /// Returns the total bytes of each purpose, in order of first use.
    pub fn get_bytes_by_purpose(&self) -> Vec<(&'static str, usize)> {
        let mut totals: Vec<(&'static str, usize)> = Vec::new();
        for buffer in &self.buffers {
            match totals
                .iter_mut()
                .find(|(purpose, _)| *purpose == buffer.purpose)
            {
                Some((_, bytes)) => *bytes += buffer.bytes,
                None => totals.push((buffer.purpose, buffer.bytes)),
            }
        }
        totals.push(("scratch", self.scratch_bytes));
        totals
    }
}
