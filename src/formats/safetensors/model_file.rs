//! Reads and writes model files.

use std::collections::BTreeMap;
use std::io::{Cursor, Read, Seek};
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;

use super::checksum::Checksum;
use super::header::{FileFormat, TensorEntry};
use super::ngram_tensors::{self, PARENTS, TABLE, TOKENS, TrieTensors};
use super::tensor_reader::TensorReader;
use super::tensor_writer::TensorWriter;
use crate::data::{ITEM_END, ItemSchema, Mode, Vocabulary};
use crate::error::Result;
use crate::model::{Model, Shape, TensorRole, Weights};

/// Version 2 adds n-grams, labels and items of several lines. A model with none of those is written
/// as version 1, which `torch.nn` loads directly.
const FORMAT: FileFormat = FileFormat {
    name: "charrnn",
    version: 2,
};
/// The mode of a list whose items may hold line breaks.
const ITEMS_MODE: &str = "items";
const BUILTIN: &[u8] = include_bytes!("../../../models/shakespeare.safetensors");

impl Model {
    /// Reads a model file, which need not be trusted.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("model.safetensors");
    /// charrnn::Model::builtin()?.save(&path)?;
    /// let model = charrnn::Model::load(&path)?;
    /// assert_eq!(model.shape().vocab, model.vocabulary().len());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        read_model(TensorReader::open(path.as_ref(), FORMAT)?)
    }

    /// Returns the model that ships with charrnn, trained on Shakespeare's plays.
    pub fn builtin() -> Result<Self> {
        let name = Path::new("the built-in model");
        read_model(TensorReader::new(Cursor::new(BUILTIN), name, FORMAT)?)
    }

    /// Writes the model file, atomically replacing any file at `path`. A symbolic link is
    /// followed, and the replaced file's mode is kept.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let shape = self.shape();
        let mode = match self.mode {
            Mode::Text => "text",
            Mode::Lines if self.item_end() == Some(ITEM_END) => ITEMS_MODE,
            Mode::Lines => "lines",
        };
        let mut metadata = BTreeMap::from([
            ("cell", shape.cell.to_string()),
            ("vocab", json!(self.vocabulary).to_string()),
            ("mode", mode.to_owned()),
            ("start", self.start.clone()),
        ]);
        let has_labels = !self.item_schema.labels.is_empty();
        if has_labels {
            metadata.insert("labels", json!(self.item_schema.labels).to_string());
        }
        if let Some(separator) = &self.item_schema.separator {
            metadata.insert("separator", separator.clone());
        }
        if let Some(training) = &self.training_metadata {
            metadata.insert("training", json!(training).to_string());
        }
        let mut entries: Vec<TensorEntry> = shape
            .roles()
            .map(|role| describe_tensor(shape, role))
            .collect();
        if let rows @ 1.. = self.ngrams() {
            entries.push(ngram_tensors::describe_parents(rows));
            entries.push(ngram_tensors::describe_tokens(rows));
            entries.push(ngram_tensors::describe_table(TABLE, rows, shape.embed));
        }
        let needs_version_2 = has_labels || mode == ITEMS_MODE || self.ngrams() > 0;
        let format = FileFormat {
            version: if needs_version_2 { 2 } else { 1 },
            ..FORMAT
        };
        let mut file = TensorWriter::create(path.as_ref(), format, metadata, entries)?;
        for (_, values) in self.weights.iter() {
            file.write_floats(values)?;
        }
        if let Some(ngrams) = &self.weights.ngrams {
            let keys = TrieTensors::from_trie(&ngrams.trie);
            file.write_values(&keys.parents)?;
            file.write_values(&keys.tokens)?;
            file.write_values(&ngrams.values)?;
        }
        file.commit()
    }

    /// Returns a hash of the tensors, by which a resume file identifies its model.
    pub(crate) fn compute_fingerprint(&self) -> u64 {
        let mut checksum = Checksum::default();
        for (role, values) in self.weights.iter() {
            checksum.add_entry(&role.name(), bytemuck::cast_slice(values));
        }
        if let Some(ngrams) = &self.weights.ngrams {
            checksum.add_entry(TABLE, bytemuck::cast_slice(&ngrams.values));
        }
        checksum.0
    }
}

fn describe_tensor(shape: Shape, role: TensorRole) -> TensorEntry {
    TensorEntry::new(&role.name(), Dtype::F32, shape.dims(role))
}

