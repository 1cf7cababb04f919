// The collective operations by which the shards of a block group exchange state tiles each round.
//
//   open        precedes the first round, and `close` follows the last;
//   all_gather  sends one thread's pair of its shard's `state_tile` to every shard;
//   send        sends four pairs of `state_tile`, from `first_pair` on, to shard `receiver`;
//   receive     returns once `state_tiles` holds what every shard sent in `round`.
//
// Rounds are double-buffered: no block can send round r + 2 before receiving all of round r + 1,
// and each block sends round r + 1 only after it has read round r.
#pragma once
#include "flagged_words.cuh"
#include "persistent.cuh"

// Whether every shard receives the same tiles, or each its own.
enum class Collective {
    ALL_GATHER,
    REDUCE_SCATTER
};

// A cooperative launch double-buffers in global memory, and barriers guard its one shared copy.
constexpr int BUFFERS = IN_GRID ? 1 : 2;

DEVICE int buffer_for_round(int round) {
    return round & (BUFFERS - 1);
}

#if IN_BLOCK

template <Collective>
struct Exchange {
    const ThreadCoords& coords;
    u64* mbarriers;

    DEVICE void open() const {
        // A fast warp would read the first state before a slow one has written its part.
        __syncthreads();
    }

    DEVICE void all_gather(int, StateTile& state_tile, int pair, Pair word) const {
        state_tile.pairs[pair] = word;
    }

    DEVICE void send(int, StateTile& state_tile, int first_pair, int, uint4 words) const {
        *(uint4*)&state_tile.pairs[first_pair] = words;
    }

    DEVICE void receive(int, StateTile*) const {
        // A fast warp would read a tile that a slow one has not written.
        __syncthreads();
    }

    DEVICE void close() const {}
};

#elif IN_CLUSTER

// Blocks write to each other's shared memory with `st.async`, which completes on an mbarrier.
template <Collective>
struct Exchange {
    const ThreadCoords& coords;
    u64* mbarriers;  // [BUFFERS]
    u32 round_bytes = coords.shard_count * sizeof(StateTile);

    DEVICE void open() const {
        if (threadIdx.x == 0) {
            UNROLL
            for (int buffer = 0; buffer < BUFFERS; buffer++) {
                mbarrier_init(&mbarriers[buffer]);
                mbarrier_expect_tx(&mbarriers[buffer], round_bytes);
            }
        }
        // A fast block would signal an uninitialized mbarrier, or overwrite the state in global
        // memory before a slow block has read it.
        cluster_sync();
    }

    // One store carries four words, so four lanes gather theirs, and each of the four sends them to
    // a quarter of the blocks.
    DEVICE void all_gather(int round, StateTile& state_tile, int pair, Pair word) const {
        int quad = coords.lane & ~3;
        uint4 words;
        words.x = shuffle(word, quad);
        words.y = shuffle(word, quad + 1);
        words.z = shuffle(word, quad + 2);
        words.w = shuffle(word, quad + 3);
        UNROLL
        for (int first = 0; first < SHARDS; first += 4) {
            int receiver = first + coords.lane % 4;
            if (receiver < coords.shard_count) send(round, state_tile, pair & ~3, receiver, words);
        }
    }

    DEVICE void send(int round, StateTile& state_tile, int first_pair, int receiver,
                     uint4 words) const {
        store_async(&state_tile.pairs[first_pair], &mbarriers[buffer_for_round(round)], receiver,
                    words);
    }

    DEVICE void receive(int round, StateTile*) const {
        // A thread would read tiles that are still in flight.
        mbarrier_wait(&mbarriers[buffer_for_round(round)], round / 2);
        if (threadIdx.x == 0) mbarrier_expect_tx(&mbarriers[buffer_for_round(round)], round_bytes);
    }

    DEVICE void close() const {
        // A block would exit while its stores are still in flight.
        cluster_sync();
    }
};

#elif IN_GRID

// Blocks exchange flagged words, one pair each, through the scratch buffer in L2. The launch is
// cooperative, so all blocks are co-resident.
//
// The scratch starts zeroed, and is [block group][2][receiver, for REDUCE_SCATTER][sender][PAIRS].
// `seq_len` is at least 2, so a block stores the final state only after it has received from every
// other block, which by then has read the initial state.
template <Collective COLLECTIVE>
struct Exchange {
    // Loads that a thread issues before it checks their flags.
    static constexpr int LOADS_IN_FLIGHT = 4;

    const ThreadCoords& coords;
    u64* mbarriers;
    int buffer_words = coords.shard_count * PAIRS;

    DEVICE u64* receive_buffer(int round, int receiver) const {
        int index = 2 * coords.block_group + round % 2;
        if (COLLECTIVE == Collective::REDUCE_SCATTER) index = index * coords.shard_count + receiver;
        return (u64*)coords.args.scratch + index * buffer_words;
    }

    DEVICE void open() const {
        // A fast warp would read the first state before a slow one has written its part.
        __syncthreads();
    }

    DEVICE void all_gather(int round, StateTile&, int pair, Pair word) const {
        store_flagged(receive_buffer(round, 0) + coords.shard * PAIRS + pair,
                      pack_flagged(round, word));
    }

    DEVICE void send(int round, StateTile&, int first_pair, int receiver, uint4 words) const {
        u64* destination = receive_buffer(round, receiver) + coords.shard * PAIRS + first_pair;
        store_flagged_pair(destination,
                           {pack_flagged(round, words.x), pack_flagged(round, words.y)});
        store_flagged_pair(destination + 2,
                           {pack_flagged(round, words.z), pack_flagged(round, words.w)});
    }

    // Copies this thread's words from `first` on, and returns whether all carry `round`'s flag.
    DEVICE bool poll_words(int round, Pair* pairs, int first) const {
        const u64* flagged_words = receive_buffer(round, coords.shard);
        FlaggedPair loaded[LOADS_IN_FLIGHT];
        UNROLL
        for (int load = 0; load < LOADS_IN_FLIGHT; load++) {
            int index = first + load * 2 * THREADS;
            loaded[load] = {pack_flagged(round, 0), pack_flagged(round, 0)};
            if (index < buffer_words) loaded[load] = load_flagged_pair(flagged_words + index);
        }
        bool have_arrived = true;
        UNROLL
        for (int load = 0; load < LOADS_IN_FLIGHT; load++) {
            int index = first + load * 2 * THREADS;
            have_arrived &= has_round_flags(round, loaded[load]);
            if (index < buffer_words) *(uint2*)(pairs + index) = unpack_flagged(loaded[load]);
        }
        return have_arrived;
    }

    DEVICE void receive(int round, StateTile* state_tiles) const {
        UNROLL_BY(1)
        for (int first = 2 * threadIdx.x; first < buffer_words;
             first += LOADS_IN_FLIGHT * 2 * THREADS) {
            for (int attempt = 0; !poll_words(round, (Pair*)state_tiles, first); attempt++) {
                check_poll_timeout(attempt);
            }
        }
        // A fast warp would read a tile that a slow one has not copied.
        __syncthreads();
    }

    DEVICE void close() const {}
};

// Zeroes the scratch before each cooperative launch, two flagged words per thread.
KERNEL(persistent_clear) {
    ((uint4*)args.scratch)[global_thread_index()] = make_uint4(0, 0, 0, 0);
}

#endif
