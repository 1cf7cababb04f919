//! Gives each text one spelling: `\n` for every line end, no invisible lines, and NFC.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use unicode_normalization::char::canonical_combining_class;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::input::{BLOCK_BYTES, BlockDecoder};
use super::version::DataVersion;
use crate::error::Result;

const OTHER_LINE_ENDS: [char; 4] = ['\r', '\u{85}', '\u{2028}', '\u{2029}'];

/// Matches a line of white space and at least one invisible character, such as U+200B.
static INVISIBLE_LINE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r"(?m)^[\s--\n]*\p{Default_Ignorable_Code_Point}[\s\p{Default_Ignorable_Code_Point}--\n]*$";
    Regex::new(pattern).expect("the pattern is valid")
});

/// Converts every line end to `\n`, removes byte-order marks, empties lines that have only
/// invisible characters, and applies NFC.
pub fn normalize_text(text: &str) -> Cow<'_, str> {
    Normalizer {
        version: DataVersion::CURRENT,
        converts_line_ends: true,
    }
    .normalize(text)
}

/// Returns the form in which names of columns and labels are compared: normalized, in lower case,
/// and with one space between words.
pub(super) fn fold_name(name: &str) -> String {
    let lowercase = normalize_text(name).to_lowercase();
    Vec::from_iter(lowercase.split_whitespace()).join(" ")
}

pub(super) fn count_line_feeds(text: &str) -> usize {
    memchr::memchr_iter(b'\n', text.as_bytes()).count()
}

#[derive(Clone, Copy)]
pub(super) struct Normalizer {
    pub version: DataVersion,
    /// Whether CR, NEL, U+2028 and U+2029 become `\n`.
    pub converts_line_ends: bool,
}

impl Normalizer {
    pub fn normalize(self, text: &str) -> Cow<'_, str> {
        let is_ascii = text.is_ascii();
        // A search for one byte is many times faster.
        let has_other_line_ends = match is_ascii {
            true => text.contains('\r'),
            false => text.contains(OTHER_LINE_ENDS),
        };
        let mut text = Cow::Borrowed(text);
        if self.converts_line_ends && has_other_line_ends {
            text = text
                .replace("\r\n", "\n")
                .replace(OTHER_LINE_ENDS, "\n")
                .into();
        }
        if is_ascii {
            return text;
        }
        if self.version >= DataVersion::V3 {
            if text.contains('\u{feff}') {
                text = text.replace('\u{feff}', "").into();
            }
            if INVISIBLE_LINE.is_match(&*text) {
                let kept = INVISIBLE_LINE.split(&*text).map(|span| &text[span.range()]);
                text = String::from_iter(kept).into();
            }
        }
        if is_nfc_quick(text.chars()) != IsNormalized::Yes {
            text = text.nfc().collect::<String>().into();
        }
        text
    }

    /// Passes the decoder's text to `visit` in normalized, non-empty chunks.
    pub fn read_chunks(
        self,
        decoder: &mut BlockDecoder,
        mut visit: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let mut pending = String::new();
        let mut has_ended = false;
        while !has_ended {
            let block = decoder.read_block()?;
            has_ended = block.is_none();
            pending += block.unwrap_or_default();
            let len = match has_ended {
                true => pending.len(),
                false => self.find_chunk_end(&pending),
            };
            let chunk = self.normalize(&pending[..len]);
            if !chunk.is_empty() {
                visit(&chunk)?;
            }
            pending.drain(..len);
        }
        Ok(())
    }

    /// Returns the length of a prefix of `text` whose normal form does not depend on what follows.
    fn find_chunk_end(self, text: &str) -> usize {
        if let Some(index) = text.rfind('\n') {
            return index + 1;
        }
        if text.len() < BLOCK_BYTES {
            return 0;
        }
        let is_starter = |char: char| {
            canonical_combining_class(char) == 0
                && is_nfc_quick(std::iter::once(char)) == IsNormalized::Yes
        };
        match text.rfind(is_starter).unwrap_or(0) {
            // No script has a block of combining marks, and waiting for its end is quadratic.
            0 if self.version >= DataVersion::V3 => text.len(),
            index => index,
        }
    }
}
