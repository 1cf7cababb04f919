// Row-wise Adagrad on the table rows that a batch used, in three launches: clear, sum and apply.
//
// A frequent n-gram has a linked list of thousands of entries, which a warp would traverse one load
// at a time. So no list is traversed. The list's head is the row's owner, and all of the row's
// entries atomically add their gradients to the owner's sums. They are integers, so the result
// depends neither on the order nor on which entry is the owner.
//
// The scratch holds sums for a range of owners, so a large batch takes several rounds.
#include "ngrams.cuh"

struct Arguments {
    const i16* gradients;   // [token_count][cols]
    const u32* entry_rows;  // [token_count][KEYS_PER_TOKEN]
    u32* list_heads;  // [table_rows]: the row's owner plus one, or zero once the row is updated
    int* sums;        // [owners][cols]
    i16* table;       // [table_rows][cols]
    float* squared_gradient_sums;  // [table_rows]
    const float* squared_norm;
    const RuntimeParams* params;
    int token_count;
    int cols;
    int first_owner;
    int owners;
    float learning_rate;
    float epsilon;
};

// Four sums per thread.
KERNEL(ngrams_clear) {
    if (4 * global_thread_index() >= (size_t)args.owners * args.cols) return;
    ((uint4*)args.sums)[global_thread_index()] = make_uint4(0, 0, 0, 0);
}

// One warp per position.
KERNEL(ngrams_sum) {
    const size_t position = global_thread_index() / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    if (position >= args.token_count) return;

    // Lane k finds the owner for key k. NULL_NODE and updated rows have none, so their index wraps
    // around past the range, as does that of an owner before the range.
    const u32 row = args.entry_rows[position * KEYS_PER_TOKEN + lane % KEYS_PER_TOKEN];
    const u32 lane_owner = args.list_heads[row] - 1 - args.first_owner;
    const i16* gradient = args.gradients + position * args.cols;
    for (int key = 0; key < KEYS_PER_TOKEN; key++) {
        u32 owner = shuffle(lane_owner, key);
        if (owner >= args.owners) continue;
        int* sums = args.sums + (size_t)owner * args.cols;
        for (int col = lane; col < args.cols; col += WARP_SIZE) {
            atomicAdd(&sums[col], int(gradient[col]));
        }
    }
}

// One warp per entry of the range. An entry that owns a row updates it.
KERNEL(ngrams_apply) {
    const size_t owner = global_thread_index() / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    if (owner >= args.owners) return;

    // Only the owner finds its own entry at the list's head, and clears it.
    const u32 entry = args.first_owner + owner;
    const u32 row = args.entry_rows[entry];
    if (row == NULL_NODE) return;
    u32 head = 0;
    if (lane == 0) head = atomicCAS(&args.list_heads[row], entry + 1, 0u);
    if (shuffle(head, 0) != entry + 1 || !is_finite(*args.squared_norm)) return;

    const int* sums = args.sums + owner * args.cols;
    float accumulator = args.squared_gradient_sums[row];
    float lane_squares = 0;
    for (int col = lane; col < args.cols; col += WARP_SIZE) {
        lane_squares += float(sums[col]) * float(sums[col]);
    }
    accumulator += reduce<WARP_SIZE>(lane_squares, Sum()) / args.cols;
    // Lane 0 would overwrite the accumulator before a slower lane has read it.
    __syncwarp();
    if (lane == 0) args.squared_gradient_sums[row] = accumulator;

    float factor = TABLE_SCALE * args.learning_rate * args.params->ngram_lr_scale /
                   sqrtf(accumulator + args.epsilon);
    i16* values = args.table + (size_t)row * args.cols;
    for (int col = lane; col < args.cols; col += WARP_SIZE) {
        int updated = values[col] - round_to_i16(factor * sums[col]);
        values[col] = min(max(updated, -MAX_I16 - 1), MAX_I16);
    }
}
