// The instructions that involve more than one thread, written from the PTX manual.
#include "scheduler.h"

SimThread* sim_thread;

void sim_trap(const char* cause) {
    cluster.error = cause;
    _longjmp(scheduler_context, 1);
}

void sim_yield() {
    sweep.has_polled = true;
    suspend_fiber();
}

bool sim_sync_block(bool predicate) {
    Block& block = *get_fiber().owner;
    bool& any = block.any_predicate[block.barrier.generation & 1];
    any = predicate || (block.barrier.arrived_count > 0 && any);
    cluster.has_progressed = true;
    wait_at_barrier(block.barrier);
    return any;
}

void sim_sync_cluster() {
    if (cluster.barrier.is_missing_one()) write_queue.flush();
    cluster.has_progressed = true;
    wait_at_barrier(cluster.barrier);
}

const SimLaneWords* sim_warp_gather(const void* words, int byte_count) {
    Warp& warp = *get_fiber().warp;
    SimLaneWords* lanes = warp.get_exchange().words;
    if (byte_count) memcpy(lanes[sim_thread->thread.x % WARP_SIZE], words, byte_count);
    wait_at_barrier(warp.barrier);
    return lanes;
}

static float unpack_half(unsigned word, int index) {
    return __builtin_bit_cast(_Float16, uint16_t(word >> 16 * index));
}

// Lane 4g + q holds rows g and g + 8 of `a` and of `sums`, and column g of `b`. Of `a` and `b` it
// holds k = 2q, 2q + 1, 2q + 8 and 2q + 9; of `sums`, columns 2q and 2q + 1.
void sim_mma(float sums[4], const unsigned a[4], unsigned b0, unsigned b1) {
    Warp& warp = *get_fiber().warp;
    auto& mma = warp.get_exchange().mma;
    int g = sim_thread->thread.x % WARP_SIZE / 4;
    int q = sim_thread->thread.x % 4;
    for (int half = 0; half < 2; half++) {
        for (int word = 0; word < 4; word++) {
            mma.a[g + word % 2 * 8][2 * q + half + word / 2 * 8] = unpack_half(a[word], half);
        }
        mma.b[2 * q + half][g] = unpack_half(b0, half);
        mma.b[2 * q + half + 8][g] = unpack_half(b1, half);
    }
    // The last lane to arrive multiplies for the whole warp.
    if (warp.barrier.is_missing_one()) {
        for (int row = 0; row < 16; row++) {
            MmaRow sum = {};
            for (int k = 0; k < 16; k++) {
                sum += mma.a[row][k] * mma.b[k];
            }
            mma.result[row] = sum;
        }
    }
    wait_at_barrier(warp.barrier);
    for (int index = 0; index < 4; index++) {
        sums[index] += mma.result[g + index / 2 * 8][2 * q + index % 2];
    }
}

void sim_store_relaxed(unsigned long long* target, unsigned long long value) {
    write_queue.push({target, {}, sizeof value, nullptr, nullptr}, &value);
}

static bool is_broken(const Mbarrier& mbarrier) {
    return cluster.launch->has_broken_mbarrier && mbarrier.has_completed_phase;
}

void sim_mbarrier_init(void* address) {
    *static_cast<Mbarrier*>(address) = {};
}

void sim_mbarrier_expect_tx(void* address, int byte_count) {
    Mbarrier& mbarrier = *static_cast<Mbarrier*>(address);
    if (is_broken(mbarrier)) return;
    if (mbarrier.has_arrived) sim_trap("an mbarrier got two arrivals in one phase");
    mbarrier.has_arrived = true;
    mbarrier.add_pending_bytes(byte_count);
    cluster.has_progressed = true;
}

void sim_mbarrier_wait(void* address, unsigned parity) {
    const Mbarrier& mbarrier = *static_cast<Mbarrier*>(address);
    while (mbarrier.parity == parity && !is_broken(mbarrier)) {
        sim_yield();
    }
}

void sim_store_async(void* local, void* mbarrier, int block_rank, const void* bytes,
                     int byte_count) {
    if (unsigned(block_rank) >= cluster.blocks.size()) sim_trap("st.async left its cluster");
    if (uintptr_t(local) % byte_count != 0) sim_trap("st.async has a misaligned address");
    Block& receiver = cluster.blocks[block_rank];
    auto map_address = [&](void* address) -> void* {
        return receiver.shared.data() + (static_cast<char*>(address) - sim_thread->shared);
    };
    Mbarrier* remote_mbarrier = static_cast<Mbarrier*>(map_address(mbarrier));
    write_queue.push({map_address(local), {}, byte_count, remote_mbarrier, &receiver}, bytes);
}
