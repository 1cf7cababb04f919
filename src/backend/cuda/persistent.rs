//! Launch geometry of the persistent RNN kernels, which keep a layer's weights in registers.
//! `kernels/persistent.cuh` explains block groups, shards and state tiles.

use super::attributes::{AMPERE, CHUNK_BYTES, DeviceAttributes, HOPPER, WARP_SIZE};
use super::kernel::{Grid, Kernel};
use crate::ops::{Cell, Dtype, RnnDims};

const SHARD_UNITS: usize = 32;
/// Sequences per mma.
const TILE_ROWS: usize = 8;
/// The padding floats after each row of the kernel's `Preactivations`.
const PREACTIVATION_PADDING: usize = 4;
const MBARRIER_BYTES: usize = 2 * size_of::<u64>();

/// How a layer's shards are mapped to blocks, which determines how they communicate.
#[derive(Clone, Copy, PartialEq)]
pub enum BlockGroup {
    /// All shards are in one block.
    Block,
    /// Each shard is a block of one cluster.
    Cluster,
    /// Each shard is a block of a cooperative launch.
    Grid,
}

/// The sizes that one module is built for.
#[derive(Clone, Copy)]
struct SizeClass {
    width: usize,
    /// Whether the module serves only `width`, which makes its strides constant.
    is_exact: bool,
    row_tiles: usize,
}

const fn exact(width: usize, row_tiles: usize) -> SizeClass {
    SizeClass {
        width,
        is_exact: true,
        row_tiles,
    }
}

const fn up_to(width: usize, row_tiles: usize) -> SizeClass {
    SizeClass {
        width,
        is_exact: false,
        row_tiles,
    }
}

// Each class costs one module per cell, so there are few: the default widths at a training batch
// size, and enough others to cover the rest. At 512 the weights take half of a block's registers.

/// At width 128 a thread has 128 registers, and the weights take half of them.
const BLOCK_CLASSES: &[SizeClass] = &[exact(128, 1), up_to(128, 1)];
#[rustfmt::skip]
const CLUSTER_CLASSES: &[SizeClass] = &[
    exact(128, 1),
    up_to(192, 1),
    exact(256, 1), up_to(256, 2), up_to(256, 4),
    up_to(320, 1),
    up_to(384, 2),
    exact(512, 1), up_to(512, 2), exact(512, 3), up_to(512, 4),
];
#[rustfmt::skip]
const GRID_CLASSES: &[SizeClass] = &[
    up_to(192, 1),
    up_to(256, 1), up_to(256, 2),
    up_to(320, 1),
    up_to(384, 2),
    up_to(512, 2),
];
const TURING_BLOCK_CLASSES: &[SizeClass] = &[up_to(128, 1)];
const TURING_GRID_CLASSES: &[SizeClass] = &[up_to(192, 1), up_to(320, 1), up_to(512, 2)];

impl SizeClass {
    fn supports(self, hidden: usize) -> bool {
        hidden == self.width || (hidden < self.width && !self.is_exact)
    }
}

impl BlockGroup {
    pub const ALL: [Self; 3] = [Self::Block, Self::Cluster, Self::Grid];

