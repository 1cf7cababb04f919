//! A tokenized text in memory.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::item_schema::{Label, get_label_char};
use super::mode::Mode;
use super::symbols::Symbols;
use super::version::DataVersion;
use super::vocabulary::Vocabulary;
use crate::error::Result;
use crate::host_memory::{self, TryReserve};

/// The symbol that ends an item. A list begins with it, so it is the first symbol assigned.
pub(super) const ITEM_END_SYMBOL: usize = 0;

/// One file of a corpus.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Document {
    pub name: String,
    /// Its character positions in the corpus.
    pub range: Range<u32>,
    /// The XXH3 hash of its normalized text.
    pub hash: u64,
}

/// An immutable text with its vocabulary. [`Corpus::load`] reads one. Clones share the text.
///
/// Each document of a list begins with the item end, and each item is its optional label, its
/// characters and the item end.
#[derive(Clone, Default)]
pub struct Corpus {
    pub(super) symbols: Arc<Symbols>,
    /// `[symbol]`, in order of first occurrence.
    pub(super) chars: Vec<char>,
    /// `[symbol]`
    pub(super) tokens: Vec<u32>,
    pub(super) vocabulary: Vocabulary,
    pub(super) mode: Mode,
    pub(super) version: DataVersion,
    pub(super) documents: Vec<Document>,
    /// How many of the last `documents` are validation texts.
    pub(super) val_document_count: usize,
    /// Whether each item begins with its label.
    pub(super) is_labelled: bool,
    pub(super) labels: Vec<Label>,
    pub(super) notices: Vec<String>,
    pub(super) skipped_outputs: Vec<PathBuf>,
}

impl Corpus {
    /// Creates a corpus of running text whose one document is `tokens`.
    pub fn from_tokens(vocabulary: &Vocabulary, tokens: &[u16]) -> Self {
        let document = Document {
            name: "the tokens".into(),
            range: 0..tokens.len() as u32,
            hash: 0,
        };
        Self {
            symbols: Arc::new(Symbols::from_wide(tokens)),
            chars: vocabulary.chars().to_vec(),
            documents: vec![document],
            ..Self::default()
        }
        .tokenize(vocabulary.clone())
    }

    /// Assigns the tokens of `base`, followed by new tokens for the characters that it lacks.
    pub(super) fn tokenize(mut self, base: Vocabulary) -> Self {
        self.vocabulary = base.extended(&self.alphabet());
        let tokens = self.chars.iter().map(|char| self.vocabulary.token(*char));
        self.tokens = tokens.flatten().collect();
        self
    }

    /// Returns the same text with the vocabulary that a model trained from scratch would have.
    pub fn without_base_vocabulary(&self) -> Self {
        // Labels keep their indices, so one that only the base model has still needs a token.
        let label_chars: Vec<char> = (0..self.labels.len()).map(get_label_char).collect();
        let vocabulary = Vocabulary::default().extended(&self.alphabet());
        self.clone().tokenize(vocabulary.extended(&label_chars))
    }

    /// Removes the characters that `vocabulary` lacks from running text, and takes its tokens.
    /// Also returns how many characters each document has lost.
    pub fn into_known(mut self, vocabulary: &Vocabulary) -> Result<(Self, Vec<usize>)> {
        let tokens: Vec<Option<u32>> = self
            .chars
            .iter()
            .map(|char| vocabulary.token(*char))
            .collect();
        let mut unknown_counts = vec![0; self.documents.len()];
        if tokens.contains(&None) {
            if Arc::strong_count(&self.symbols) > 1 {
                host_memory::require_available(self.len() * size_of::<u16>(), "the text")?;
            }
            let symbols = Arc::make_mut(&mut self.symbols);
            let mut kept_len = 0;
            for (document, unknown_count) in self.documents.iter_mut().zip(&mut unknown_counts) {
                let start = kept_len;
                for position in document.range.clone() {
                    let symbol = symbols.get(position);
                    symbols.set(kept_len, symbol);
                    kept_len += u32::from(tokens[symbol].is_some());
                }
                *unknown_count = document.range.len() - (kept_len - start) as usize;
                document.range = start..kept_len;
            }
            symbols.truncate(kept_len);
        }
        // No position refers to the symbol of an unknown character any more.
        self.tokens = tokens.into_iter().map(Option::unwrap_or_default).collect();
        self.vocabulary = vocabulary.clone();
        Ok((self, unknown_counts))
    }

    /// Returns the base vocabulary, followed by the text's other characters in sorted order.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// Returns the training documents, followed by the validation documents.
    pub fn documents(&self) -> &[Document] {
        &self.documents
    }

    /// Returns the training documents and the validation documents.
    pub(super) fn partition_documents(&self) -> (&[Document], &[Document]) {
        (self.documents).split_at(self.documents.len() - self.val_document_count)
    }

    /// Returns the base labels, followed by the new ones. The counts are those of this corpus.
    pub fn labels(&self) -> &[Label] {
        &self.labels
    }

    /// Returns messages about the files and rows that were skipped.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Returns the files that were skipped because this process may be writing to them.
    pub fn skipped_outputs(&self) -> &[PathBuf] {
        &self.skipped_outputs
    }

    /// Returns the name of the only training document, or else their number, for messages.
    pub fn name(&self) -> String {
        match self.partition_documents().0 {
            [only] => only.name.clone(),
            all => format!("{} files", all.len()),
        }
    }

    /// Returns the number of characters.
    pub fn len(&self) -> usize {
        self.symbols.len()
    }

    #[inline]
    pub fn char(&self, position: u32) -> char {
        self.chars[self.symbols.get(position)]
    }

    #[inline]
    pub fn token(&self, position: u32) -> u32 {
        self.tokens[self.symbols.get(position)]
    }

    /// Copies the characters in `range` to a string.
    pub fn text(&self, range: Range<u32>) -> Result<String> {
        let chars = range.map(|position| self.char(position));
        let byte_count = chars.clone().map(char::len_utf8).sum();
        let mut text = String::new();
        text.try_reserve_checked(byte_count, 0, "a part of the text")?;
        text.extend(chars);
        Ok(text)
    }

    /// Returns the text's distinct characters, sorted.
    pub fn alphabet(&self) -> Vec<char> {
        let mut chars = self.chars.clone();
        chars.sort_unstable();
        chars
    }

    /// Returns the character that ends the items of a list.
    pub fn item_end(&self) -> char {
        self.chars.get(ITEM_END_SYMBOL).copied().unwrap_or('\n')
    }

    /// Returns the input positions of each non-empty item in `range`, which must start at an item
    /// end. The inputs are the item's label, or else the preceding item end, and its characters.
    pub fn items(&self, range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let mut previous_end = range.start;
        let label_offset = u32::from(self.is_labelled);
        std::iter::from_fn(move || {
            let end = (self.symbols).find(ITEM_END_SYMBOL, previous_end + 1..range.end)?;
            Some(std::mem::replace(&mut previous_end, end) + label_offset..end)
        })
        .filter(|inputs| inputs.len() > 1)
    }

    /// Returns the length of a list's longest item, without its label and its end.
    pub fn max_item_len(&self) -> usize {
        let items = self.items(0..self.len() as u32);
        items.map(|inputs| inputs.len() - 1).max().unwrap_or(0)
    }
}
