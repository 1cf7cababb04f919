//! Selects the block group and the weights' memory space for the fused sampling loop, and launches
//! it.

use super::arguments::{Address, arguments, to_i32};
use super::attributes::{CHUNK_BYTES, DeviceAttributes, HOPPER, WARP_SIZE};
use super::kernel::{Grid, Kernel, Task};
use super::lowering::Lowering;
use super::sample_token::MAX_WARP_VOCAB;
use super::source::Source;
use crate::ops::{Cell, Dtype, Generate, KEYS_PER_TOKEN};

const FUSED_THREADS: usize = 512;
/// The length of the per-layer arrays in the arguments.
const MAX_LAYERS: usize = 8;
/// The layers whose weights fit a thread's registers, at four chunks per matrix.
const MAX_REGISTER_LAYERS: usize = 2;
/// The block counts that divide every padded hidden size, largest first.
const GROUP_SIZES: [usize; 5] = [32, 16, 8, 4, 2];
/// If a block reads more than this from L2 per token, one launch per operation is faster.
const MAX_STREAMED_BYTES: usize = 2 << 20;
/// This many blocks saturate L2's bandwidth.
const BLOCKS_AT_FULL_BANDWIDTH: usize = 32;

arguments! {
    #[derive(Default)]
    struct GenerateArguments {
        input_weights: [Address; MAX_LAYERS],
        hidden_weights: [Address; MAX_LAYERS],
        bias: [Address; MAX_LAYERS],
        state: [Address; MAX_LAYERS],
        head: Address,
        head_bias: Address,
        biased_logits: Address,
        tokens: Address,
        sampled_tokens: Address,
        params: Address,
 flagged_words: Address,
 batch_size: i32,
        seq_len: i32,
        blocks: i32,
        layers: i32,
        hidden: i32,
        vocab: i32,
        cols: i32,
        embed: i32,
        table_rows: i32,
        embedding: Address,
        trie: Address,
        table: Address,
        contexts: Address,
    }
}

/// Returns the width of the first layer's input, or zero if its preactivations are looked up by
/// token.
fn get_embed_size(op: &Generate) -> usize {
    op.ngram_input.map_or(0, |input| input.embedding.cols)
}

/// The size of the kernel's `Shared`.
fn get_fixed_shared_bytes() -> usize {
    let noise = 2 * MAX_WARP_VOCAB;
    let warp_partials = FUSED_THREADS / WARP_SIZE;
    let mbarriers = 2 * 2;
    let scalars = 3;
    ((noise + mbarriers + warp_partials + KEYS_PER_TOKEN + scalars) * size_of::<f32>())
        .next_multiple_of(CHUNK_BYTES)
}

/// The blocks that sample one sequence. See `kernels/generate_exchange.cuh`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BlockGroup {
    Block,
    Cluster(usize),
    Grid(usize),
}

/// The memory space in which a block keeps its shard of the weights, as in the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WeightMemorySpace {
    Registers,
    Shared,
    Global,
}

impl BlockGroup {
    fn blocks(self) -> usize {
        match self {
            Self::Block => 1,
            Self::Cluster(blocks) | Self::Grid(blocks) => blocks,
        }
    }

    /// Returns the largest group of each kind that all sequences can have concurrently, in order of
    /// communication latency.
    fn list_for(attributes: &DeviceAttributes, op: &Generate) -> Vec<Self> {
        let batch_size = op.dims.batch_size;
        // Every block must publish at least one logit.
        let sizes = || GROUP_SIZES.into_iter().filter(|size| *size <= op.head.rows);
        let has_clusters =
            |size: &usize| attributes.max_active_clusters.get(*size) >= Some(&batch_size);
        let has_grid = |size: &usize| {
            attributes.supports_cooperative_launch
                && size * batch_size <= attributes.multiprocessors
        };
        let cluster = sizes().find(has_clusters).map(Self::Cluster);
        let block = (batch_size <= attributes.multiprocessors).then_some(Self::Block);
        let grid = sizes().find(has_grid).map(Self::Grid);
        [cluster, block, grid].into_iter().flatten().collect()
    }

    fn kernel(self, attributes: &DeviceAttributes, cell: Cell) -> Kernel {
        let mut kernel = Kernel::new(
            attributes,
            "generate.cu",
            "generate_streaming",
            FUSED_THREADS,
        )
        .with_shared_bytes(get_fixed_shared_bytes())
        .for_cell(cell)
        .define("IN_CLUSTER", matches!(self, Self::Cluster(_)))
        .define("MAX_LAYERS", MAX_LAYERS)
        .define("MAX_REGISTER_LAYERS", MAX_REGISTER_LAYERS)
        .define("MAX_WARP_VOCAB", MAX_WARP_VOCAB);
        match self {
            Self::Block => {}
            Self::Cluster(blocks) => kernel = kernel.with_cluster_size(blocks),
            Self::Grid(_) => kernel.cooperative = true,
        }
        kernel
    }
}

