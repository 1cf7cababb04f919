// The persistent forward kernel. See persistent.cuh.
#pragma once
#include "persistent_exchange.cuh"

namespace forward_pass {

// A warp has one gate, and one of SPLITS ranges of k.
constexpr int SPLITS = WARPS / SLOTS;
constexpr int FRAGMENTS = (SHARDS + SPLITS - 1) / SPLITS;
// Avoids bank conflicts when a warp writes to several rows.
constexpr int PADDING = 4;

// One shard's recurrent matmul result, before its splits are added.
typedef float Preactivations[SPLITS][ROWS][SLOTS * SHARD_UNITS + PADDING];

struct Shared {
    StateTile hidden[BUFFERS]
                    [SHARDS];  // A step writes its own buffer and reads the previous step's.
    // A barrier must separate a step's reads from the writes that replace them.
    Preactivations preactivations[BUFFERS][BLOCK_SHARDS];
    u64 mbarriers[2];
};

// A step's input preactivations, and the next step's token.
struct Inputs {
    Pair gates[GATES];
    u32 next_token;

    DEVICE void load(const Arguments& args, int step, int row, int unit) {
        if (row >= args.batch_size || step >= args.seq_len) return;
        size_t position = args.position(step, row);
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            gates[gate] = *(const Pair*)args.slot(position, gate, unit);
        }
        next_token = step + 1 < args.seq_len ? args.tokens[position + args.batch_size] : 0;

        // A row's threads share cache lines, so each prefetches one gate.
        int gate = threadIdx.x % ROW_PAIRS;
        if (step + PREFETCH_STEPS < args.seq_len && gate < GATES) {
            prefetch(args.slot(position + PREFETCH_STEPS * args.batch_size, gate, unit));
        }
    }
};

typedef WeightFragment Weights[FRAGMENTS];

// One warp's part of the matmul: one gate of its shard, over every SPLITS-th shard of k.
struct WarpMatmul {
    int gate;
    int split;

    DEVICE int k_shard(int fragment) const {
        return fragment * SPLITS + split;
    }

    // The left operand of each `||` is a constant, which lets the compiler drop the right one.
    DEVICE bool owns(int fragment) const {
        return (GATES == SLOTS || gate < GATES) &&
               (SHARDS % SPLITS == 0 || k_shard(fragment) < SHARDS);
    }

    DEVICE void load(Weights& weights, const Arguments& args, const ThreadCoords& coords) const {
        UNROLL
        for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
            UNROLL
            for (int row = 0; row < 4; row++) {
                if (!owns(fragment)) continue;
                int weight_row =
                    gate * args.width() + SHARD_UNITS * coords.shard + 8 * row + coords.lane / 4;
                const Element* values = args.weights + weight_row * args.width();
                values = values + SHARD_UNITS * k_shard(fragment) + coords.lane % 4 * 8;
                bool is_padding = !WIDTH && k_shard(fragment) >= coords.shard_count;
                weights[fragment].set_row(row, is_padding ? uint4{} : *(const uint4*)values);
            }
        }
    }

    DEVICE void multiply(Preactivations& preactivations, const Weights& weights,
                         const StateTile (&hidden)[SHARDS], int lane) const {
        Accumulators sums = {};
        UNROLL
        for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
            if (owns(fragment)) weights[fragment].multiply(sums, hidden[k_shard(fragment)], lane);
        }
        // In each row tile, a lane has two rows of four units.
        UNROLL
        for (int row_tile = 0; row_tile < ROW_TILES; row_tile++) {
            UNROLL
            for (int index = 0; index < 8; index++) {
                float* row = preactivations[split][TILE_ROWS * row_tile + lane % 4 * 2 + index % 2];
                row[SHARD_UNITS * gate + index / 2 * 8 + lane / 4] =
                    sums[row_tile][index / 4][index % 4];
            }
        }
    }
};

// Every block loads the whole initial hidden state of its sequences, as if step -1 had sent it.
DEVICE void load_first_hidden(const Arguments& args, StateTile (&state_tiles)[SHARDS],
                              const ThreadCoords& coords) {
    for (int index = threadIdx.x; index < coords.shard_count * PAIRS;
         index += coords.block_threads) {
        int shard = index / PAIRS;
        int pair = index % PAIRS;
        int row = coords.first_row + pair / ROW_PAIRS;
        float2 hidden = zero_pair();
        if (row < args.batch_size) {
            int unit = SHARD_UNITS * shard + pair % ROW_PAIRS * 2;
            hidden = zero_if_reset(args.tokens[row], args.hidden_state_at(row, unit));
        }
        state_tiles[shard].pairs[pair] = pack_pair(hidden);
    }
}

