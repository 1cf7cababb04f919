// Softmax cross-entropy, one warp per row. With a `gradient_scale`, the logits are overwritten with
// their gradient.
#include "common.cuh"

struct Arguments {
    Element* logits;     // [rows][cols]
    const float* bias;   // [cols]
    const u32* targets;  // [rows]
    float* losses;       // [rows]
    int rows;
    int cols;
    int vocab;             // Columns from `vocab` on are padding.
    float gradient_scale;  // Zero computes only the losses.
};

KERNEL(cross_entropy) {
    size_t row = global_thread_index() / WARP_SIZE;
    if (row >= args.rows) return;

    // Each lane handles one pair of columns in every STRIDE.
    constexpr int STRIDE = 2 * WARP_SIZE;
    const int first = threadIdx.x % WARP_SIZE * 2;
    const u32 target = args.targets[row];
    Element* logits = args.logits + row * args.cols;
    auto load_biased = [&](int col) {
        float2 pair = load_pair(logits + col) + *(const float2*)(args.bias + col);
        return make_float2(col < args.vocab ? pair.x : LOWEST,
                           col + 1 < args.vocab ? pair.y : LOWEST);
    };

    float max = LOWEST;
    float target_logit = 0;
    for (int col = first; col < args.cols; col += STRIDE) {
        float2 pair = load_biased(col);
        max = fmaxf(max, fmaxf(pair.x, pair.y));
        target_logit += col == target ? pair.x : col + 1 == target ? pair.y : 0;
    }
    max = reduce<WARP_SIZE>(max, Max());
    target_logit = reduce<WARP_SIZE>(target_logit, Sum());

    float total = 0;
    for (int col = first; col < args.cols; col += STRIDE) {
        total += expf(load_biased(col).x - max) + expf(load_biased(col).y - max);
    }
    total = reduce<WARP_SIZE>(total, Sum());

    // Training accumulates the losses of many steps, so that the host reads them rarely.
    float loss = target == IGNORE ? 0 : logf(total) - (target_logit - max);
    if (first == 0) args.losses[row] = args.gradient_scale ? args.losses[row] + loss : loss;
    if (!args.gradient_scale) return;

    // A logit's gradient is its probability, minus one at the target.
    float scale = target == IGNORE ? 0 : args.gradient_scale;
    float inverse_total = 1 / total;
    for (int col = first; col < args.cols; col += STRIDE) {
        float2 pair = load_biased(col);
        float2 gradient;
        gradient.x = expf(pair.x - max) * inverse_total - (col == target);
        gradient.y = expf(pair.y - max) * inverse_total - (col + 1 == target);
        store_pair(logits + col, scale * gradient);
    }
}
