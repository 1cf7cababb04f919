// N-gram trie lookups and table reads. Mirrors ops/ngrams.rs, which specifies both.
#pragma once
#include "common.cuh"

constexpr int MAX_NGRAM_LENGTH = 7;
constexpr int WORD_KEY = MAX_NGRAM_LENGTH;
constexpr int KEYS_PER_TOKEN = MAX_NGRAM_LENGTH + 1;

constexpr u32 NULL_NODE = 0;
constexpr u32 NGRAM_ROOT = 1;
constexpr u32 WORD_ROOT = 2;

constexpr float TABLE_SCALE = 16384;
constexpr int MAX_I16 = 32767;

struct Node {
    u32 token;
    u32 first_child;
};

// Returns the node whose children `key` searches for `token`. `context` is the previous nodes.
DEVICE u32 find_parent(const u32* context, int key, u32 token) {
    if (key == 0) return NGRAM_ROOT;
    u32 node = token & RESET ? NULL_NODE : context[key == WORD_KEY ? WORD_KEY : key - 1];
    return key == WORD_KEY && node == NULL_NODE ? WORD_ROOT : node;
}

// Returns the child of `parent` for `token`, or NULL_NODE. `trie` has `table_rows + 1` nodes.
DEVICE u32 find_child(const Node* trie, u32 table_rows, u32 parent, u32 token) {
    if (parent == NULL_NODE || parent >= table_rows) return NULL_NODE;
    token &= ~RESET;
    u32 begin = trie[parent].first_child;
    u32 end = trie[parent + 1].first_child;
    while (begin < end) {
        u32 middle = begin + (end - begin) / 2;
        u32 middle_token = trie[middle].token;
        if (middle_token == token) return middle;
        if (middle_token < token) {
            begin = middle + 1;
        } else {
            end = middle;
        }
    }
    return NULL_NODE;
}

// Fixed-point values are loaded eight at a time, which is 16 bytes.
constexpr int VECTOR_LEN = 8;

struct alignas(16) FixedVector {
    i16 values[VECTOR_LEN];
};

struct alignas(16) ElementVector {
    Pair pairs[VECTOR_LEN / 2];
};

struct alignas(16) FloatVector {
    float2 pairs[VECTOR_LEN / 2];
};

// Returns eight columns of `embedded` plus the same columns of the table rows `node_ids`.
DEVICE FloatVector add_ngram_rows(const Element* embedded, const i16* table, u32 table_rows,
                                  int cols, const u32* node_ids, int first_col) {
    // NULL_NODE's row of zeros is added too: without a branch, all loads are in flight together.
    int sums[VECTOR_LEN] = {};
    UNROLL
    for (int key = 0; key < KEYS_PER_TOKEN; key++) {
        size_t row = clamp_table_row(node_ids[key], table_rows);
        FixedVector vector = *(const FixedVector*)(table + row * cols + first_col);
        UNROLL
        for (int index = 0; index < VECTOR_LEN; index++) {
            sums[index] += vector.values[index];
        }
    }

    ElementVector before = *(const ElementVector*)(embedded + first_col);
    FloatVector result;
    UNROLL
    for (int index = 0; index < VECTOR_LEN / 2; index++) {
        float2 sum = make_float2(sums[2 * index], sums[2 * index + 1]);
        result.pairs[index] = unpack_pair(before.pairs[index]) + 1 / TABLE_SCALE * sum;
    }
    return result;
}

DEVICE int round_to_i16(float value) {
    return int(rintf(fminf(fmaxf(value, -MAX_I16), MAX_I16)));
}
