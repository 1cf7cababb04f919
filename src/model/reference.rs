//! The model on `burn::nn`. It is the reference for the kernels, and the result of
//! `Model::to_burn`.

use std::sync::Arc;

use burn::module::{Module, Param};
use burn::nn::{Embedding, GateController, Gru, GruConfig, Linear, Lstm, LstmConfig, LstmState};
use burn::tensor::activation::log_softmax;
use burn::tensor::{Device, Gradients, Int, Tensor, TensorData};

use super::ngram_trie::NgramTrie;
use super::shape::{Shape, TensorRole};
use super::state::State;
use super::weights::Weights;
use crate::ops::ngrams::NULL_NODE;
use crate::ops::{Cell, IGNORE, KEYS_PER_TOKEN, RESET};

const HAS_GRADIENT: &str = "the loss depends on every parameter";

/// A model as a Burn module. Either `lstm` or `gru` is empty.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct BurnModel {
    /// The token embedding.
    pub embedding: Embedding,
    /// The n-gram table, whose rows are added to the token embedding, if the model has one.
    pub ngrams: Option<Embedding>,
    /// The layers of an LSTM, first to last.
    pub lstm: Vec<Lstm>,
    /// The layers of a GRU, first to last.
    pub gru: Vec<Gru>,
    /// The projection from the last layer's output to the logits.
    pub head: Linear,
    #[module(skip)]
    trie: Option<Arc<NgramTrie>>,
}

fn create_tensor<const D: usize>(values: &[f32], dims: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), dims), device)
}

fn read_values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}

fn create_embedding(values: &[f32], width: usize, device: &Device) -> Embedding {
    let table = create_tensor(values, [values.len() / width, width], device);
    Embedding {
        weight: Param::from_tensor(table),
    }
}

/// Converts a weight matrix from PyTorch's `[out, in]` layout to burn's `[in, out]`.
fn create_linear(weight: &[f32], bias: &[f32], device: &Device) -> Linear {
    let outputs = bias.len();
    let inputs = weight.len() / outputs;
    let transposed: Vec<f32> = (0..weight.len())
        .map(|index| weight[index % outputs * inputs + index / outputs])
        .collect();
    Linear {
        weight: Param::from_tensor(create_tensor(&transposed, [inputs, outputs], device)),
        bias: Some(Param::from_tensor(create_tensor(bias, [outputs], device))),
    }
}

/// Creates gate `gate_index` of `layer`, counted in PyTorch's order.
fn create_gate(
    weights: &Weights,
    layer: usize,
    gate_index: usize,
    device: &Device,
) -> GateController {
    let part = |role| {
        let len = weights[role].len() / weights.shape.cell.gates();
        &weights[role][gate_index * len..][..len]
    };
    let transform = |weight, bias| create_linear(part(weight), part(bias), device);
    GateController {
        input_transform: transform(
            TensorRole::InputWeights(layer),
            TensorRole::InputBias(layer),
        ),
        hidden_transform: transform(
            TensorRole::HiddenWeights(layer),
            TensorRole::HiddenBias(layer),
        ),
    }
}

impl BurnModel {
    pub(crate) fn new(weights: &Weights, device: &Device) -> Self {
        let Shape {
            cell,
            layers,
            hidden,
            embed,
            ..
        } = weights.shape;
        let mut lstm = Vec::new();
        let mut gru = Vec::new();
        for layer in 0..layers {
            let gate = |index| create_gate(weights, layer, index, device);
            let inputs = if layer == 0 { embed } else { hidden };
            match cell {
                Cell::Lstm => lstm.push(Lstm {
                    input_gate: gate(0),
                    forget_gate: Some(gate(1)),
                    cell_gate: gate(2),
                    output_gate: gate(3),
                    ..LstmConfig::new(inputs, hidden, true).init(device)
                }),
                Cell::Gru => gru.push(Gru {
                    reset_gate: gate(0),
                    update_gate: gate(1),
                    new_gate: gate(2),
                    ..GruConfig::new(inputs, hidden, true).init(device)
                }),
            }
        }
        let ngrams = weights.ngrams.as_ref();
        Self {
            embedding: create_embedding(&weights[TensorRole::Embedding], embed, device),
            ngrams: ngrams.map(|ngrams| create_embedding(&ngrams.dequantize(), embed, device)),
            lstm,
            gru,
            head: create_linear(
                &weights[TensorRole::HeadWeights],
                &weights[TensorRole::HeadBias],
                device,
            ),
            trie: ngrams.map(|ngrams| ngrams.trie.clone()),
        }
    }

