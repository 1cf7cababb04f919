//! Chooses and launches the recurrent kernels.

use super::arguments::{Address, arguments, to_i32};
use super::attributes::{CHUNK_BYTES, DeviceAttributes};
use super::gemm::{DeviceMatrix, Gemm};
use super::kernel::{Kernel, Task};
use super::lowering::{Lowering, SCRATCH_ALIGNMENT};
use super::matmul::MatmulPlan;
use super::persistent::{BlockGroup, PersistentLaunch};
use super::source::Source;
use super::tile::Tile;
use crate::backend::Variant;
use crate::ops::{Cell, Dtype, Recurrence, RnnDims};

/// A persistent kernel whose shards are the blocks of a cluster.
const CLUSTER: Variant = "cluster";
/// A persistent kernel with all shards in one block.
const BLOCK: Variant = "block";
/// A persistent kernel whose blocks communicate through L2, for devices without clusters.
const COOPERATIVE: Variant = "cooperative";
/// One cuBLASLt matmul and one cell kernel per time step.
const LIBRARY: Variant = "library-step";
/// One fused kernel per time step. It supports every shape.
const STEP: Variant = "step";
const VARIANTS: [Variant; 5] = [CLUSTER, BLOCK, COOPERATIVE, LIBRARY, STEP];

/// One launch per time step takes about as long as this many waves of a persistent kernel.
const STEP_COST: usize = 6;
/// The estimated cost of one wave of the cooperative kernel, in the same unit.
const COOPERATIVE_COST: usize = 2;
/// From this `batch_size * hidden_size²` on, cuBLASLt pays for the second launch per step.
const MIN_LIBRARY_STEP_SIZE: usize = 1 << 26;

fn persistent(
    attributes: &DeviceAttributes,
    dims: RnnDims,
    variant: Variant,
) -> Option<PersistentLaunch> {
    match variant {
        CLUSTER => PersistentLaunch::new(attributes, dims, BlockGroup::Cluster),
        BLOCK => PersistentLaunch::new(attributes, dims, BlockGroup::Block),
        COOPERATIVE => PersistentLaunch::new(attributes, dims, BlockGroup::Grid),
        _ => None,
    }
}

/// Returns the variant's relative cost, or `None` if it cannot run the layer.
fn estimate_cost(attributes: &DeviceAttributes, dims: RnnDims, variant: Variant) -> Option<usize> {
    let is_large = dims.batch_size * dims.hidden_size * dims.hidden_size >= MIN_LIBRARY_STEP_SIZE;
    match variant {
        STEP => Some(STEP_COST),
        LIBRARY if !attributes.has_blas => None,
        LIBRARY if is_large => Some(STEP_COST - 1),
        LIBRARY => Some(STEP_COST + 1),
        // Loading the weights into registers pays only over several steps.
        _ if dims.seq_len == 1 => persistent(attributes, dims, variant).map(|_| STEP_COST + 2),
        COOPERATIVE => {
            Some(COOPERATIVE_COST * persistent(attributes, dims, variant)?.count_waves())
        }
        _ => Some(persistent(attributes, dims, variant)?.count_waves()),
    }
}

/// Returns the variants that can run a layer of `dims`, in order of estimated cost.
pub fn list_variants(attributes: &DeviceAttributes, dims: RnnDims) -> Vec<Variant> {
    let mut variants = VARIANTS.to_vec();
    variants.retain(|variant| estimate_cost(attributes, dims, variant).is_some());
    variants.sort_by_key(|variant| estimate_cost(attributes, dims, variant));
    variants
}

arguments! {
    struct RecurrentArguments {
        weights: Address,
        bias: Address,
        tokens: Address,
        slots: Address,
        prev_hidden: Address,
        prev_cell_state: Address,
        output: Address,
        state: Address,
        scratch: Address,
        batch_size: i32,
        seq_len: i32,
        hidden: i32,
        step: i32,
        first_row: i32,
    }
}

/// Returns the step kernels' tiles above the smallest. Each costs a module, so f32 has none.
fn list_larger_tiles(attributes: &DeviceAttributes) -> &'static [Tile] {
    match attributes.compute_dtype {
        Dtype::F16 => Tile::LARGER_TILES,
        _ => &[],
    }
}

/// The tile sizes of one module of step kernels.
#[derive(Clone, Copy)]
struct StepTiles {
    forward: Tile,
    backward: Tile,
}

impl StepTiles {
    const SMALLEST: Self = Self {
        forward: Tile::FLAT,
        backward: Tile::SMALL,
    };

    fn with_tile(tile: Tile) -> Self {
        Self {
            forward: tile,
            backward: tile,
        }
    }

