//! A trained model: its weights, its vocabulary, and how it divides text into items.

use super::reference::BurnModel;
use super::shape::Shape;
use super::training_metadata::TrainingMetadata;
use super::weights::Weights;
use crate::data::{ITEM_END, ItemSchema, Label, Mode, Vocabulary};

/// A trained model, in host memory. Each job copies it to the one device that the job runs on.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) weights: Weights,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) mode: Mode,
    /// The input when there is no prompt. For a list, it also ends an item.
    pub(crate) start: String,
    pub(crate) item_schema: ItemSchema,
    pub(crate) training_metadata: Option<TrainingMetadata>,
}

impl Model {
    /// Returns the model's dimensions.
    pub fn shape(&self) -> Shape {
        self.weights.shape
    }

    /// Returns the row count of the n-gram table, or zero for a model without one.
    pub fn ngrams(&self) -> usize {
        self.weights.ngram_rows()
    }

    /// Returns the parameter count, including the n-gram table.
    pub fn parameters(&self) -> usize {
        self.shape().parameters_with(self.ngrams())
    }

    /// Returns the characters in token order. In a list, U+0000 ends a multi-line item, and the
    /// characters from U+100000 on represent the [`labels`](Self::labels).
    pub fn vocabulary(&self) -> &[char] {
        self.vocabulary.chars()
    }

    /// Returns whether the model generates running text or a list of items.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Returns the labels that generation can be conditioned on. Most models have none.
    pub fn labels(&self) -> Vec<Label> {
        if self.item_schema.is_labelled() {
            self.item_schema.labels.clone()
        } else {
            Vec::new()
        }
    }

    /// Returns the text to print between two samples or items.
    pub fn item_separator(&self) -> String {
        match (self.item_end(), &self.item_schema.separator) {
            (Some(ITEM_END), Some(separator)) => {
                // The separator gets a line of its own.
                let before = if separator.starts_with('\n') {
                    ""
                } else {
                    "\n"
                };
                let after = if separator.ends_with('\n') { "" } else { "\n" };
                format!("{before}{separator}{after}")
            }
            (None | Some(ITEM_END), _) => "\n\n---\n\n".to_owned(),
            _ => "\n".to_owned(),
        }
    }

    /// Returns the character that ends an item, if the model generates a list.
    pub fn item_end(&self) -> Option<char> {
        let start = self.start.chars().next();
        start.filter(|_| self.mode == Mode::Lines)
    }

    /// Returns how the model was trained, if its file records that.
    pub fn get_training_metadata(&self) -> Option<&TrainingMetadata> {
        self.training_metadata.as_ref()
    }

    /// Returns the model as a Burn module on `device`.
    ///
    /// ```
    /// use charrnn::burn::tensor::{Device, Int, Tensor};
    ///
    /// let (model, device) = (charrnn::Model::builtin()?, Device::flex());
    /// let tokens = Tensor::<2, Int>::from_ints([[0, 1, 2]], &device);
    /// let (logits, states) = model.to_burn(&device).forward(tokens, Vec::new());
    /// assert_eq!(logits.dims(), [1, 3, model.shape().vocab]);
    /// assert_eq!(states.len(), model.shape().layers);
    /// # Ok::<(), charrnn::Error>(())
    /// ```
    pub fn to_burn(&self, device: &burn::tensor::Device) -> BurnModel {
        BurnModel::new(&self.weights, device)
    }
}