    /// Returns the logits `[batch, seq_len, vocab]` for `tokens` `[batch, seq_len]`, and each
    /// layer's final state.
    ///
    /// `states` has one entry per layer, or is empty to start from zero. A GRU's `cell` is a copy
    /// of its `hidden`. With n-grams, the first layer's `cell` has extra columns that hold each
    /// sequence's n-gram context: pass them on unchanged, or zeroed.
    pub fn forward(
        &self,
        tokens: Tensor<2, Int>,
        mut states: Vec<LstmState<2>>,
    ) -> (Tensor<3>, Vec<LstmState<2>>) {
        let [batch_size, _] = tokens.dims();
        let mut contexts =
            take_contexts(&mut states).unwrap_or_else(|| vec![0; batch_size * KEYS_PER_TOKEN]);
        let mut activations = self.embedding.forward(tokens.clone());
        let ngram_sums = self.look_up_ngrams(tokens, &mut contexts);
        let has_ngrams = ngram_sums.is_some();
        if let Some(ngram_sums) = ngram_sums {
            activations = activations + ngram_sums;
        }

        let mut states = states.into_iter();
        let mut next_states = Vec::new();
        for layer in &self.lstm {
            let (output, state) = layer.forward(activations, states.next());
            activations = output;
            next_states.push(state);
        }
        for layer in &self.gru {
            activations = layer.forward(activations, states.next().map(|state| state.hidden));
            let last: Tensor<2> = activations
                .clone()
                .narrow(1, activations.dims()[1] - 1, 1)
                .squeeze_dim(1);
            next_states.push(LstmState::new(last.clone(), last));
        }
        if has_ngrams {
            append_contexts(&mut next_states, &contexts);
        }
        (self.head.forward(activations), next_states)
    }

    /// Returns the sum of each position's n-gram rows, `[batch, seq_len, embed]`, and advances
    /// `contexts`.
    fn look_up_ngrams(&self, tokens: Tensor<2, Int>, contexts: &mut [u32]) -> Option<Tensor<3>> {
        let table = self.ngrams.as_ref()?;
        let trie = self.trie.as_ref()?;
        let device = tokens.device();
        let [batch_size, seq_len] = tokens.dims();
        if !trie.contains_nodes(contexts) {
            contexts.fill(0);
        }
        let tokens: Vec<u32> = tokens.into_data().iter::<u32>().collect();
        // `[batch][step][key]`
        let mut node_ids: Vec<u32> = Vec::new();
        for (tokens, context) in tokens.chunks(seq_len).zip(contexts.as_chunks_mut().0) {
            for token in tokens {
                trie.advance(context, *token);
                node_ids.extend(*context);
            }
        }
        let is_present: Vec<f32> = node_ids
            .iter()
            .map(|row| f32::from(*row != NULL_NODE))
            .collect();
        let rows: Vec<f32> = node_ids.iter().map(|row| *row as f32).collect();
        let rows = table
            .forward(create_tensor(&rows, [batch_size * seq_len, KEYS_PER_TOKEN], &device).int());
        let is_present = create_tensor(
            &is_present,
            [batch_size * seq_len, KEYS_PER_TOKEN, 1],
            &device,
        );
        let embed = rows.dims()[2];
        Some(
            (rows * is_present)
                .sum_dim(1)
                .reshape([batch_size, seq_len, embed]),
        )
    }

    /// Returns a layer's gates in PyTorch's order.
    fn list_gates(&self, layer: usize) -> Vec<&GateController> {
        let mut gates = Vec::new();
        if let Some(lstm) = self.lstm.get(layer) {
            gates.push(&lstm.input_gate);
            gates.extend(&lstm.forget_gate);
            gates.extend([&lstm.cell_gate, &lstm.output_gate]);
        }
        if let Some(gru) = self.gru.get(layer) {
            gates.extend([&gru.reset_gate, &gru.update_gate, &gru.new_gate]);
        }
        gates
    }

