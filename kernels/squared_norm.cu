// The sum of squares, in a fixed order: each block writes one partial, and a second launch of one
// block adds the partials.
#include "common.cuh"

struct Arguments {
    const float* source;  // [len]
    float* result;        // [blocks]
    u64 len;
    int sums_partials;  // `source` holds partials, which are already squared.
};

KERNEL(squared_norm) {
    float sum = 0;
    if (args.sums_partials) {
        for (size_t index = threadIdx.x; index < args.len; index += THREADS) {
            sum += args.source[index];
        }
    } else {
        UNROLL_BY(4)
        for (size_t index = global_thread_index(); index < args.len / 4;
             index += gridDim.x * THREADS) {
            float4 values = ((const float4*)args.source)[index];
            sum += values.x * values.x + values.y * values.y + values.z * values.z +
                   values.w * values.w;
        }
    }
    sum = reduce<THREADS>(sum, Sum(), shared_as<float[THREADS / WARP_SIZE]>());
    if (threadIdx.x == 0) args.result[blockIdx.x] = sum;
}
