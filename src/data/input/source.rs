//! A text as the user names it, and the source of one document.

use std::cell::Cell;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;

use super::decode::{BlockDecoder, DecodeOptions};
use super::directory::list_directory;
use super::zip::ZipMember;
use crate::data::parse_options::Format;
use crate::error::{Error, Result};

/// This many bytes suffice to tell a binary file from text.
const PREFIX_BYTES: u64 = 1 << 15;

/// Where a text comes from.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Text {
    /// A file, which may be gzipped, or the text files in a directory or a zip archive. Hidden
    /// files, charrnn's output files and files that `.gitignore` matches are skipped.
    Path(PathBuf),
    /// Standard input.
    Stdin,
    /// The built-in Shakespeare.
    Shakespeare,
    /// A text in memory. A resume file does not store it.
    Memory(#[serde(skip)] String),
}

impl Text {
    /// Returns the files on disk that reading this text may open.
    pub(crate) fn files(&self) -> Result<Vec<PathBuf>> {
        match self {
            Self::Path(path) if path.is_dir() => Ok(list_directory(path, true)?.files),
            Self::Path(path) => Ok(vec![path.clone()]),
            _ => Ok(Vec::new()),
        }
    }

    /// Returns whether this text is a pipe or a terminal, whose data may arrive slowly.
    pub(crate) fn is_stream(&self) -> bool {
        match self {
            Self::Path(path) => !path.is_file() && !path.is_dir(),
            Self::Stdin => true,
            Self::Shakespeare | Self::Memory(_) => false,
        }
    }
}

pub(super) enum SourceLocation<'a> {
    File(PathBuf),
    ZipMember(ZipMember),
    Stdin,
    Memory(&'a str),
}

/// The source of one document.
pub struct Source<'a> {
    pub name: String,
    pub format: Format,
    pub(super) encoding: &'static Encoding,
    pub(super) location: SourceLocation<'a>,
    pub(super) is_gzipped: bool,
}

impl Source<'_> {
    /// Returns the size in bytes before any gzip decompression, or zero if it is unknown.
    pub fn get_stored_size(&self) -> u64 {
        match &self.location {
            SourceLocation::File(path) => path.metadata().map_or(0, |metadata| metadata.len()),
            SourceLocation::ZipMember(member) => member.get_uncompressed_size(),
            SourceLocation::Stdin => 0,
            SourceLocation::Memory(text) => text.len() as u64,
        }
    }

    /// Returns whether the source can be read only once, and may block.
    pub fn is_stream(&self) -> bool {
        match &self.location {
            SourceLocation::File(path) => !path.is_file(),
            SourceLocation::Stdin => true,
            SourceLocation::ZipMember(_) | SourceLocation::Memory(_) => false,
        }
    }

    /// Opens a decoder that adds the bytes that it reads to `read_bytes`.
    pub fn open_decoder<'a>(
        &'a self,
        options: DecodeOptions,
        read_bytes: &'a Cell<u64>,
    ) -> Result<BlockDecoder<'a>> {
        Ok(BlockDecoder::new(
            &self.name,
            self.open()?,
            self.encoding,
            options,
            read_bytes,
        ))
    }

    /// Returns the first bytes of a source that is not a stream.
    pub(super) fn read_prefix(&self) -> Result<Vec<u8>> {
        let mut prefix = Vec::new();
        let result = self.open()?.take(PREFIX_BYTES).read_to_end(&mut prefix);
        result.map_err(Error::io(Path::new(&self.name)))?;
        Ok(prefix)
    }

    fn open(&self) -> Result<Box<dyn Read + '_>> {
        let reader: Box<dyn Read> = match &self.location {
            SourceLocation::File(path) => {
                Box::new(std::fs::File::open(path).map_err(Error::io(path))?)
            }
            SourceLocation::ZipMember(member) => member.open()?,
            SourceLocation::Stdin => Box::new(std::io::stdin()),
            SourceLocation::Memory(text) => Box::new(text.as_bytes()),
        };
        if self.is_gzipped {
            return Ok(Box::new(MultiGzDecoder::new(reader)));
        }
        Ok(reader)
    }
}
