//! A model in training on a device. It allocates no device memory after it is created.

use std::ops::Range;
use std::sync::Arc;

use super::programs::Handles;
use crate::backend::Backend;
use crate::data::{Corpus, Segment};
use crate::error::Result;
use crate::model::{LOSS_SCALE, Layout, NgramTrie, State, TensorRole, Weights};
use crate::ops::{ADAM_BETA1, ADAM_BETA2, RuntimeParams};
use crate::random;
use crate::runtime::batch::{self, Batch};

/// This separates dropout's random numbers from others of the same seed.
const DROPOUT_KEY: u32 = 2;

/// What differs from one step to the next, besides the tokens.
#[derive(Clone, Copy)]
pub struct StepParams {
    pub seed: u64,
    /// The number of earlier steps.
    pub index: u64,
    pub lr_scale: f32,
    pub ngram_lr_scale: f32,
}

/// The results of the steps since the last readback.
pub struct LossReadback {
    /// The loss summed over all of their tokens.
    pub loss_sum: f64,
    /// Whether the last gradient was finite. If not, its update was skipped.
    pub is_gradient_finite: bool,
}

pub struct Trainer {
    pub backend: Box<dyn Backend>,
    pub handles: Handles,
    /// The trie of the n-gram table on the device.
    pub trie: Option<Arc<NgramTrie>>,
    /// The running mean of the cycle's late weights, without the n-gram table.
    pub average: Option<Weights>,
    batch_size: usize,
    micro_batch: Batch,
    /// Each micro-batch's recurrent state. It is empty if there is one, which stays on the device.
    host_states: Vec<State>,
}

impl Trainer {
    pub fn new(backend: Box<dyn Backend>, handles: Handles, batch_size: usize) -> Self {
        let pass = &handles.pass;
        let host_states = match batch_size.div_ceil(pass.dims.batch_size) {
            1 => Vec::new(),
            count => vec![State::zero(pass.parameters.layout.shape, pass.dims.batch_size); count],
        };
        Self {
            micro_batch: Batch::new(pass),
            backend,
            handles,
            trie: None,
            average: None,
            batch_size,
            host_states,
        }
    }

    /// Accumulates the gradient of each micro-batch, then updates the weights. `fill_micro_batch`
    /// supplies the tokens of a range of the batch's sequences. With one micro-batch, this does not
    /// wait for the device.
    pub fn run_step(
        &mut self,
        step: StepParams,
        mut fill_micro_batch: impl FnMut(&mut Batch, Range<usize>),
    ) -> Result<()> {
        let pass = &self.handles.pass;
        let [first_gradient, accumulate_gradient, update] = self.handles.step_programs;
        let backend = &mut *self.backend;
        let micro_batch_size = pass.dims.batch_size;
        let mut params = build_runtime_params(step, self.batch_size * pass.dims.seq_len);

        for (index, start) in (0..self.batch_size).step_by(micro_batch_size).enumerate() {
            fill_micro_batch(&mut self.micro_batch, start..start + micro_batch_size);
            params.first_row = start as u32;
            self.micro_batch.upload(backend, params)?;
            if let Some(state) = self.host_states.get(index) {
                backend.write_state(pass, state)?;
            }
            // The forward pass, the loss and the backward pass.
            backend.run(if index == 0 {
                first_gradient
            } else {
                accumulate_gradient
            })?;
            if let Some(state) = self.host_states.get_mut(index) {
                *state = backend.read_state(pass)?;
            }
        }
        backend.run(update)
    }

    /// Waits for the device, and returns and clears the accumulated training loss.
    pub fn take_loss(&mut self) -> Result<LossReadback> {
        let squared_norm = self.handles.optimizer_state.squared_norm;
        let losses = self.backend.read_floats(self.handles.pass.losses)?;
        let squared_norm = self.backend.read_floats(squared_norm)?;
        self.clear_losses()?;
        Ok(LossReadback {
            loss_sum: losses.into_iter().map(f64::from).sum(),
            is_gradient_finite: squared_norm[0].is_finite(),
        })
    }

    fn clear_losses(&mut self) -> Result<()> {
        let losses = self.handles.pass.losses;
        self.backend.write_floats(losses, &vec![0.0; losses.len])
    }

    pub fn get_layout(&self) -> &Layout {
        &self.handles.pass.parameters.layout
    }

    /// Writes `weights`. If they have no n-gram table, the one on the device stays.
    pub fn write_weights(&mut self, weights: &Weights) -> Result<()> {
        if let Some(table) = &weights.ngrams {
            self.trie = Some(table.trie.clone());
        }
        (self.backend).write_weights(&self.handles.pass.parameters, weights)
    }

    pub fn read_dense_weights(&mut self) -> Result<Weights> {
        let parameters = &self.handles.pass.parameters;
        (self.backend).read_tensors(&parameters.layout, parameters.master)
    }

