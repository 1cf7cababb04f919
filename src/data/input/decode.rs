//! Decodes a stream of bytes to text, one block at a time.

use std::cell::Cell;
use std::io::{ErrorKind, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::data::normalize::count_line_feeds;
use crate::error::{Error, Result};
use crate::message::{Message, OptionName, message};

/// A block is large enough to amortize calls, and small enough to stay in the cache.
pub const BLOCK_BYTES: usize = 1 << 18;
const ENCODING: OptionName = OptionName("encoding");

/// Returns whether a file that begins with `prefix` is not text in any encoding.
pub fn is_binary(prefix: &[u8], encoding: &'static Encoding) -> bool {
    // PDF is the one common format whose first bytes may include no control character.
    if prefix.starts_with(b"%PDF-") {
        return true;
    }
    // Text files may have white space, the DOS end-of-file mark and ANSI escape sequences.
    let is_control = |char: char| char < ' ' && !char.is_whitespace() && !"\x1a\x1b".contains(char);
    let (text, _, is_malformed) = encoding.decode(prefix);
    // The prefix may end within a character.
    let is_malformed = is_malformed && text.trim_end_matches('\u{fffd}').contains('\u{fffd}');
    if !(text.contains('\0') || (is_malformed && text.contains(is_control))) {
        return false;
    }
    // UTF-16 without a byte-order mark also has NUL bytes.
    ![UTF_16LE, UTF_16BE].iter().any(|utf16| {
        let (text, _) = utf16.decode_without_bom_handling(prefix);
        let is_plain = |char: &char| char.is_ascii_alphanumeric() || char.is_ascii_whitespace();
        let plain_count = text.chars().filter(is_plain).count();
        !text.contains(is_control) && 2 * plain_count > text.chars().count()
    })
}

/// Returns the encoding with this WHATWG label. The default is UTF-8.
pub fn find_encoding(label: Option<&str>) -> Result<&'static Encoding> {
    let Some(label) = label else {
        return Ok(UTF_8);
    };
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        let examples = "utf-8, utf-16le, latin1, shift_jis or gbk";
        let problem = format!(" {label:?}; expected a WHATWG label such as {examples}");
        Error::usage(message!["unknown ", ENCODING, problem])
    })
}

/// The meaning of a carriage return that no line feed follows. CRLF always becomes a line feed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CarriageReturn {
    LineEnd,
    Text,
    /// A line end if it ends the first line, and otherwise text.
    AsInFirstLine,
}

#[derive(Clone, Copy)]
pub struct DecodeOptions {
    pub carriage_return: CarriageReturn,
    /// Whether an invalid byte or a NUL becomes U+FFFD. Otherwise it is an error.
    pub is_lossy: bool,
    /// Whether a block is whatever has arrived. Otherwise a read waits for [`BLOCK_BYTES`].
    pub is_streaming: bool,
    /// Whether byte-order marks after the start, as in concatenated files, are removed.
    pub removes_inner_boms: bool,
}

pub struct BlockDecoder<'a> {
    pub name: &'a str,
    pub options: DecodeOptions,
    /// Whether lossy decoding has replaced anything.
    pub has_replacements: bool,
    /// The bytes read so far.
    read_bytes: &'a Cell<u64>,
    source: Box<dyn Read + 'a>,
    decoder: Decoder,
    bytes: Vec<u8>,
    text: String,
    /// The line feeds decoded so far.
    line_count: usize,
    /// Whether the last block ended in a carriage return, which a line feed may yet follow.
    has_pending_return: bool,
    has_ended: bool,
}

impl<'a> BlockDecoder<'a> {
    /// Creates a decoder. A leading byte-order mark overrides `encoding`, and is removed.
    pub fn new(
        name: &'a str,
        source: Box<dyn Read + 'a>,
        encoding: &'static Encoding,
        options: DecodeOptions,
        read_bytes: &'a Cell<u64>,
    ) -> Self {
        Self {
            name,
            options,
            read_bytes,
            has_replacements: false,
            source,
            decoder: encoding.new_decoder(),
            bytes: Vec::new(),
            text: String::new(),
            line_count: 0,
            has_pending_return: false,
            has_ended: false,
        }
    }

