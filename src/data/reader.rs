//! Reads texts as a stream of normalized chunks or of rows. It never holds a whole text.

use std::cell::Cell;
use std::path::PathBuf;

use regex_automata::meta::Regex;

use super::input::{BLOCK_BYTES, CarriageReturn, DecodeOptions, Source, SourceResolver, Text};
use super::item_schema::Label;
use super::item_writer::{ItemWriter, LabelCounter};
use super::line_splitter::{LineSplitter, compile_separator};
use super::mode::Mode;
use super::normalize::Normalizer;
use super::parse_options::{Format, LoadOptions, ParseOptions};
use super::row::{Row, RowOptions, RowSink};
use super::table::read_table;
use super::version::DataVersion;
use crate::error::{Error, Result};
use crate::host_memory::TryReserve;
use crate::message::{OptionName, message};

/// The limit on all texts that are held in memory together. Positions in a corpus are 32-bit.
const MAX_TEXT_BYTES: u64 = 4_000_000_000;

pub(super) fn validate_text_size(byte_count: u64) -> Result<()> {
    if byte_count > MAX_TEXT_BYTES {
        return Err(Error::text("the text is over the limit of 4 GB"));
    }
    Ok(())
}

impl Text {
    /// Reads the whole text in NFC and with `\n` for line ends, without parsing it as a table.
    /// `encoding` is a WHATWG label such as `latin1`.
    pub fn read(&self, encoding: Option<&str>) -> Result<String> {
        let options = LoadOptions {
            encoding,
            parsing: ParseOptions::raw(),
            ..LoadOptions::default()
        };
        TextReader::new(&options)?.read_concatenated(std::slice::from_ref(self), "")
    }
}

/// Each document is a start, its chunks and an end.
pub(super) enum ChunkEvent<'a> {
    Start,
    Chunk(Chunk<'a>),
    End { name: &'a str },
}

pub(super) struct Chunk<'a> {
    /// Normalized and not empty. For a list, it is output of an [`ItemWriter`].
    pub text: &'a str,
    /// The input bytes of all documents so far.
    read_bytes: u64,
    /// The stored size of all documents, which is too low for gzipped or piped ones.
    total_bytes: u64,
}

impl Chunk<'_> {
    /// Estimates the final value of a size that is proportional to the text, from its value after
    /// this chunk.
    pub fn extrapolate(&self, size: usize) -> usize {
        /// An underestimate costs a reallocation.
        const MARGIN: f64 = 1.01;
        // A short first file says little about the rest.
        if self.read_bytes < BLOCK_BYTES as u64 {
            return size;
        }
        (size as f64 * MARGIN * self.total_bytes as f64 / self.read_bytes as f64) as usize
    }
}

pub enum RowEvent<'a> {
    /// Comes first. `total_bytes` is the stored size of the inputs whose size is known.
    Begin {
        document_count: usize,
        total_bytes: u64,
    },
    /// Precedes the rows of each document.
    Document {
        name: &'a str,
    },
    Row(Row<'a>),
    /// A message about files or rows that were skipped or altered.
    Notice(String),
}

pub struct TextReader<'a> {
    options: &'a LoadOptions<'a>,
    resolver: SourceResolver<'a>,
    separator: Option<Regex>,
    label_counter: LabelCounter,
    read_bytes: u64,
}

impl<'a> TextReader<'a> {
    pub fn new(options: &'a LoadOptions) -> Result<Self> {
        options.parsing.validate()?;
        let separator = options.parsing.separator.as_deref().map(compile_separator);
        Ok(Self {
            options,
            resolver: SourceResolver::new(options)?,
            separator: separator.transpose()?,
            label_counter: LabelCounter::new(options.base_labels, options.version),
            read_bytes: 0,
        })
    }

    /// Removes and returns the messages about files and rows that were skipped.
    pub fn take_notices(&mut self) -> Vec<String> {
        let mut notices = std::mem::take(&mut self.resolver.notices);
        notices.extend(self.label_counter.notice.take());
        notices
    }

    /// Returns the labels with their counts, and the files that were skipped as outputs.
    pub(super) fn finish(self) -> (Vec<Label>, Vec<PathBuf>) {
        (self.label_counter.labels, self.resolver.skipped_outputs)
    }

    /// Returns all documents in one string, each followed by `terminator`.
    pub fn read_concatenated(&mut self, texts: &[Text], terminator: &str) -> Result<String> {
        let mut text = String::new();
        self.read_chunks(texts, |event| {
            match event {
                ChunkEvent::Start => {}
                ChunkEvent::Chunk(chunk) => {
                    let additional = chunk.text.len() + terminator.len();
                    let expected_len = chunk.extrapolate(text.len() + chunk.text.len());
                    text.try_reserve_checked(additional, expected_len, "the text")?;
                    text.push_str(chunk.text);
                }
                ChunkEvent::End { .. } => text.push_str(terminator),
            }
            Ok(())
        })?;
        Ok(text)
    }