/// One configuration of the fused loop.
#[derive(Clone, Copy)]
struct FusedLaunch<'a> {
    attributes: &'a DeviceAttributes,
    op: &'a Generate,
    block_group: BlockGroup,
    weight_space: WeightMemorySpace,
}

impl<'a> FusedLaunch<'a> {
    /// Selects the configuration with the fastest weight access, if any beats the unfused loop.
    fn choose(attributes: &'a DeviceAttributes, op: &'a Generate) -> Option<Self> {
        let block_groups = BlockGroup::list_for(attributes, op);
        let with = |block_group, weight_space| Self {
            attributes,
            op,
            block_group,
            weight_space,
        };
        let on_chip = block_groups.iter().flat_map(|block_group| {
            [WeightMemorySpace::Registers, WeightMemorySpace::Shared]
                .map(|weight_space| with(*block_group, weight_space))
        });
        let streaming = block_groups
            .iter()
            .map(|block_group| with(*block_group, WeightMemorySpace::Global));
        let mut streaming: Vec<Self> = streaming.collect();
        streaming.sort_by_key(Self::weight_bytes);
        on_chip.chain(streaming).find(Self::is_feasible)
    }

    fn is_feasible(&self) -> bool {
        let op = self.op;
        let blocks = self.block_group.blocks();
        let fits_weight_space = match self.weight_space {
            WeightMemorySpace::Registers => {
                self.attributes.compute_dtype == Dtype::F16
                    && op.layers.len() <= MAX_REGISTER_LAYERS
                    && op.head.rows <= MAX_WARP_VOCAB
                    && op.dims.hidden_size / blocks <= FUSED_THREADS / WARP_SIZE
                    && op.dims.hidden_size * self.attributes.compute_dtype.bytes()
                        <= WARP_SIZE * CHUNK_BYTES
            }
            WeightMemorySpace::Shared => true,
            WeightMemorySpace::Global => {
                let contention = (op.dims.batch_size * blocks).div_ceil(BLOCKS_AT_FULL_BANDWIDTH);
                self.weight_bytes() * contention <= MAX_STREAMED_BYTES
            }
        };
        fits_weight_space
            && op.layers.len() <= MAX_LAYERS
            && self.shared_bytes() <= self.attributes.shared_bytes
    }

    /// Returns the bytes of one block's shard of `weights` elements.
    fn shard_bytes(&self, weights: usize) -> usize {
        weights * self.attributes.compute_dtype.bytes() / self.block_group.blocks()
    }

    /// Returns the rows of the head's largest shard.
    fn max_head_rows(&self) -> usize {
        self.op.head.rows.div_ceil(self.block_group.blocks())
    }

    /// Returns a block's bytes of the head and of the first layer's input weights.
    fn outer_bytes(&self) -> usize {
        let dims = self.op.dims;
        self.max_head_rows() * dims.hidden_size * self.attributes.compute_dtype.bytes()
            + self.shard_bytes(dims.gate_width() * get_embed_size(self.op))
    }

    /// Returns a block's bytes of all weight matrices.
    fn weight_bytes(&self) -> usize {
        let dims = self.op.dims;
        let matrices = 2 * self.op.layers.len() - 1;
        self.outer_bytes() + self.shard_bytes(matrices * dims.gate_width() * dims.hidden_size)
    }

    /// Returns the shared memory per block, as the kernel's `Block` lays it out.
    fn shared_bytes(&self) -> usize {
        let op = self.op;
        let layers = op.layers.len();
        let hidden = 2 * layers * op.dims.hidden_size;
        let biased_logits = op.head.rows;
        let cell_states = layers * op.dims.hidden_size / self.block_group.blocks();
        let biases =
            layers * op.dims.slot_width() / self.block_group.blocks() + self.max_head_rows();
        let words = get_embed_size(op) + hidden + biased_logits + cell_states + biases;
        let weight_bytes = match self.weight_space {
            WeightMemorySpace::Registers => self.outer_bytes(),
            WeightMemorySpace::Shared => self.weight_bytes(),
            WeightMemorySpace::Global => 0,
        };
        get_fixed_shared_bytes() + weight_bytes + words * size_of::<f32>()
    }

