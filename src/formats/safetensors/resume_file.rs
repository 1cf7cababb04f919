//! The checkpoint file. Its tensors have the model file's layout, so any backend can resume a run.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use super::header::{FileFormat, TensorEntry};
use super::ngram_tensors;
use super::tensor_reader::TensorReader;
use super::tensor_writer::TensorWriter;
use crate::error::{Error, Result};
use crate::message::{Message, OptionName, message};
use crate::model::{NgramTable, NgramTrie, Shape, TensorRole};
use crate::ops::KEYS_PER_TOKEN;

/// Version 3 records its rules for splitting the text, which a reader of version 2 would ignore.
const FORMAT: FileFormat = FileFormat {
    name: "charrnn-resume",
    version: 3,
};
const STATE_KEY: &str = "run";
const BEST_TABLE: &str = "ngrams.best";

/// The sizes that a resume file's tensors follow from.
#[derive(Clone, Copy)]
pub struct ResumeDims {
    pub shape: Shape,
    pub batch_size: usize,
    pub ngram_rows: usize,
}

/// A set of tensors that are shaped like the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorGroup {
    Current,
    FirstMoment,
    /// Only the tensors that AdamW updates have a second moment.
    SecondMoment,
    /// The running mean of the cycle's late weights.
    Average,
    /// The weights with the lowest validation loss so far.
    Best,
}

#[derive(Clone, Copy, Debug)]
pub enum ResumeTensor {
    Dense(TensorGroup, TensorRole),
    /// This is indexed by layer, hidden or cell state, sequence and unit.
    RecurrentState,
    /// Each sequence's nodes in the trie.
    NgramContexts,
    TrieParents,
    TrieTokens,
    /// The latest n-gram table, in 16 bits.
    CurrentTable,
    /// Adagrad's state for each row of the table.
    TableSquaredGradients,
    /// The table of [`TensorGroup::Best`], unless that is the current table rounded.
    BestTable,
}

impl ResumeTensor {
    fn to_entry(self, dims: ResumeDims) -> TensorEntry {
        let (shape, batch_size, rows) = (dims.shape, dims.batch_size, dims.ngram_rows);
        match self {
            Self::Dense(group, role) => {
                let prefix = match group {
                    TensorGroup::Current => "current",
                    TensorGroup::FirstMoment => "mean",
                    TensorGroup::SecondMoment => "variance",
                    TensorGroup::Average => "average",
                    TensorGroup::Best => "best",
                };
                TensorEntry::new(
                    &format!("{prefix}.{}", role.name()),
                    Dtype::F32,
                    shape.dims(role),
                )
            }
            Self::RecurrentState => TensorEntry::new(
                "state",
                Dtype::F32,
                vec![shape.layers, 2, batch_size, shape.hidden],
            ),
            Self::NgramContexts => TensorEntry::new(
                "ngrams.contexts",
                Dtype::I32,
                vec![batch_size, KEYS_PER_TOKEN],
            ),
            Self::TrieParents => ngram_tensors::describe_parents(rows),
            Self::TrieTokens => ngram_tensors::describe_tokens(rows),
            Self::CurrentTable => {
                TensorEntry::new("ngrams.current", Dtype::I16, vec![rows, shape.embed])
            }
            Self::TableSquaredGradients => {
                TensorEntry::new("ngrams.squares", Dtype::F32, vec![rows])
            }
            Self::BestTable => ngram_tensors::describe_table(BEST_TABLE, rows, shape.embed),
        }
    }
}

/// Writes `state` as metadata, and calls `write_tensor` for each of `tensors` in order.
pub fn write_resume_file(
    path: &Path,
    state: &impl serde::Serialize,
    dims: ResumeDims,
    tensors: &[ResumeTensor],
    mut write_tensor: impl FnMut(ResumeTensor, &mut TensorWriter) -> Result<()>,
) -> Result<()> {
    let state =
        serde_json::to_string(state).map_err(|error| Error::file(path, error.to_string()))?;
    let entries = tensors.iter().map(|tensor| tensor.to_entry(dims)).collect();
    let metadata = BTreeMap::from([(STATE_KEY, state)]);
    let mut writer = TensorWriter::create(path, FORMAT, metadata, entries)?;
    for tensor in tensors {
        write_tensor(*tensor, &mut writer)?;
    }
    // The closure may hold the old file open, which would block the replacement on Windows.
    drop(write_tensor);
    writer.commit()
}

pub struct ResumeFile(TensorReader<File>);

impl ResumeFile {
    pub fn open(path: &Path) -> Result<Self> {
        let mut reader = TensorReader::open(path, FORMAT)?;
        if !reader.verify_checksum()? {
            return Err(reader.to_error(message![
                "the file is corrupt: it does not match its checksum. To continue from the model \
                 file, start a new run with ",
                OptionName("init_from"),
            ]));
        }
        Ok(Self(reader))
    }

    pub fn parse_state<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        self.0.parse_metadata(STATE_KEY)
    }

    pub fn read_floats(&mut self, dims: ResumeDims, tensor: ResumeTensor) -> Result<Vec<f32>> {
        self.0.read_floats(&tensor.to_entry(dims))
    }

    /// Reads a tensor of any dtype, as values of its own width or as bytes.
    pub fn read_values<T: bytemuck::Pod>(
        &mut self,
        dims: ResumeDims,
        tensor: ResumeTensor,
    ) -> Result<Vec<T>> {
        self.0.read_values(&tensor.to_entry(dims))
    }

    pub fn read_trie(&mut self, dims: ResumeDims) -> Result<Arc<NgramTrie>> {
        ngram_tensors::read_trie(&mut self.0, dims.shape.vocab)
    }

    pub fn read_best_table(
        &mut self,
        dims: ResumeDims,
        trie: Arc<NgramTrie>,
    ) -> Result<NgramTable> {
        ngram_tensors::read_table(&mut self.0, BEST_TABLE, trie, dims.shape.embed)
    }

    pub fn to_error(&self, problem: impl Into<Message>) -> Error {
        self.0.to_error(problem)
    }
}