    /// Returns the next block, which may be empty, or `None` after the last.
    pub fn read_block(&mut self) -> Result<Option<&str>> {
        if self.has_ended {
            return Ok(None);
        }
        self.read_bytes().map_err(Error::io(Path::new(self.name)))?;
        self.text.clear();
        self.text.extend(self.has_pending_return.then_some('\r'));
        let max_len = self.decoder.max_utf8_buffer_length(self.bytes.len());
        self.text.reserve(max_len.expect("a block is small"));
        if self.options.is_lossy {
            self.decode_lossy();
        } else {
            self.decode_strict()?;
        }
        self.read_bytes
            .update(|count| count + self.bytes.len() as u64);
        if self.options.removes_inner_boms
            && memchr::memmem::find(self.text.as_bytes(), "\u{feff}".as_bytes()).is_some()
        {
            self.text = self.text.replace('\u{feff}', "");
        }
        self.convert_line_ends();
        self.line_count += count_line_feeds(&self.text);
        Ok(Some(&self.text))
    }

    fn read_bytes(&mut self) -> std::io::Result<()> {
        if !self.options.is_streaming {
            self.bytes.clear();
            let mut block = self.source.by_ref().take(BLOCK_BYTES as u64);
            self.has_ended = block.read_to_end(&mut self.bytes)? < BLOCK_BYTES;
            return Ok(());
        }
        self.bytes.resize(BLOCK_BYTES, 0);
        let len = loop {
            match self.source.read(&mut self.bytes) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        self.bytes.truncate(len);
        self.has_ended = len == 0;
        Ok(())
    }

    fn decode_lossy(&mut self) {
        let (_, _, has_errors) =
            (self.decoder).decode_to_string(&self.bytes, &mut self.text, self.has_ended);
        self.has_replacements |= has_errors;
        if self.text.contains('\0') {
            self.text = self.text.replace('\0', "\u{fffd}");
            self.has_replacements = true;
        }
    }

    fn decode_strict(&mut self) -> Result<()> {
        let (result, read_len) = (self.decoder).decode_to_string_without_replacement(
            &self.bytes,
            &mut self.text,
            self.has_ended,
        );
        let encoding = self.decoder.encoding();
        let is_malformed = result != DecoderResult::InputEmpty;
        let has_nul_byte =
            is_malformed && encoding.is_ascii_compatible() && self.bytes.contains(&0);
        if has_nul_byte || self.text.contains('\0') {
            let name = self.name;
            return Err(Error::text(message![
                format!("{name} has NUL bytes, so it is a binary file, or text whose "),
                ENCODING,
                " must be given, as for UTF-16 without a byte-order mark",
            ]));
        }
        match result {
            DecoderResult::Malformed(malformed_len, extra_len) => {
                let back_len = usize::from(malformed_len + extra_len);
                Err(Error::text(self.describe_malformed(read_len, back_len)))
            }
            _ => Ok(()),
        }
    }

    /// Describes the invalid sequence that starts `back_len` bytes before `read_len` in this block.
    fn describe_malformed(&self, read_len: usize, back_len: usize) -> Message {
        let line = self.line_count + count_line_feeds(&self.text) + 1;
        let offset = (self.read_bytes.get() + read_len as u64).saturating_sub(back_len as u64);
        // The sequence may have begun in the previous block.
        let byte = match read_len.checked_sub(back_len) {
            Some(index) => format!("byte 0x{:02X}", self.bytes[index]),
            None => "the byte".to_owned(),
        };
        let (name, encoding) = (self.name, self.decoder.encoding().name());
        message![
            format!("{name}, line {line}: {byte} at offset {offset} is not valid {encoding}; "),
            "correct or convert the file. ",
            ENCODING,
            " applies to every line of every input, so use it only if all are in that encoding",
        ]
    }

    fn convert_line_ends(&mut self) {
        self.has_pending_return = !self.has_ended && self.text.ends_with('\r');
        if self.has_pending_return {
            self.text.pop();
        }
        let has_returns = self.text.contains('\r');
        if has_returns {
            self.text = self.text.replace("\r\n", "\n");
        }
        let meaning = &mut self.options.carriage_return;
        if *meaning == CarriageReturn::AsInFirstLine {
            match self.text.bytes().find(|byte| matches!(byte, b'\r' | b'\n')) {
                Some(b'\r') => *meaning = CarriageReturn::LineEnd,
                Some(_) => *meaning = CarriageReturn::Text,
                None => {}
            }
        }
        if has_returns && *meaning == CarriageReturn::LineEnd {
            self.text = self.text.replace('\r', "\n");
        }
    }
}
