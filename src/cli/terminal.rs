//! Terminal output. Control characters from texts, models and file names are escaped on a terminal,
//! and messages wrap between words. Output to a pipe is never wrapped.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use console::Term;

/// The indentation of a wrapped line's continuation.
const HANGING_INDENT: &str = "  ";
/// Replaces a tab where the line's width must be known.
const TAB: &str = "    ";

fn is_unsafe_control(char: char) -> bool {
    char.is_control() && char != '\n' && char != '\t'
}

fn escape_with(text: &str, escape: fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(is_unsafe_control) {
        return text.into();
    }
    let mut escaped = String::new();
    for char in text.chars() {
        if is_unsafe_control(char) {
            escaped += &escape(char);
        } else {
            escaped.push(char);
        }
    }
    escaped.into()
}

pub fn escape_control_chars(text: &str) -> Cow<'_, str> {
    escape_with(text, |char| char.escape_unicode().to_string())
}

/// Returns the number of columns, if `term` is a terminal.
fn get_width(term: &Term) -> Option<usize> {
    let (_rows, columns) = term.size_checked()?;
    Some(columns.into())
}

/// Returns options that never wrap at a hyphen, which would split a flag.
fn create_wrap_options(width: usize) -> textwrap::Options<'static> {
    textwrap::Options::new(width).word_splitter(textwrap::WordSplitter::NoHyphenation)
}

/// Escapes `text` and wraps it to `width`. A wider word, such as a path, is not split.
fn wrap_text(text: &str, width: Option<usize>) -> String {
    let text = escape_control_chars(text);
    let Some(width) = width else {
        return text.into_owned();
    };
    let options = create_wrap_options(width)
        .subsequent_indent(HANGING_INDENT)
        .break_words(false);
    let lines = text.split('\n').map(|line| textwrap::fill(line, &options));
    lines.collect::<Vec<_>>().join("\n")
}

/// Wraps `line` for [`print_notice`], with `margin` before each row.
pub fn format_with_margin(margin: &str, line: &str) -> String {
    let line = escape_control_chars(line).replace('\t', TAB);
    let Some(width) = get_width(&Term::stderr()) else {
        return format!("{margin}{line}");
    };
    let options = create_wrap_options(width)
        .initial_indent(margin)
        .subsequent_indent(margin);
    textwrap::fill(&line, options)
}

/// Prints a line on stderr, and ignores a failure to write it.
pub fn print_notice(line: impl AsRef<str>) {
    let line = wrap_text(line.as_ref(), get_width(&Term::stderr()));
    writeln!(io::stderr(), "{line}").ok();
}

/// Serializes `value` with every control character escaped. JSON itself requires only C0 to be.
pub fn to_json(value: &impl serde::Serialize) -> io::Result<String> {
    let json = serde_json::to_string(value)?;
    Ok(escape_with(&json, |char| format!("\\u{:04x}", u32::from(char))).into_owned())
}

/// Buffered standard output, which is escaped only on a terminal.
pub struct Stdout {
    writer: io::BufWriter<io::StdoutLock<'static>>,
    pub is_terminal: bool,
}

impl Stdout {
    pub fn new() -> Self {
        Self {
            writer: io::BufWriter::new(io::stdout().lock()),
            is_terminal: io::stdout().is_terminal(),
        }
    }

    pub fn write_text(&mut self, text: &str) -> io::Result<()> {
        if self.is_terminal {
            self.writer.write_all(escape_control_chars(text).as_bytes())
        } else {
            self.writer.write_all(text.as_bytes())
        }
    }

    pub fn write_styled(&mut self, text: &str, style: &console::Style) -> io::Result<()> {
        write!(
            self.writer,
            "{}",
            style.apply_to(escape_control_chars(text))
        )
    }

    /// Writes a line without wrapping it.
    pub fn write_line(&mut self, line: impl AsRef<str>) -> io::Result<()> {
        self.write_text(line.as_ref())?;
        self.write_text("\n")
    }

    /// Writes a line that is wrapped as by [`print_notice`].
    pub fn write_wrapped(&mut self, line: impl AsRef<str>) -> io::Result<()> {
        self.write_line(wrap_text(line.as_ref(), get_width(&Term::stdout())))
    }

    /// Writes `value` as one line of JSON.
    pub fn write_json(&mut self, value: &impl serde::Serialize) -> io::Result<()> {
        self.write_line(to_json(value)?)
    }

    /// Writes aligned columns under their headings.
    pub fn write_table<const N: usize>(
        &mut self,
        headings: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let mut lines = vec![headings.map(str::to_owned)];
        lines.extend(rows);
        let mut widths = [0; N];
        for row in &lines {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = console::measure_text_width(cell).max(*width);
            }
        }
        for row in &lines {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(widths) {
                line += &console::pad_str(cell, width, console::Alignment::Left, None);
                line += "  ";
            }
            self.write_line(line.trim_end_matches(' '))?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

pub fn format_count(value: usize) -> indicatif::HumanCount {
    indicatif::HumanCount(value as u64)
}

/// Formats a count with its noun, as in "1 copy" and "2,000 copies".
pub fn format_count_with_noun(value: usize, singular: &str, plural: &str) -> String {
    let noun = if value == 1 { singular } else { plural };
    format!("{} {noun}", format_count(value))
}

pub fn format_bytes(bytes: usize) -> bytesize::ByteSize {
    bytesize::ByteSize(bytes as u64)
}
