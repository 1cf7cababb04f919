//! Reads CSV and TSV.

use std::borrow::Cow;

use super::buffer::TextBuffer;
use super::header::{
    FirstRow, MAX_HEADER_ROWS, TableStart, find_named_cells, find_table_start, parse_column_number,
};
use super::record::{QuoteError, Quoting, Record, detect_tsv_quoting};
use crate::data::input::BLOCK_BYTES;
use crate::data::normalize::{count_line_feeds, fold_name};
use crate::data::quote::quote;
use crate::data::row::{RowSink, SkipReason};
use crate::data::version::DataVersion;
use crate::error::{Error, Result};

/// This much of a TSV file, from its first quote on, decides whether quotes are quoting.
const QUOTING_LOOKAHEAD_BYTES: usize = 16 << 20;

pub fn read_delimited(
    mut buffer: TextBuffer,
    default_delimiter: u8,
    sink: &mut RowSink,
) -> Result<()> {
    let version = sink.options.version;
    let start = read_table_start(&mut buffer, default_delimiter, sink)?;
    let is_preamble = |char: char| !char.is_whitespace() && char != char::from(start.delimiter);
    let has_preamble = buffer.get_text()[..start.offset].contains(is_preamble);
    buffer.consume(start.offset);
    let (name, first_line) = (sink.name, buffer.line);
    if has_preamble {
        (sink.notices).push(format!(
            "{name}: skipped the text above the header on line {first_line}"
        ));
    }
    if start.kind == FirstRow::Data {
        (sink.notices).push(format!(
            "{name}: the column is a number, so line {first_line} is read as data, not as a header"
        ));
        (1..first_line).try_for_each(|line| sink.push_item(line, ""))?;
    }

    let mut reader = RecordReader {
        buffer,
        delimiter: start.delimiter,
        quoting: match start.delimiter {
            _ if version < DataVersion::V3 => Some(Quoting::Lenient),
            b'\t' => None,
            _ => Some(Quoting::Strict),
        },
        first_line,
    };
    let mut record = Record::default();
    let mut layout: Option<Layout> = None;
    while let Some(line) = reader.read_record(&mut record, sink)? {
        let is_blank = record.count_used_cells() == 0;
        match &layout {
            None if is_blank => {}
            None => {
                let layout = layout.insert(Layout::new(&record, start.kind, sink)?);
                if start.kind == FirstRow::Data {
                    layout.push_record(line, &record, sink)?;
                }
            }
            Some(current) if is_blank && !current.has_extra_cells(&record, version) => {
                sink.push_item(line, "")?
            }
            Some(current) if current.is_repeated_header(&record, version) => {
                layout = Some(Layout::new(&record, start.kind, sink)?);
                sink.skip_row(line, SkipReason::RepeatedHeader)?;
            }
            Some(current) => current.push_record(line, &record, sink)?,
        }
    }
    Ok(())
}

fn read_table_start(
    buffer: &mut TextBuffer,
    default_delimiter: u8,
    sink: &RowSink,
) -> Result<TableStart> {
    buffer.look_ahead(BLOCK_BYTES)?;
    buffer.fill_line()?;
    loop {
        let lines = buffer.get_lines();
        let start = find_table_start(
            lines,
            default_delimiter,
            &sink.list_columns(),
            sink.options.version,
        );
        // The header of a stream may not have arrived yet.
        let is_final = start.is_some_and(|start| start.kind != FirstRow::Unmatched)
            || buffer.has_ended
            || count_line_feeds(lines) >= MAX_HEADER_ROWS;
        if is_final {
            return Ok(start.unwrap_or(TableStart {
                delimiter: default_delimiter,
                offset: 0,
                kind: FirstRow::Unmatched,
            }));
        }
        buffer.extend_record()?;
    }
}

struct RecordReader<'a, 'b> {
    buffer: TextBuffer<'a, 'b>,
    delimiter: u8,
    /// Is `None` until the first quote of a TSV file.
    quoting: Option<Quoting>,
    first_line: u64,
}

impl RecordReader<'_, '_> {
    /// Reads the next record and returns its first line, or `None` at the end of the input.
    fn read_record(&mut self, record: &mut Record, sink: &RowSink) -> Result<Option<u64>> {
        while self.buffer.fill_line()? {
            let line = self.buffer.line;
            let quoting = self.quoting.unwrap_or(Quoting::Strict);
            let result = record.parse(self.buffer.get_lines(), self.delimiter, quoting);
            if self.quoting.is_none() && (result.is_err() || record.has_quoted_cell) {
                self.buffer.look_ahead(QUOTING_LOOKAHEAD_BYTES)?;
                let (lines, ends_file) = (self.buffer.get_lines(), self.buffer.has_ended);
                self.quoting = Some(detect_tsv_quoting(
                    lines,
                    line == self.first_line,
                    ends_file,
                ));
                continue;
            }
            let problem = match result {
                Ok(len) => {
                    self.buffer.consume(len);
                    return Ok(Some(line));
                }
                Err(QuoteError::Unclosed) if !self.buffer.has_ended => {
                    self.buffer.extend_record()?;
                    continue;
                }
                Err(QuoteError::Unclosed) => "a quote is never closed",
                Err(QuoteError::Misplaced) if self.delimiter == b'\t' => {
                    "a quote is misplaced, although earlier rows were read as quoted; if this \
                     table's quotes are text and it comes from a pipe, name it as a file"
                }
                Err(QuoteError::Misplaced) => {
                    "a quote is misplaced; enclose a cell that has quotes in quotes, and double \
                     each one inside it"
                }
            };
            return Err(sink.create_line_error(line, problem));
        }
        Ok(None)
    }
}

