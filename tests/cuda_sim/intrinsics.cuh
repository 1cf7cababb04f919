// The host version of kernels/intrinsics.cuh, written from the PTX manual, with the parts of CUDA
// C++ that the kernels use.
#pragma once
#include "runtime.h"

#define DEVICE inline
#define UNROLL
#define UNROLL_BY(count)
#define OFFSET_OF __builtin_offsetof
#define EXCLUSIVE_KERNEL KERNEL
// The driver finds the kernel by its name.
#define KERNEL(name)                                                                               \
    static void name##_body(const Arguments& args);                                                \
    extern "C" void name(const void* args) {                                                       \
        name##_body(*(const Arguments*)args);                                                      \
    }                                                                                              \
    static void name##_body(const Arguments& args)

// CUDA C++.

#define threadIdx (sim_thread->thread)
#define blockIdx (sim_thread->block)
#define gridDim (sim_thread->grid)
#define __syncthreads() sim_sync_block(false)
#define __syncthreads_or sim_sync_block
#define __expf __builtin_expf
#define expf __builtin_expf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf

typedef unsigned u32;
typedef unsigned short u16;
typedef short i16;
typedef unsigned long long u64;
typedef __SIZE_TYPE__ size_t;

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    u32 x, y;
};

struct alignas(16) uint4 {
    u32 x, y, z, w;
};

inline float2 make_float2(float x, float y) {
    return {x, y};
}

inline float4 make_float4(float x, float y, float z, float w) {
    return {x, y, z, w};
}

inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) {
    return {x, y, z, w};
}

template <typename T>
T min(T a, T b) {
    return a < b ? a : b;
}

template <typename T>
T max(T a, T b) {
    return a < b ? b : a;
}

// Fibers switch only index barriers and polls, so these are atomic. Float atomics are deliberately
// absent, because their result would depend on the order of threads.
inline int atomicAdd(int* address, int value) {
    int old = *address;
    *address = u32(old) + u32(value);
    return old;
}

inline u32 atomicExch(u32* address, u32 value) {
    u32 old = *address;
    *address = value;
    return old;
}

inline u32 atomicCAS(u32* address, u32 expected, u32 value) {
    return *address == expected ? atomicExch(address, value) : *address;
}

inline float __uint_as_float(u32 bits) {
    return __builtin_bit_cast(float, bits);
}

inline u32 __float_as_uint(float value) {
    return __builtin_bit_cast(u32, value);
}

inline void __syncwarp() {
    sim_warp_gather(nullptr, 0);
}

// Each nibble of `selector` selects one of the eight bytes.
inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
    u64 bytes = (u64)high << 32 | low;
    u32 word = 0;
    for (int index = 0; index < 4; index++) {
        int selected = (selector >> 4 * index) & 7;
        word |= u32((bytes >> 8 * selected) & 0xff) << 8 * index;
    }
    return word;
}

// The functions of kernels/intrinsics.cuh.

inline char* shared_memory() {
    return sim_thread->shared;
}

inline int sim_get_lane() {
    return threadIdx.x % 32;
}

inline u16 sim_get_half_bits(u32 word, int index) {
    return word >> 16 * index;
}

inline float sim_unpack_half(u32 word, int index) {
    return __builtin_bit_cast(_Float16, sim_get_half_bits(word, index));
}

inline u32 pack_halves(float low, float high) {
    u32 low_bits = __builtin_bit_cast(u16, _Float16(low));
    u32 high_bits = __builtin_bit_cast(u16, _Float16(high));
    return low_bits | high_bits << 16;
}

inline float2 unpack_halves(u32 word) {
    return {sim_unpack_half(word, 0), sim_unpack_half(word, 1)};
}

inline float tanh_approx(float x) {
    return _Float16(tanhf(x));
}

inline void prevent_hoisting(u32&) {}

inline u32 shuffle(u32 value, int lane) {
    return sim_warp_gather(&value, sizeof value)[lane][0];
}

