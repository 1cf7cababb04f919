//! Encodes a prompt, substituting for the characters that are not in the vocabulary.

use std::collections::BTreeMap;

use deunicode::deunicode_char;

use crate::data::{normalize_text, quote, quote_char};
use crate::error::Result;
use crate::host_memory::TryReserve;
use crate::model::Model;

/// This many substitutions fill one or two lines of a notice.
const MAX_LISTED_SUBSTITUTIONS: usize = 12;

/// A prompt as a model reads it. A character outside the vocabulary is replaced by its other case
/// or its ASCII transliteration, or else skipped.
///
/// ```
/// let prompt = charrnn::Prompt::new(&charrnn::Model::builtin()?, "señor’s ☃")?;
/// assert_eq!(prompt.to_model_text(), "senor's ");
/// # Ok::<(), charrnn::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Prompt {
    /// The normalised text, which each sample begins with.
    pub(crate) text: String,
    pub(crate) tokens: Vec<u32>,
    /// The substitute of each unknown character, by whether it starts a word.
    substitutes: BTreeMap<(char, bool), String>,
}

/// Returns each character with its byte offset and whether it starts a word.
fn scan_chars(text: &str) -> impl Iterator<Item = (usize, char, bool)> {
    text.char_indices()
        .scan(true, |is_after_space, (offset, char)| {
            let starts_word = std::mem::replace(is_after_space, char.is_whitespace());
            Some((offset, char, starts_word))
        })
}

impl Prompt {
    /// Normalises the literal `text` and encodes it for `model`.
    pub fn new(model: &Model, text: &str) -> Result<Self> {
        let text = normalize_text(text).into_owned();
        let mut tokens = Vec::new();
        tokens.try_reserve_checked(text.chars().count() + 1, 0, "the prompt")?;
        let mut substitutes = BTreeMap::new();
        for (_, char, starts_word) in scan_chars(&text) {
            if is_text_char(model, char) {
                tokens.extend(model.vocabulary.token(char));
                continue;
            }
            let substitute = (substitutes.entry((char, starts_word)))
                .or_insert_with(|| find_substitute(model, char, starts_word).unwrap_or_default());
            tokens.extend(model.vocabulary.encode(substitute, "the prompt")?);
        }
        Ok(Self {
            text,
            tokens,
            substitutes,
        })
    }

    /// Returns each character of the normalised text with the text that the model reads for it.
    pub fn list_chars(&self) -> impl Iterator<Item = (char, &str)> {
        scan_chars(&self.text).map(|(offset, char, starts_word)| {
            let original = &self.text[offset..][..char.len_utf8()];
            let substitute = self.substitutes.get(&(char, starts_word));
            (char, substitute.map_or(original, String::as_str))
        })
    }

    /// Returns the whole text that the model reads.
    pub fn to_model_text(&self) -> String {
        self.list_chars().map(|(_, text)| text).collect()
    }

    /// Returns a notice that lists the substitutions, if there are any.
    pub(super) fn describe_substitutions(&self) -> Option<String> {
        let mut entries = Vec::from_iter(&self.substitutes);
        entries.dedup_by_key(|((char, _), _)| *char);
        let mut descriptions = Vec::new();
        for ((char, _), substitute) in entries.iter().take(MAX_LISTED_SUBSTITUTIONS) {
            let char = quote_char(*char);
            descriptions.push(match substitute.as_str() {
                "" => format!("{char} is skipped"),
                _ => format!("{char} is read as {}", quote(substitute)),
            });
        }
        if entries.len() > descriptions.len() {
            descriptions.push(format!("and {} more", entries.len() - descriptions.len()));
        }
        let list = descriptions.join(", ");
        (!entries.is_empty())
            .then(|| format!("the prompt has characters outside the vocabulary: {list}"))
    }
}

/// Returns whether `char` is in the vocabulary, and is neither a label nor the item end.
pub(super) fn is_text_char(model: &Model, char: char) -> bool {
    let is_special = model.item_end() == Some(char) || model.item_schema.is_label(char);
    !is_special && model.vocabulary.token(char).is_some()
}

/// Returns the first of `text`, its lower case and its upper case that the model can read.
fn find_known_case(model: &Model, text: &str) -> Option<String> {
    let variants = [text.to_owned(), text.to_lowercase(), text.to_uppercase()];
    let is_known = |text: &String| text.chars().all(|char| is_text_char(model, char));
    variants.into_iter().find(is_known)
}

fn find_substitute(model: &Model, char: char, starts_word: bool) -> Option<String> {
    if char.is_whitespace() {
        return find_known_case(model, " ");
    }
    if let Some(other_case) = find_known_case(model, &char.to_string()) {
        return Some(other_case);
    }
    let ascii = deunicode_char(char)?.trim();
    if char.is_alphanumeric() {
        return find_known_case(model, ascii);
    }
    // A symbol is transliterated to its name, which would insert a word into the prompt.
    if ascii.is_empty() || ascii.contains(char::is_alphabetic) {
        return None;
    }
    find_known_case(model, ascii).or_else(|| {
        // Curly quotes substitute for straight ones. The opening quote has the lower code point.
        let is_equivalent = |known: &char| {
            !known.is_alphanumeric()
                && is_text_char(model, *known)
                && deunicode_char(*known) == Some(ascii)
        };
        let candidates = model.vocabulary().iter().copied().filter(is_equivalent);
        let substitute = if starts_word {
            candidates.min()
        } else {
            candidates.max()
        };
        substitute.map(String::from)
    })
}
