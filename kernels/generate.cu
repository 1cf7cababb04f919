// The fused sampling loop of one sequence, on a group of blocks.
//
// Each block owns a shard of every layer's units and of the head's rows, and a warp computes one
// unit or row at a time. Every block receives the whole hidden state and all logits, so all sample
// the same token and none is sent.
//
// With n-grams, every block also tracks the sequence's context and looks up the first layer's
// input.
//
// The host defines the cell, IN_CLUSTER, MAX_LAYERS, MAX_REGISTER_LAYERS and MAX_WARP_VOCAB.
#include "cell.cuh"
#include "generate_exchange.cuh"
#include "ngrams.cuh"
#include "sample_token.cuh"

constexpr int WARPS = THREADS / WARP_SIZE;

struct Arguments {
    // [GATES][hidden][hidden]. The first layer's are [GATES][hidden][embed] or, without n-grams,
    // each token's input preactivations: [cols][GATES][hidden].
    const Element* input_weights[MAX_LAYERS];
    const Element* hidden_weights[MAX_LAYERS];  // [GATES][hidden][hidden]
    const float* bias[MAX_LAYERS];              // [SLOTS][hidden]
    float* state[MAX_LAYERS];                   // [hidden state, cell state][batch_size][hidden]
    const Element* head;                        // [cols][hidden]
    const float* head_bias;                     // [cols]
    float* biased_logits;                       // [batch_size][cols], of the last step
    u32* tokens;          // [batch_size]: the first input, then the last sampled token
    u32* sampled_tokens;  // [seq_len][batch_size]
    const RuntimeParams* params;
    u64* flagged_words;  // [batch_size][2][max(hidden, cols)], for a cooperative launch
    int batch_size;
    int seq_len;
    int blocks;  // Per block group.
    int layers;
    int hidden;
    int vocab;
    int cols;  // The padded vocabulary size.
    // The remaining fields are zero without n-grams.
    int embed;
    int table_rows;
    const Element* embedding;  // [cols][embed]
    const Node* trie;          // [table_rows + 1]
    const i16* table;          // [table_rows][embed]
    u32* contexts;             // [batch_size][KEYS_PER_TOKEN]
};

// The fixed part of shared memory. `Block` lays out the rest, which depends on the model's shape.
struct alignas(16) Shared {
    // Each token's `exponential_noise` for this step and the next, if a warp samples.
    float noise[2][MAX_WARP_VOCAB];
    u64 mbarriers[2];
    float warp_partials[WARPS];
    u32 context[KEYS_PER_TOKEN];
    u32 token;
    // The block's shard of the head. It is read at each step, which saves two registers.
    int first_token;
    int head_rows;
};

// A block's shard of a weight matrix.
struct WeightRows {
    const Element* values;  // [GATES][gate_stride][k]
    int gate_stride;
    int k;

    DEVICE Chunk chunk(int gate, int row, int index) const {
        return *(const Chunk*)(values + (gate * gate_stride + row) * k + index);
    }
};

// The part of an input vector that one chunk of weights multiplies.
struct alignas(16) VectorChunk {
    float2 pairs[CHUNK / 2];
};

DEVICE void accumulate_dot(float& sum, Chunk chunk, const VectorChunk& inputs) {
    UNROLL
    for (int pair = 0; pair < CHUNK / 2; pair++) {
        sum += unpack_pair(chunk.pairs[pair]).x * inputs.pairs[pair].x;
        sum += unpack_pair(chunk.pairs[pair]).y * inputs.pairs[pair].y;
    }
}

// Adds to `sums` this lane's partial dot products of `vector` with `row` of COUNT gates.
template <int COUNT>
DEVICE void multiply(float* sums, WeightRows rows, int row, const float* vector) {
    UNROLL_BY(1)
    for (int index = threadIdx.x % WARP_SIZE * CHUNK; index < rows.k; index += WARP_SIZE * CHUNK) {
        VectorChunk inputs = *(const VectorChunk*)(vector + index);
        UNROLL
        for (int gate = 0; gate < COUNT; gate++) {
            accumulate_dot(sums[gate], rows.chunk(gate, row, index), inputs);
        }
    }
}

