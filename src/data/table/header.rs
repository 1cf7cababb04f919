//! Finds the delimiter and the header of a CSV or TSV file.

use super::record::{Quoting, Record, detect_tsv_quoting};
use crate::data::normalize::fold_name;
use crate::data::version::DataVersion;

/// The delimiters that spreadsheets and databases write.
const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header is among this many first rows, after any title and notes.
pub const MAX_HEADER_ROWS: usize = 30;

/// A row that has only the column's name is a title if a table of this many rows follows it.
const MIN_ROWS_BELOW_TITLE: usize = 3;

/// Where a table's first row is.
#[derive(Clone, Copy)]
pub struct TableStart {
    pub delimiter: u8,
    /// The byte offset of the row.
    pub offset: usize,
    pub kind: FirstRow,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstRow {
    /// A header that has the requested column.
    Header,
    /// Data, because every column was requested by its number.
    Data,
    /// The best guess at a header, for an error message.
    Unmatched,
}

/// Returns the index of the column that `name` gives as a number from 1.
pub fn parse_column_number(name: &str) -> Option<usize> {
    name.parse::<usize>().ok()?.checked_sub(1)
}

/// Returns the indices of the cells that equal `name` or, if none does, that equal it apart from
/// case and spacing.
pub fn find_named_cells(header: &Record, name: &str) -> Vec<usize> {
    let find_all = |is_match: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..header.len())
            .filter(|index| is_match(header.get_cell(*index)))
            .collect()
    };
    let exact = find_all(&|cell| cell == name);
    let folded_name = fold_name(name);
    match exact.is_empty() {
        true => find_all(&|cell| fold_name(cell) == folded_name),
        false => exact,
    }
}

/// A file's first records that are not empty lines, as one delimiter divides them.
struct Sample {
    delimiter: u8,
    /// Each record with its byte offset.
    rows: Vec<(usize, Record)>,
}

impl Sample {
    fn parse(lines: &str, delimiter: u8, version: DataVersion) -> Self {
        let quoting = match delimiter {
            b'\t' if version >= DataVersion::V3 => detect_tsv_quoting(lines, true, false),
            _ => Quoting::Lenient,
        };
        let mut rows = Vec::new();
        let mut offset = 0;
        while offset < lines.len() && rows.len() < MAX_HEADER_ROWS {
            let (rest, mut record) = (&lines[offset..], Record::default());
            let Ok(len) = record.parse(rest, delimiter, quoting) else {
                break;
            };
            if !rest.starts_with('\n') {
                rows.push((offset, record));
            }
            offset += len;
        }
        Self { delimiter, rows }
    }

    fn start_at(&self, index: usize, kind: FirstRow) -> TableStart {
        TableStart {
            delimiter: self.delimiter,
            offset: self.rows[index].0,
            kind,
        }
    }

    /// Returns whether the row at `index` has the shape of a header: it is wider than every row
    /// above it, and has as many cells as the next. A data row may also contain a column's name.
    fn has_header_shape(&self, index: usize) -> bool {
        let record = &self.rows[index].1;
        let is_used = |(_, row): &&(usize, Record)| row.count_used_cells() > 0;
        let mut above = self.rows[..index].iter().filter(is_used).peekable();
        let next = self.rows[index + 1..].iter().find(is_used);
        above.peek().is_none()
            || (above.all(|(_, row)| row.count_used_cells() < record.count_used_cells())
                && next.is_none_or(|(_, row)| row.len() == record.len()))
    }

    /// Returns the number of rows from `start` on that are not blank, if all of them have the same
    /// number of cells and that is over one. Returns zero otherwise.
    fn count_uniform_rows(&self, start: usize) -> usize {
        let used = self.rows[start..]
            .iter()
            .filter(|(_, row)| row.count_used_cells() > 0);
        let counts: Vec<usize> = used.map(|(_, row)| row.len()).collect();
        let is_uniform = counts.iter().all(|count| *count > 1 && *count == counts[0]);
        if is_uniform { counts.len() } else { 0 }
    }
}

/// Finds the first row of the table that begins with `lines`, given the requested `columns`.
/// Returns `None` if the lines have no cell that is not blank.
pub fn find_table_start(
    lines: &str,
    default_delimiter: u8,
    columns: &[&str],
    version: DataVersion,
) -> Option<TableStart> {
    let others = DELIMITERS
        .into_iter()
        .filter(|delimiter| *delimiter != default_delimiter);
    let delimiters = std::iter::once(default_delimiter).chain(others);
    let samples: Vec<Sample> = delimiters
        .map(|delimiter| Sample::parse(lines, delimiter, version))
        .collect();
    let is_name = |name: &&&str| version < DataVersion::V3 || parse_column_number(name).is_none();
    let first_name = columns.iter().find(is_name);
    let start = match (first_name, columns.first()) {
        (Some(name), _) => find_header(&samples, name, version),
        // A number beyond the last column, such as a year, is a name.
        (None, Some(number)) => {
            find_first_data_row(&samples, number).or_else(|| find_header(&samples, number, version))
        }
        (None, None) => None,
    };
    start.or_else(|| guess_header(&samples))
}

fn find_header(samples: &[Sample], column: &str, version: DataVersion) -> Option<TableStart> {
    let is_current = version >= DataVersion::V3;
    let mut candidates = Vec::new();
    for sample in samples {
        for (index, (_, record)) in sample.rows.iter().enumerate() {
            if !find_named_cells(record, column).is_empty()
                && (!is_current || sample.has_header_shape(index))
            {
                candidates.push((sample, index));
            }
        }
    }
    if is_current {
        candidates.sort_by_key(|(sample, index)| sample.rows[*index].0);
    }
    // A first candidate of one cell may be a title that is spelled like the column.
    let first = candidates.first()?;
    let is_wide = |(sample, index): &(&Sample, usize)| sample.rows[*index].1.count_used_cells() > 1;
    let starts_table = |(sample, index): &(&Sample, usize)| {
        let follows_title = *index == 1 || sample.delimiter == first.0.delimiter;
        !is_current || (follows_title && sample.count_uniform_rows(*index) >= MIN_ROWS_BELOW_TITLE)
    };
    let below_title = candidates
        .iter()
        .find(|candidate| is_wide(candidate) && starts_table(candidate));
    let (sample, index) = below_title.filter(|_| !is_wide(first)).unwrap_or(first);
    Some(sample.start_at(*index, FirstRow::Header))
}

fn find_first_data_row(samples: &[Sample], column: &str) -> Option<TableStart> {
    let column_index = parse_column_number(column)?;
    let is_candidate = |sample: &&Sample| sample.count_uniform_rows(0) > 0;
    let sample = samples.iter().find(is_candidate).unwrap_or(&samples[0]);
    let index = sample
        .rows
        .iter()
        .position(|(_, row)| row.count_used_cells() > 0)?;
    (column_index < sample.rows[index].1.len()).then(|| sample.start_at(index, FirstRow::Data))
}

/// Returns the first of the widest rows.
fn guess_header(samples: &[Sample]) -> Option<TableStart> {
    let (mut start, mut start_index, mut max_width) = (None, 0, 0);
    for (sample_index, sample) in samples.iter().enumerate() {
        for (index, (_, record)) in sample.rows.iter().enumerate() {
            // Another delimiter counts only near the top, because later rows may contain prose.
            let is_plausible = sample_index == 0 || index <= start_index + 2;
            if is_plausible && record.count_used_cells() > max_width {
                start = Some(sample.start_at(index, FirstRow::Unmatched));
                (start_index, max_width) = (index, record.count_used_cells());
            }
        }
    }
    start
}
