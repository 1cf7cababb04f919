//! The options for reading texts.

use std::path::{Path, PathBuf};

use super::item_schema::Label;
use super::mode::Mode;
use super::version::DataVersion;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::message::{OptionName, message};

/// The format of a file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// Plain text.
    Text,
    /// A table with commas or semicolons between its cells.
    Csv,
    /// A table with tabs between its cells.
    Tsv,
    /// One JSON object on each line, or one JSON array of objects or strings.
    Jsonl,
}

/// Returns whether `path` ends in `.extension`, ignoring case.
pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    (path.extension()).is_some_and(|actual| actual.eq_ignore_ascii_case(extension))
}

impl Format {
    pub(super) fn from_path(path: &Path) -> Self {
        let tables = [
            ("csv", Self::Csv),
            ("tsv", Self::Tsv),
            ("jsonl", Self::Jsonl),
            ("ndjson", Self::Jsonl),
        ];
        let table = tables
            .iter()
            .find(|(extension, _)| has_extension(path, extension));
        table.map_or(Self::Text, |(_, format)| *format)
    }
}

/// How to take items from tables and texts.
///
/// ```
/// use charrnn::{EvalOptions, Format, Model, ParseOptions, Text};
///
/// let table = Text::Memory("act,line\n3,\"To be, or not to be\"\n".into());
/// let options = EvalOptions {
///     parsing: ParseOptions {
///         format: Some(Format::Csv),
///         column: Some("line".into()),
///         ..Default::default()
///     },
///     per_line: true,
///     ..Default::default()
/// };
/// let evaluation = Model::builtin()?.evaluate(&[table], &options)?;
/// assert_eq!(evaluation.parts[0].name, "To be, or not to be");
/// # Ok::<(), charrnn::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ParseOptions {
    /// The format of every file. The default depends on each file's extension.
    pub format: Option<Format>,
    /// The column whose cells are the items: its name or, without a header, its number from 1.
    pub column: Option<String>,
    /// The column that has each item's class.
    pub label: Option<String>,
    /// The text between two items. A model that is trained on such items stores it.
    pub separator: Option<String>,
}

impl ParseOptions {
    /// Returns options that read every file as plain text, whatever its extension.
    pub(crate) fn raw() -> Self {
        Self {
            format: Some(Format::Text),
            ..Self::default()
        }
    }

    /// Returns [`Mode::Lines`] if there is a column or a separator, and otherwise `default`.
    pub(crate) fn mode_or(&self, default: Mode) -> Mode {
        if self.defines_items() {
            Mode::Lines
        } else {
            default
        }
    }

    fn defines_items(&self) -> bool {
        self.column.is_some() || self.separator.is_some()
    }

    /// Takes each missing field from `defaults`.
    pub(crate) fn or(&self, defaults: &Self) -> Self {
        Self {
            format: self.format.or(defaults.format),
            column: self.column.clone().or(defaults.column.clone()),
            label: self.label.clone().or(defaults.label.clone()),
            separator: self.separator.clone().or(defaults.separator.clone()),
        }
    }

    /// Takes a model's `separator`, unless there already is a column or a separator.
    pub(crate) fn or_separator(&self, separator: &Option<String>) -> Self {
        let mut parsing = self.clone();
        if !self.defines_items() {
            parsing.separator.clone_from(separator);
        }
        parsing
    }

    pub(super) fn validate(&self) -> Result<()> {
        let [format, column, label, separator] =
            ["format", "column", "label", "separator"].map(OptionName);
        let has_column = self.column.is_some();
        Err(Error::usage(if self.label.is_some() && !has_column {
            message![label, " needs ", column, ", the column of the items"]
        } else if self.separator.is_some() && has_column {
            message![separator, " cannot be used with ", column]
        } else if self.format == Some(Format::Text) && has_column {
            message![column, " needs a table, but ", format, " is text"]
        } else if self.separator.as_deref() == Some("") {
            message![separator, " must not be empty"]
        } else {
            return Ok(());
        }))
    }
}

/// How texts are read and tokenized.
#[derive(Clone, Default)]
pub struct LoadOptions<'a> {
    /// A WHATWG encoding label, such as `latin1`.
    pub encoding: Option<&'a str>,
    pub parsing: ParseOptions,
    /// Must be [`Mode::Lines`] if `parsing` has a column or a separator.
    pub mode: Mode,
    /// Files to skip in a directory. They need not exist.
    pub excluded_paths: &'a [PathBuf],
    pub version: DataVersion,
    /// Labels that keep their indices. New labels follow them.
    pub base_labels: &'a [Label],
    /// Characters that keep their tokens. New characters follow them.
    pub base_vocabulary: Option<&'a Vocabulary>,
    /// The character that ends a list's items. The default is a line feed or, if an item contains
    /// one, [`ITEM_END`](super::ITEM_END).
    pub item_end: Option<char>,
}
