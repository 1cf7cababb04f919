//! The rows of a list: its lines, the text between its separators, or the records of a table.

use std::borrow::Cow;

use super::normalize::Normalizer;
use super::parse_options::LoadOptions;
use super::quote::{quote, quote_list};
use crate::error::{Error, Result};
use crate::message::{Message, OptionName, message};

/// How [`TextReader::read_rows`](super::TextReader::read_rows) treats its input.
#[derive(Clone, Default)]
pub struct RowOptions {
    /// Gives one row for every input line or record, as soon as it arrives: blank rows and rows
    /// without a label are kept, decoding is lossy, and only a line feed ends a line.
    pub is_per_line: bool,
    /// Columns whose cells are passed through.
    pub kept_columns: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Row<'a> {
    /// The line on which the row starts, from 1.
    pub line: u64,
    /// The normalized item, without leading blank lines or trailing white space.
    pub text: &'a str,
    /// The normalized cell of the label column, unless it is blank.
    pub label: Option<&'a str>,
    /// The cells of [`RowOptions::kept_columns`]. A blank line has none.
    pub kept_cells: &'a [Cow<'a, str>],
}

/// Removes an item's leading blank lines and trailing white space. Its indentation stays.
pub(super) fn trim_item(item: &str) -> &str {
    let item = item.trim_end();
    let leading_space = &item[..item.len() - item.trim_start().len()];
    &item[leading_space.rfind('\n').map_or(0, |index| index + 1)..]
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SkipReason {
    NoItem,
    NoLabel,
    RepeatedHeader,
}

struct SkippedRows {
    reason: SkipReason,
    count: usize,
    first_line: u64,
}

/// Receives the rows of one document from its parser, and counts those that are skipped.
pub(super) struct RowSink<'a> {
    pub name: &'a str,
    pub options: &'a LoadOptions<'a>,
    pub notices: &'a mut Vec<String>,
    row_options: &'a RowOptions,
    visit: &'a mut dyn FnMut(Row) -> Result<()>,
    skipped: Vec<SkippedRows>,
}

impl<'a> RowSink<'a> {
    pub fn new(
        name: &'a str,
        options: &'a LoadOptions,
        row_options: &'a RowOptions,
        notices: &'a mut Vec<String>,
        visit: &'a mut dyn FnMut(Row) -> Result<()>,
    ) -> Self {
        Self {
            name,
            options,
            notices,
            row_options,
            visit,
            skipped: Vec::new(),
        }
    }

    pub fn is_per_line(&self) -> bool {
        self.row_options.is_per_line
    }

    /// Returns the names of the item column, any label column and the kept columns, in that order.
    pub fn list_columns(&self) -> Vec<&'a str> {
        let parsing = &self.options.parsing;
        let names = parsing.column.iter().chain(&parsing.label);
        let names = names.chain(&self.row_options.kept_columns);
        names.map(String::as_str).collect()
    }

    /// Receives a normalized item that has no other cells. It may be blank.
    pub fn push_item(&mut self, line: u64, item: &str) -> Result<()> {
        let text = trim_item(item);
        if text.is_empty() && !self.is_per_line() {
            return Ok(());
        }
        (self.visit)(Row {
            line,
            text,
            ..Row::default()
        })
    }

    /// Receives a record's cells, in the order of [`list_columns`](Self::list_columns).
    pub fn push_cells(&mut self, line: u64, cells: &[Cow<str>]) -> Result<()> {
        let normalizer = Normalizer {
            version: self.options.version,
            converts_line_ends: true,
        };
        let has_label_column = self.options.parsing.label.is_some();
        let item = normalizer.normalize(&cells[0]);
        let label = has_label_column.then(|| normalizer.normalize(cells[1].trim()));
        let row = Row {
            line,
            text: trim_item(&item),
            label: label.as_deref().filter(|label| !label.is_empty()),
            kept_cells: &cells[1 + usize::from(has_label_column)..],
        };
        if self.is_per_line() {
            (self.visit)(row)
        } else if row.text.is_empty() {
            self.skip_row(line, SkipReason::NoItem)
        } else if has_label_column && row.label.is_none() {
            self.skip_row(line, SkipReason::NoLabel)
        } else {
            (self.visit)(row)
        }
    }

    /// Counts a record that gives no item.
    pub fn skip_row(&mut self, line: u64, reason: SkipReason) -> Result<()> {
        match self.skipped.iter_mut().find(|rows| rows.reason == reason) {
            Some(rows) => rows.count += 1,
            None => self.skipped.push(SkippedRows {
                reason,
                count: 1,
                first_line: line,
            }),
        }
        self.push_item(line, "")
    }

    /// Adds a notice for each reason for which rows were skipped.
    pub fn finish(self) {
        for rows in &self.skipped {
            let reason = match rows.reason {
                SkipReason::NoItem => "no item",
                SkipReason::NoLabel => "no label",
                SkipReason::RepeatedHeader => "a repeated header",
            };
            let (name, line) = (self.name, rows.first_line);
            self.notices.push(match rows.count {
                1 => format!("{name}: skipped 1 row with {reason}, on line {line}"),
                count => format!("{name}: skipped {count} rows with {reason}, from line {line}"),
            });
        }
    }

    pub fn create_line_error(&self, line: u64, problem: impl Into<Message>) -> Error {
        Error::text(message![
            format!("{}, line {line}: ", self.name),
            problem.into()
        ])
    }

    /// Creates the error for a table with the columns `names` that lacks the `requested` one, or for
    /// which none was requested.
    pub fn create_column_error(&self, requested: Option<&str>, names: &[String]) -> Error {
        let (table, names) = (self.name, quote_list(names.iter()));
        Error::text(match requested {
            Some(requested) => message![
                format!(
                    "{table} has no column {}; it has {names}. ",
                    quote(requested)
                ),
                "A CSV or TSV file without a header takes a column's number, from 1",
            ],
            None => message![
                format!("{table} is a table with the columns {names}; choose one with "),
                OptionName("column"),
                ", or read the file as it is with ",
                OptionName("format"),
                " text",
            ],
        })
    }
}
