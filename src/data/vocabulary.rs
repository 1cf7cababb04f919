//! A model's characters, in token order.

use std::collections::{BTreeSet, HashMap};

use super::quote::quote_char;
use crate::error::{Error, Result};
use crate::host_memory::TryReserve;

/// Tokens are stored in 16 bits, and one value is reserved.
pub const MAX_VOCAB: usize = 65_535;
/// This many unknown characters fill about three lines of a message.
const MAX_LISTED_CHARS: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "Vec<char>", into = "Vec<char>")]
pub struct Vocabulary {
    chars: Vec<char>,
    tokens: HashMap<char, u32>,
}

impl TryFrom<Vec<char>> for Vocabulary {
    type Error = &'static str;

    fn try_from(chars: Vec<char>) -> Result<Self, Self::Error> {
        let vocabulary = Self::default().extended(&chars);
        if vocabulary.chars.len() == chars.len() {
            Ok(vocabulary)
        } else {
            Err("a character is listed twice")
        }
    }
}

impl From<Vocabulary> for Vec<char> {
    fn from(vocabulary: Vocabulary) -> Self {
        vocabulary.chars
    }
}

impl Vocabulary {
    /// Appends those of `chars` that are not yet in the vocabulary.
    pub fn extended(mut self, chars: &[char]) -> Self {
        for &char in chars {
            self.tokens.entry(char).or_insert_with(|| {
                self.chars.push(char);
                self.chars.len() as u32 - 1
            });
        }
        self
    }

    pub fn chars(&self) -> &[char] {
        &self.chars
    }

    pub fn token(&self, char: char) -> Option<u32> {
        self.tokens.get(&char).copied()
    }

    /// Returns the character of a token that a device sampled.
    pub fn char(&self, token: u32) -> Result<char> {
        self.chars.get(token as usize).copied().ok_or_else(|| {
            Error::device(format!(
                "the device sampled token {token}, which is out of range"
            ))
        })
    }

    /// Tokenizes `text`. The error lists its unknown characters, and calls it `description`.
    pub fn encode(&self, text: &str, description: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        tokens.try_reserve_checked(text.chars().count(), 0, description)?;
        let mut unknown = BTreeSet::new();
        for char in text.chars() {
            match self.token(char) {
                Some(token) => tokens.push(token),
                None => _ = unknown.insert(char),
            }
        }
        if unknown.is_empty() {
            return Ok(tokens);
        }
        let listed: Vec<String> = (unknown.iter().take(MAX_LISTED_CHARS))
            .map(|char| format!("{} (U+{:04X})", quote_char(*char), u32::from(*char)))
            .collect();
        let mut message = format!(
            "{description} has characters that the model has never seen: {}",
            listed.join(", ")
        );
        if unknown.len() > listed.len() {
            message += &format!(" and {} more", unknown.len() - listed.len());
        }
        Err(Error::text(message))
    }
}