    /// Reads texts that the caller will hold in memory.
    pub(super) fn read_chunks(
        &mut self,
        texts: &[Text],
        mut visit: impl FnMut(ChunkEvent) -> Result<()>,
    ) -> Result<()> {
        let sources = self.resolver.resolve(texts)?;
        let total_bytes = self.read_bytes.saturating_add(sum_stored_sizes(&sources));
        validate_text_size(total_bytes)?;
        for source in &sources {
            let parser = DocumentParser {
                source,
                options: self.options,
                row_options: &RowOptions::default(),
                separator: self.separator.as_ref(),
                read_bytes: Cell::new(0),
            };
            visit(ChunkEvent::Start)?;
            let mut visit_text = |text: &str| {
                let read_bytes = self.read_bytes + parser.read_bytes.get();
                validate_text_size(read_bytes)?;
                visit(ChunkEvent::Chunk(Chunk {
                    text,
                    read_bytes,
                    total_bytes,
                }))
            };
            let has_rows =
                self.options.mode == Mode::Lines && self.options.version > DataVersion::V1;
            if has_rows || source.format != Format::Text {
                let mut writer = ItemWriter::new(&mut visit_text, &mut self.label_counter);
                parser.read_rows(&mut self.resolver.notices, &mut |row| writer.write(row))?;
                writer.flush()?;
            } else {
                parser.read_text(&mut visit_text)?;
            }
            visit(ChunkEvent::End { name: &source.name })?;
            self.read_bytes += parser.read_bytes.get();
        }
        Ok(())
    }

    /// Reads texts of any size as lists.
    pub fn read_rows(
        &mut self,
        texts: &[Text],
        row_options: &RowOptions,
        mut visit: impl FnMut(RowEvent) -> Result<()>,
    ) -> Result<()> {
        let sources = self.resolver.resolve(texts)?;
        visit(RowEvent::Begin {
            document_count: sources.len(),
            total_bytes: sum_stored_sizes(&sources),
        })?;
        for source in &sources {
            (self.take_notices().into_iter().map(RowEvent::Notice)).try_for_each(&mut visit)?;
            visit(RowEvent::Document { name: &source.name })?;
            let parser = DocumentParser {
                source,
                options: self.options,
                row_options,
                separator: self.separator.as_ref(),
                read_bytes: Cell::new(0),
            };
            parser.read_rows(&mut self.resolver.notices, &mut |row| {
                visit(RowEvent::Row(row))
            })?;
        }
        (self.take_notices().into_iter().map(RowEvent::Notice)).try_for_each(visit)
    }
}

fn sum_stored_sizes(sources: &[Source]) -> u64 {
    (sources.iter().map(Source::get_stored_size)).fold(0, u64::saturating_add)
}

struct DocumentParser<'a> {
    source: &'a Source<'a>,
    options: &'a LoadOptions<'a>,
    row_options: &'a RowOptions,
    separator: Option<&'a Regex>,
    /// The document's input bytes so far, which callbacks read during parsing.
    read_bytes: Cell<u64>,
}

impl DocumentParser<'_> {
    fn get_decode_options(&self) -> DecodeOptions {
        let is_per_line = self.row_options.is_per_line;
        DecodeOptions {
            carriage_return: match self.source.format {
                _ if !is_per_line => CarriageReturn::LineEnd,
                Format::Text => CarriageReturn::Text,
                _ => CarriageReturn::AsInFirstLine,
            },
            is_lossy: is_per_line,
            is_streaming: is_per_line && self.source.is_stream(),
            removes_inner_boms: self.options.version >= DataVersion::V3,
        }
    }

    fn get_normalizer(&self) -> Normalizer {
        Normalizer {
            version: self.options.version,
            converts_line_ends: !self.row_options.is_per_line,
        }
    }

    fn read_text(&self, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
        let mut decoder = self
            .source
            .open_decoder(self.get_decode_options(), &self.read_bytes)?;
        self.get_normalizer().read_chunks(&mut decoder, visit)
    }

    fn read_rows(
        &self,
        notices: &mut Vec<String>,
        visit: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let Source { name, format, .. } = self.source;
        if *format == Format::Text && self.options.parsing.column.is_some() {
            return Err(Error::text(message![
                OptionName("column"),
                format!(" needs a table, and {name} has no table's extension; add "),
                OptionName("format"),
                " csv, tsv or jsonl",
            ]));
        }
        let mut decoder = self
            .source
            .open_decoder(self.get_decode_options(), &self.read_bytes)?;
        let mut sink = RowSink::new(name, self.options, self.row_options, notices, visit);
        if *format == Format::Text {
            let mut splitter = LineSplitter::new(self.separator);
            (self.get_normalizer())
                .read_chunks(&mut decoder, |text| splitter.push(text, &mut sink))?;
            splitter.finish(&mut sink)?;
        } else {
            read_table(&mut decoder, *format, &mut sink)?;
        }
        sink.finish();
        if decoder.has_replacements {
            notices.push(format!(
                "{name} has invalid bytes or NULs, which were read as U+FFFD; if the whole file is \
                 in another encoding, name it with --encoding"
            ));
        }
        Ok(())
    }
}
