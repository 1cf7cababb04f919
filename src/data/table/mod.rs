//! Reads the rows of CSV, TSV and JSON tables.

mod buffer;
mod delimited;
mod detector;
mod header;
mod json;
mod record;

pub(super) use detector::TableDetector;

use super::input::BlockDecoder;
use super::parse_options::Format;
use super::row::RowSink;
use crate::error::Result;
use buffer::TextBuffer;

pub(super) fn read_table(
    decoder: &mut BlockDecoder,
    format: Format,
    sink: &mut RowSink,
) -> Result<()> {
    let buffer = TextBuffer::new(decoder);
    match format {
        Format::Jsonl => json::read_json(buffer, sink),
        Format::Tsv => delimited::read_delimited(buffer, b'\t', sink),
        Format::Csv | Format::Text => delimited::read_delimited(buffer, b',', sink),
    }
}