DEVICE void add_preactivations(Slots& slots, const Inputs& inputs,
                               const Preactivations& preactivations, int pair) {
    UNROLL
    for (int gate = 0; gate < GATES; gate++) {
        slots.add(gate, unpack_pair(inputs.gates[gate]));
    }
    UNROLL
    for (int gate = 0; gate < GATES; gate++) {
        UNROLL
        for (int split = 0; split < SPLITS; split++) {
            int col = SHARD_UNITS * gate + pair % ROW_PAIRS * 2;
            slots.add(FIRST_HIDDEN_SLOT + gate,
                      *(const float2*)&preactivations[split][pair / ROW_PAIRS][col]);
        }
    }
}

EXCLUSIVE_KERNEL(persistent_forward) {
    Shared& shared = shared_as<Shared>();
    const ThreadCoords coords{args};
    const Exchange<Collective::ALL_GATHER> exchange{coords, shared.mbarriers};
    const WarpMatmul warp_matmul{coords.warp % SLOTS, coords.warp / SLOTS};
    Weights weights;
    warp_matmul.load(weights, args, coords);
    load_first_hidden(args, shared.hidden[buffer_for_round(-1)], coords);
    for (auto& state_tiles : shared.hidden) {
        clear_padding_shards(state_tiles, coords);
    }
    Slots bias;
    bias.load_bias(args, coords.unit);

    float2 cell_state[ITERATIONS] = {};
    Inputs inputs[ITERATIONS] = {};
    UNROLL
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        int row = coords.row(iteration);
        if (!coords.has_pair(iteration) || row >= args.batch_size) continue;
        cell_state[iteration] =
            zero_if_reset(args.tokens[row], args.cell_state_at(row, coords.unit));
        float2 hidden = zero_if_reset(args.tokens[row], args.hidden_state_at(row, coords.unit));
        store_step_input(args, row, coords.unit, hidden, cell_state[iteration]);
        inputs[iteration].load(args, 0, row, coords.unit);
    }
    exchange.open();

    for (int step = 0; step < args.seq_len; step++) {
        // Multiply the hidden state that the previous step sent.
        auto& hidden = shared.hidden[buffer_for_round(~step)];
        if (step > 0) exchange.receive(step - 1, hidden);
        Preactivations& preactivations =
            shared.preactivations[buffer_for_round(step)][coords.local_shard];
        warp_matmul.multiply(preactivations, weights, hidden, coords.lane);
        // A thread would read its preactivations before the other warps have written them.
        __syncthreads();

        // Advance the cells, and send the new hidden state.
        Slots slots[ITERATIONS];
        float2 output[ITERATIONS];
        float2 carried[ITERATIONS];  // The output, or zero if the next token resets the state.
        const bool last = step + 1 == args.seq_len;
        UNROLL
        for (int iteration = 0; iteration < ITERATIONS; iteration++) {
            if (!coords.has_pair(iteration)) continue;
            const int pair = coords.pair(iteration);
            slots[iteration] = bias;
            add_preactivations(slots[iteration], inputs[iteration], preactivations, pair);
            output[iteration] = slots[iteration].forward(cell_state[iteration]);
            carried[iteration] = zero_if_reset(inputs[iteration].next_token, output[iteration]);
            cell_state[iteration] =
                zero_if_reset(inputs[iteration].next_token, cell_state[iteration]);

            StateTile& state_tile = shared.hidden[buffer_for_round(step)][coords.shard];
            // Within a block, a dead store is cheaper than a branch.
            if (IN_BLOCK || !last)
                exchange.all_gather(step, state_tile, pair, pack_pair(carried[iteration]));
        }

        // Access global memory while the tiles are in flight.
        UNROLL
        for (int iteration = 0; iteration < ITERATIONS; iteration++) {
            const int row = coords.row(iteration);
            if (!coords.has_pair(iteration) || row >= args.batch_size) continue;
            inputs[iteration].load(args, step + 1, row, coords.unit);
            size_t position = args.position(step, row);
            slots[iteration].store(args, position, coords.unit);
            store_pair(args.output + position * args.width() + coords.unit, output[iteration]);
            if (last) {
                args.hidden_state_at(row, coords.unit) = carried[iteration];
                args.cell_state_at(row, coords.unit) = cell_state[iteration];
            } else {
                store_step_input(args, position + args.batch_size, coords.unit, carried[iteration],
                                 cell_state[iteration]);
            }
        }
    }
    exchange.close();
}

}  // namespace forward_pass