    fn list_classes(self, attributes: &DeviceAttributes) -> &'static [SizeClass] {
        match self {
            _ if attributes.compute_dtype != Dtype::F16 => &[],
            Self::Block if attributes.arch < AMPERE => TURING_BLOCK_CLASSES,
            Self::Block => BLOCK_CLASSES,
            Self::Cluster if attributes.arch < HOPPER => &[],
            Self::Cluster => CLUSTER_CLASSES,
            Self::Grid if attributes.arch < AMPERE => TURING_GRID_CLASSES,
            Self::Grid => GRID_CLASSES,
        }
    }

    fn count_blocks(self, hidden: usize) -> usize {
        match self {
            Self::Block => 1,
            Self::Cluster | Self::Grid => hidden / SHARD_UNITS,
        }
    }

    /// Returns how many such groups run concurrently, with one block per multiprocessor.
    fn count_active(self, attributes: &DeviceAttributes, dims: RnnDims) -> usize {
        let blocks = self.count_blocks(dims.hidden_size);
        match self {
            Self::Block => attributes.multiprocessors,
            _ if blocks == 1 => 0,
            Self::Cluster => attributes
                .max_active_clusters
                .get(blocks)
                .copied()
                .unwrap_or(0),
            // `kernels/persistent_exchange.cuh` explains why `seq_len` must be at least 2.
            Self::Grid if dims.seq_len < 2 || !attributes.supports_cooperative_launch => 0,
            Self::Grid => attributes.multiprocessors / blocks,
        }
    }

    /// Returns one kernel of each module that the device may need.
    pub fn list_kernels(self, attributes: &DeviceAttributes, cell: Cell) -> Vec<Kernel> {
        let list_configs = self.list_configs(attributes, cell);
        list_configs
            .map(|config| config.kernel(attributes, ""))
            .collect()
    }

    /// Returns the configurations that fit the device's shared memory.
    fn list_configs(
        self,
        attributes: &DeviceAttributes,
        cell: Cell,
    ) -> impl Iterator<Item = ModuleConfig> {
        let classes = self.list_classes(attributes).iter();
        let list_configs = classes.map(move |&class| ModuleConfig {
            block_group: self,
            class,
            cell,
        });
        list_configs.filter(|config| config.shared_bytes() <= attributes.shared_bytes)
    }
}

/// The compile-time parameters of one module.
#[derive(Clone, Copy)]
struct ModuleConfig {
    block_group: BlockGroup,
    class: SizeClass,
    cell: Cell,
}

impl ModuleConfig {
    fn shard_count(self) -> usize {
        self.class.width / SHARD_UNITS
    }

    fn shards_per_block(self) -> usize {
        self.shard_count() / self.block_group.count_blocks(self.class.width)
    }

    /// Returns the number of ranges of `k`. A shard has one warp per slot and range.
    fn splits(self) -> usize {
        if self.block_group == BlockGroup::Block {
            1
        } else {
            2
        }
    }

    fn shard_threads(self) -> usize {
        self.cell.slots() * self.splits() * WARP_SIZE
    }

    fn group_rows(self) -> usize {
        TILE_ROWS * self.class.row_tiles
    }

    fn tile_bytes(self) -> usize {
        self.group_rows() * SHARD_UNITS * Dtype::F16.bytes()
    }

    /// Returns the size of the kernels' `Shared`, for the direction that needs more.
    fn shared_bytes(self) -> usize {
        let hidden = self.shard_count() * self.tile_bytes();
        let preactivation_rows = self.shards_per_block() * self.splits() * self.group_rows();
        let preactivation_cols = self.cell.slots() * SHARD_UNITS + PREACTIVATION_PADDING;
        let forward = hidden + preactivation_rows * preactivation_cols * size_of::<f32>();

        let partials = self.shards_per_block() * self.shard_count() * self.tile_bytes();
        let d_gates = self.shards_per_block() * self.cell.gates() * self.tile_bytes();
        let backward = partials + d_gates;

        let buffers = if self.block_group == BlockGroup::Grid {
            1
        } else {
            2
        };
        buffers * forward.max(backward) + MBARRIER_BYTES
    }

    /// Returns the kernel for a layer of the class's full width.
    fn kernel(self, attributes: &DeviceAttributes, entry: &'static str) -> Kernel {
        let threads = self.shards_per_block() * self.shard_threads();
        let exact_width = if self.class.is_exact {
            self.class.width
        } else {
            0
        };
        let kernel = Kernel::new(attributes, "persistent.cu", entry, threads)
            .with_mma_target(attributes)
            .with_shared_bytes(self.shared_bytes())
            .for_cell(self.cell)
            .define("WIDTH", exact_width)
            .define("SHARDS", self.shard_count())
            .define("ROW_TILES", self.class.row_tiles)
            .define("IN_BLOCK", self.block_group == BlockGroup::Block)
            .define("IN_CLUSTER", self.block_group == BlockGroup::Cluster)
            .define("IN_GRID", self.block_group == BlockGroup::Grid);
        match self.block_group {
            BlockGroup::Cluster => kernel.with_cluster_size(self.shard_count()),
            BlockGroup::Block | BlockGroup::Grid => kernel,
        }
    }
}

