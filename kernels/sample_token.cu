// Samples one token per row, with one block per row.
#include "sample_token.cuh"

struct Arguments {
    const Element* logits;  // [rows][cols]
    const float* bias;      // [cols]
    float* biased_logits;   // [rows][cols]
    u32* tokens;            // [rows]
    u32* sampled_tokens;    // [steps][rows]
    const RuntimeParams* params;
    int cols;
    int vocab;
    int step;
};

// GROUP_SIZE is the block's thread count.
template <int GROUP_SIZE>
DEVICE void sample_row(const Arguments& args) {
    size_t row = blockIdx.x;
    float* biased_logits = args.biased_logits + row * args.cols;
    for (int col = threadIdx.x; col < args.cols; col += GROUP_SIZE) {
        float2 pair = load_pair(args.logits + row * args.cols + col / 2 * 2);
        biased_logits[col] = (col % 2 ? pair.y : pair.x) + args.bias[col];
    }

    // No barrier is needed: in `sample_token`, a thread reads only the logits that it wrote.
    float* warp_partials = shared_as<float[THREADS / WARP_SIZE]>();
    const RuntimeParams params = *args.params;
    const u32 key = derive_sampling_key(params, row, args.step);
    auto noise = [&](int token) { return exponential_noise(key, token); };
    u32 token = sample_token<GROUP_SIZE>(biased_logits, args.vocab, params, noise, warp_partials);
    if (threadIdx.x == 0) {
        args.sampled_tokens[(size_t)args.step * gridDim.x + row] = token;
        args.tokens[row] = token;
    }
}

KERNEL(sample_token_by_warp) {
    sample_row<WARP_SIZE>(args);
}

KERNEL(sample_token_by_block) {
    sample_row<THREADS>(args);
}
