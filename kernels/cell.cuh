// The cell equations, on the gate slots of one unit. Mirrors the CPU and WGSL cells.
//
// The host defines SLOTS, GATES and CELL_<NAME> from ops/cell.rs. Each cell's section has:
//   cell_forward   activates the slots, updates `cell_state` and returns the hidden state;
//   cell_backward  replaces the activated slots with the gradients of their preactivations, and
//                  propagates `d_cell_state` one step back. `cell_state` is the step's input.
#pragma once
#include "common.cuh"

// The input matmul fills the first GATES slots, and the hidden matmul adds to the last GATES.
constexpr int FIRST_HIDDEN_SLOT = SLOTS - GATES;

// With f16 inputs, the hardware's approximate tanh is as precise as its argument.
DEVICE float cell_tanh(float x) {
    return HALF ? tanh_approx(x) : tanhf(x);
}

DEVICE float sigmoid(float x) {
    return HALF ? 0.5f + 0.5f * tanh_approx(0.5f * x) : 1 / (1 + expf(-x));
}

#if defined(CELL_LSTM)

DEVICE float cell_forward(float (&slots)[SLOTS], float& cell_state) {
    auto& [i, f, g, o] = slots;
    i = sigmoid(i);
    f = sigmoid(f);
    g = cell_tanh(g);
    o = sigmoid(o);
    cell_state = f * cell_state + i * g;
    return o * cell_tanh(cell_state);
}

DEVICE void cell_backward(float (&slots)[SLOTS], float cell_state, float d_hidden,
                          float& d_cell_state) {
    auto& [i, f, g, o] = slots;
    float tanh_c = cell_tanh(f * cell_state + i * g);
    float d_c = d_cell_state + d_hidden * (o * (1 - tanh_c * tanh_c));
    float d_i = d_c * (g * i * (1 - i));
    float d_g = d_c * (i * (1 - g * g));
    d_cell_state = d_c * f;
    i = d_i;
    f = d_c * (cell_state * f * (1 - f));
    g = d_g;
    o = d_hidden * (tanh_c * o * (1 - o));
}

#elif defined(CELL_GRU)

DEVICE float cell_forward(float (&slots)[SLOTS], float& cell_state) {
    auto& [n, r, z, n_hidden] = slots;
    r = sigmoid(r);
    z = sigmoid(z);
    n = cell_tanh(n + r * n_hidden);
    cell_state = n + z * (cell_state - n);
    return cell_state;
}

DEVICE void cell_backward(float (&slots)[SLOTS], float cell_state, float d_hidden,
                          float& d_cell_state) {
    auto& [n, r, z, n_hidden] = slots;
    float d_h = d_hidden + d_cell_state;
    float d_n = d_h * ((1 - z) * (1 - n * n));
    float d_r = d_n * (n_hidden * r * (1 - r));
    float d_z = d_h * ((cell_state - n) * z * (1 - z));
    d_cell_state = d_h * z;
    n = d_n;
    n_hidden = d_n * r;
    r = d_r;
    z = d_z;
}

#else
#error "this cell has no section in cell.cuh"
#endif
