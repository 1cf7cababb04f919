//! The cell equations on a vector of units, and their application to one sequence. Mirrors the CUDA
//! and WGSL cells.

use crate::backend::cpu::math::{Element, sigmoid, tanh};
use crate::backend::cpu::vectors::{Floats, Vectors};
use crate::ops::Cell;

/// The result of one step.
struct Forward<S: Vectors, const SLOTS: usize> {
    gates: [Floats<S>; SLOTS],
    cell_state: Floats<S>,
    hidden: Floats<S>,
}

/// The gradients of one step's inputs.
struct Backward<S: Vectors, const SLOTS: usize> {
    d_preactivations: [Floats<S>; SLOTS],
    d_cell_state: Floats<S>,
}

/// In both directions, `cell_state` is the step's input.
trait CellEquations<const SLOTS: usize> {
    const CELL: Cell;

    fn forward<S: Vectors>(
        preactivations: [Floats<S>; SLOTS],
        cell_state: Floats<S>,
    ) -> Forward<S, SLOTS>;

    /// Completes the hidden state from the results of `forward`. It runs in a separate loop, since
    /// one long dependency chain would stall the processor.
    #[inline(always)]
    fn compute_hidden<S: Vectors>(hidden: Floats<S>, _memory: Floats<S>) -> Floats<S> {
        hidden
    }

    /// `d_hidden` and `d_cell_state` are the gradients of the step's results.
    fn backward<S: Vectors>(
        gates: [Floats<S>; SLOTS],
        cell_state: Floats<S>,
        d_hidden: Floats<S>,
        d_cell_state: Floats<S>,
    ) -> Backward<S, SLOTS>;
}

struct Lstm;

impl CellEquations<4> for Lstm {
    const CELL: Cell = Cell::Lstm;

    #[inline(always)]
    fn forward<S: Vectors>([i, f, g, o]: [Floats<S>; 4], cell_state: Floats<S>) -> Forward<S, 4> {
        let i = sigmoid(i); // input gate
        let f = sigmoid(f); // forget gate
        let g = tanh(g); // candidate
        let o = sigmoid(o); // output gate
        let c = f.mul_add(cell_state, i * g);
        Forward {
            gates: [i, f, g, o],
            cell_state: c,
            hidden: o,
        }
    }

    #[inline(always)]
    fn compute_hidden<S: Vectors>(o: Floats<S>, c: Floats<S>) -> Floats<S> {
        o * tanh(c)
    }

    #[inline(always)]
    fn backward<S: Vectors>(
        [i, f, g, o]: [Floats<S>; 4],
        cell_state: Floats<S>,
        d_hidden: Floats<S>,
        d_cell_state: Floats<S>,
    ) -> Backward<S, 4> {
        let tanh_c = tanh(f.mul_add(cell_state, i * g));
        let d_c = d_cell_state + d_hidden * o * (1.0 - tanh_c * tanh_c);
        let d_i = d_c * g * i * (1.0 - i);
        let d_f = d_c * cell_state * f * (1.0 - f);
        let d_g = d_c * i * (1.0 - g * g);
        let d_o = d_hidden * tanh_c * o * (1.0 - o);
        Backward {
            d_preactivations: [d_i, d_f, d_g, d_o],
            d_cell_state: d_c * f,
        }
    }
}

/// A GRU's `cell_state` is its hidden state.
struct Gru;

impl CellEquations<4> for Gru {
    const CELL: Cell = Cell::Gru;

    #[inline(always)]
    fn forward<S: Vectors>(
        [n_input, r, z, n_hidden]: [Floats<S>; 4],
        cell_state: Floats<S>,
    ) -> Forward<S, 4> {
        let r = sigmoid(r); // reset gate
        let z = sigmoid(z); // update gate
        let n = tanh(n_input + r * n_hidden); // candidate
        let h = n + z * (cell_state - n);
        Forward {
            gates: [n, r, z, n_hidden],
            cell_state: h,
            hidden: h,
        }
    }

    #[inline(always)]
    fn backward<S: Vectors>(
        gates: [Floats<S>; 4],
        cell_state: Floats<S>,
        d_hidden: Floats<S>,
        d_cell_state: Floats<S>,
    ) -> Backward<S, 4> {
        let [n, r, z, n_hidden] = gates;
        let d_h = d_hidden + d_cell_state;
        let d_n = d_h * (1.0 - z) * (1.0 - n * n);
        let d_r = d_n * n_hidden * r * (1.0 - r);
        let d_z = d_h * (cell_state - n) * z * (1.0 - z);
        Backward {
            d_preactivations: [d_n, d_r, d_z, d_n * r],
            d_cell_state: d_h * z,
        }
    }
}

/// One sequence's state, or its gradient. Each part is `[unit]`.
pub struct State<'a> {
    pub hidden: &'a mut [f32],
    pub cell_state: &'a mut [f32],
}