// The memory space in which a block keeps its shard of the layers' weights.
enum class WeightMemorySpace {
    GLOBAL,
    // The head's weights are in shared memory too.
    SHARED,
    // A warp holds one unit of up to MAX_REGISTER_LAYERS layers, and a lane one chunk of each of
    // that unit's rows. The head and the first layer's input weights are in shared memory. A warp
    // samples.
    REGISTERS
};

// The state and methods of one block.
template <WeightMemorySpace SPACE>
struct Block {
    static constexpr bool USES_REGISTERS = SPACE == WeightMemorySpace::REGISTERS;
    static constexpr bool USES_GLOBAL = SPACE == WeightMemorySpace::GLOBAL;

    const Arguments& args;
    const RuntimeParams params = *args.params;
    const int blocks = args.blocks;
    int sequence = blockIdx.x / blocks;
    const int rank = blockIdx.x % blocks;
    int warp = threadIdx.x / WARP_SIZE;
    int lane = threadIdx.x % WARP_SIZE;
    const int units = args.hidden / blocks;
    const int first_unit = rank * units;
    // `blocks` need not divide `cols`, so the head's shards differ by up to one row.
    const int max_head_rows = (args.cols + blocks - 1) / blocks;
    const int first_token = rank * args.cols / blocks;
    const int head_rows = (rank + 1) * args.cols / blocks - first_token;
    const bool samples_by_warp = USES_REGISTERS || args.cols <= MAX_WARP_VOCAB;

    // Shared memory. Arrays that are read in chunks come first, which keeps them aligned.
    Shared& shared = shared_as<Shared>();
    Element* const head = (Element*)(&shared + 1);  // [head_rows][hidden]
    Element* const matrices =
        head + !USES_GLOBAL * max_head_rows * args.hidden;        // [matrix][GATES][units][k]
    float* const input = (float*)shared_matrix(2 * args.layers);  // [embed]
    // Double-buffered, since one block writes a layer's new state while another reads the old.
    float* const hidden_states = input + args.embed;  // [2][layers][hidden]
    float* const biased_logits = hidden_states + 2 * args.layers * args.hidden;  // [cols]
    float* const cell_states = biased_logits + args.cols;                        // [layers][units]
    float* const biases = cell_states + args.layers * units;        // [layers][SLOTS][units]
    float* const head_bias = biases + args.layers * SLOTS * units;  // [head_rows]

    const int max_len = max(args.hidden, args.cols);
    const BlockGroup block_group{blocks, shared.mbarriers,
                                 args.flagged_words + sequence * 2 * max_len, max_len};

    Chunk register_weights[2 * MAX_REGISTER_LAYERS - 1][GATES];  // Matrices 1 and up.

    // A step has one exchange round per layer, and then one for the head.
    DEVICE int round_for(int step, int layer) const {
        return step * (args.layers + 1) + layer;
    }

    // Returns the hidden state that `step` of `layer` starts from.
    DEVICE float* hidden_before(int step, int layer) const {
        return hidden_states + ((step & 1) * args.layers + layer) * args.hidden;
    }

    // Matrix 2l is layer l's input weights, and 2l + 1 its hidden weights. Without n-grams, the
    // first is empty.
    DEVICE int k_for(int matrix) const {
        return matrix == 0 ? args.embed : args.hidden;
    }

    DEVICE WeightRows global_matrix(int matrix) const {
        int layer = matrix / 2;
        const Element* weights =
            matrix % 2 ? args.hidden_weights[layer] : args.input_weights[layer];
        return {weights + first_unit * k_for(matrix), args.hidden, k_for(matrix)};
    }

    DEVICE Element* shared_matrix(int matrix) const {
        if (USES_GLOBAL || matrix == 0) return matrices;
        return matrices +
               GATES * units * (args.embed + !USES_REGISTERS * (matrix - 1) * args.hidden);
    }

