//! Buffers decoded text for parsers that need a whole record at once.

use crate::data::input::{BLOCK_BYTES, BlockDecoder};
use crate::data::normalize::count_line_feeds;
use crate::error::{Error, Result};
use crate::host_memory::TryReserve;

/// A longer record is a file without line ends, or has an unclosed quote.
const MAX_RECORD_BYTES: usize = 64 << 20;

pub struct TextBuffer<'a, 'b> {
    decoder: &'a mut BlockDecoder<'b>,
    text: String,
    /// The length of the prefix of `text` that was consumed.
    consumed_len: usize,
    /// The length of `text` up to its last line feed.
    lines_len: usize,
    /// The line on which the unconsumed text starts.
    pub line: u64,
    pub has_ended: bool,
}

impl<'a, 'b> TextBuffer<'a, 'b> {
    pub fn new(decoder: &'a mut BlockDecoder<'b>) -> Self {
        Self {
            decoder,
            text: String::new(),
            consumed_len: 0,
            lines_len: 0,
            line: 1,
            has_ended: false,
        }
    }

    /// Returns the unconsumed text.
    pub fn get_text(&self) -> &str {
        &self.text[self.consumed_len..]
    }

    /// Returns the unconsumed text without an incomplete last line.
    pub fn get_lines(&self) -> &str {
        match self.has_ended {
            true => self.get_text(),
            false => &self.text[self.consumed_len..self.lines_len.max(self.consumed_len)],
        }
    }

    pub fn consume(&mut self, len: usize) {
        self.line += count_line_feeds(&self.get_text()[..len]) as u64;
        self.consumed_len += len;
    }

    /// Reads until there is a complete line. Returns `false` at the end of the input.
    pub fn fill_line(&mut self) -> Result<bool> {
        while self.get_lines().is_empty() && !self.has_ended {
            self.extend_record()?;
        }
        Ok(!self.get_lines().is_empty())
    }

    /// Reads more of the incomplete record with which the unconsumed text begins.
    pub fn extend_record(&mut self) -> Result<()> {
        let len = self.get_text().len();
        if len > MAX_RECORD_BYTES {
            return Err(Error::text(format!(
                "{}, line {}: the row is over the limit of 64 MiB, or has an unclosed quote",
                self.decoder.name, self.line
            )));
        }
        // The caller parses the record again, so a long one grows geometrically.
        let growth = if len < BLOCK_BYTES { 1 } else { len / 2 };
        self.fill((len + growth).min(MAX_RECORD_BYTES + 1))
    }

    /// Reads until `len` bytes are unconsumed, unless that could mean waiting for a stream.
    pub fn look_ahead(&mut self, len: usize) -> Result<()> {
        match self.decoder.options.is_streaming {
            true => Ok(()),
            false => self.fill(len),
        }
    }

    fn fill(&mut self, len: usize) -> Result<()> {
        self.text.drain(..self.consumed_len);
        self.lines_len = self.lines_len.saturating_sub(self.consumed_len);
        self.consumed_len = 0;
        while self.text.len() < len && !self.has_ended {
            let Some(block) = self.decoder.read_block()? else {
                self.has_ended = true;
                break;
            };
            if let Some(index) = block.rfind('\n') {
                self.lines_len = self.text.len() + index + 1;
            }
            (self.text).try_reserve_checked(block.len(), 0, "the table's longest row")?;
            self.text += block;
        }
        Ok(())
    }
}
