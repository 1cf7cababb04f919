//! The tensors that hold a model's n-grams, in model and resume files alike.

use std::io::{Read, Seek};
use std::sync::Arc;

use safetensors::Dtype;

use super::header::TensorEntry;
use super::tensor_reader::TensorReader;
use crate::error::Result;
use crate::model::ngram_trie::{FIRST_KEY, Key};
use crate::model::{NgramTable, NgramTrie};

pub const PARENTS: &str = "ngrams.parents";
pub const TOKENS: &str = "ngrams.tokens";
pub const TABLE: &str = "ngrams.table";

/// A trie as two tensors with one value per row. The rows before the first key are zero.
pub struct TrieTensors {
    pub parents: Vec<u32>,
    pub tokens: Vec<u16>,
}

impl TrieTensors {
    pub fn from_trie(trie: &NgramTrie) -> Self {
        let mut parents = vec![0; FIRST_KEY];
        let mut tokens = vec![0; FIRST_KEY];
        for key in trie.keys() {
            parents.push(key.parent);
            tokens.push(key.token);
        }
        Self { parents, tokens }
    }
}

pub fn describe_parents(rows: usize) -> TensorEntry {
    TensorEntry::new(PARENTS, Dtype::I32, vec![rows])
}

pub fn describe_tokens(rows: usize) -> TensorEntry {
    TensorEntry::new(TOKENS, Dtype::U16, vec![rows])
}

pub fn describe_table(name: &str, rows: usize, embed: usize) -> TensorEntry {
    TensorEntry::new(name, Dtype::I8, vec![rows, embed])
}

pub fn read_trie(
    file: &mut TensorReader<impl Read + Seek>,
    vocab: usize,
) -> Result<Arc<NgramTrie>> {
    let rows = file
        .get_tensor_info(PARENTS)?
        .shape
        .first()
        .copied()
        .unwrap_or(0);
    let parents: Vec<u32> = file.read_values(&describe_parents(rows))?;
    let tokens: Vec<u16> = file.read_values(&describe_tokens(rows))?;
    let keys = parents.into_iter().zip(tokens).skip(FIRST_KEY);
    let keys = keys.map(|(parent, token)| Key { parent, token });
    let trie = NgramTrie::new(keys, vocab).map_err(|problem| file.to_error(problem))?;
    Ok(Arc::new(trie))
}

/// Reads the tensor `name` as the table of `trie`.
pub fn read_table(
    file: &mut TensorReader<impl Read + Seek>,
    name: &str,
    trie: Arc<NgramTrie>,
    embed: usize,
) -> Result<NgramTable> {
    let values: Vec<i8> = file.read_values(&describe_table(name, trie.rows(), embed))?;
    if values[..FIRST_KEY * embed].iter().any(|value| *value != 0) {
        return Err(file.to_error(format!("the first {FIRST_KEY} rows of {name} are not zero")));
    }
    Ok(NgramTable {
        trie,
        values: Arc::new(values),
    })
}