    /// Selects the tiles for a result of `batch_size` by `cols`.
    fn choose(attributes: &DeviceAttributes, batch_size: usize, cols: usize) -> Self {
        Tile::choose(
            attributes,
            list_larger_tiles(attributes),
            batch_size,
            cols,
            1,
        )
        .map_or(Self::SMALLEST, Self::with_tile)
    }

    fn kernel(self, attributes: &DeviceAttributes, cell: Cell, entry: &'static str) -> Kernel {
        (self.forward.kernel(attributes, "recurrent_step.cu", entry))
            .for_cell(cell)
            .define("WIDTH", 0_usize)
            .define("BACKWARD_COLS", self.backward.cols)
    }
}

/// Returns the modules that the device may need.
pub fn list_sources(attributes: &DeviceAttributes) -> Vec<Source> {
    let mut kernels = Vec::new();
    for &cell in Cell::ALL {
        for block_group in BlockGroup::ALL {
            kernels.extend(block_group.list_kernels(attributes, cell));
        }
        let larger = list_larger_tiles(attributes)
            .iter()
            .copied()
            .map(StepTiles::with_tile);
        for tiles in larger.chain([StepTiles::SMALLEST]) {
            kernels.push(tiles.kernel(attributes, cell, ""));
        }
    }
    kernels
        .iter()
        .map(Kernel::source::<RecurrentArguments>)
        .collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Backward,
}

/// One recurrent operation, with its variant chosen.
pub struct Layer<'a> {
    lowering: &'a Lowering<'a>,
    op: &'a Recurrence,
    direction: Direction,
    variant: Variant,
}

impl<'a> Layer<'a> {
    pub fn forward(lowering: &'a Lowering, op: &'a Recurrence) -> Self {
        let supported = list_variants(lowering.attributes, op.dims);
        let variant = match lowering.variant {
            None => supported[0],
            Some(requested) if supported.contains(&requested) => requested,
            Some(_) => STEP,
        };
        Self {
            lowering,
            op,
            direction: Direction::Forward,
            variant,
        }
    }

