//! The network as a graph from tokens and a state to logits and the next state.
//!
//! The state is one matrix, so that callers treat all models alike. Each row holds every layer's
//! hidden state and cell state, if it has one, and then the n-gram context, if any. The initial
//! state is zero.

use super::graph::{Axis, BATCH, Graph, TIME, create_int_attribute};
use super::ngrams;
use super::proto::DataType;
use crate::model::{Shape, Size, TensorRole, Weights};
use crate::ops::{Cell, KEYS_PER_TOKEN};

/// The ONNX operator for a cell.
struct Operator {
    name: &'static str,
    /// For each gate in ONNX's order, its index in PyTorch's order.
    gates: &'static [usize],
    /// The attributes that are set to 1.
    flags: &'static [&'static str],
}

fn get_operator(cell: Cell) -> Operator {
    match cell {
        // i o f c, from i f g o
        Cell::Lstm => Operator {
            name: "LSTM",
            gates: &[0, 3, 1, 2],
            flags: &[],
        },
        // z r h, from r z n
        Cell::Gru => Operator {
            name: "GRU",
            gates: &[1, 0, 2],
            flags: &["linear_before_reset"],
        },
    }
}

/// Returns the number of state columns per layer.
fn get_layer_state_size(shape: Shape) -> usize {
    (1 + usize::from(shape.cell.spec().has_cell_state)) * shape.hidden
}

/// Returns the number of state columns.
pub fn get_state_size(weights: &Weights) -> usize {
    let context_size = if weights.ngrams.is_some() {
        KEYS_PER_TOKEN
    } else {
        0
    };
    weights.shape.layers * get_layer_state_size(weights.shape) + context_size
}

pub fn build_graph(weights: &Weights) -> Graph {
    let shape = weights.shape;
    let state_size = get_state_size(weights);
    let state_axes = [BATCH, Axis::Fixed(state_size)];
    let mut graph = Graph::new("charrnn");
    let tokens = graph.add_input("tokens", DataType::Int64, &[TIME, BATCH]);
    let state = graph.add_input("state", DataType::Float, &state_axes);

    let embedding =
        graph.add_constant(&[shape.vocab, shape.embed], &weights[TensorRole::Embedding]);
    // [time][batch][embed], and after each layer [time][batch][hidden]
    let mut values = graph.apply("Gather", &[&embedding, &tokens]);
    let mut next_context = None;
    if let Some(table) = &weights.ngrams {
        let context = graph.slice_columns(&state, state_size - KEYS_PER_TOKEN..state_size);
        let lookup = ngrams::add_lookup(&mut graph, table, shape, &tokens, &context);
        values = graph.apply("Add", &[&values, &lookup.sums]);
        next_context = Some(lookup.context);
    }

    let mut next_state = Vec::new();
    for index in 0..shape.layers {
        let layer = add_layer(&mut graph, weights, index, &values, &state);
        values = layer.outputs;
        next_state.extend(layer.state);
    }
    next_state.extend(next_context);
    let next_state = graph.concat_columns(&next_state);

    let logits = add_head(&mut graph, weights, &values);
    let logit_axes = [TIME, BATCH, Axis::Fixed(shape.vocab)];
    graph.add_output("logits", &logits, DataType::Float, &logit_axes);
    graph.add_output("next_state", &next_state, DataType::Float, &state_axes);
    graph
}

struct Layer {
    /// `[time][batch][hidden]`
    outputs: String,
    /// The hidden state and any cell state after the last step, each `[batch][hidden]`.
    state: Vec<String>,
}

fn add_layer(
    graph: &mut Graph,
    weights: &Weights,
    index: usize,
    inputs: &str,
    state: &str,
) -> Layer {
    let shape = weights.shape;
    let operator = get_operator(shape.cell);
    let reordered = |role: TensorRole| {
        let gates: Vec<&[f32]> =
            (weights[role].chunks(shape.len(role) / shape.cell.gates())).collect();
        Vec::from_iter(operator.gates.iter().flat_map(|gate| gates[*gate]).copied())
    };
    // The operator's weights and states have a leading `num_directions` axis of length 1.
    let mut matrix = |role: TensorRole| {
        let Size { rows, cols } = shape.size(role);
        graph.add_constant(&[1, rows, cols], &reordered(role))
    };
    let input_weights = matrix(TensorRole::InputWeights(index));
    let hidden_weights = matrix(TensorRole::HiddenWeights(index));
    let biases = [TensorRole::InputBias(index), TensorRole::HiddenBias(index)].map(reordered);
    let biases = biases.concat();
    let biases = graph.add_constant(&[1, biases.len()], &biases);

    let size = get_layer_state_size(shape);
    let mut initial_states = Vec::new();
    for start in (index * size..(index + 1) * size).step_by(shape.hidden) {
        let part = graph.slice_columns(state, start..start + shape.hidden);
        initial_states.push(graph.unsqueeze(&part, 0));
    }

    let no_sequence_lens = "";
    let mut arguments = vec![
        inputs,
        &input_weights,
        &hidden_weights,
        &biases,
        no_sequence_lens,
    ];
    arguments.extend(initial_states.iter().map(String::as_str));
    let mut attributes = vec![create_int_attribute("hidden_size", shape.hidden)];
    attributes.extend(
        operator
            .flags
            .iter()
            .map(|flag| create_int_attribute(flag, 1)),
    );
    let results = graph.add_node(
        operator.name,
        &arguments,
        attributes,
        1 + initial_states.len(),
    );
    let final_states = results[1..].iter().map(|part| graph.squeeze(part, 0));
    Layer {
        state: final_states.collect(),
        outputs: graph.squeeze(&results[0], 1),
    }
}

fn add_head(graph: &mut Graph, weights: &Weights, inputs: &str) -> String {
    let Shape { vocab, hidden, .. } = weights.shape;
    let matrix = graph.add_constant(&[vocab, hidden], &weights[TensorRole::HeadWeights]);
    let transposed = graph.apply("Transpose", &[&matrix]);
    let unbiased_logits = graph.apply("MatMul", &[inputs, &transposed]);
    let bias = graph.add_vector(&weights[TensorRole::HeadBias]);
    graph.apply("Add", &[&unbiased_logits, &bias])
}