/// Advances one sequence by one step.
#[inline(always)]
pub fn forward<S: Vectors, E: Element>(
    simd: S,
    cell: Cell,
    slots: &mut [E], // [slot][unit]: the input preactivations, overwritten with the activated gates
    hidden_matmul: &[f32], // [gate][unit]
    bias: &[f32],    // [slot][unit]
    state: State,
) {
    match cell {
        Cell::Lstm => forward_row::<_, Lstm, S, E>(simd, slots, hidden_matmul, bias, state),
        Cell::Gru => forward_row::<_, Gru, S, E>(simd, slots, hidden_matmul, bias, state),
    }
}

/// Backpropagates one step of one sequence. `d_next_state` holds the gradient from the next step,
/// and its `cell_state` receives the gradient for the previous step.
#[inline(always)]
pub fn backward<S: Vectors, E: Element>(
    simd: S,
    cell: Cell,
    slots: &mut [E], // [slot][unit]: the activated gates, overwritten with preactivation gradients
    cell_state: &[E], // [unit]
    d_output: &[E],  // [unit]
    d_next_state: State,
) {
    match cell {
        Cell::Lstm => {
            backward_row::<_, Lstm, S, E>(simd, slots, cell_state, d_output, d_next_state)
        }
        Cell::Gru => backward_row::<_, Gru, S, E>(simd, slots, cell_state, d_output, d_next_state),
    }
}

#[inline(always)]
fn forward_row<const SLOTS: usize, C: CellEquations<SLOTS>, S: Vectors, E: Element>(
    simd: S,
    slots: &mut [E],
    hidden_matmul: &[f32],
    bias: &[f32],
    state: State,
) {
    const { assert!(SLOTS == C::CELL.slots()) };
    let width = state.hidden.len();
    let cell_state = &mut state.cell_state[..width];
    for unit in (0..width).step_by(S::F32_LANES) {
        let mut preactivations = [Floats::splat(simd, 0.0); SLOTS];
        for (slot, sum) in preactivations.iter_mut().enumerate() {
            *sum = f32::load(simd, &get_slot(bias, slot, width)[unit..]);
            if slot < const { C::CELL.gates() } {
                *sum = *sum + E::load(simd, &get_slot(slots, slot, width)[unit..]);
            }
            if let Some(gate) = slot.checked_sub(const { C::CELL.first_hidden_slot() }) {
                *sum = *sum + f32::load(simd, &get_slot(hidden_matmul, gate, width)[unit..]);
            }
        }
        let result = C::forward(preactivations, f32::load(simd, &cell_state[unit..]));
        for slot in 0..SLOTS {
            E::store(
                result.gates[slot],
                &mut slots[slot * width..][..width][unit..],
            );
        }
        f32::store(result.cell_state, &mut cell_state[unit..]);
        f32::store(result.hidden, &mut state.hidden[unit..]);
    }
    for (hidden, cell_state) in state
        .hidden
        .chunks_exact_mut(S::F32_LANES)
        .zip(cell_state.chunks_exact(S::F32_LANES))
    {
        f32::store(
            C::compute_hidden(f32::load(simd, hidden), f32::load(simd, cell_state)),
            hidden,
        );
    }
}

#[inline(always)]
fn backward_row<const SLOTS: usize, C: CellEquations<SLOTS>, S: Vectors, E: Element>(
    simd: S,
    slots: &mut [E],
    cell_state: &[E],
    d_output: &[E],
    d_next_state: State,
) {
    let width = cell_state.len();
    let d_output = &d_output[..width];
    let d_next_hidden = &d_next_state.hidden[..width];
    let d_cell_state = &mut d_next_state.cell_state[..width];
    for unit in (0..width).step_by(S::F32_LANES) {
        let mut gates = [Floats::splat(simd, 0.0); SLOTS];
        for (slot, gate) in gates.iter_mut().enumerate() {
            *gate = E::load(simd, &get_slot(slots, slot, width)[unit..]);
        }
        let gradients = C::backward(
            gates,
            E::load(simd, &cell_state[unit..]),
            E::load(simd, &d_output[unit..]) + f32::load(simd, &d_next_hidden[unit..]),
            f32::load(simd, &d_cell_state[unit..]),
        );
        for slot in 0..SLOTS {
            E::store(
                gradients.d_preactivations[slot],
                &mut slots[slot * width..][..width][unit..],
            );
        }
        f32::store(gradients.d_cell_state, &mut d_cell_state[unit..]);
    }
}

/// Returns one slot's values. All slots have the same length, so one bounds check covers them.
#[inline(always)]
fn get_slot<E>(values: &[E], slot: usize, width: usize) -> &[E] {
    &values[slot * width..][..width]
}
