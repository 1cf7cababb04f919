// The GRU. Its slots are n (input projection), r, z and n (hidden projection). Its cell state is a
// copy of the hidden state h.

fn cell_forward(preactivations: Slots, prev_cell_state: Units) -> CellOutput {
    let r = sigmoid(preactivations[1]);
    let z = sigmoid(preactivations[2]);
    let n_hidden = preactivations[3];
    let n = stable_tanh(preactivations[0] + r * n_hidden);
    let h = n + z * (prev_cell_state - n);
    return CellOutput(Slots(n, r, z, n_hidden), h, h);
}

fn cell_backward(
    gates: Slots,
    prev_cell_state: Units,
    d_hidden: Units,
    d_cell_state: Units,
) -> CellGradients {
    let n = gates[0];
    let r = gates[1];
    let z = gates[2];
    let n_hidden = gates[3];

    let d_h = d_hidden + d_cell_state;
    let d_n = d_h * (1.0 - z) * (1.0 - n * n);
    let d_r = d_n * n_hidden * r * (1.0 - r);
    let d_z = d_h * (prev_cell_state - n) * z * (1.0 - z);
    let d_n_hidden = d_n * r;
    return CellGradients(Slots(d_n, d_r, d_z, d_n_hidden), d_h * z);
}