    DEVICE WeightRows global_head() const {
        return {args.head + first_token * args.hidden, 0, args.hidden};
    }

    // Adds to `sums` this lane's partial dot products of `vector` with each gate's row for `unit`.
    DEVICE void multiply_gates(float* sums, int matrix, int unit, const float* vector) const {
        if (!USES_REGISTERS || matrix == 0) {
            WeightRows copied{shared_matrix(matrix), units, k_for(matrix)};
            multiply<GATES>(sums, USES_GLOBAL ? global_matrix(matrix) : copied, unit, vector);
        } else if (lane * CHUNK < args.hidden) {
            VectorChunk inputs = *(const VectorChunk*)(vector + lane * CHUNK);
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                accumulate_dot(sums[gate], register_weights[matrix - 1][gate], inputs);
            }
        }
    }

    DEVICE void load_registers() {
        const bool has_weights = warp < units && lane * CHUNK < args.hidden;
        UNROLL
        for (int matrix = 1; matrix < 2 * MAX_REGISTER_LAYERS; matrix++) {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                Chunk& chunk = register_weights[matrix - 1][gate];
                chunk = {};
                if (has_weights && matrix < 2 * args.layers) {
                    chunk = global_matrix(matrix).chunk(gate, warp, lane * CHUNK);
                }
            }
        }
    }

    // Without this the compiler hoists the f16 conversions and every address out of the loop, and
    // spills.
    DEVICE void limit_register_pressure() {
        prevent_hoisting((u32&)sequence);
        prevent_hoisting((u32&)warp);
        prevent_hoisting((u32&)lane);
        UNROLL
        for (auto& gates : register_weights) {
            UNROLL
            for (Chunk& chunk : gates) {
                UNROLL
                for (u32& word : (u32(&)[4])chunk) {
                    prevent_hoisting(word);
                }
            }
        }
    }

    DEVICE void load_shared_weights() const {
        auto copy = [](Element* destination, WeightRows source, int gates, int rows) {
            const int len = rows * source.k;
            UNROLL_BY(1)
            for (int gate = 0; gate < gates; gate++) {
                const Element* values = source.values + gate * source.gate_stride * source.k;
                for (int index = threadIdx.x * CHUNK; index < len; index += THREADS * CHUNK) {
                    copy_async(destination + gate * len + index, values + index, true);
                }
            }
        };
        UNROLL_BY(1)
        for (int matrix = 0; matrix < (USES_REGISTERS ? 1 : 2 * args.layers); matrix++) {
            copy(shared_matrix(matrix), global_matrix(matrix), GATES, units);
        }
        copy(head, global_head(), 1, head_rows);
        commit_copies();
        wait_copies<0>();
    }

    // Calls `body` with this thread's share of the indices below `count`.
    template <typename Body>
    static DEVICE void for_each_index(int count, Body body) {
        UNROLL_BY(1)
        for (int index = threadIdx.x; index < count; index += THREADS) {
            body(index);
        }
    }

    DEVICE void load_state_and_biases() const {
        UNROLL_BY(1)
        for (int layer = 0; layer < args.layers; layer++) {
            const float* state = args.state[layer] + sequence * args.hidden;
            for_each_index(args.hidden,
                           [&](int unit) { hidden_before(0, layer)[unit] = state[unit]; });
            for_each_index(units, [&](int unit) {
                cell_states[layer * units + unit] =
                    state[args.batch_size * args.hidden + first_unit + unit];
                UNROLL
                for (int slot = 0; slot < SLOTS; slot++) {
                    biases[(layer * SLOTS + slot) * units + unit] =
                        args.bias[layer][slot * args.hidden + first_unit + unit];
                }
            });
        }
        for_each_index(head_rows,
                       [&](int row) { head_bias[row] = args.head_bias[first_token + row]; });
        if (threadIdx.x == 0) {
            shared.first_token = first_token;
            shared.head_rows = head_rows;
        }
        if (args.embed && threadIdx.x < KEYS_PER_TOKEN) {
            bool is_reset = args.tokens[sequence] & RESET;
            shared.context[threadIdx.x] =
                is_reset ? NULL_NODE : args.contexts[sequence * KEYS_PER_TOKEN + threadIdx.x];
        }
    }

    // Advances the n-gram context by `token` and computes the first layer's input, in warp 0.
    DEVICE void embed(u32 token) const {
        if (warp == 0) {
            u32 parent =
                lane < KEYS_PER_TOKEN ? find_parent(shared.context, lane, token) : NULL_NODE;
            u32 node = find_child(args.trie, args.table_rows, parent, token);
            // A lane would overwrite its node before the next has read it as its parent.
            __syncwarp();
            if (lane < KEYS_PER_TOKEN) shared.context[lane] = node;
            // A lane would read nodes that others have not written.
            __syncwarp();
            const Element* embedded = args.embedding + (size_t)token * args.embed;
            UNROLL_BY(1)
            for (int col = lane * VECTOR_LEN; col < args.embed; col += WARP_SIZE * VECTOR_LEN) {
                *(FloatVector*)&input[col] = add_ngram_rows(embedded, args.table, args.table_rows,
                                                            args.embed, shared.context, col);
            }
        }
        // The other warps would read the input before it is written.
        __syncthreads();
    }

    // Advances one of the block's units by one step, with one warp.
    DEVICE void advance_unit(int step, int layer, int unit, u32 token) const {
        float slots[SLOTS] = {};
        float cell_state = cell_states[layer * units + unit];

        // The token's preactivations are loaded first and used last, which hides their latency.
        const bool uses_lookup = layer == 0 && !args.embed;
        Pair token_preactivations[GATES] = {};
        if (uses_lookup) {
            const Pair* row =
                (const Pair*)args.input_weights[0] + (size_t)token * (GATES * args.hidden / 2);
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                token_preactivations[gate] = row[(gate * args.hidden + first_unit + unit) / 2];
            }
        } else {
            const float* layer_input = layer == 0 ? input : hidden_before(step + 1, layer - 1);
            multiply_gates(slots, 2 * layer, unit, layer_input);
        }
        multiply_gates(slots + FIRST_HIDDEN_SLOT, 2 * layer + 1, unit, hidden_before(step, layer));
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            slots[slot] = reduce<WARP_SIZE>(slots[slot], Sum()) +
                          biases[(layer * SLOTS + slot) * units + unit];
        }
        if (uses_lookup) {
            UNROLL
            for (int gate = 0; gate < GATES; gate++) {
                float2 pair = unpack_pair(token_preactivations[gate]);
                slots[gate] += (first_unit + unit) % 2 ? pair.y : pair.x;
            }
        }

        float hidden = cell_forward(slots, cell_state);
        block_group.publish(round_for(step, layer), hidden_before(step + 1, layer),
                            first_unit + unit, hidden);
        // Lane 0 would overwrite the cell state before a slower lane has read it.
        __syncwarp();
        if (lane == 0) cell_states[layer * units + unit] = cell_state;
    }

    DEVICE void advance_layers(int step, u32 token) const {
        // Registers cannot be indexed, so their layers are unrolled.
        constexpr int UNROLLED = USES_REGISTERS ? MAX_REGISTER_LAYERS : 1;
        UNROLL_BY(UNROLLED)
        for (int layer = 0; layer < (USES_REGISTERS ? MAX_REGISTER_LAYERS : MAX_LAYERS); layer++) {
            if (layer == args.layers) break;
            UNROLL_BY(1)
            for (int unit = warp; unit < units; unit += WARPS) {
                advance_unit(step, layer, unit, token);
                if (USES_REGISTERS) break;
            }
            block_group.receive(round_for(step, layer), hidden_before(step + 1, layer),
                                args.hidden);
        }
    }

    DEVICE void compute_logits(int step) const {
        const int round = round_for(step, args.layers);
        const WeightRows rows = USES_GLOBAL ? global_head() : WeightRows{head, 0, args.hidden};
        UNROLL_BY(1)
        for (int row = warp; row < shared.head_rows; row += WARPS) {
            float sum = 0;
            multiply<1>(&sum, rows, row, hidden_before(step + 1, args.layers - 1));
            float logit = reduce<WARP_SIZE>(sum, Sum()) + head_bias[row];
            block_group.publish(round, biased_logits, shared.first_token + row, logit);
        }
        block_group.receive(round, biased_logits, args.cols);
    }

    // Runs in the warps after warp 0, which are idle while that one samples.
    DEVICE void generate_noise(int step) const {
        static_assert(WARP_SIZE + MAX_WARP_VOCAB <= THREADS);
        int token = threadIdx.x - WARP_SIZE;
        if (!samples_by_warp || token < 0 || token >= args.vocab) return;
        shared.noise[step & 1][token] =
            exponential_noise(derive_sampling_key(params, sequence, step), token);
    }

    DEVICE u32 sample_next_token(int step) const {
        if (!samples_by_warp) {
            const u32 key = derive_sampling_key(params, sequence, step);
            auto noise = [&](int token) { return exponential_noise(key, token); };
            return sample_token<THREADS>(biased_logits, args.vocab, params, noise,
                                         shared.warp_partials);
        }
        if (warp == 0) {
            auto noise = [&](int token) { return shared.noise[step & 1][token]; };
            u32 token = sample_token<WARP_SIZE>(biased_logits, args.vocab, params, noise, nullptr);
            if (lane == 0) shared.token = token;
        }
        generate_noise(step + 1);
        // The other warps would read the token before it is sampled.
        __syncthreads();
        return shared.token;
    }

    DEVICE void store_results(u32 token) const {
        UNROLL_BY(1)
        for (int layer = 0; layer < args.layers; layer++) {
            float* state = args.state[layer] + sequence * args.hidden + first_unit;
            for_each_index(units, [&](int unit) {
                state[unit] = hidden_before(args.seq_len, layer)[first_unit + unit];
                state[args.batch_size * args.hidden + unit] = cell_states[layer * units + unit];
            });
        }
        if (rank != 0) return;
        if (args.embed && threadIdx.x < KEYS_PER_TOKEN) {
            args.contexts[sequence * KEYS_PER_TOKEN + threadIdx.x] = shared.context[threadIdx.x];
        }
        for_each_index(args.cols, [&](int col) {
            args.biased_logits[sequence * args.cols + col] = biased_logits[col];
        });
        if (threadIdx.x == 0) args.tokens[sequence] = token;
    }

    DEVICE void generate() {
        if (!USES_GLOBAL) load_shared_weights();
        load_state_and_biases();
        generate_noise(0);
        if (USES_REGISTERS) load_registers();
        u32 token = clamp_table_row(args.tokens[sequence], args.cols);
        block_group.open();

        for (int step = 0; step < args.seq_len; step++) {
            if (USES_REGISTERS) limit_register_pressure();
            if (args.embed) embed(token);
            advance_layers(step, token);
            compute_logits(step);
            token = sample_next_token(step);
            if (rank == 0 && threadIdx.x == THREADS - 1) {
                args.sampled_tokens[step * args.batch_size + sequence] = token;
            }
        }
        store_results(token);
        block_group.close();
    }
};

#if HALF
EXCLUSIVE_KERNEL(generate_in_registers) {
    Block<WeightMemorySpace::REGISTERS>{args}.generate();
}
#endif

EXCLUSIVE_KERNEL(generate_in_shared) {
    Block<WeightMemorySpace::SHARED>{args}.generate();
}

EXCLUSIVE_KERNEL(generate_streaming) {
    Block<WeightMemorySpace::GLOBAL>{args}.generate();
}

#if !IN_CLUSTER
// Zeroes `flagged_words` before each cooperative launch, two per thread.
KERNEL(generate_clear) {
    ((uint4*)args.flagged_words)[global_thread_index()] = make_uint4(0, 0, 0, 0);
}
#endif
