// The persistent backward kernel. See persistent.cuh.
#pragma once
#include "persistent_exchange.cuh"

namespace backward_pass {

// A warp computes its shard's partial hidden gradients for up to TARGETS shards.
constexpr int TARGETS = (SHARDS + WARPS - 1) / WARPS;

struct Shared {
    // Indexed by receiver and sender; each tile is in the order of `partial_index`.
    StateTile partials[BUFFERS][BLOCK_SHARDS][SHARDS];
    // In a cluster, a fast warp writes the next step's gradients while a slow one multiplies.
    StateTile d_gates[BUFFERS][BLOCK_SHARDS][GATES];
    u64 mbarriers[2];
};

// Returns the index of `pair` in a partial tile. A sending lane's four words are adjacent: two
// pairs of one row, then those of the next row.
DEVICE int partial_index(int pair) {
    int row_pair = pair / (2 * ROW_PAIRS);
    int sender = pair % ROW_PAIRS / 2;
    int row = pair / ROW_PAIRS % 2;
    return row_pair * (2 * ROW_PAIRS) + sender * 4 + row * 2 + pair % 2;
}

// A step's saved activations, and the next step's token.
struct Inputs {
    SavedActivations saved;
    u32 next_token;

    DEVICE void load(const Arguments& args, int step, int row, int unit) {
        if (row >= args.batch_size || step < 0) return;
        size_t position = args.position(step, row);
        saved.load(args, position, unit);
        // No gradient flows from beyond the sequence.
        next_token = step + 1 < args.seq_len ? args.tokens[position + args.batch_size] : RESET;

        // A row's threads share cache lines, so each prefetches one slot, the cell state or the
        // output.
        int buffer_index = threadIdx.x % ROW_PAIRS;
        if (step >= PREFETCH_STEPS && buffer_index < SLOTS + 2) {
            position -= PREFETCH_STEPS * args.batch_size;
            const Element* buffer = buffer_index == SLOTS ? args.prev_cell_state : args.output;
            const Element* units = buffer + position * args.width() + unit;
            prefetch(buffer_index < SLOTS ? args.slot(position, buffer_index, unit) : units);
        }
    }
};

// Loads a weight fragment transposed. The lane's part starts at `origin`: eight matrix rows, which
// are k here, by four adjacent units, so that its accumulators come out as pairs.
DEVICE void load_transposed(WeightFragment& fragment, const Element* origin, int width) {
    // Selectors of __byte_perm: the low f16 of each of two words, or the high.
    constexpr u32 LOW_HALVES = 0x5410;
    constexpr u32 HIGH_HALVES = 0x7632;
    uint2 weight_rows[8];
    UNROLL
    for (int k = 0; k < 8; k++) {
        weight_rows[k] = *(const uint2*)(origin + k * width);
    }
    UNROLL
    for (int unit = 0; unit < 4; unit++) {
        auto word = [&](int k) {
            u32 first = unit < 2 ? weight_rows[k].x : weight_rows[k].y;
            u32 second = unit < 2 ? weight_rows[k + 1].x : weight_rows[k + 1].y;
            return __byte_perm(first, second, unit % 2 ? HIGH_HALVES : LOW_HALVES);
        };
        fragment.set_row(unit, make_uint4(word(0), word(2), word(4), word(6)));
    }
}

// Sends this shard's partial sums to shard `receiver`, which may be itself.
DEVICE void send_partial(Shared& shared, const Exchange<Collective::REDUCE_SCATTER>& exchange,
                         int round, int receiver, const Accumulators& sums) {
    const ThreadCoords& coords = exchange.coords;
    StateTile& partial =
        shared.partials[buffer_for_round(round)][receiver % BLOCK_SHARDS][coords.shard];
    UNROLL
    for (int row_tile = 0; row_tile < ROW_TILES; row_tile++) {
        auto word = [&](int tile, int row) {
            return pack_halves(sums[row_tile][tile][row], sums[row_tile][tile][2 + row]);
        };
        int tile = TILE_ROWS * ROW_PAIRS * row_tile;
        int first_pair = tile + coords.lane % 4 * (2 * ROW_PAIRS) + coords.lane / 4 * 4;
        uint4 words = make_uint4(word(0, 0), word(1, 0), word(0, 1), word(1, 1));
        exchange.send(round, partial, first_pair, receiver, words);
    }
}

EXCLUSIVE_KERNEL(persistent_backward) {
    Shared& shared = shared_as<Shared>();
    const ThreadCoords coords{args};
    const Exchange<Collective::REDUCE_SCATTER> exchange{coords, shared.mbarriers};
    auto target_shard = [&](int target) { return target * WARPS + coords.warp; };
    auto owns = [&](int target) {
        return (WIDTH && SHARDS % WARPS == 0) || target_shard(target) < coords.shard_count;
    };

    WeightFragment fragments[TARGETS][GATES];
    UNROLL
    for (int target = 0; target < TARGETS; target++) {
        UNROLL
        for (int gate = 0; gate < GATES; gate++) {
            if (!owns(target)) continue;
            int weight_row = gate * args.width() + SHARD_UNITS * coords.shard + coords.lane % 4 * 8;
            const Element* weight_row_start = args.weights + weight_row * args.width();
            load_transposed(fragments[target][gate],
                            weight_row_start + SHARD_UNITS * target_shard(target) +
                                coords.lane / 4 * 4,
                            args.width());
        }
    }
    float2 d_cell_state[ITERATIONS] = {};
    Inputs inputs[ITERATIONS] = {};
    UNROLL
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        if (coords.has_pair(iteration))
            inputs[iteration].load(args, args.seq_len - 1, coords.row(iteration), coords.unit);
    }
    for (auto& by_receiver : shared.partials) {
        for (auto& partials : by_receiver) {
            clear_padding_shards(partials, coords);
        }
    }
    exchange.open();

