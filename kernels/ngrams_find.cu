// Advances each sequence's n-gram context over its tokens: one block per sequence, and one thread
// per key and step of a span.
//
// A lookup is a chain of dependent loads, so a sequential scan would take longer than the recurrent
// layer. This is a fixed-point iteration instead: every thread looks up its token under the
// previous step's current node, and repeats whenever that node changes. When no parent changes, the
// result equals the sequential scan's. That takes about as many iterations as the longest n-gram or
// word has characters, and never more than `span`.
#include "ngrams.cuh"

constexpr int MAX_SPAN = THREADS / KEYS_PER_TOKEN;

struct Arguments {
    const Node* trie;   // [table_rows + 1]
    u32* contexts;      // [batch_size][KEYS_PER_TOKEN]
    const u32* tokens;  // [seq_len][batch_size]
    u32* node_ids;      // [seq_len][batch_size][KEYS_PER_TOKEN]
    int table_rows;
    int batch_size;
    int seq_len;
    int span;
};

KERNEL(ngrams_find) {
    // The context before each of the span's steps, and after the last.
    auto& contexts = shared_as<u32[MAX_SPAN + 1][KEYS_PER_TOKEN]>();
    const int row = blockIdx.x;
    const int span_step = threadIdx.x / KEYS_PER_TOKEN;
    const int key = threadIdx.x % KEYS_PER_TOKEN;
    u32& carried = args.contexts[(size_t)row * KEYS_PER_TOKEN + key];
    if (span_step == 0) contexts[0][key] = carried;

    for (int first_step = 0; first_step < args.seq_len; first_step += args.span) {
        const int step = first_step + span_step;
        const bool is_inside = step < args.seq_len;
        const size_t position = (size_t)step * args.batch_size + row;
        const u32 token = is_inside ? args.tokens[position] : 0;

        u32 parent = NULL_NODE;
        u32 node = NULL_NODE;
        for (;;) {
            contexts[span_step + 1][key] = node;
            // A thread would read its parent before the step before has written it.
            __syncthreads();
            u32 new_parent = is_inside ? find_parent(contexts[span_step], key, token) : NULL_NODE;
            bool has_changed = new_parent != parent;
            // A fast thread would write its next node while a slow one reads the last.
            if (!__syncthreads_or(has_changed)) break;
            parent = new_parent;
            if (has_changed) node = find_child(args.trie, args.table_rows, parent, token);
        }

        if (span_step == args.span - 1) contexts[0][key] = node;
        if (step == args.seq_len - 1) carried = node;
        if (is_inside) args.node_ids[position * KEYS_PER_TOKEN + key] = node;
    }
}
