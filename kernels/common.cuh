// Element types, token flags, random numbers and reductions.
//
// The host defines HALF (the compute dtype is f16), THREADS (per block) and SHARED_BYTES for every
// kernel.
#pragma once
#include "arguments.cuh"
#include "intrinsics.cuh"

constexpr int WARP_SIZE = 32;
constexpr float MAX_FLOAT = 3.4028234e38f;
// Less than every logit, but finite, so that LOWEST - LOWEST is not NaN.
constexpr float LOWEST = -3e38f;

// These three mirror `RuntimeParams` and its flags in src/ops.
constexpr u32 RESET = 1u << 31;
constexpr u32 IGNORE = ~0u;

struct RuntimeParams {
    u32 seed;
    u32 first_row;
    u32 position;
    float gradient_scale;
    float lr_scale;
    float first_moment_correction;
    float second_moment_correction;
    float temperature;
    u32 top_k;
    float top_p;
    float min_p;
    float ngram_lr_scale;
};

// Returns the table row for `token`, clamped to `rows - 1`.
DEVICE u32 clamp_table_row(u32 token, u32 rows) {
    return min(token & ~RESET, rows - 1);
}

// Elements are loaded in adjacent pairs, or in chunks of 16 bytes, the widest load.
#if HALF
typedef u16 Element;
typedef u32 Pair;

DEVICE float2 unpack_pair(Pair pair) {
    return unpack_halves(pair);
}

DEVICE Pair pack_pair(float2 pair) {
    return pack_halves(pair.x, pair.y);
}
#else
typedef float Element;
typedef float2 Pair;

DEVICE float2 unpack_pair(Pair pair) {
    return pair;
}

DEVICE Pair pack_pair(float2 pair) {
    return pair;
}
#endif

// Elements per chunk.
constexpr int CHUNK = 16 / sizeof(Element);

struct alignas(16) Chunk {
    Pair pairs[CHUNK / 2];
};

DEVICE float2 load_pair(const Element* address) {
    return unpack_pair(*(const Pair*)address);
}

DEVICE void store_pair(Element* address, float2 pair) {
    *(Pair*)address = pack_pair(pair);
}

DEVICE float2 operator+(float2 a, float2 b) {
    return make_float2(a.x + b.x, a.y + b.y);
}

DEVICE float2 operator*(float factor, float2 a) {
    return make_float2(factor * a.x, factor * a.y);
}

DEVICE float2 zero_pair() {
    return make_float2(0, 0);
}

DEVICE size_t global_thread_index() {
    return (size_t)blockIdx.x * THREADS + threadIdx.x;
}

template <typename T>
DEVICE T& shared_as() {
    static_assert(sizeof(T) <= SHARED_BYTES, "the host requests too little shared memory");
    return *(T*)shared_memory();
}

// Counter-based random word. Mirrors `hash_index` in random.rs.
DEVICE u32 hash_index(u32 key, u32 index) {
    u32 x = key ^ ((index + 1) * 0x9e3779b9u);
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

// Returns false for NaN too.
DEVICE bool is_finite(float squared_norm) {
    return squared_norm <= MAX_FLOAT;
}

struct Sum {
    DEVICE float operator()(float a, float b) const {
        return a + b;
    }
};

struct Max {
    DEVICE float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
};

// Reduces one value per thread over GROUP_SIZE threads, in a fixed order, and returns the result to
// all of them. The group is a warp or the block; a block needs one float of `warp_partials` per
// warp.
template <int GROUP_SIZE, typename Combine>
DEVICE float reduce(float value, Combine combine, float* warp_partials = nullptr) {
    UNROLL
    for (int mask = WARP_SIZE / 2; mask > 0; mask /= 2) {
        float other = __uint_as_float(shuffle_xor(__float_as_uint(value), mask));
        value = combine(value, other);
    }
    if (GROUP_SIZE > WARP_SIZE) {
        // A slow warp may still be reading `warp_partials` for the last reduction.
        __syncthreads();
        if (threadIdx.x % WARP_SIZE == 0) warp_partials[threadIdx.x / WARP_SIZE] = value;
        // A fast warp would read `warp_partials` before a slow one has written its value.
        __syncthreads();
        value = warp_partials[0];
        UNROLL
        for (int warp = 1; warp < GROUP_SIZE / WARP_SIZE; warp++) {
            value = combine(value, warp_partials[warp]);
        }
    }
    return value;
}
