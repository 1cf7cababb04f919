//! Splits normalized text into items, at line ends or at a separator.

use regex_automata::meta::Regex;

use super::input::BLOCK_BYTES;
use super::normalize::{count_line_feeds, normalize_text};
use super::row::RowSink;
use super::table::TableDetector;
use crate::error::{Error, Result};
use crate::host_memory::TryReserve;
use crate::message::{OptionName, message};

/// Compiles a regex for `separator` that allows trailing spaces and tabs before its line feeds.
pub fn compile_separator(separator: &str) -> Result<Regex> {
    let mut pattern = String::new();
    for char in normalize_text(separator).chars() {
        if char == '\n' && !pattern.is_empty() {
            pattern += "[ \\t]*";
        }
        pattern += &format!("\\x{{{:x}}}", u32::from(char));
    }
    Regex::new(&pattern)
        .map_err(|_| Error::usage(message![OptionName("separator"), " is too long"]))
}

pub struct LineSplitter<'a> {
    /// Without a separator, each line is an item.
    separator: Option<&'a Regex>,
    /// The text after the last complete item.
    pending: String,
    /// The line on which `pending` starts.
    line: u64,
    /// The length of `pending` after the last search.
    searched_len: usize,
    table_detector: TableDetector,
}

impl<'a> LineSplitter<'a> {
    pub fn new(separator: Option<&'a Regex>) -> Self {
        // A separator that is a line of its own may be the first line, so one is added before it.
        let (pending, line) = if separator.is_some() {
            ("\n", 0)
        } else {
            ("", 1)
        };
        Self {
            separator,
            pending: pending.to_owned(),
            line,
            searched_len: 0,
            table_detector: TableDetector::default(),
        }
    }

    pub fn push(&mut self, text: &str, sink: &mut RowSink) -> Result<()> {
        (self.pending).try_reserve_checked(text.len() + 1, 0, "the longest item")?;
        self.pending += text;
        let Some(separator) = self.separator else {
            return self.split_lines(sink);
        };
        // Searching a long item again only after it has doubled keeps the time linear.
        if self.searched_len < BLOCK_BYTES || self.pending.len() >= 2 * self.searched_len {
            self.split_items(separator, sink)?;
        }
        Ok(())
    }

    pub fn finish(mut self, sink: &mut RowSink) -> Result<()> {
        if !self.pending.is_empty() || self.separator.is_some() {
            self.pending.push('\n');
        }
        if let Some(separator) = self.separator {
            self.split_items(separator, sink)?;
            return push_unless_blank(self.line, &self.pending, sink);
        }
        self.split_lines(sink)?;
        if let Some(format) = self.table_detector.get_format()
            && sink.options.parsing.format.is_none()
        {
            sink.notices.push(format!(
                "{} looks like a table, but each whole line is read as an item; to read one \
                 column, add --format {format} and --column NAME, or its number if there is no header",
                sink.name
            ));
        }
        Ok(())
    }

    fn split_lines(&mut self, sink: &mut RowSink) -> Result<()> {
        let mut start = 0;
        let unsearched = &self.pending.as_bytes()[self.searched_len..];
        for offset in memchr::memchr_iter(b'\n', unsearched) {
            let end = self.searched_len + offset;
            let line = &self.pending[start..end];
            self.table_detector.add_line(line);
            sink.push_item(self.line, line)?;
            self.line += 1;
            start = end + 1;
        }
        self.consume(start);
        Ok(())
    }

    fn split_items(&mut self, separator: &Regex, sink: &mut RowSink) -> Result<()> {
        let mut start = 0;
        for found in separator.find_iter(&self.pending) {
            push_unless_blank(self.line, &self.pending[start..found.start()], sink)?;
            self.line += count_line_feeds(&self.pending[start..found.end()]) as u64;
            start = found.end();
        }
        self.consume(start);
        Ok(())
    }

    fn consume(&mut self, len: usize) {
        self.pending.drain(..len);
        self.searched_len = self.pending.len();
    }
}

/// Pushes the text between two separators, which starts on `line`.
fn push_unless_blank(line: u64, item: &str, sink: &mut RowSink) -> Result<()> {
    let leading_space = &item[..item.len() - item.trim_start().len()];
    if leading_space.len() == item.len() {
        return Ok(());
    }
    sink.push_item(line + count_line_feeds(leading_space) as u64, item)
}