    pub fn backward(lowering: &'a Lowering, op: &'a Recurrence) -> Self {
        Self {
            direction: Direction::Backward,
            ..Self::forward(lowering, op)
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        match self.variant {
            LIBRARY => self.step_scratch_bytes() + self.plan_hidden_matmul(0).scratch_bytes(),
            STEP if self.direction == Direction::Backward => self.step_scratch_bytes(),
            _ => self
                .persistent()
                .map_or(0, |persistent| match self.direction {
                    Direction::Forward => persistent.forward_scratch_bytes(),
                    Direction::Backward => persistent.backward_scratch_bytes(),
                }),
        }
    }

    fn persistent(&self) -> Option<PersistentLaunch> {
        persistent(self.lowering.attributes, self.op.dims, self.variant)
    }

    /// Returns the scratch that the step kernels use: forward, the cuBLASLt result; backward, a
    /// narrower one and the cell state's gradient.
    fn step_scratch_bytes(&self) -> usize {
        let dims = self.op.dims;
        let floats = dims.batch_size * dims.slot_width().max(2 * dims.hidden_size);
        (floats * size_of::<f32>()).next_multiple_of(SCRATCH_ALIGNMENT)
    }

    pub fn create_tasks(&self) -> Vec<Task> {
        match (self.persistent(), self.direction) {
            (Some(persistent), _) => self.create_persistent_tasks(&persistent),
            (None, Direction::Forward) => self.create_forward_tasks(),
            (None, Direction::Backward) => self.create_backward_tasks(),
        }
    }

    fn create_persistent_tasks(&self, persistent: &PersistentLaunch) -> Vec<Task> {
        let entry = match self.direction {
            Direction::Forward => "persistent_forward",
            Direction::Backward => "persistent_backward",
        };
        let kernel = persistent.kernel(self.lowering.attributes, entry);
        let mut tasks = Vec::new();
        for wave in persistent.list_waves() {
            let arguments = RecurrentArguments {
                first_row: to_i32(wave.first_row),
                ..self.arguments(0)
            };
            if kernel.cooperative {
                let clear = kernel.create_helper("persistent_clear");
                let threads = self.scratch_bytes() / CHUNK_BYTES;
                tasks.push(clear.launch(clear.create_grid(threads), &arguments).into());
            }
            tasks.push(kernel.launch(wave.grid, &arguments).into());
        }
        tasks
    }

    fn create_forward_tasks(&self) -> Vec<Task> {
        let attributes = self.lowering.attributes;
        let dims = self.op.dims;
        let mut tasks = vec![self.create_pairwise_task("recurrent_start", 0)];
        let tiles = StepTiles::choose(attributes, dims.batch_size, dims.slot_width());
        let kernel = tiles.kernel(attributes, dims.cell, "recurrent_forward_step");
        let grid = tiles.forward.grid(dims.batch_size, dims.slot_width());
        for step in 0..dims.seq_len {
            if self.variant == LIBRARY {
                tasks.push(self.plan_hidden_matmul(step).to_task());
                tasks.push(self.create_pairwise_task("recurrent_forward_cells", step));
            } else {
                tasks.push(kernel.launch(grid, &self.arguments(step)).into());
            }
        }
        tasks
    }

    fn create_backward_tasks(&self) -> Vec<Task> {
        let attributes = self.lowering.attributes;
        let dims = self.op.dims;
        let tiles = StepTiles::choose(attributes, dims.batch_size, dims.hidden_size);
        let mut kernel = tiles.kernel(attributes, dims.cell, "recurrent_backward_step");
        kernel.shared_bytes = tiles.backward.shared_bytes(attributes);
        let grid = tiles.backward.grid(dims.batch_size, dims.hidden_size);
        let mut tasks = Vec::new();
        for step in (0..dims.seq_len).rev() {
            if self.variant == LIBRARY {
                tasks.push(self.create_pairwise_task("recurrent_backward_cells", step));
                tasks.extend((step > 0).then(|| self.plan_hidden_matmul(step).to_task()));
            } else {
                tasks.push(kernel.launch(grid, &self.arguments(step)).into());
            }
        }
        tasks
    }

    /// Launches an entry point that has no matmul, with one thread per pair of units.
    fn create_pairwise_task(&self, entry: &'static str, step: usize) -> Task {
        let attributes = self.lowering.attributes;
        let dims = self.op.dims;
        // Every module has the entry point, and this one is loaded anyway.
        let tiles = StepTiles::choose(attributes, dims.batch_size, dims.slot_width());
        let mut kernel = tiles.kernel(attributes, dims.cell, entry);
        kernel.shared_bytes = 0;
        let grid = kernel.create_grid(dims.batch_size * dims.hidden_size / 2);
        kernel.launch(grid, &self.arguments(step)).into()
    }

    fn arguments(&self, step: usize) -> RecurrentArguments {
        let Self { lowering, op, .. } = self;
        RecurrentArguments {
            weights: lowering.address(op.weights),
            bias: lowering.address(op.bias),
            tokens: lowering.address(op.tokens),
            slots: lowering.address(op.gate_buffer),
            prev_hidden: lowering.address(op.prev_hidden),
            prev_cell_state: lowering.address(op.prev_cell_state),
            output: lowering.address(op.output),
            state: lowering.address(op.state),
            scratch: lowering.scratch,
            batch_size: to_i32(op.dims.batch_size),
            seq_len: to_i32(op.dims.seq_len),
            hidden: to_i32(op.dims.hidden_size),
            step: to_i32(step),
            first_row: 0,
        }
    }

    /// Plans the recurrent matmul that `step` reads (forward) or sends to the step before
    /// (backward).
    fn plan_hidden_matmul(&self, step: usize) -> MatmulPlan<'a> {
        let Self { lowering, op, .. } = self;
        let dims = op.dims;
        let weights = op.weights.matrix(dims.gate_width(), dims.hidden_size);
        let (lhs, rhs) = match self.direction {
            Direction::Forward => {
                let prev_hidden = op.prev_hidden.matrix(dims.token_count(), dims.hidden_size);
                (prev_hidden, weights.t())
            }
            Direction::Backward => {
                let d_slots = op.gate_buffer.matrix(dims.token_count(), dims.slot_width());
                let first_col = dims.cell.first_hidden_slot() * dims.hidden_size;
                (d_slots.slice_columns(first_col, dims.gate_width()), weights)
            }
        };
        let gemm = Gemm {
            lhs: lowering.to_device_matrix(lhs.slice_rows(step * dims.batch_size, dims.batch_size)),
            rhs: lowering.to_device_matrix(rhs),
            result: DeviceMatrix {
                address: lowering.scratch,
                stride: rhs.cols,
                transposed: false,
                dtype: lowering.attributes.compute_dtype,
            },
            rows: dims.batch_size,
            cols: rhs.cols,
            k: rhs.rows,
            scale: 1.0,
            addend: None,
            workspace: lowering.scratch.add_bytes(self.step_scratch_bytes()),
        };
        MatmulPlan::uses_library(lowering.attributes, gemm)
    }
}
