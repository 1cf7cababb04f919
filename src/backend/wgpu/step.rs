//! Lowers a recurrent layer to one dispatch per time step, because the workgroups of a dispatch
//! cannot synchronize with each other.

use super::binding::ScratchAllocator;
use super::dispatch::{Dispatch, Grid};
use super::limits::{DEFAULT_THREADS, MAX_GRID_DIMENSION};
use super::recurrent::{self, CellWidth};
use crate::ops::{Dtype, Recurrence, RnnDims};

/// The number of sequences per workgroup.
const TILE_ROWS: usize = 16;
/// The largest batch that one grid dimension covers.
pub const MAX_BATCH_SIZE: usize = MAX_GRID_DIMENSION * TILE_ROWS;
/// The hidden units per workgroup. They are few, so that a small layer still fills a GPU.
const NARROW_TILE_UNITS: usize = 8;
/// A wider tile reads less memory per MAC.
const WIDE_TILE_UNITS: usize = 32;
/// The backward pass uses wide tiles if there are at least this many, which fill a GPU.
const MIN_WIDE_TILES: usize = 128;
/// A forward tile has columns for this many gates, which divides its threads evenly.
const TILE_GATES: usize = 4;

pub fn lower_forward(op: &Recurrence) -> Vec<Dispatch> {
    let dims = op.dims;
    let init = Dispatch::elementwise("step_init", dims.batch_size * dims.hidden_size)
        .include("step_state");
    let time_steps = create_dispatch("step_forward", dims, NARROW_TILE_UNITS)
        .include("step_state")
        .constant("UNIT_VEC4S", NARROW_TILE_UNITS / 4)
        .constant("TILE_N_VEC4S", TILE_GATES * NARROW_TILE_UNITS / 4);
    vec![
        CellWidth::Vec4.add_state(init, op),
        recurrent::bind_weights(CellWidth::Vec4.add_forward(time_steps, op), op.weights),
    ]
}

pub fn lower_backward(op: &Recurrence) -> Vec<Dispatch> {
    let dims = op.dims;
    let d_state_len = dims.batch_size * dims.hidden_size;
    let mut scratch = ScratchAllocator::default();
    let d_state = scratch.allocate(Dtype::F32, d_state_len);
    let transposed = scratch.allocate(op.weights.dtype, op.weights.len);

    let tile_units = if d_state_len >= MIN_WIDE_TILES * TILE_ROWS * WIDE_TILE_UNITS {
        WIDE_TILE_UNITS
    } else {
        NARROW_TILE_UNITS
    };
    let time_steps =
        create_dispatch("step_backward", dims, tile_units).constant("TILE_N_VEC4S", tile_units / 4);
    let time_steps = CellWidth::Vec4.add_backward(time_steps, op, d_state);
    vec![
        recurrent::transpose_weights(recurrent::get_hidden_weights(op), transposed),
        recurrent::bind_weights(time_steps, transposed),
    ]
}

/// Creates one chunk per time step, with a workgroup per [`TILE_ROWS`] x `tile_units` tile.
fn create_dispatch(file: &'static str, dims: RnnDims, tile_units: usize) -> Dispatch {
    let grid = Grid {
        x: dims.hidden_size.div_ceil(tile_units),
        y: dims.batch_size.div_ceil(TILE_ROWS),
        z: 1,
    };
    let macs_per_step = dims.batch_size * dims.gate_width() * dims.hidden_size;
    Dispatch::new(file, DEFAULT_THREADS, grid)
        .with_chunks(dims.seq_len, macs_per_step)
        .include("step_matmul")
        .constant("TILE_ROWS", TILE_ROWS)
}