    for (int round = 0; round < args.seq_len; round++) {
        const int step = args.seq_len - 1 - round;

        // Sum the partials that the following step sent, and backpropagate through the cells.
        auto& partials = shared.partials[buffer_for_round(~round)][coords.local_shard];
        if (round > 0) exchange.receive(round - 1, partials);
        auto& d_gates = shared.d_gates[buffer_for_round(round)][coords.local_shard];
        Slots d_slots[ITERATIONS];
        UNROLL
        for (int iteration = 0; iteration < ITERATIONS; iteration++) {
            if (!coords.has_pair(iteration)) continue;
            const int pair = coords.pair(iteration);
            const int index = partial_index(pair);
            float2 partial_sums[2] = {};  // Two accumulators shorten the dependency chain.
            if (round > 0) {
                UNROLL
                for (int sender = 0; sender < SHARDS; sender++) {
                    partial_sums[sender % 2] =
                        partial_sums[sender % 2] + unpack_pair(partials[sender].pairs[index]);
                }
            }
            d_cell_state[iteration] =
                zero_if_reset(inputs[iteration].next_token, d_cell_state[iteration]);
            float2 d_hidden =
                zero_if_reset(inputs[iteration].next_token, partial_sums[0] + partial_sums[1]);
            d_slots[iteration] =
                inputs[iteration].saved.backward(d_hidden, d_cell_state[iteration]);
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                d_gates[gate].pairs[pair] =
                    pack_pair(d_slots[iteration].get(FIRST_HIDDEN_SLOT + gate));
            }
        }
        // A warp would multiply the shard's gradients before the other warps have written theirs.
        __syncthreads();

        // Multiply the gate gradients by the weights, and send each shard its partial sum.
        UNROLL
        for (int target = 0; target < TARGETS; target++) {
            if (step == 0 || !owns(target)) continue;
            Accumulators sums = {};
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                fragments[target][gate].multiply(sums, d_gates[gate], coords.lane);
            }
            send_partial(shared, exchange, round, target_shard(target), sums);
        }

        // Access global memory while the partials are in flight.
        UNROLL
        for (int iteration = 0; iteration < ITERATIONS; iteration++) {
            const int row = coords.row(iteration);
            if (!coords.has_pair(iteration) || row >= args.batch_size) continue;
            inputs[iteration].load(args, step - 1, row, coords.unit);
            d_slots[iteration].store(args, args.position(step, row), coords.unit);
        }
    }
    exchange.close();
}

}  // namespace backward_pass
