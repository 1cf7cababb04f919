// Shared by the persistent RNN kernels, which keep the recurrent weights in registers for a whole
// sequence. They require f16.
//
// A block group owns ROWS sequences. The hidden units are divided into shards of 32, and each shard
// has WARPS warps that hold the weights of its gates. Either one block has all shards, or each
// block has one. Forward, the shards all-gather the new hidden state. Backward, each shard
// multiplies its own gate gradients by the same weights, and the shards reduce-scatter the partial
// sums, so both directions transfer the same number of bytes.
//
// A module serves layers of up to SHARDS shards. Padding shards have no threads, and their weights
// and tiles are zero, so that the inner loops have a constant trip count.
//
// The weights are mma's A operand and the sequences its B operand. A lane loads eight adjacent
// values of k from each; any permutation of k gives the same sum if both operands use it.
//
// The host defines SHARDS, ROW_TILES, and one of IN_BLOCK, IN_CLUSTER and IN_GRID as 1.
#pragma once
#include "recurrent.cuh"

constexpr int SHARD_UNITS = 32;
constexpr int BLOCK_SHARDS = IN_BLOCK ? SHARDS : 1;
constexpr int SHARD_THREADS = THREADS / BLOCK_SHARDS;
constexpr int WARPS = SHARD_THREADS / WARP_SIZE;
// Sequences per mma.
constexpr int TILE_ROWS = 8;
constexpr int ROWS = TILE_ROWS * ROW_TILES;
// A shard's pairs of units, per sequence and in total.
constexpr int ROW_PAIRS = SHARD_UNITS / 2;
constexpr int PAIRS = ROW_PAIRS * ROWS;
// A thread advances up to this many pairs per step, one per iteration.
constexpr int ITERATIONS = (PAIRS + SHARD_THREADS - 1) / SHARD_THREADS;
// How many steps ahead inputs are prefetched into L2.
constexpr int PREFETCH_STEPS = 4;

// One shard's values for all ROWS sequences.
struct alignas(16) StateTile {
    Pair pairs[PAIRS];  // [ROWS][ROW_PAIRS]
};

// This thread's coordinates in the launch.
struct ThreadCoords {
    const Arguments& args;
    int shard_count = args.width() / SHARD_UNITS;  // Without padding shards.
    int blocks = IN_BLOCK ? 1 : shard_count;       // Per block group.
    int block_threads = IN_BLOCK ? shard_count * SHARD_THREADS : THREADS;
    int block_group = blockIdx.x / blocks;
    int local_shard = threadIdx.x / SHARD_THREADS;  // Within the block.
    int thread = threadIdx.x % SHARD_THREADS;       // Within the shard, as is `warp`.
    int shard = blockIdx.x % blocks * BLOCK_SHARDS + local_shard;
    int warp = thread / WARP_SIZE;
    int lane = thread % WARP_SIZE;
    int first_row = block_group * ROWS + (IN_GRID ? args.first_row : 0);
    int unit = SHARD_UNITS * shard + thread % ROW_PAIRS * 2;

    DEVICE int pair(int iteration) const {
        return iteration * SHARD_THREADS + thread;
    }

    // Returns whether the thread has a pair in `iteration`. It is uniform across a warp.
    DEVICE bool has_pair(int iteration) const {
        return PAIRS % SHARD_THREADS == 0 || pair(iteration) < PAIRS;
    }

    DEVICE int row(int iteration) const {
        return first_row + pair(iteration) / ROW_PAIRS;
    }
};

// Zeroes the tiles of the padding shards.
DEVICE void clear_padding_shards(StateTile (&state_tiles)[SHARDS], const ThreadCoords& coords) {
    if (WIDTH) return;
    Pair* pairs = (Pair*)state_tiles;
    for (int index = coords.shard_count * PAIRS + threadIdx.x; index < SHARDS * PAIRS;
         index += coords.block_threads) {
        pairs[index] = 0;
    }
}

// A lane's accumulators for 32 weight rows: [row tile][tile of 16 weight rows][mma register].
typedef float Accumulators[ROW_TILES][2][4];

// A lane's fragment of a 32 x 32 tile of weights.
struct WeightFragment {
    u32 words[2][2][4];  // [tile of 16 weight rows][half of k][mma register]

    // Stores the lane's eight values of `row`, one of its four weight rows.
    DEVICE void set_row(int row, uint4 values) {
        auto& tile = words[row / 2];
        tile[0][row % 2] = values.x;
        tile[0][2 + row % 2] = values.y;
        tile[1][row % 2] = values.z;
        tile[1][2 + row % 2] = values.w;
    }

    DEVICE void multiply(Accumulators& sums, const StateTile& state_tile, int lane) const {
        UNROLL
        for (int row_tile = 0; row_tile < ROW_TILES; row_tile++) {
            uint4 values = ((const uint4*)state_tile.pairs)[WARP_SIZE * row_tile + lane];
            // The two tiles alternate, so that no mma depends on the one before it.
            UNROLL
            for (int tile = 0; tile < 2; tile++) {
                mma(sums[row_tile][tile], words[tile][0], values.x, values.y);
            }
            UNROLL
            for (int tile = 0; tile < 2; tile++) {
                mma(sums[row_tile][tile], words[tile][1], values.z, values.w);
            }
        }
    }
};
