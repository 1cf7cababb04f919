// Types and activations shared by the cells. Each cell has a file in cells/ that defines, for the
// hidden units of one thread:
//
//   fn cell_forward(preactivations: Slots, prev_cell_state: Units) -> CellOutput
//   fn cell_backward(gates: Slots, prev_cell_state: Units, d_hidden: Units, d_cell_state: Units)
//       -> CellGradients
//
// Units, Slots                       from units_scalar.wgsl or units_vec4.wgsl
// SLOTS, GATES, FIRST_HIDDEN_SLOT    as in src/ops/cell.rs

const_assert SLOTS <= 4u;

const HIDDEN_VEC4S = HIDDEN_SIZE / 4u;
// The length of a hidden state, in `Units`.
const HIDDEN_ELEMENTS = HIDDEN_SIZE / UNITS_PER_THREAD;

// For `Units()` or `Slots()`, naga would emit an HLSL function twice.
const ZERO_UNITS = Units(0.0);
const ZERO_SLOTS = Slots(ZERO_UNITS, ZERO_UNITS, ZERO_UNITS, ZERO_UNITS);

struct CellOutput {
    // The slots after activation.
    gates: Slots,
    cell_state: Units,
    hidden: Units,
}

struct CellGradients {
    d_preactivations: Slots,
    d_prev_cell_state: Units,
}

fn zero_if_reset(token: u32, value: Units) -> Units {
    return select(value, ZERO_UNITS, has_reset_flag(token));
}

// The input projection is written to the first GATES slots.
fn has_input_projection(slot: u32) -> bool {
    return slot < GATES;
}

// The hidden projection is added to the last GATES slots.
fn has_hidden_projection(slot: u32) -> bool {
    return slot >= FIRST_HIDDEN_SLOT && slot < SLOTS;
}

// Metal's `tanh` and `exp` are wrong for large arguments. The sigmoid saturates well below this.
const MAX_EXP_ARGUMENT = Units(40.0);

fn sigmoid(x: Units) -> Units {
    return 1.0 / (1.0 + exp(clamp(-x, -MAX_EXP_ARGUMENT, MAX_EXP_ARGUMENT)));
}

fn stable_tanh(x: Units) -> Units {
    return 2.0 * sigmoid(2.0 * x) - 1.0;
}
