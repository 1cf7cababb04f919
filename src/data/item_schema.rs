//! A list's special tokens: the item end and the labels.
//!
//! Each has a reserved character, so that a vocabulary remains a list of characters. An item is
//! read from a zero state, starting with its label or, without labels, with the item end.

use super::normalize::{fold_name, normalize_text};
use super::quote::{quote, quote_list};
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::message::{OptionName, message};

/// Ends an item that may contain line feeds. The decoder lets no text contain it.
pub const ITEM_END: char = '\0';
/// Label `i` is this code point plus `i`, in the last private use plane.
const FIRST_LABEL_CODE_POINT: u32 = 0x10_0000;
/// Each label is a token. A column with more distinct values holds names or numbers, not classes.
pub const MAX_LABELS: usize = 1000;

/// A class of items.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Label {
    /// The first spelling in the table.
    pub name: String,
    /// The number of items in this class when the model was last trained.
    pub count: u64,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct ItemSchema {
    /// In the order of their characters. Fine-tuning keeps those that its text lacks.
    pub labels: Vec<Label>,
    /// The separator of the training text, if its items had several lines.
    pub separator: Option<String>,
}

pub fn get_label_char(index: usize) -> char {
    char::from_u32(FIRST_LABEL_CODE_POINT + index as u32).expect("the index is below MAX_LABELS")
}

/// Returns the index of the label for which `char` is reserved.
pub fn get_label_index(char: char) -> Option<usize> {
    let index = u32::from(char).checked_sub(FIRST_LABEL_CODE_POINT)? as usize;
    (index < MAX_LABELS).then_some(index)
}

/// Converts the characters of tokens to plain text: removes `labels`, and replaces each
/// [`ITEM_END`] with a blank line.
pub fn to_display_text(chars: &str, labels: &[Label]) -> String {
    let text = chars.replace(ITEM_END, "\n\n");
    text.replace(|char| is_label_char(char, labels), "")
}

fn is_label_char(char: char, labels: &[Label]) -> bool {
    get_label_index(char).is_some_and(|index| index < labels.len())
}

impl ItemSchema {
    /// Returns whether items start with a label.
    pub fn is_labelled(&self) -> bool {
        self.labels.iter().any(|label| label.count > 0)
    }

    /// Returns the index of each label that occurred in training, and its share of the items.
    pub fn shares(&self) -> impl Iterator<Item = (usize, f64)> {
        let counts = self.labels.iter().map(|label| label.count as f64);
        let item_count: f64 = counts.clone().sum();
        let shares = counts.map(move |count| count / item_count).enumerate();
        shares.filter(|(_, share)| *share > 0.0)
    }

    pub fn find_most_frequent_label(&self) -> Option<usize> {
        // Unlike `max_by`, this returns the first of equal elements.
        let most_frequent = self.shares().min_by(|a, b| b.1.total_cmp(&a.1));
        most_frequent.map(|(index, _)| index)
    }

    pub fn is_label(&self, char: char) -> bool {
        is_label_char(char, &self.labels)
    }

    /// Returns the index of the label `name`. Without an exact match, it ignores case and spacing.
    pub fn find(&self, name: &str) -> Result<usize> {
        if !self.is_labelled() {
            return Err(Error::usage(message![
                OptionName("label"),
                " cannot be used, because the model has no labels: it was trained without a label \
                 column",
            ]));
        }
        let names = || self.labels.iter().map(|label| label.name.as_str());
        let (normalized, folded) = (normalize_text(name.trim()), fold_name(name));
        let index = (names().position(|name| name == normalized))
            .or_else(|| names().position(|name| fold_name(name) == folded));
        index.ok_or_else(|| {
            let (name, names) = (quote(name), quote_list(names()));
            Error::usage(message![
                "invalid ",
                OptionName("label"),
                format!(": the model has no label {name}; it has {names}"),
            ])
        })
    }

    /// Returns whether `vocabulary` has a token for each label.
    pub fn fits(&self, vocabulary: &Vocabulary) -> bool {
        let has_token = |index| vocabulary.token(get_label_char(index)).is_some();
        self.labels.len() <= MAX_LABELS && (0..self.labels.len()).all(has_token)
    }
}
