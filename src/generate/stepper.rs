//! Runs a model one character at a time, and exposes its state for reading and writing.

use std::sync::Arc;

use super::decoder::{Decoder, DecoderConfig, DecoderJob};
use crate::backend::DeviceOptions;
use crate::data::Vocabulary;
use crate::error::{Error, Result};
use crate::model::{Model, NgramTrie, Shape, State, softmax};

/// One layer's state.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerState {
    /// The hidden state, which is also the layer's output.
    pub hidden: Vec<f32>,
    /// The LSTM's cell state. Empty for a GRU.
    pub cell: Vec<f32>,
    /// The n-gram trie nodes of the last characters. Only the first layer has any.
    context: Vec<u32>,
}

/// A model and its state. The state is held on the host, and uploaded for each step.
pub struct Stepper {
    decoder: Decoder,
    vocabulary: Vocabulary,
    shape: Shape,
    trie: Option<Arc<NgramTrie>>,
    /// Each layer's state, first to last. Any value may be changed between steps. Assigning a saved
    /// copy restores the whole state, and all zeros are equivalent to [`Self::reset`].
    pub layers: Vec<LayerState>,
}

impl Model {
    /// Creates a stepper in the zero state.
    ///
    /// ```
    /// let model = charrnn::Model::builtin()?;
    /// let mut stepper = model.stepper(&Default::default())?;
    /// for char in "my good lor".chars() {
    ///     stepper.step(char)?;
    /// }
    /// let saved_layers = stepper.layers.clone();
    /// let probabilities = stepper.step('d')?;
    /// assert_eq!(probabilities.len(), model.vocabulary().len());
    ///
    /// // Rewind one character and zero the first layer's hidden state.
    /// stepper.layers = saved_layers;
    /// stepper.layers[0].hidden.fill(0.0);
    /// assert_ne!(stepper.step('d')?, probabilities);
    /// # Ok::<(), charrnn::Error>(())
    /// ```
    pub fn stepper(&self, options: &DeviceOptions) -> Result<Stepper> {
        let job = DecoderJob {
            weights: &self.weights,
            prefill_tokens: &[],
            config: DecoderConfig::new(0),
        };
        let shape = self.shape();
        let mut stepper = Stepper {
            decoder: Decoder::launch(&job, options)?,
            vocabulary: self.vocabulary.clone(),
            shape,
            trie: (self.weights.ngrams.as_ref()).map(|ngrams| ngrams.trie.clone()),
            layers: Vec::new(),
        };
        stepper.reset();
        Ok(stepper)
    }
}

impl Stepper {
    /// Feeds one character. Returns the next character's distribution over [`Model::vocabulary`].
    pub fn step(&mut self, char: char) -> Result<Vec<f32>> {
        let token = self.vocabulary.encode(&char.to_string(), "the input")?;
        let output = self.decoder.step(&self.to_state()?, &token)?;
        self.set_layers(output.state);
        Ok(softmax(&output.logits[0]))
    }

    /// Restores the zero state.
    pub fn reset(&mut self) {
        self.set_layers(State::zero(self.shape, 1));
    }

    fn get_cell_len(&self) -> usize {
        if self.shape.cell.spec().has_cell_state {
            self.shape.hidden
        } else {
            0
        }
    }

    fn set_layers(&mut self, state: State) {
        let hidden = self.shape.hidden;
        let cell_len = self.get_cell_len();
        let layers = state.values.chunks(2 * hidden).map(|units| LayerState {
            hidden: units[..hidden].to_vec(),
            cell: units[hidden..][..cell_len].to_vec(),
            context: Vec::new(),
        });
        self.layers = layers.collect();
        self.layers[0].context = state.contexts;
    }

    /// Validates `layers`, which the caller may have changed, and converts them to a [`State`].
    fn to_state(&self) -> Result<State> {
        let Shape { layers, hidden, .. } = self.shape;
        let cell_len = self.get_cell_len();
        let has_model_shape =
            |layer: &LayerState| layer.hidden.len() == hidden && layer.cell.len() == cell_len;
        if self.layers.len() != layers || !self.layers.iter().all(has_model_shape) {
            return Err(Error::usage(format!(
                "`Stepper::layers` must have {layers} layers of {hidden} units"
            )));
        }
        let mut state = State::zero(self.shape, 1);
        for (units, layer) in state.values.chunks_mut(2 * hidden).zip(&self.layers) {
            // A GRU's cell state is its hidden state.
            let cell_state = if cell_len > 0 {
                &layer.cell
            } else {
                &layer.hidden
            };
            units[..hidden].copy_from_slice(&layer.hidden);
            units[hidden..].copy_from_slice(cell_state);
        }

        let context = &self.layers[0].context;
        let is_reset = state.values.iter().all(|unit| *unit == 0.0);
        if let Some(trie) = &self.trie
            && !is_reset
            && !context.is_empty()
        {
            if !trie.contains_nodes(context) {
                return Err(Error::usage(
                    "`Stepper::layers` has the n-gram context of another model",
                ));
            }
            state.contexts.clone_from(context);
        }
        Ok(state)
    }
}
