//! Lowers a recurrent layer to shaders that loop over time steps. The sequences of a batch are
//! independent, so a workgroup that owns some of them needs only its own barriers. In return, each
//! workgroup needs all of the weights.

use super::binding::ScratchAllocator;
use super::dispatch::{Dispatch, Grid};
use super::limits::{Limits, VEC4_BYTES};
use super::recurrent::{self, CellWidth};
use super::time_loop::{MACS_PER_READ, MatvecShape, TimeStepCost, split_into_chunks};
use crate::ops::{Dtype, Recurrence, RnnDims};

/// A thread may keep weights in half of its 128 registers.
const MAX_RESIDENT_BYTES: usize = 256;
/// The number of sequences that a workgroup can multiply in the time it takes to read the weights.
const MAX_STREAMED_TILE_ROWS: usize = MACS_PER_READ;
/// With more sequences per workgroup, Mesa does not unroll the loop over the resident weights, and
/// moves them from registers to scratch memory.
const MAX_RESIDENT_TILE_ROWS: usize = 2;
/// A large GPU has about this many compute units, each with registers for one resident workgroup.
const MAX_RESIDENT_WORKGROUPS: usize = 128;

/// Where a workgroup keeps the weights between time steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WeightStorage {
    /// At least half of them are in registers.
    Resident,
    /// They are read through the caches at every time step.
    Streamed,
}

/// The partition of one direction's matmul into workgroups and threads.
#[derive(Clone, Copy)]
struct Tiling {
    shape: MatvecShape,
    split_count: usize,
    /// The number of sequences per workgroup.
    tile_rows: usize,
    /// The number of 4 x 4 blocks of weights in each thread's registers.
    resident_blocks: usize,
}

impl Tiling {
    fn thread_count(self) -> usize {
        self.split_count * self.shape.n_vec4s
    }

    fn blocks_per_thread(self) -> usize {
        self.shape.k_vec4s / self.split_count
    }

    /// Returns the size of the shader's `activations` and `partial_sums`.
    fn workgroup_bytes(self) -> usize {
        self.tile_rows * (self.shape.k_vec4s + self.thread_count()) * VEC4_BYTES
    }

    fn fits(self, dims: RnnDims, limits: Limits) -> bool {
        let cell_thread_count = self.tile_rows * dims.hidden_size / 4;
        (cell_thread_count..=limits.max_threads).contains(&self.thread_count())
            && self.workgroup_bytes() <= limits.max_workgroup_bytes
    }

    /// Prefers one unit per thread. With four, the cell's values and the resident weights together
    /// exceed a thread's registers.
    fn choose_cell_width(self, dims: RnnDims) -> CellWidth {
        if self.tile_rows * dims.hidden_size <= self.thread_count() {
            CellWidth::Scalar
        } else {
            CellWidth::Vec4
        }
    }

    fn create_dispatch(self, file: &'static str, dims: RnnDims) -> Dispatch {
        let workgroup_count = dims.batch_size.div_ceil(self.tile_rows);
        let dispatch = Dispatch::new(file, self.thread_count(), Grid::linear(workgroup_count))
            .with_workgroup_bytes(self.workgroup_bytes())
            .include("sequence_matmul")
            .include(match self.choose_cell_width(dims) {
                CellWidth::Scalar => "sequence_scalar",
                CellWidth::Vec4 => "sequence_vec4",
            })
            .constant("TILE_ROWS", self.tile_rows)
            .constant("SPLITS", self.split_count)
            .constant("RESIDENT_BLOCKS", self.resident_blocks);
        let cost = TimeStepCost {
            workgroup_count,
            reads_per_workgroup: self.shape.weight_count(),
            iterations_per_thread: self.shape.count_iterations(self.thread_count()),
        };
        split_into_chunks(dispatch, dims.seq_len, cost)
    }
}

/// The tilings of a layer that fits these shaders.
#[derive(Clone, Copy)]
pub struct SequenceKernel {
    forward: Tiling,
    backward: Tiling,
}

impl SequenceKernel {
    /// Whether the layer fits depends on its hidden size, but not on its batch size.
    pub fn new(
        dims: RnnDims,
        compute_dtype: Dtype,
        storage: WeightStorage,
        limits: Limits,
    ) -> Option<Self> {
        let choose_tiling = |shape| match storage {
            WeightStorage::Resident => choose_resident_tiling(shape, dims, compute_dtype, limits),
            WeightStorage::Streamed => choose_streamed_tiling(shape, dims, limits),
        };
        Some(Self {
            forward: choose_tiling(MatvecShape::new(dims.gate_width(), dims.hidden_size))?,
            backward: choose_tiling(MatvecShape::new(dims.hidden_size, dims.gate_width()))?,
        })
    }

    pub fn lower_forward(self, op: &Recurrence) -> Vec<Dispatch> {
        let transposed = ScratchAllocator::default().allocate(op.weights.dtype, op.weights.len);
        let time_loop = self.forward.create_dispatch("sequence_forward", op.dims);
        let cell_width = self.forward.choose_cell_width(op.dims);
        vec![
            recurrent::transpose_weights(recurrent::get_hidden_weights(op), transposed),
            recurrent::bind_weights(cell_width.add_forward(time_loop, op), transposed),
        ]
    }

    pub fn lower_backward(self, op: &Recurrence) -> Vec<Dispatch> {
        let d_state_len = op.dims.batch_size * op.dims.hidden_size;
        let d_state = ScratchAllocator::default().allocate(Dtype::F32, d_state_len);
        let time_loop = self.backward.create_dispatch("sequence_backward", op.dims);
        let cell_width = self.backward.choose_cell_width(op.dims);
        let time_loop = cell_width.add_backward(time_loop, op, d_state);
        vec![recurrent::bind_weights(time_loop, op.weights)]
    }
}

/// Maximizes the thread count, since the threads' registers hold the weights, and then spreads the
/// sequences over the compute units.
fn choose_resident_tiling(
    shape: MatvecShape,
    dims: RnnDims,
    compute_dtype: Dtype,
    limits: Limits,
) -> Option<Tiling> {
    let mut tiling = Tiling {
        shape,
        split_count: shape.count_splits(shape.choose_thread_count(limits)),
        tile_rows: 1,
        resident_blocks: 0,
    };
    let max_resident_blocks = MAX_RESIDENT_BYTES / (4 * 4 * compute_dtype.bytes());
    tiling.resident_blocks = tiling.blocks_per_thread().min(max_resident_blocks);
    if 2 * tiling.resident_blocks < tiling.blocks_per_thread() {
        return None;
    }
    let max_tile_rows = dims
        .batch_size
        .div_ceil(MAX_RESIDENT_WORKGROUPS)
        .min(MAX_RESIDENT_TILE_ROWS);
    (1..=max_tile_rows)
        .map(|tile_rows| Tiling {
            tile_rows,
            ..tiling
        })
        .rfind(|tiling| tiling.fits(dims, limits))
}

/// Maximizes the sequences per workgroup, since they share each read of a weight.
fn choose_streamed_tiling(shape: MatvecShape, dims: RnnDims, limits: Limits) -> Option<Tiling> {
    let max_threads = shape.choose_thread_count(limits);
    for tile_rows in (1..=dims.batch_size.min(MAX_STREAMED_TILE_ROWS)).rev() {
        for thread_count in [max_threads, max_threads / 2] {
            let tiling = Tiling {
                shape,
                split_count: shape.count_splits(thread_count),
                tile_rows,
                resident_blocks: 0,
            };
            if tiling.fits(dims, limits) {
                return Some(tiling);
            }
        }
    }
    None
}
