// The interface between a simulated kernel and the simulated device.
#pragma once

struct SimIndex {
    unsigned x;
    unsigned y;
};

// An asynchronous copy that has not completed. A null `target` marks the end of a group.
struct SimCopy {
    void* target;
    char bytes[16];
};

constexpr int SIM_MAX_COPIES = 256;

struct SimThread {
    SimIndex thread;
    SimIndex block;
    SimIndex grid;
    char* shared;
    int pending_copies;
    SimCopy copies[SIM_MAX_COPIES];
};

// One lane's contribution to a warp-collective instruction.
typedef unsigned SimLaneWords[8];

extern "C" {
// The running thread.
extern SimThread* sim_thread;

// Ends the launch with a sticky error, and prints `cause`.
[[noreturn]] void sim_trap(const char* cause);

// Suspends a thread whose poll of memory failed. The scheduler detects a deadlock.
void sim_yield();

// Returns whether any thread of the block passed a true `predicate`.
bool sim_sync_block(bool predicate);
void sim_sync_cluster();

// Takes `byte_count` bytes from each lane of the warp, and returns those of all 32.
const SimLaneWords* sim_warp_gather(const void* words, int byte_count);

// `mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32`
void sim_mma(float sums[4], const unsigned a[4], unsigned b0, unsigned b1);

// A relaxed store to global memory, which other threads observe after a delay.
void sim_store_relaxed(unsigned long long* target, unsigned long long value);

// An mbarrier that expects one arrival in each phase.
void sim_mbarrier_init(void* mbarrier);
void sim_mbarrier_expect_tx(void* mbarrier, int byte_count);
void sim_mbarrier_wait(void* mbarrier, unsigned parity);

// `st.async`: after a delay, writes up to 16 bytes at the offset of `local` in the shared memory of
// the cluster's block `block_rank`, and reports them to that block's `mbarrier`.
void sim_store_async(void* local, void* mbarrier, int block_rank, const void* bytes,
                     int byte_count);
}
