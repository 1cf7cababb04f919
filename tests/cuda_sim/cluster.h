// The state of the running cluster. The blocks of a cooperative launch count as one cluster, and a
// block of an ordinary launch as a cluster of one.
#pragma once
#include <setjmp.h>

#include <cstdint>
#include <vector>

#include "runtime.h"

constexpr unsigned WARP_SIZE = 32;
constexpr size_t STACK_BYTES = 64 << 10;
// Fills new memory, so that every uninitialised float is NaN.
constexpr char POISON = char(0xff);

typedef void (*Kernel)(const void* arguments);

struct Launch {
    Kernel kernel;
    std::vector<char> arguments;
    SimIndex grid;
    unsigned block_threads;
    unsigned shared_bytes;
    unsigned cluster_size;
    bool has_broken_mbarrier;
    bool drops_writes;
};

struct Barrier {
    unsigned member_count = 0;
    unsigned arrived_count = 0;
    unsigned generation = 0;

    bool is_missing_one() const {
        return arrived_count + 1 == member_count;
    }
};

typedef float MmaRow __attribute__((vector_size(8 * sizeof(float)), aligned(sizeof(float))));

// The operands and the result of one collective instruction.
union WarpExchange {
    SimLaneWords words[WARP_SIZE];
    struct {
        float a[16][16];
        MmaRow b[16];
        MmaRow result[16];
    } mma;
};

struct Warp {
    Barrier barrier;
    // The scheduler runs a slow warp in only a fraction of its passes.
    bool is_slow;
    // Double-buffered, because a lane starts its next instruction while others read this one's.
    WarpExchange exchanges[2];

    WarpExchange& get_exchange() {
        return exchanges[barrier.generation & 1];
    }
};

struct Block {
    Barrier barrier;
    unsigned live_thread_count;
    std::vector<char> shared;
    // Double-buffered, because a fast thread reaches the next barrier before a slow one leaves
    // this.
    bool any_predicate[2];
};

struct FiberState {
    jmp_buf context;
    bool has_exited;
    // The fiber is blocked while `barrier` is not null and is still in `generation`.
    const Barrier* barrier;
    unsigned generation;
    Warp* warp;
    Block* owner;
};

// One CUDA thread.
struct Fiber : FiberState, SimThread {
    char stack[STACK_BYTES];

    bool is_runnable() const {
        return !has_exited && !(barrier && barrier->generation == generation);
    }
};

struct Cluster {
    const Launch* launch;
    Barrier barrier;
    std::vector<Block> blocks;
    std::vector<Warp> warps;
    unsigned live_thread_count;
    // Set by whatever can unblock another warp: an arrival at a barrier, a write or an exit.
    bool has_progressed;
    // The cause of the error that ended the launch, or null.
    const char* error;
};

inline Cluster cluster;

inline Fiber& get_fiber() {
    return *static_cast<Fiber*>(sim_thread);
}

// The finaliser of SplitMix64.
inline uint64_t mix_bits(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}
