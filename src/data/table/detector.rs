//! Detects a table that is being read as a list of lines.

use super::record::{Quoting, Record};

/// Only this many lines are examined.
const MAX_LINE_COUNT: usize = 10_000;

#[derive(Default)]
pub struct TableDetector {
    /// The lines so far that are not blank.
    line_count: usize,
    lacks_tab: bool,
    is_invalid_csv: bool,
    has_csv_quoting: bool,
    first_cell_count: Option<usize>,
    record: Record,
}

impl TableDetector {
    pub fn add_line(&mut self, line: &str) {
        if self.line_count == MAX_LINE_COUNT || line.trim().is_empty() {
            return;
        }
        self.line_count += 1;
        self.lacks_tab |= !line.trim_start().contains('\t');
        let is_valid = self.record.parse(line, b',', Quoting::Strict).is_ok();
        let cell_count = self.record.len();
        self.is_invalid_csv |=
            !is_valid || *self.first_cell_count.get_or_insert(cell_count) != cell_count;
        self.has_csv_quoting |= self.record.has_quoted_cell;
    }

    /// Returns `tsv` if every line has a tab, and `csv` if the lines are CSV with quoted cells.
    pub fn get_format(&self) -> Option<&'static str> {
        match self.line_count {
            0 | 1 => None,
            _ if !self.lacks_tab => Some("tsv"),
            _ => (self.has_csv_quoting && !self.is_invalid_csv).then_some("csv"),
        }
    }
}
