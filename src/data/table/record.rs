//! Parses one record of a CSV or TSV file.
//!
//! The `csv` crate accepts any malformed quoting and alters the cells, so it cannot tell a file
//! whose quotes are text from one that is quoted.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    /// A quote is text.
    None,
    /// A cell that has a quote is enclosed in quotes, and doubles those inside it (RFC 4180).
    Strict,
    /// As `Strict`, but a quote that does not begin a cell is text.
    Lenient,
}

pub enum QuoteError {
    /// The text ends within a quoted cell.
    Unclosed,
    /// A quote occurs in an unquoted cell, or text follows a closing quote.
    Misplaced,
}

#[derive(Clone, Default)]
pub struct Record {
    /// The cells, concatenated.
    text: String,
    /// Where each cell ends in `text`.
    ends: Vec<usize>,
    pub has_quoted_cell: bool,
    /// Whether a quoted cell is one that some CSV writer would not leave unquoted.
    pub requires_quoting: bool,
}

impl Record {
    /// Parses the first record of `input`, and returns its length with its line feed.
    pub fn parse(
        &mut self,
        input: &str,
        delimiter: u8,
        quoting: Quoting,
    ) -> Result<usize, QuoteError> {
        self.text.clear();
        self.ends.clear();
        (self.has_quoted_cell, self.requires_quoting) = (false, false);
        // Hand-written CSV has spaces around its delimiters.
        let allows_padding = quoting == Quoting::Strict && delimiter != b'\t';
        let is_padding = |char| allows_padding && char == ' ';
        let mut rest = input;
        loop {
            let quoted = rest.trim_start_matches(is_padding).strip_prefix('"');
            let quoted = quoted.filter(|_| quoting != Quoting::None);
            if let Some(quoted) = quoted {
                rest = self.parse_quoted(quoted)?.trim_start_matches(is_padding);
            }
            let end = memchr::memchr2(delimiter, b'\n', rest.as_bytes()).unwrap_or(rest.len());
            let unquoted = &rest[..end];
            if quoting == Quoting::Strict
                && (unquoted.contains('"') || (quoted.is_some() && end > 0))
            {
                return Err(QuoteError::Misplaced);
            }
            self.text += unquoted;
            self.ends.push(self.text.len());
            let is_last = rest.as_bytes().get(end) != Some(&delimiter);
            rest = rest.get(end + 1..).unwrap_or_default();
            if is_last {
                return Ok(input.len() - rest.len());
            }
        }
    }

    /// Appends the cell that follows an opening quote, and returns what follows its closing quote.
    fn parse_quoted<'a>(&mut self, mut rest: &'a str) -> Result<&'a str, QuoteError> {
        let start = self.text.len();
        loop {
            let (text, after_quote) = rest.split_once('"').ok_or(QuoteError::Unclosed)?;
            self.text += text;
            let Some(after_pair) = after_quote.strip_prefix('"') else {
                let cell = &self.text[start..];
                self.has_quoted_cell = true;
                self.requires_quoting = self.requires_quoting
                    || cell.is_empty()
                    || cell.trim().len() < cell.len()
                    || cell.contains(['"', '\t', '\n', '\r', ',', ';']);
                return Ok(after_quote);
            };
            self.text.push('"');
            rest = after_pair;
        }
    }

    /// Returns the number of cells.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Returns the number of cells up to the last that is not blank. Spreadsheets pad their rows.
    pub fn count_used_cells(&self) -> usize {
        let last = (0..self.len()).rfind(|index| !self.get_cell(*index).trim().is_empty());
        last.map_or(0, |last| last + 1)
    }

    /// Returns the cell at `index`, which is empty if the record has fewer cells.
    pub fn get_cell(&self, index: usize) -> &str {
        let Some(end) = self.ends.get(index) else {
            return "";
        };
        &self.text[index
            .checked_sub(1)
            .map_or(0, |previous| self.ends[previous])..*end]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|index| self.get_cell(index))
    }
}

/// Decides whether the quotes in some lines of a TSV file are quoting or text. They are quoting if
/// all are well formed, and a writer had a reason for them: a cell requires them, or the file's
/// first row has them.
///
/// `starts_file` is whether `lines` begins with that row, and `ends_file` whether nothing follows.
pub fn detect_tsv_quoting(mut lines: &str, starts_file: bool, ends_file: bool) -> Quoting {
    let mut record = Record::default();
    let mut is_first_row = starts_file;
    let mut has_reason = false;
    while !lines.is_empty() {
        match record.parse(lines, b'\t', Quoting::Strict) {
            Ok(len) => lines = &lines[len..],
            Err(QuoteError::Unclosed) if !ends_file => break,
            Err(_) => return Quoting::None,
        }
        has_reason |= record.requires_quoting || (is_first_row && record.has_quoted_cell);
        is_first_row = false;
    }
    if has_reason {
        Quoting::Strict
    } else {
        Quoting::None
    }
}