    /// Returns the weights and the n-gram table, with the output layer times `logit_scale`.
    pub fn read_weights(&mut self, logit_scale: f32) -> Result<Weights> {
        let mut weights = self.read_dense_weights()?;
        for role in TensorRole::HEAD {
            for value in &mut weights[role] {
                *value *= logit_scale;
            }
        }
        if let (Some(views), Some(trie)) = (self.handles.pass.parameters.ngrams, &self.trie) {
            let embed = weights.shape.embed;
            weights.ngrams = Some(self.backend.read_ngrams(views.table, embed, trie)?);
        }
        Ok(weights)
    }

    /// Adds the current weights to `average`, which is the mean of `count` earlier snapshots.
    pub fn update_average(&mut self, count: u32) -> Result<()> {
        let mut weights = self.read_dense_weights()?;
        if let Some(average) = self.average.as_ref().filter(|_| count > 0) {
            let fraction = 1.0 / (count as f32 + 1.0);
            for (role, means) in average.iter() {
                for (value, mean) in weights[role].iter_mut().zip(means) {
                    *value = (1.0 - fraction) * mean + fraction * *value;
                }
            }
        }
        self.average = Some(weights);
        Ok(())
    }

    /// Zeroes the n-gram table and its optimizer state.
    pub fn reset_ngram_table(&mut self) -> Result<()> {
        let Some(optimizer) = self.handles.ngram_optimizer else {
            return Ok(());
        };
        let sums = optimizer.squared_gradient_sums;
        self.backend.clear_table(optimizer.table)?;
        self.backend.write_floats(sums, &vec![0.0; sums.len])
    }

    /// Returns the mean loss on `segments` with the logits times `logit_scale`. It restores the
    /// weights and the recurrent state, but discards a training loss that has not been taken.
    pub fn compute_loss(
        &mut self,
        corpus: &Corpus,
        segments: &[Segment],
        logit_scale: f32,
    ) -> Result<f64> {
        let (pass, program) = (&self.handles.pass, self.handles.loss_program);
        let backend = &mut *self.backend;
        let parameters = &pass.parameters;

        let training_state = backend.read_state(pass)?;
        let mut unscaled_tensors = Vec::new();
        for role in TensorRole::HEAD {
            let span = parameters.layout.span(role);
            let values = backend.read_floats(parameters.master.slice(span.start, span.len()))?;
            let scaled: Vec<f32> = values.iter().map(|value| value * logit_scale).collect();
            backend.write_parameters(parameters, span.start, &scaled)?;
            unscaled_tensors.push((span.start, values));
        }

        let mut loss_sum = 0.0;
        let mut char_count = 0;
        let segments = segments.iter().copied();
        batch::compute_losses(backend, pass, program, corpus, segments, |_, sum, count| {
            loss_sum += sum;
            char_count += count;
        })?;

        for (offset, values) in unscaled_tensors {
            backend.write_parameters(parameters, offset, &values)?;
        }
        backend.write_state(pass, &training_state)?;
        self.clear_losses()?;
        Ok(loss_sum / char_count as f64)
    }

    /// Returns the recurrent state of the whole batch.
    pub fn read_state(&mut self) -> Result<State> {
        if self.host_states.is_empty() {
            return self.backend.read_state(&self.handles.pass);
        }
        let mut batch_state = State::zero(self.get_layout().shape, self.batch_size);
        for (index, state) in self.host_states.iter().enumerate() {
            batch_state.copy_sequences_from(index * state.batch_size(), state);
        }
        Ok(batch_state)
    }

    pub fn write_state(&mut self, batch_state: &State) -> Result<()> {
        if self.host_states.is_empty() {
            return self.backend.write_state(&self.handles.pass, batch_state);
        }
        let indices: Vec<usize> = (0..self.batch_size).collect();
        let micro_batches = indices.chunks(self.handles.pass.dims.batch_size);
        for (state, indices) in self.host_states.iter_mut().zip(micro_batches) {
            state.copy_sequences_from(0, &batch_state.select(indices));
        }
        Ok(())
    }
}

/// Returns the kernels' parameters for `step`, whose loss is the mean over `token_count` tokens.
fn build_runtime_params(step: StepParams, token_count: usize) -> RuntimeParams {
    let update_count = step.index as f64 + 1.0;
    let correct_bias = |beta: f32| (1.0 / (1.0 - f64::from(beta).powf(update_count))) as f32;
    let dropout_key = random::hash_index(random::derive_key(step.seed), DROPOUT_KEY);
    RuntimeParams {
        seed: random::hash_index(dropout_key, step.index as u32),
        gradient_scale: 1.0 / (LOSS_SCALE * token_count as f32),
        lr_scale: step.lr_scale,
        ngram_lr_scale: step.ngram_lr_scale,
        first_moment_correction: correct_bias(ADAM_BETA1),
        second_moment_correction: correct_bias(ADAM_BETA2),
        ..RuntimeParams::default()
    }
}
