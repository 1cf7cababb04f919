//! Builds a [`Corpus`] from texts.

use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::corpus::{Corpus, Document, ITEM_END_SYMBOL};
use super::input::Text;
use super::item_schema::ITEM_END;
use super::mode::Mode;
use super::parse_options::LoadOptions;
use super::reader::{ChunkEvent, TextReader, validate_text_size};
use super::symbols::Symbols;
use super::version::DataVersion;
use super::vocabulary::MAX_VOCAB;
use crate::error::{Error, Result};

/// Marks a character that has no symbol yet.
const NO_SYMBOL: u16 = u16::MAX;

impl Corpus {
    /// Reads the documents of `texts`, followed by those of `val_texts`.
    pub fn load(options: &LoadOptions, texts: &[Text], val_texts: &[Text]) -> Result<Self> {
        let is_list = options.mode == Mode::Lines;
        let terminator = match options.version {
            DataVersion::V1 => '\n',
            _ => ITEM_END,
        };
        let terminator = String::from_iter(is_list.then_some(terminator));
        let mut reader = TextReader::new(options)?;
        let mut builder = CorpusBuilder::new();
        builder.read(&mut reader, texts, &terminator)?;
        let train_document_count = builder.documents.len();
        builder.read(&mut reader, val_texts, &terminator)?;

        let mut chars = builder.chars;
        let default_item_end = (!chars.contains(&'\n')).then_some('\n');
        if is_list
            && let Some(item_end) = options.item_end.or(default_item_end)
            && let Some(char) = chars.get_mut(ITEM_END_SYMBOL)
        {
            *char = item_end;
        }
        let notices = reader.take_notices();
        let (labels, skipped_outputs) = reader.finish();
        let corpus = Self {
            symbols: Arc::new(builder.symbols),
            chars,
            mode: options.mode,
            version: options.version,
            val_document_count: builder.documents.len() - train_document_count,
            documents: builder.documents,
            is_labelled: options.parsing.label.is_some(),
            labels,
            notices,
            skipped_outputs,
            ..Self::default()
        };
        Ok(corpus.tokenize(options.base_vocabulary.cloned().unwrap_or_default()))
    }
}

struct CorpusBuilder {
    symbols: Symbols,
    /// `[symbol]`
    chars: Vec<char>,
    /// `[code point]`
    symbol_by_char: Vec<u16>,
    documents: Vec<Document>,
    document_hasher: Xxh3,
}

impl CorpusBuilder {
    fn new() -> Self {
        Self {
            symbols: Symbols::default(),
            chars: Vec::new(),
            symbol_by_char: vec![NO_SYMBOL; char::MAX as usize + 1],
            documents: Vec::new(),
            document_hasher: Xxh3::new(),
        }
    }

    /// Appends the documents of `texts`. Each begins and ends with `terminator`, so that every
    /// item of a list lies between two.
    fn read(&mut self, reader: &mut TextReader, texts: &[Text], terminator: &str) -> Result<()> {
        let mut is_terminated = false;
        reader.read_chunks(texts, |event| {
            match event {
                ChunkEvent::Start => self.append(terminator, |len| len)?,
                ChunkEvent::Chunk(chunk) => {
                    self.append(chunk.text, |len| chunk.extrapolate(len))?;
                    is_terminated = chunk.text.ends_with(terminator);
                }
                ChunkEvent::End { name } => {
                    if !std::mem::take(&mut is_terminated) {
                        self.append(terminator, |len| len)?;
                    }
                    self.finish_document(name);
                }
            }
            Ok(())
        })
    }

    /// Appends `text`. `extrapolate` estimates the corpus's final length from its current length.
    fn append(&mut self, text: &str, extrapolate: impl Fn(usize) -> usize) -> Result<()> {
        self.document_hasher.update(text.as_bytes());
        let char_count = self.assign_symbols(text)?;
        let len = self.symbols.len() + char_count;
        validate_text_size(len as u64)?;
        (self.symbols).reserve(char_count, self.chars.len(), extrapolate(len))?;
        let get_symbol = |char: char| self.symbol_by_char[char as usize];
        if text.is_ascii() {
            // An iterator over bytes has an exact length, which makes this several times faster.
            (self.symbols).extend(text.bytes().map(|byte| get_symbol(byte.into())));
        } else {
            self.symbols.extend(text.chars().map(get_symbol));
        }
        Ok(())
    }

    /// Assigns a symbol to each new character of `text`, and returns its length in characters.
    fn assign_symbols(&mut self, text: &str) -> Result<usize> {
        let mut char_count = 0;
        for char in text.chars() {
            char_count += 1;
            if self.symbol_by_char[char as usize] != NO_SYMBOL {
                continue;
            }
            if self.chars.len() == MAX_VOCAB {
                return Err(Error::text(format!(
                    "the text is over the limit of {MAX_VOCAB} distinct characters"
                )));
            }
            self.symbol_by_char[char as usize] = self.chars.len() as u16;
            self.chars.push(char);
        }
        Ok(char_count)
    }

    fn finish_document(&mut self, name: &str) {
        let start = self.documents.last().map_or(0, |last| last.range.end);
        self.documents.push(Document {
            name: name.into(),
            range: start..self.symbols.len() as u32,
            hash: self.document_hasher.digest(),
        });
        self.document_hasher.reset();
    }
}
