// The LSTM. Its slots are the gates i, f, g and o.

fn cell_forward(preactivations: Slots, prev_cell_state: Units) -> CellOutput {
    let i = sigmoid(preactivations[0]);
    let f = sigmoid(preactivations[1]);
    let g = stable_tanh(preactivations[2]);
    let o = sigmoid(preactivations[3]);
    let c = f * prev_cell_state + i * g;
    return CellOutput(Slots(i, f, g, o), c, o * stable_tanh(c));
}

fn cell_backward(
    gates: Slots,
    prev_cell_state: Units,
    d_hidden: Units,
    d_cell_state: Units,
) -> CellGradients {
    let i = gates[0];
    let f = gates[1];
    let g = gates[2];
    let o = gates[3];
    let tanh_c = stable_tanh(f * prev_cell_state + i * g);

    let d_c = d_cell_state + d_hidden * o * (1.0 - tanh_c * tanh_c);
    let d_i = d_c * g * i * (1.0 - i);
    let d_f = d_c * prev_cell_state * f * (1.0 - f);
    let d_g = d_c * i * (1.0 - g * g);
    let d_o = d_hidden * tanh_c * o * (1.0 - o);
    return CellGradients(Slots(d_i, d_f, d_g, d_o), d_c * f);
}
