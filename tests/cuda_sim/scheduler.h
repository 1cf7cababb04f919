// Runs a grid on one host thread, one cluster at a time, with each CUDA thread as a fiber.
//
// SIM_SEED decides the order of clusters, warps and lanes, which warps are slow, and where a warp
// is preempted. A kernel with a missing barrier therefore computes a wrong result.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <numeric>

#include "cluster.h"
#include "settings.h"
#include "write_queue.h"

// These bytes follow a block's shared memory, and must still be POISON when the block exits.
constexpr unsigned GUARD_BYTES = 256;
// More consecutive passes over all warps without progress are a deadlock.
constexpr unsigned MAX_IDLE_PASSES = 4;
// The reciprocals of the probabilities that a block or a warp is slow, that a slow warp runs in a
// pass, and that a warp is preempted after a collective instruction.
constexpr unsigned SLOW_ODDS = 8;
constexpr unsigned SLOW_RUN_ODDS = 4;
constexpr unsigned PREEMPTION_ODDS = 32;

// Fibers are created on demand, and reused by every launch.
inline std::vector<Fiber*> fibers;
inline jmp_buf scheduler_context;

// One pass over the lanes of a warp, in the order `position ^ lane_mask`.
inline struct {
    Fiber** lanes;
    unsigned lane_mask;
    unsigned position;
    bool has_polled;
} sweep;

inline uint64_t next_random() {
    static uint64_t state = mix_bits(get_setting("SIM_SEED", 0));
    return mix_bits(state += 0x9e3779b97f4a7c15);
}

inline bool sample_one_in(unsigned odds) {
    return next_random() % odds == 0;
}

inline std::vector<unsigned> sample_permutation(unsigned count) {
    std::vector<unsigned> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    for (; count > 1; count--) {
        std::swap(indices[count - 1], indices[next_random() % count]);
    }
    return indices;
}

// Switches to the sweep's next runnable lane, or to the scheduler after the last. Unlike
// swapcontext, _setjmp and _longjmp make no system call.
[[noreturn]] inline void resume_next_lane() {
    while (sweep.position < WARP_SIZE) {
        Fiber* fiber = sweep.lanes[sweep.position++ ^ sweep.lane_mask];
        if (!fiber->is_runnable()) continue;
        sim_thread = fiber;
        _longjmp(fiber->context, 1);
    }
    _longjmp(scheduler_context, 1);
}

inline void suspend_fiber() {
    if (!_setjmp(get_fiber().context)) resume_next_lane();
}

inline void wait_at_barrier(Barrier& barrier) {
    if (barrier.is_missing_one()) {
        barrier.arrived_count = 0;
        barrier.generation++;
        return;
    }
    barrier.arrived_count++;
    Fiber& fiber = get_fiber();
    fiber.barrier = &barrier;
    fiber.generation = barrier.generation;
    suspend_fiber();
    fiber.barrier = nullptr;
}

inline void run_fiber() {
    for (;;) {
        suspend_fiber();
        cluster.launch->kernel(cluster.launch->arguments.data());
        get_fiber().has_exited = true;
        get_fiber().owner->live_thread_count--;
        cluster.live_thread_count--;
        cluster.has_progressed = true;
    }
}

inline void add_fiber() {
    Fiber* fiber = fibers.emplace_back(new Fiber);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = fiber->stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_fiber, 0);
    sim_thread = fiber;
    // With the sweep finished, the new fiber's first suspension returns here.
    sweep.position = WARP_SIZE;
    if (!_setjmp(scheduler_context)) setcontext(&context);
}

inline void start_cluster(const Launch& launch, SimIndex first_block) {
    unsigned thread_count = launch.block_threads * launch.cluster_size;
    cluster.barrier = {thread_count};
    cluster.live_thread_count = thread_count;
    cluster.blocks.resize(launch.cluster_size);
    cluster.warps.resize(thread_count / WARP_SIZE);
    write_queue.reseed(next_random());

    unsigned index = 0;
    for (unsigned rank = 0; rank < launch.cluster_size; rank++) {
        Block& block = cluster.blocks[rank];
        block.barrier = {launch.block_threads};
        block.live_thread_count = launch.block_threads;
        block.shared.assign(launch.shared_bytes + GUARD_BYTES, POISON);
        bool is_block_slow = launch.cluster_size > 1 && sample_one_in(SLOW_ODDS);
        for (unsigned thread = 0; thread < launch.block_threads; thread++, index++) {
            Warp& warp = cluster.warps[index / WARP_SIZE];
            if (thread % WARP_SIZE == 0) {
                warp.barrier = {WARP_SIZE};
                warp.is_slow = is_block_slow || sample_one_in(SLOW_ODDS);
            }
            Fiber& fiber = *fibers[index];
            fiber.has_exited = false;
            fiber.barrier = nullptr;
            fiber.warp = &warp;
            fiber.owner = &block;
            fiber.thread = {thread, 0};
            fiber.block = {first_block.x + rank, first_block.y};
            fiber.grid = launch.grid;
            fiber.shared = block.shared.data();
            fiber.pending_copies = 0;
        }
    }
}

// Runs each runnable lane of a warp until it is suspended.
inline void sweep_lanes(unsigned warp_index) {
    sweep = {&fibers[WARP_SIZE * warp_index], unsigned(next_random() % WARP_SIZE), 0, false};
    if (!_setjmp(scheduler_context)) resume_next_lane();
}

// Runs a warp until it waits for another warp or, unless `is_fair`, until it is preempted.
inline void run_warp(unsigned warp_index, bool is_fair) {
    const Warp& warp = cluster.warps[warp_index];
    if (!is_fair && warp.is_slow && !sample_one_in(SLOW_RUN_ODDS)) return;
    while (!cluster.error) {
        unsigned generation = warp.barrier.generation;
        sweep_lanes(warp_index);
        if (generation == warp.barrier.generation || sweep.has_polled) return;
        if (!is_fair && sample_one_in(PREEMPTION_ODDS)) return;
    }
}

inline void run_cluster(const Launch& launch, SimIndex first_block) {
    start_cluster(launch, first_block);
    for (unsigned idle_passes = 0; cluster.live_thread_count > 0 && !cluster.error;) {
        // After an idle pass nothing is delayed, so that only a deadlock causes several in a row.
        bool is_fair = idle_passes > 0;
        cluster.has_progressed = false;
        for (unsigned warp_index : sample_permutation(cluster.warps.size())) {
            run_warp(warp_index, is_fair);
        }
        is_fair ? write_queue.flush() : write_queue.advance();
        idle_passes = cluster.has_progressed ? 0 : idle_passes + 1;
        if (idle_passes > MAX_IDLE_PASSES) cluster.error = "deadlock: every live thread is waiting";
    }
    write_queue.flush();
    for (const Block& block : cluster.blocks) {
        if (std::count(block.shared.end() - GUARD_BYTES, block.shared.end(), POISON) <
            GUARD_BYTES) {
            cluster.error = "a block wrote past the end of its shared memory";
        }
    }
}

// Returns the cause of an error, or null. An error abandons the fibers, so no launch may follow it.
inline const char* run_grid(const Launch& launch) {
    while (fibers.size() < launch.block_threads * launch.cluster_size) {
        add_fiber();
    }
    cluster.launch = &launch;
    unsigned clusters_per_row = launch.grid.x / launch.cluster_size;
    for (unsigned index : sample_permutation(clusters_per_row * launch.grid.y)) {
        run_cluster(launch,
                    {index % clusters_per_row * launch.cluster_size, index / clusters_per_row});
        if (cluster.error) break;
    }
    return cluster.error;
}
