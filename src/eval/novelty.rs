//! Compares samples with reference texts, to detect copying. Every comparison ignores case.

use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::xxh3_64;

use super::suffix_automaton::SuffixAutomaton;
use crate::data::{ITEM_END, LoadOptions, Mode, ParseOptions, Text, TextReader, normalize_text};
use crate::error::Result;
use crate::host_memory::TryReserve;
use crate::model::Model;

/// Ends each document, as [`ITEM_END`] ends each item. No text contains it.
const DOCUMENT_END: &str = "\0";
/// Joins samples. No normalized text contains it, so no shared passage spans two samples.
const SAMPLE_SEPARATOR: &str = "\r";

/// Reference texts to compare samples with.
#[derive(Debug)]
pub struct Novelty {
    text: String,
    /// In [`Mode::Text`] every line feed ends an item.
    mode: Mode,
    notices: Vec<String>,
    items: OnceLock<KnownItems>,
}

impl Model {
    /// Reads reference texts in this model's mode, so that its items are compared with whole items.
    /// `encoding` is a WHATWG label such as `latin1`.
    pub fn novelty(
        &self,
        texts: &[Text],
        encoding: Option<&str>,
        parsing: &ParseOptions,
    ) -> Result<Novelty> {
        let parsing = ParseOptions {
            label: None,
            ..parsing.or_separator(&self.item_schema.separator)
        };
        let options = LoadOptions {
            encoding,
            mode: parsing.mode_or(self.mode),
            parsing,
            ..LoadOptions::default()
        };
        Novelty::read(texts, &options)
    }
}

impl Novelty {
    /// Reads plain texts, with each line as an item. `encoding` is a WHATWG label such as `latin1`.
    /// [`Model::novelty`] also reads tables, and items of several lines.
    pub fn new(texts: &[Text], encoding: Option<&str>) -> Result<Self> {
        let options = LoadOptions {
            encoding,
            parsing: ParseOptions::raw(),
            ..LoadOptions::default()
        };
        Self::read(texts, &options)
    }

    fn read(texts: &[Text], options: &LoadOptions) -> Result<Self> {
        let mut reader = TextReader::new(options)?;
        Ok(Self {
            text: reader.read_concatenated(texts, DOCUMENT_END)?,
            mode: options.mode,
            notices: reader.take_notices(),
            items: OnceLock::new(),
        })
    }

    /// Returns messages about the files and rows that were skipped.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Returns each sample's longest substring that also occurs in a reference text, ignoring case.
    ///
    /// A call takes time linear in the texts and the samples together, so pass many samples at once.
    pub fn longest_shared<'a>(&self, samples: &[&'a str]) -> Result<Vec<&'a str>> {
        // An imported model may generate any character.
        let joined = (samples.join(SAMPLE_SEPARATOR)).replace(DOCUMENT_END, SAMPLE_SEPARATOR);
        // An automaton is far larger than its text, so the shorter side is indexed.
        if joined.len() < self.text.len() {
            let match_lens = SuffixAutomaton::new(&joined)?.match_indexed_positions(&self.text);
            Ok(select_longest_matches(samples, match_lens.into_iter()))
        } else {
            let automaton = SuffixAutomaton::new(&self.text)?;
            Ok(select_longest_matches(
                samples,
                automaton.match_query_positions(&joined),
            ))
        }
    }

    /// Returns the set of the reference items, which is built on first use.
    pub(crate) fn items(&self) -> Result<KnownItems> {
        if let Some(items) = self.items.get() {
            return Ok(items.clone());
        }
        let is_item_end = |char| char == ITEM_END || (char == '\n' && self.mode == Mode::Text);
        let items = self.text.split(is_item_end);
        let mut fingerprints = Vec::new();
        fingerprints.try_reserve_checked(items.clone().count(), 0, "the reference items")?;
        fingerprints.extend(items.map(fingerprint));
        fingerprints.sort_unstable();
        let fingerprints = Arc::new(fingerprints);
        Ok(self
            .items
            .get_or_init(|| KnownItems { fingerprints })
            .clone())
    }
}

/// Returns each sample's longest match. `match_lens` has the length of the match that ends at each
/// character of the joined samples.
fn select_longest_matches<'a>(
    samples: &[&'a str],
    mut match_lens: impl Iterator<Item = u32>,
) -> Vec<&'a str> {
    let mut passages = Vec::new();
    for sample in samples {
        let mut max_len = 0;
        let mut end = 0;
        for ((offset, char), len) in sample.char_indices().zip(&mut match_lens) {
            if len > max_len {
                max_len = len;
                end = offset + char.len_utf8();
            }
        }
        // The next length is the separator's.
        match_lens.next();
        let matched_chars = sample[..end].chars().rev().take(max_len as usize);
        let byte_count: usize = matched_chars.map(char::len_utf8).sum();
        passages.push(&sample[end - byte_count..end]);
    }
    passages
}

/// Hashes an item, ignoring case. A collision can reject a new item, but never accepts a known one.
pub(crate) fn fingerprint(item: &str) -> u64 {
    xxh3_64(normalize_text(item.trim_end()).to_lowercase().as_bytes())
}

/// The items of the reference texts. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct KnownItems {
    /// Sorted.
    fingerprints: Arc<Vec<u64>>,
}

impl KnownItems {
    pub fn contains(&self, fingerprint: u64) -> bool {
        self.fingerprints.binary_search(&fingerprint).is_ok()
    }
}