    fn get_gradient(&self, role: TensorRole, gradients: &Gradients) -> Vec<f32> {
        let weight = |linear: &Linear| {
            read_values(
                linear
                    .weight
                    .grad(gradients)
                    .expect(HAS_GRADIENT)
                    .transpose(),
            )
        };
        let bias = |linear: &Linear| {
            let gradient = linear.bias.as_ref().and_then(|bias| bias.grad(gradients));
            read_values(gradient.expect(HAS_GRADIENT))
        };
        let concat_gates = |layer, part: &dyn Fn(&GateController) -> Vec<f32>| {
            self.list_gates(layer).into_iter().flat_map(part).collect()
        };
        match role {
            TensorRole::Embedding => {
                read_values(self.embedding.weight.grad(gradients).expect(HAS_GRADIENT))
            }
            TensorRole::InputWeights(layer) => {
                concat_gates(layer, &|gate| weight(&gate.input_transform))
            }
            TensorRole::HiddenWeights(layer) => {
                concat_gates(layer, &|gate| weight(&gate.hidden_transform))
            }
            TensorRole::InputBias(layer) => {
                concat_gates(layer, &|gate| bias(&gate.input_transform))
            }
            TensorRole::HiddenBias(layer) => {
                concat_gates(layer, &|gate| bias(&gate.hidden_transform))
            }
            TensorRole::HeadWeights => weight(&self.head),
            TensorRole::HeadBias => bias(&self.head),
        }
    }
}

/// Removes the n-gram contexts from the first layer's cell state, if it has them, and returns them.
fn take_contexts(states: &mut [LstmState<2>]) -> Option<Vec<u32>> {
    let first = states.first_mut()?;
    let hidden = first.hidden.dims()[1];
    if first.cell.dims()[1] != hidden + KEYS_PER_TOKEN {
        return None;
    }
    let contexts = read_values(first.cell.clone().narrow(1, hidden, KEYS_PER_TOKEN));
    first.cell = first.cell.clone().narrow(1, 0, hidden);
    Some(contexts.into_iter().map(|node| node as u32).collect())
}

fn append_contexts(states: &mut [LstmState<2>], contexts: &[u32]) {
    let cell = &mut states[0].cell;
    let nodes: Vec<f32> = contexts.iter().map(|node| *node as f32).collect();
    let nodes = create_tensor(
        &nodes,
        [nodes.len() / KEYS_PER_TOKEN, KEYS_PER_TOKEN],
        &cell.device(),
    );
    *cell = Tensor::cat(vec![cell.clone(), nodes], 1);
}

/// The losses of a batch, and autodiff's gradient of their mean.
pub struct ReferenceOutput {
    /// `[position]`
    pub losses: Vec<f32>,
    pub gradient: Weights,
}

/// Computes the reference. Tokens are time-major, and may have the flags `RESET` and `IGNORE`.
pub fn compute_reference(
    weights: &Weights,
    inputs: &[u32],
    targets: &[u32],
    state: &State,
) -> ReferenceOutput {
    let device = Device::flex().autodiff();
    let model = BurnModel::new(weights, &device);
    let batch_size = state.batch_size();
    let hidden = weights.shape.hidden;
    let column = |tokens: &[u32], value: fn(u32) -> f32| {
        let values: Vec<f32> = tokens.iter().map(|token| value(*token)).collect();
        create_tensor(&values, [batch_size, 1], &device)
    };

    let mut states = Vec::new();
    for layer in state.values.chunks(2 * batch_size * hidden) {
        let part = |values| create_tensor(values, [batch_size, hidden], &device);
        let (hidden_state, cell_state) = layer.split_at(batch_size * hidden);
        states.push(LstmState::new(part(cell_state), part(hidden_state)));
    }
    append_contexts(&mut states, &state.contexts);

    let mut losses = Vec::new();
    for (inputs, targets) in inputs.chunks(batch_size).zip(targets.chunks(batch_size)) {
        let keep_mask = column(inputs, |token| f32::from(token & RESET == 0));
        // This avoids `LstmState::new`, which rejects a cell state that the contexts have widened.
        let after_reset = |mut state: LstmState<2>| {
            state.cell = state.cell * keep_mask.clone();
            state.hidden = state.hidden * keep_mask.clone();
            state
        };
        let tokens = column(inputs, |token| (token & !RESET) as f32).int();
        let (logits, next_states) =
            model.forward(tokens, states.into_iter().map(after_reset).collect());
        states = next_states;

        let target_ids = column(
            targets,
            |target| if target == IGNORE { 0.0 } else { target as f32 },
        );
        let log_probs = log_softmax(logits.squeeze_dim::<2>(1), 1).gather(1, target_ids.int());
        losses.push(log_probs * column(targets, |target| -f32::from(target != IGNORE)));
    }
    let losses = Tensor::cat(losses, 0);
    let target_count = targets.iter().filter(|target| **target != IGNORE).count();
    let gradients = (losses.clone().sum() / target_count as f32).backward();
    ReferenceOutput {
        losses: read_values(losses),
        gradient: Weights::from_fn(weights.shape, |role| model.get_gradient(role, &gradients)),
    }
}