/// The part of the batch that one launch covers.
pub struct Wave {
    pub first_row: usize,
    pub grid: Grid,
}

/// A layer, with the module that runs it fastest.
pub struct PersistentLaunch {
    config: ModuleConfig,
    dims: RnnDims,
    max_active_groups: usize,
}

impl PersistentLaunch {
    /// Returns `None` if no module supports the layer on this device.
    pub fn new(
        attributes: &DeviceAttributes,
        dims: RnnDims,
        block_group: BlockGroup,
    ) -> Option<Self> {
        let max_active_groups = block_group.count_active(attributes, dims);
        if max_active_groups == 0 {
            return None;
        }
        block_group
            .list_configs(attributes, dims.cell)
            .filter(|config| config.class.supports(dims.hidden_size))
            .map(|config| Self {
                config,
                dims,
                max_active_groups,
            })
            .min_by_key(|persistent| {
                // Minimize the waves first, and then the matmul per step.
                let class = persistent.config.class;
                (
                    persistent.count_waves(),
                    class.width * class.row_tiles,
                    !class.is_exact,
                )
            })
    }

    fn shard_count(&self) -> usize {
        self.dims.hidden_size / SHARD_UNITS
    }

    fn group_count(&self) -> usize {
        self.dims.batch_size.div_ceil(self.config.group_rows())
    }

    /// Returns how many times the launch fills the device.
    pub fn count_waves(&self) -> usize {
        self.group_count().div_ceil(self.max_active_groups)
    }

    /// Returns the launches. A cooperative launch must fit the device, so each wave is its own.
    pub fn list_waves(&self) -> Vec<Wave> {
        let max_groups = match self.config.block_group {
            BlockGroup::Grid => self.max_active_groups,
            BlockGroup::Block | BlockGroup::Cluster => self.group_count(),
        };
        let blocks = self.config.block_group.count_blocks(self.dims.hidden_size);
        let create_wave = |first_group| Wave {
            first_row: first_group * self.config.group_rows(),
            grid: Grid::linear(max_groups.min(self.group_count() - first_group) * blocks),
        };
        (0..self.group_count())
            .step_by(max_groups)
            .map(create_wave)
            .collect()
    }

    /// Returns the scratch for the all-gather, in which every shard reads the same buffer.
    pub fn forward_scratch_bytes(&self) -> usize {
        if self.config.block_group != BlockGroup::Grid {
            return 0;
        }
        // A flagged word is twice the size of its pair.
        let receive_buffer_bytes = 2 * self.shard_count() * self.config.tile_bytes();
        let buffers = 2;
        let bytes = self.group_count().min(self.max_active_groups) * buffers * receive_buffer_bytes;
        // `persistent_clear` zeroes one chunk with every thread of its blocks.
        bytes.next_multiple_of(self.config.shard_threads() * CHUNK_BYTES)
    }

    /// Returns the scratch for the reduce-scatter, in which each shard has its own buffer.
    pub fn backward_scratch_bytes(&self) -> usize {
        self.shard_count() * self.forward_scratch_bytes()
    }

    pub fn kernel(&self, attributes: &DeviceAttributes, entry: &'static str) -> Kernel {
        let mut kernel = self.config.kernel(attributes, entry);
        match self.config.block_group {
            BlockGroup::Block => kernel.threads = self.shard_count() * self.config.shard_threads(),
            BlockGroup::Cluster => kernel.cluster = self.shard_count(),
            BlockGroup::Grid => kernel.cooperative = true,
        }
        // Requesting most of the shared memory keeps other blocks, which would slow every step, off
        // the multiprocessor.
        let exclusive_bytes = attributes.shared_bytes * 15 / 16;
        kernel.shared_bytes = kernel.shared_bytes.max(exclusive_bytes);
        kernel
    }
}