inline u32 shuffle_xor(u32 value, int mask) {
    return shuffle(value, sim_get_lane() ^ mask);
}

inline void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    sim_mma(sums, a, b0, b1);
}

// Lane 4g + q receives columns 2q and 2q + 1 of row g of each matrix.
template <bool TRANSPOSE>
void load_matrices(u32 (&words)[4], const void* row) {
    uint4 own = *(const uint4*)row;
    const SimLaneWords* lanes = sim_warp_gather(&own, sizeof own);
    int g = sim_get_lane() / 4;
    int q = sim_get_lane() % 4;
    for (int matrix = 0; matrix < 4; matrix++) {
        const SimLaneWords* rows = lanes + 8 * matrix;
        if (TRANSPOSE) {
            u32 low = sim_get_half_bits(rows[2 * q][g / 2], g % 2);
            u32 high = sim_get_half_bits(rows[2 * q + 1][g / 2], g % 2);
            words[matrix] = low | high << 16;
        } else {
            words[matrix] = rows[g][q];
        }
    }
}

inline SimCopy& sim_push_copy() {
    if (sim_thread->pending_copies == SIM_MAX_COPIES) sim_trap("too many pending copies");
    return sim_thread->copies[sim_thread->pending_copies++];
}

// A copy completes as late as possible, and its target holds NaN until then.
inline void copy_async(void* shared, const void* global, bool valid) {
    uint4 words = valid ? *(const uint4*)global : uint4{};
    SimCopy& copy = sim_push_copy();
    copy.target = shared;
    __builtin_memcpy(copy.bytes, &words, sizeof words);
    *(uint4*)shared = {~0u, ~0u, ~0u, ~0u};
}

inline void commit_copies() {
    sim_push_copy().target = nullptr;
}

template <int PENDING>
void wait_copies() {
    // All copies complete, except the newest PENDING groups and those not yet committed.
    SimCopy* copies = sim_thread->copies;
    int completed_count = sim_thread->pending_copies;
    for (int groups = 0; completed_count > 0; completed_count--) {
        bool ends_group = !copies[completed_count - 1].target;
        if (ends_group && groups == PENDING) break;
        if (ends_group) groups++;
    }
    for (int index = 0; index < completed_count; index++) {
        SimCopy& copy = copies[index];
        if (copy.target) __builtin_memcpy(copy.target, copy.bytes, sizeof copy.bytes);
    }
    sim_thread->pending_copies -= completed_count;
    __builtin_memmove(copies, copies + completed_count,
                      sim_thread->pending_copies * sizeof *copies);
}

// Reads, so that an address outside every buffer faults.
inline void prefetch(const void* global) {
    *(const volatile char*)global;
}

// The scheduler detects a deadlock, so `attempt` needs no limit.
inline void check_poll_timeout(int attempt) {
    sim_yield();
}

struct alignas(16) FlaggedPair {
    u64 first;
    u64 second;
};

inline void store_flagged(u64* global, u64 word) {
    sim_store_relaxed(global, word);
}

// Only each word is atomic, so the two arrive separately.
inline void store_flagged_pair(u64* global, FlaggedPair words) {
    FlaggedPair* target = (FlaggedPair*)global;
    sim_store_relaxed(&target->first, words.first);
    sim_store_relaxed(&target->second, words.second);
}

inline FlaggedPair load_flagged_pair(const u64* global) {
    return *(const FlaggedPair*)global;
}

inline void cluster_sync() {
    sim_sync_cluster();
}

inline void mbarrier_init(u64* mbarrier) {
    sim_mbarrier_init(mbarrier);
}

inline void mbarrier_expect_tx(u64* mbarrier, u32 bytes) {
    sim_mbarrier_expect_tx(mbarrier, bytes);
}

template <typename Words>
void store_async(void* local, u64* mbarrier, int block, Words words) {
    sim_store_async(local, mbarrier, block, &words, sizeof words);
}

inline void mbarrier_wait(u64* mbarrier, u32 phase) {
    sim_mbarrier_wait(mbarrier, phase & 1);
}
