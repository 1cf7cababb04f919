// The all-gather by which the blocks that sample one sequence exchange their shards of a vector.
//
//   open     precedes the first round, and `close` follows the last;
//   publish  sends `vector[index]`, whose value every lane of the warp has, to every block;
//   receive  returns once this block's `vector` holds all `count` values of `round`.
//
// Rounds are double-buffered: no block can publish round r + 2 before receiving all of round r + 1,
// and each block publishes round r + 1 only after all its warps have received round r. So every
// block must publish at least one value in every round.
#pragma once
#include "flagged_words.cuh"

struct BlockGroup {
    int blocks;
    u64* mbarriers;      // [2] in shared memory, for a cluster
    u64* flagged_words;  // [2][max_len], initially zero, for a cooperative launch
    int max_len;

#if IN_CLUSTER
    // Blocks write to each other's shared memory with `st.async`, which completes on an mbarrier.

    DEVICE void open() const {
        if (threadIdx.x < 2) mbarrier_init(&mbarriers[threadIdx.x]);
        // A fast block would signal an uninitialized mbarrier, and a fast warp would read what a
        // slow one has not loaded.
        cluster_sync();
    }

    DEVICE void publish(int round, float* vector, int index, float value) const {
        int receiver = threadIdx.x % WARP_SIZE;
        if (receiver < blocks) {
            store_async(vector + index, &mbarriers[round % 2], receiver, __float_as_uint(value));
        }
    }

    DEVICE void receive(int round, float*, int count) const {
        if (threadIdx.x == 0) mbarrier_expect_tx(&mbarriers[round % 2], count * sizeof(float));
        mbarrier_wait(&mbarriers[round % 2], round / 2);
        // A warp with nothing to publish would fall two rounds behind, and miss a phase.
        __syncthreads();
    }

    DEVICE void close() const {
        // A block would exit while its stores are still in flight.
        cluster_sync();
    }
#else
    // One block, or several blocks of a cooperative launch that exchange flagged words through L2.

    DEVICE void open() const {
        // A fast warp would read what a slow one has not loaded.
        __syncthreads();
    }

    DEVICE u64* receive_buffer(int round) const {
        return flagged_words + round % 2 * max_len;
    }

    DEVICE void publish(int round, float* vector, int index, float value) const {
        if (threadIdx.x % WARP_SIZE != 0) return;
        if (blocks == 1) {
            vector[index] = value;
        } else {
            store_flagged(receive_buffer(round) + index,
                          pack_flagged(round, __float_as_uint(value)));
        }
    }

    DEVICE void receive(int round, float* vector, int count) const {
        UNROLL_BY(1)
        for (int index = 2 * threadIdx.x; blocks > 1 && index < count; index += 2 * THREADS) {
            FlaggedPair loaded = load_flagged_pair(receive_buffer(round) + index);
            for (int attempt = 0; !has_round_flags(round, loaded); attempt++) {
                check_poll_timeout(attempt);
                loaded = load_flagged_pair(receive_buffer(round) + index);
            }
            *(uint2*)(vector + index) = unpack_flagged(loaded);
        }
        // A fast warp would read values that a slow one has not written.
        __syncthreads();
    }

    DEVICE void close() const {}
#endif
};