    /// Returns the bytes of the flagged words. `generate_clear` zeroes one chunk with every thread.
    fn scratch_bytes(&self) -> usize {
        let BlockGroup::Grid(_) = self.block_group else {
            return 0;
        };
        let max_len = self.op.dims.hidden_size.max(self.op.head.rows);
        let flagged_words = self.op.dims.batch_size * 2 * max_len;
        (flagged_words * size_of::<u64>()).next_multiple_of(FUSED_THREADS * CHUNK_BYTES)
    }

    fn kernel(&self) -> Kernel {
        let entry = match self.weight_space {
            WeightMemorySpace::Registers => "generate_in_registers",
            WeightMemorySpace::Shared => "generate_in_shared",
            WeightMemorySpace::Global => "generate_streaming",
        };
        Kernel {
            entry,
            shared_bytes: self.shared_bytes(),
            ..self.block_group.kernel(self.attributes, self.op.dims.cell)
        }
    }
}

/// Returns the modules that the device may need. A cooperative launch uses the single block's.
pub fn list_sources(attributes: &DeviceAttributes) -> Vec<Source> {
    let mut block_groups = vec![BlockGroup::Block];
    block_groups.extend((attributes.arch >= HOPPER).then_some(BlockGroup::Cluster(2)));
    let mut sources = Vec::new();
    for cell in Cell::ALL {
        for block_group in &block_groups {
            sources.push(
                block_group
                    .kernel(attributes, *cell)
                    .source::<GenerateArguments>(),
            );
        }
    }
    sources
}

pub fn supports_fused_generate(attributes: &DeviceAttributes, op: &Generate) -> bool {
    FusedLaunch::choose(attributes, op).is_some()
}

pub fn scratch_bytes(attributes: &DeviceAttributes, op: &Generate) -> usize {
    FusedLaunch::choose(attributes, op).map_or(0, |fused| fused.scratch_bytes())
}

pub fn generate(lowering: &Lowering, op: &Generate) -> Vec<Task> {
    let fused = FusedLaunch::choose(lowering.attributes, op)
        .expect("only sizes that fuse get this operation");
    let blocks = fused.block_group.blocks();
    // A block that published nothing, or an index that no block published, would deadlock the group.
    assert!(op.dims.hidden_size.is_multiple_of(blocks) && blocks <= op.head.rows);
    let arguments = create_arguments(lowering, op, blocks);
    let kernel = fused.kernel();
    let mut tasks = Vec::new();
    if kernel.cooperative {
        let clear = kernel.create_helper("generate_clear");
        let threads = fused.scratch_bytes() / CHUNK_BYTES;
        tasks.push(clear.launch(clear.create_grid(threads), &arguments).into());
    }
    let grid = Grid::linear(op.dims.batch_size * blocks);
    tasks.push(kernel.launch(grid, &arguments).into());
    tasks
}

fn create_arguments(lowering: &Lowering, op: &Generate, blocks: usize) -> GenerateArguments {
    let mut arguments = GenerateArguments {
        head: lowering.address(op.head.view),
        head_bias: lowering.address(op.sample.bias),
        biased_logits: lowering.address(op.sample.biased_logits),
        tokens: lowering.address(op.sample.tokens),
        sampled_tokens: lowering.address(op.sample.sampled_tokens),
        params: lowering.address(op.sample.params),
        flagged_words: lowering.scratch,
        batch_size: to_i32(op.dims.batch_size),
        seq_len: to_i32(op.dims.seq_len),
        blocks: to_i32(blocks),
        layers: to_i32(op.layers.len()),
        hidden: to_i32(op.dims.hidden_size),
        vocab: to_i32(op.sample.vocab),
        cols: to_i32(op.head.rows),
        embed: to_i32(get_embed_size(op)),
        ..Default::default()
    };
    for (index, layer) in op.layers.iter().enumerate() {
        arguments.input_weights[index] = lowering.address(layer.input_weights);
        arguments.hidden_weights[index] = lowering.address(layer.hidden_weights);
        arguments.bias[index] = lowering.address(layer.bias);
        arguments.state[index] = lowering.address(layer.state);
    }
    if let Some(input) = &op.ngram_input {
        assert_eq!(input.embedding.stride, input.embedding.cols);
        arguments.table_rows = to_i32(input.ngrams.table.rows);
        arguments.embedding = lowering.address(input.embedding.view);
        arguments.trie = lowering.address(input.ngrams.trie);
        arguments.table = lowering.address(input.ngrams.table.view);
        arguments.contexts = lowering.address(input.ngrams.contexts);
    }
    arguments
}
