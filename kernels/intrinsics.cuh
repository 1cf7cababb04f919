// Everything that needs inline PTX or a GPU built-in. The CUDA simulator compiles the other files
// for the host, against its own version of this one: tests/cuda_sim/intrinsics.cuh.
#pragma once

#define DEVICE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
// NVRTC has no headers, and so no offsetof.
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)
#define BOUNDED_KERNEL(name, ...)                                                                  \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                                      \
        name(const __grid_constant__ Arguments args)
#define KERNEL(name) BOUNDED_KERNEL(name, THREADS)
// For a block that has a multiprocessor to itself. Without the second bound the compiler would
// spill registers to fit another block.
#define EXCLUSIVE_KERNEL(name) BOUNDED_KERNEL(name, THREADS, 1)

typedef unsigned u32;
typedef unsigned short u16;
typedef short i16;
typedef unsigned long long u64;

DEVICE char* shared_memory() {
    extern __shared__ __align__(128) char bytes[];
    return bytes;
}

DEVICE u32 shared_address(const void* pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

DEVICE u32 pack_halves(float low, float high) {
    u32 word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; "
        "cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
}

DEVICE float2 unpack_halves(u32 word) {
    float2 pair;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
}

// Relative error 2^-11, which is f16's own.
DEVICE float tanh_approx(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// Stops the compiler from hoisting anything computed from `word` out of the calling loop.
DEVICE void prevent_hoisting(u32& word) {
    asm volatile("" : "+r"(word));
}

DEVICE u32 shuffle_xor(u32 value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

DEVICE u32 shuffle(u32 value, int lane) {
    return __shfl_sync(~0u, value, lane);
}

// sums (16 x 8, f32) += a (16 x 16, f16) * b (16 x 8, f16), each distributed over the warp. Lane 4g
// + q holds rows g and g + 8 of `a` and `sums`, and column g of b. Of `a` and b it holds k = 2q, 2q
// + 1 and those plus 8; of `sums`, columns 2q and 2q + 1.
DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

// Loads four 8 x 8 f16 matrices from shared memory. Lane i addresses row i % 8 of matrix i / 8.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&words)[4], const void* row) {
    if (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
}

// Starts copying 16 bytes to shared memory, or zeros unless `valid`.
DEVICE void copy_async(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(valid ? 16 : 0)
                 : "memory");
#else
    *(uint4*)shared = valid ? *(const uint4*)global : make_uint4(0, 0, 0, 0);
#endif
}

// Commits the copies that this thread has started since the last commit, as one group.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Returns when at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void wait_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

DEVICE void prefetch(const void* global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// A poll takes up to about a microsecond, so the timeout is a few seconds.
constexpr int MAX_POLL_ATTEMPTS = 1 << 22;

// Call after each failed poll. It traps on timeout, so that a deadlock cannot hang the device.
DEVICE void check_poll_timeout(int attempt) {
    if (attempt >= MAX_POLL_ATTEMPTS) __trap();
}

// Two flagged words. Another block may write either at any time; each access is atomic, through L2.
struct alignas(16) FlaggedPair {
    u64 first;
    u64 second;
};

DEVICE void store_flagged(u64* global, u64 word) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(global), "l"(word) : "memory");
}

DEVICE void store_flagged_pair(u64* global, FlaggedPair words) {
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1,%2};" ::"l"(global), "l"(words.first),
                 "l"(words.second)
                 : "memory");
}

DEVICE FlaggedPair load_flagged_pair(const u64* global) {
    FlaggedPair words;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0,%1}, [%2];"
                 : "=l"(words.first), "=l"(words.second)
                 : "l"(global)
                 : "memory");
    return words;
}

#if __CUDA_ARCH__ >= 900
DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Maps `local` to the same offset in the shared memory of another block of the cluster.
DEVICE u32 cluster_address(const void* local, int block) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(local)), "r"(block));
    return address;
}

// The mbarrier completes a phase when the byte count given to `mbarrier_expect_tx` has arrived.
DEVICE void mbarrier_init(u64* mbarrier) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
            shared_address(mbarrier))
        : "memory");
}

DEVICE void mbarrier_expect_tx(u64* mbarrier, u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
        "r"(bytes)
        : "memory");
}

DEVICE void store_async(void* local, u64* mbarrier, int block, uint4 words) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                 "[%0], {%1,%2,%3,%4}, [%5];" ::"r"(cluster_address(local, block)),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w),
                 "r"(cluster_address(mbarrier, block))
                 : "memory");
}

DEVICE void store_async(void* local, u64* mbarrier, int block, u32 word) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 "
                 "[%0], %1, [%2];" ::"r"(cluster_address(local, block)),
                 "r"(word), "r"(cluster_address(mbarrier, block))
                 : "memory");
}

// Waits until the mbarrier completes `phase`, and traps on timeout. The bytes come from other
// blocks, so the acquire needs cluster scope, which is not the default.
DEVICE void mbarrier_wait(u64* mbarrier, u32 phase) {
    for (int attempt = 0; attempt < MAX_POLL_ATTEMPTS; attempt++) {
        u32 is_complete;
        asm volatile("{.reg .pred p; "
                     "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2, 1000; "
                     "selp.u32 %0, 1, 0, p;}"
                     : "=r"(is_complete)
                     : "r"(shared_address(mbarrier)), "r"(phase & 1)
                     : "memory");
        if (is_complete) return;
    }
    __trap();
}
#endif