fn is_ngram_tensor(name: &str) -> bool {
    [PARENTS, TOKENS, TABLE].contains(&name)
}

fn read_model(mut file: TensorReader<impl Read + Seek>) -> Result<Model> {
    let vocabulary: Vocabulary = file.parse_metadata("vocab")?;
    let mode = match file.find_metadata("mode").unwrap_or("text") {
        "text" => Mode::Text,
        "lines" | ITEMS_MODE => Mode::Lines,
        _ => return Err(file.to_error("its mode is neither text nor lines nor items")),
    };
    let item_schema = read_item_schema(&file, &vocabulary, mode)?;
    let shape = read_shape(&file, &vocabulary)?;
    let start = read_start(&file, &vocabulary, mode)?;
    let mut weights = Weights::try_from_fn(shape, |role| {
        file.read_floats(&describe_tensor(shape, role))
    })?;
    if file
        .list_tensor_names()
        .iter()
        .any(|name| is_ngram_tensor(name))
    {
        let trie = ngram_tensors::read_trie(&mut file, shape.vocab)?;
        weights.ngrams = Some(ngram_tensors::read_table(
            &mut file,
            TABLE,
            trie,
            shape.embed,
        )?);
    }
    if !file.verify_checksum()? {
        return Err(file.to_error(
            "the file is corrupt: it does not match its checksum. If you changed its weights or \
             vocabulary yourself, drop the \"checksum\" key from its metadata",
        ));
    }
    Ok(Model {
        weights,
        vocabulary,
        mode,
        start,
        item_schema,
        training_metadata: file.parse_metadata("training").ok(),
    })
}

/// Infers the dimensions from the tensors.
fn read_shape(file: &TensorReader<impl Read + Seek>, vocabulary: &Vocabulary) -> Result<Shape> {
    let cell = serde_json::from_value(json!(file.get_metadata("cell")?))
        .map_err(|_| file.to_error("its cell is neither lstm nor gru"))?;
    let get_width = |role: TensorRole| -> Result<usize> {
        Ok(file
            .get_tensor_info(&role.name())?
            .shape
            .last()
            .copied()
            .unwrap_or(0))
    };
    let names = file.list_tensor_names();
    let is_layer = |name: &&String| name.starts_with("rnn.weight_hh_l");
    let shape = Shape {
        cell,
        layers: names.iter().filter(is_layer).count(),
        hidden: get_width(TensorRole::HeadWeights)?,
        embed: get_width(TensorRole::Embedding)?,
        vocab: vocabulary.chars().len(),
    };
    shape
        .validate()
        .map_err(|error| file.to_error(format!("invalid shape: {error}")))?;
    for name in names {
        if shape.roles().all(|role| role.name() != name) && !is_ngram_tensor(&name) {
            return Err(file.to_error(format!(
                "it has a tensor {name:?} that is not part of a charrnn model"
            )));
        }
    }
    Ok(shape)
}

fn read_start(
    file: &TensorReader<impl Read + Seek>,
    vocabulary: &Vocabulary,
    mode: Mode,
) -> Result<String> {
    let has_newline = vocabulary.token('\n').is_some();
    let start = match file
        .find_metadata("start")
        .filter(|start| !start.is_empty())
    {
        _ if file.find_metadata("mode") == Some(ITEMS_MODE) => ITEM_END.to_string(),
        Some(start) if mode == Mode::Text => start.to_owned(),
        _ if has_newline || mode == Mode::Lines => "\n".to_owned(),
        _ => vocabulary.chars()[0].to_string(),
    };
    vocabulary
        .encode(&start, "its start")
        .map_err(|error| file.to_error(error.to_message()))?;
    Ok(start)
}

fn read_item_schema(
    file: &TensorReader<impl Read + Seek>,
    vocabulary: &Vocabulary,
    mode: Mode,
) -> Result<ItemSchema> {
    let mut item_schema = ItemSchema::default();
    if mode == Mode::Text {
        return Ok(item_schema);
    }
    if file.find_metadata("labels").is_some() {
        item_schema.labels = file.parse_metadata("labels")?;
    }
    if !item_schema.fits(vocabulary) {
        return Err(file.to_error("its vocabulary lacks the token of a label"));
    }
    let separator = file
        .find_metadata("separator")
        .filter(|text| !text.is_empty());
    item_schema.separator = separator.map(str::to_owned);
    Ok(item_schema)
}
