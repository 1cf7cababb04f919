//! The ONNX file: the graph, and the metadata that a caller needs to tokenize text.

use std::io::Write;
use std::path::Path;

use bytesize::ByteSize;
use prost::Message;
use serde_json::{Map, Value, json};

use super::network;
use super::proto::{ModelProto, OperatorSetIdProto, StringStringEntryProto};
use crate::data::get_label_char;
use crate::error::{Error, Result};
use crate::formats::atomic_file::create_atomic_file;
use crate::host_memory;
use crate::model::Model;

/// The versions of ONNX 1.9, from 2021, which all current runtimes support.
const IR_VERSION: i64 = 7;
const OPERATOR_SET: i64 = 14;
/// Protobuf parsers reject a longer message.
const MAX_BYTES: usize = i32::MAX as usize;
/// Besides its values, each row of the n-gram table has an i64 code and an i32 first child.
const BYTES_PER_KEY: usize = size_of::<i64>() + size_of::<i32>();

impl Model {
    /// Writes the model as an ONNX graph, atomically replacing any file at `path`.
    ///
    /// The graph takes `tokens` (int64, time × batch) and `state` (float, batch × `state_size`;
    /// initially zero). It returns `logits` (time × batch × vocabulary) and `next_state`.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("model.onnx");
    /// charrnn::Model::builtin()?.export_onnx(&path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn export_onnx(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let shape = self.shape();
        let tensor_bytes =
            shape.parameters() * size_of::<f32>() + self.ngrams() * (shape.embed + BYTES_PER_KEY);
        validate_size(tensor_bytes, path)?;
        // The graph and its encoding are in memory at the same time.
        host_memory::require_available(2 * tensor_bytes, "the export")?;

        let bytes = self.to_proto().encode_to_vec();
        validate_size(bytes.len(), path)?;
        let mut file = create_atomic_file(path)?;
        file.write_all(&bytes).map_err(Error::io(path))?;
        file.commit().map_err(Error::io(path))
    }

    fn to_proto(&self) -> ModelProto {
        ModelProto {
            ir_version: IR_VERSION,
            producer_name: env!("CARGO_PKG_NAME").into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Some(network::build_graph(&self.weights).finish()),
            opset_import: vec![OperatorSetIdProto {
                version: OPERATOR_SET,
            }],
            metadata_props: self
                .onnx_metadata()
                .into_iter()
                .map(encode_metadata_entry)
                .collect(),
        }
    }

    /// Returns the export's metadata, for runtimes that cannot read it from the file.
    pub fn onnx_metadata(&self) -> Map<String, Value> {
        let start = match self.item_schema.find_most_frequent_label() {
            Some(label) => get_label_char(label).to_string(),
            None => self.start.clone(),
        };
        let mut labels = Map::new();
        for (index, label) in self.labels().into_iter().enumerate() {
            let entry = json!({ "start": get_label_char(index), "count": label.count });
            labels.insert(label.name, entry);
        }
        let entries = [
            ("vocab", json!(self.vocabulary)),
            ("mode", json!(self.mode)),
            ("start", json!(start)),
            ("end", json!(self.item_end())),
            ("labels", json!(labels)),
            ("state_size", json!(network::get_state_size(&self.weights))),
        ];
        Map::from_iter(entries.map(|(key, value)| (key.to_owned(), value)))
    }
}

/// Encodes one entry. `mode` is a plain string, as in a model file. Other values are JSON, because
/// a C API would truncate them at U+0000, which ends a multi-line item.
fn encode_metadata_entry((key, value): (String, Value)) -> StringStringEntryProto {
    let value = match value {
        Value::String(mode) if key == "mode" => mode,
        value => value.to_string(),
    };
    StringStringEntryProto { key, value }
}

fn validate_size(bytes: usize, path: &Path) -> Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let size = ByteSize(bytes as u64);
    let problem = format!("the model needs {size}, but an ONNX file holds at most 2 GiB");
    Err(Error::file(path, problem))
}
