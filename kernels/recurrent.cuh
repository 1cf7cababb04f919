// Shared by all recurrent kernels: a thread advances two adjacent units of one sequence.
//
// The host defines the cell and WIDTH: the only hidden size that the module serves, or zero for
// any. `Recurrence` in src/ops documents the buffers.
#pragma once
#include "cell.cuh"

struct Arguments {
    const Element* weights;    // [GATES][hidden][hidden]
    const float* bias;         // [SLOTS][hidden]
    const u32* tokens;         // [seq_len][batch_size]
    Element* slots;            // [seq_len][batch_size][SLOTS][hidden]
    Element* prev_hidden;      // [seq_len][batch_size][hidden]
    Element* prev_cell_state;  // [seq_len][batch_size][hidden]
    Element* output;           // [seq_len][batch_size][hidden]
    float* state;              // [hidden state, cell state][batch_size][hidden]
    float* scratch;            // Its layout depends on the variant.
    int batch_size;
    int seq_len;
    int hidden;
    int step;       // For a launch that computes one step.
    int first_row;  // For a cooperative launch, which may cover only part of the batch.

    DEVICE int width() const {
        return WIDTH ? WIDTH : hidden;
    }

    DEVICE size_t position(int time_step, int row) const {
        return (size_t)time_step * batch_size + row;
    }

    DEVICE Element* slot(size_t position, int slot, int unit) const {
        return slots + (position * SLOTS + slot) * width() + unit;
    }

    DEVICE float2& hidden_state_at(int row, int unit) const {
        return *(float2*)(state + (size_t)row * width() + unit);
    }

    DEVICE float2& cell_state_at(int row, int unit) const {
        return hidden_state_at(batch_size + row, unit);
    }

    DEVICE float2 slot_bias(int slot, int unit) const {
        return *(const float2*)(bias + slot * width() + unit);
    }
};

DEVICE float2 zero_if_reset(u32 token, float2 value) {
    return token & RESET ? zero_pair() : value;
}

// The gate slots of two adjacent units.
struct Slots {
    float even[SLOTS];
    float odd[SLOTS];

    DEVICE float2 get(int slot) const {
        return make_float2(even[slot], odd[slot]);
    }

    DEVICE void set(int slot, float2 value) {
        even[slot] = value.x;
        odd[slot] = value.y;
    }

    DEVICE void add(int slot, float2 value) {
        set(slot, get(slot) + value);
    }

    DEVICE void load_bias(const Arguments& args, int unit) {
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            set(slot, args.slot_bias(slot, unit));
        }
    }

    DEVICE float2 forward(float2& cell_state) {
        float2 hidden;
        hidden.x = cell_forward(even, cell_state.x);
        hidden.y = cell_forward(odd, cell_state.y);
        return hidden;
    }

    DEVICE void backward(float2 cell_state, float2 d_hidden, float2& d_cell_state) {
        cell_backward(even, cell_state.x, d_hidden.x, d_cell_state.x);
        cell_backward(odd, cell_state.y, d_hidden.y, d_cell_state.y);
    }

    DEVICE void store(const Arguments& args, size_t position, int unit) const {
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            store_pair(args.slot(position, slot, unit), get(slot));
        }
    }
};

// Saves the state that a step starts from, for the backward pass.
DEVICE void store_step_input(const Arguments& args, size_t position, int unit, float2 hidden,
                             float2 cell_state) {
    store_pair(args.prev_hidden + position * args.width() + unit, hidden);
    store_pair(args.prev_cell_state + position * args.width() + unit, cell_state);
}

// What the backward pass reads for one step. The values stay packed, so that their loads can be
// issued well before their use.
struct SavedActivations {
    Pair slots[SLOTS];
    Pair cell_state;
    Pair d_output;

    DEVICE void load(const Arguments& args, size_t position, int unit) {
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            slots[slot] = *(const Pair*)args.slot(position, slot, unit);
        }
        cell_state = *(const Pair*)(args.prev_cell_state + position * args.width() + unit);
        d_output = *(const Pair*)(args.output + position * args.width() + unit);
    }

    // Returns the slots' gradients. `d_hidden` is the gradient that flows from the next step.
    DEVICE Slots backward(float2 d_hidden, float2& d_cell_state) const {
        Slots result;
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++) {
            result.set(slot, unpack_pair(slots[slot]));
        }
        result.backward(unpack_pair(cell_state), d_hidden + unpack_pair(d_output), d_cell_state);
        return result;
    }
};