/// The columns of a table, as its first row shows them.
struct Layout {
    first_row: Record,
    has_header: bool,
    /// The header's names, folded and sorted.
    sorted_names: Vec<String>,
    /// The index of each of [`RowSink::list_columns`].
    indices: Vec<usize>,
    /// A record with fewer cells is an error.
    min_cell_count: usize,
    /// Whether a space follows each delimiter.
    is_padded: bool,
}

fn fold_and_sort_names(record: &Record) -> Vec<String> {
    let mut names: Vec<String> = record
        .iter()
        .take(record.count_used_cells())
        .map(fold_name)
        .collect();
    names.sort_unstable();
    names
}

impl Layout {
    fn new(first_row: &Record, kind: FirstRow, sink: &RowSink) -> Result<Self> {
        let has_header = kind != FirstRow::Data;
        let width = if has_header {
            first_row.count_used_cells()
        } else {
            first_row.len()
        };
        let names: Vec<String> = first_row.iter().take(width).map(str::to_owned).collect();
        let find_index = |column: &str| {
            let named = if has_header {
                find_named_cells(first_row, column)
            } else {
                Vec::new()
            };
            match named[..] {
                [index] => Ok(index),
                [] => (parse_column_number(column).filter(|index| *index < width))
                    .ok_or_else(|| sink.create_column_error(Some(column), &names)),
                _ => Err(Error::text(format!(
                    "{} has several columns named {}; rename one",
                    sink.name,
                    quote(column)
                ))),
            }
        };
        let indices: Vec<usize> = sink
            .list_columns()
            .into_iter()
            .map(find_index)
            .collect::<Result<_>>()?;
        let item_index = *indices
            .first()
            .ok_or_else(|| sink.create_column_error(None, &names))?;
        Ok(Self {
            first_row: first_row.clone(),
            has_header,
            sorted_names: fold_and_sort_names(first_row),
            indices,
            min_cell_count: width.max(item_index + 1),
            is_padded: has_header
                && first_row
                    .get_cell(item_index)
                    .starts_with(char::is_whitespace),
        })
    }

    /// Returns whether `record` is the header of a table that was appended to this one. Its columns
    /// may be in another order.
    fn is_repeated_header(&self, record: &Record, version: DataVersion) -> bool {
        let is_identical = || record.iter().eq(self.first_row.iter());
        let has_several_columns = self.sorted_names.len() > 1;
        if !self.has_header {
            false
        } else if version < DataVersion::V3 {
            has_several_columns && is_identical()
        } else if !has_several_columns {
            is_identical()
        } else {
            // Folding allocates, so a cheap test rejects most records first.
            let first_cell = record.get_cell(0).trim();
            (self.first_row.iter()).any(|name| name.trim().eq_ignore_ascii_case(first_cell))
                && fold_and_sort_names(record) == self.sorted_names
        }
    }

    /// Returns whether `record` is wider than the first row. Trailing blank cells are padding, except
    /// in a single column, where the delimiter is a guess and may be part of the text.
    fn has_extra_cells(&self, record: &Record, version: DataVersion) -> bool {
        match self.first_row.len() {
            1 if version >= DataVersion::V3 => record.len() > 1,
            cell_count => record.count_used_cells() > cell_count,
        }
    }

    fn push_record(&self, line: u64, record: &Record, sink: &mut RowSink) -> Result<()> {
        let has_extra_cells = self.has_extra_cells(record, sink.options.version);
        if has_extra_cells || record.len() < self.min_cell_count {
            let first_row = if self.has_header {
                "the header"
            } else {
                "the first row"
            };
            let advice = match has_extra_cells {
                true => "enclose a cell that contains the delimiter in double quotes",
                false => "complete the row, or delete it",
            };
            let (expected, actual) = (self.min_cell_count, record.len());
            let problem =
                format!("{first_row} has {expected} cells and this row {actual}; {advice}");
            return Err(sink.create_line_error(line, problem));
        }
        let get_cell = |index: &usize| match self.is_padded {
            true => Cow::from(record.get_cell(*index).trim_start()),
            false => Cow::from(record.get_cell(*index)),
        };
        sink.push_cells(line, &Vec::from_iter(self.indices.iter().map(get_cell)))
    }
}
