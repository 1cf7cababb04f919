//! Reads JSON lines and JSON arrays. The keys of the objects are the columns.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::buffer::TextBuffer;
use crate::data::mode::Mode;
use crate::data::normalize::fold_name;
use crate::data::quote::quote;
use crate::data::row::RowSink;
use crate::data::version::DataVersion;
use crate::error::{Error, Result};
use crate::message::{OptionName, message};

pub fn read_json(mut buffer: TextBuffer, sink: &mut RowSink) -> Result<()> {
    while buffer.get_text().trim_start().is_empty() && !buffer.has_ended {
        buffer.extend_record()?;
    }
    let mut parser = RowParser {
        columns: sink.list_columns().into_iter().map(Column::new).collect(),
        first_keys: None,
    };
    if buffer.get_text().trim_start().starts_with('[') {
        read_array(&mut buffer, &mut parser, sink)?;
    } else {
        while buffer.fill_line()? {
            let text = buffer
                .get_lines()
                .split_inclusive('\n')
                .next()
                .unwrap_or_default();
            match text.trim_end() {
                "" => sink.push_item(buffer.line, "")?,
                object => parser.push_object(buffer.line, object, sink)?,
            }
            buffer.consume(text.len());
        }
    }
    match (
        parser.columns.iter().find(|column| !column.was_found),
        parser.first_keys,
    ) {
        (Some(column), Some(keys)) => Err(sink.create_column_error(Some(column.name), &keys)),
        _ => Ok(()),
    }
}

/// Reads an array one element at a time, so that its size is not limited.
fn read_array(buffer: &mut TextBuffer, parser: &mut RowParser, sink: &mut RowSink) -> Result<()> {
    skip_white_space(buffer)?;
    buffer.consume("[".len());
    while skip_white_space(buffer)? != Some(']') {
        let len = read_element(buffer, sink)?;
        let element = &buffer.get_text()[..len];
        if parser.columns.is_empty() && element.starts_with('"') {
            push_string(buffer.line, element, sink)?;
        } else {
            parser.push_object(buffer.line, element, sink)?;
        }
        buffer.consume(len);
        match skip_white_space(buffer)? {
            Some(',') => buffer.consume(",".len()),
            Some(']') => {}
            _ => {
                return Err(
                    sink.create_line_error(buffer.line, "expected `,` or `]` in the JSON array")
                );
            }
        }
    }
    buffer.consume("]".len());
    match skip_white_space(buffer)? {
        Some(_) => Err(sink.create_line_error(buffer.line, "text follows the JSON array")),
        None => Ok(()),
    }
}

/// Returns the next character after any white space, without consuming it.
fn skip_white_space(buffer: &mut TextBuffer) -> Result<Option<char>> {
    loop {
        buffer.consume(buffer.get_text().len() - buffer.get_text().trim_start().len());
        match buffer.get_text().chars().next() {
            None if !buffer.has_ended => buffer.extend_record()?,
            next => return Ok(next),
        }
    }
}

/// Buffers the next JSON value, and returns its length.
fn read_element(buffer: &mut TextBuffer, sink: &RowSink) -> Result<usize> {
    loop {
        let text = buffer.get_text();
        match <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text)) {
            Ok(value) => return Ok(value.get().len()),
            // A number that the buffer truncates is reported as invalid, not as the end of input.
            Err(error)
                if !buffer.has_ended && find_error_offset(text, &error) + 1 >= text.len() =>
            {
                buffer.extend_record()?;
            }
            Err(error) => return Err(create_syntax_error(buffer.line, text, &error, sink)),
        }
    }
}

fn push_string(line: u64, literal: &str, sink: &mut RowSink) -> Result<()> {
    if sink.options.mode == Mode::Text {
        return Err(Error::text(message![
            format!(
                "{} is a JSON array of strings; read each as an item with ",
                sink.name
            ),
            OptionName("lines"),
            " (in evaluation, ",
            OptionName("per_line"),
            "), or read the file as it is with ",
            OptionName("format"),
            " text",
        ]));
    }
    let cell = parse_cell(literal, sink);
    let cell =
        cell.map_err(|problem| sink.create_line_error(line, format!("the item {problem}")))?;
    sink.push_cells(line, &[cell])
}

/// Returns the byte offset in `text` of the character at which `error` occurred.
fn find_error_offset(text: &str, error: &serde_json::Error) -> usize {
    let earlier_lines = text
        .split_inclusive('\n')
        .take(error.line().saturating_sub(1));
    (earlier_lines.map(str::len).sum::<usize>() + error.column()).saturating_sub(1)
}

/// Creates the error for `text`, which starts on `line`.
fn create_syntax_error(line: u64, text: &str, error: &serde_json::Error, sink: &RowSink) -> Error {
    let rest = text
        .get(find_error_offset(text, error)..)
        .unwrap_or_default();
    let message = error.to_string();
    let cause = match ["NaN", "Infinity"]
        .iter()
        .find(|word| rest.starts_with(**word))
    {
        Some(word) => format!("{word} is not valid JSON; replace it with null"),
        None => message
            .split(" at line ")
            .next()
            .unwrap_or_default()
            .to_owned(),
    };
    let problem = format!(
        "not a JSON object at byte {}: {cause}",
        error.column().max(1)
    );
    sink.create_line_error(line + error.line().saturating_sub(1) as u64, problem)
}

/// Converts a JSON value to a cell's text. The error completes a sentence about the value.
fn parse_cell<'a>(value: &'a str, sink: &RowSink) -> Result<Cow<'a, str>, &'static str> {
    let text = match value.as_bytes().first() {
        Some(b'[' | b'{') => return Err("is a list or an object, not text"),
        Some(b'n') => return Ok("".into()),
        Some(b'"') => serde_json::from_str(value)
            .map(|JsonString(text)| text)
            .ok(),
        _ if sink.options.version >= DataVersion::V3 => Some(value.into()),
        _ => (value.parse::<serde_json::Value>().ok()).map(|value| value.to_string().into()),
    };
    let text = text.ok_or("is invalid")?;
    if !text.contains(['\0', '\u{fffd}']) {
        Ok(text)
    } else if sink.is_per_line() {
        Ok(text.replace('\0', "\u{fffd}").into())
    } else if text.contains('\0') {
        Err("has a NUL character")
    } else {
        let strict = serde_json::from_str::<String>(value);
        strict
            .map(Cow::from)
            .map_err(|_| "has a lone surrogate, which is not a character")
    }
}

struct Column<'a> {
    name: &'a str,
    /// Whether any row so far had this key.
    was_found: bool,
}

impl<'a> Column<'a> {
    fn new(name: &'a str) -> Self {
        Self {
            name,
            was_found: false,
        }
    }

    fn find_value<'r>(&mut self, object: &RawObject<'r>) -> Option<&'r str> {
        let mut members = object.0.iter();
        let (_, value) = members
            .clone()
            .rfind(|(key, _)| key.0 == self.name)
            .or_else(|| {
                let folded_name = fold_name(self.name);
                members.find(|(key, _)| fold_name(&key.0) == folded_name)
            })?;
        self.was_found = true;
        Some(value.get())
    }
}

struct RowParser<'a> {
    columns: Vec<Column<'a>>,
    /// The keys of the first object, for error messages.
    first_keys: Option<Vec<String>>,
}

impl RowParser<'_> {
    fn push_object(&mut self, line: u64, text: &str, sink: &mut RowSink) -> Result<()> {
        let object: RawObject = serde_json::from_str(text)
            .map_err(|error| create_syntax_error(line, text, &error, sink))?;
        let list_keys = || object.0.iter().map(|(key, _)| key.0.to_string()).collect();
        let keys = self.first_keys.get_or_insert_with(list_keys);
        if self.columns.is_empty() {
            return Err(sink.create_column_error(None, keys));
        }
        let mut cells = Vec::with_capacity(self.columns.len());
        for column in &mut self.columns {
            let cell = parse_cell(column.find_value(&object).unwrap_or("null"), sink);
            cells.push(cell.map_err(|problem| {
                sink.create_line_error(line, format!("{} {problem}", quote(column.name)))
            })?);
        }
        sink.push_cells(line, &cells)
    }
}

/// A JSON string in which a lone surrogate, which `String` would reject, becomes U+FFFD.
struct JsonString<'a>(Cow<'a, str>);

/// An object's members, with their values validated but not built.
struct RawObject<'a>(Vec<(JsonString<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for JsonString<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct BytesVisitor;
        impl<'de> Visitor<'de> for BytesVisitor {
            type Value = JsonString<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a string")
            }

            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
                Ok(JsonString(String::from_utf8_lossy(bytes)))
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
                Ok(JsonString(
                    String::from_utf8_lossy(bytes).into_owned().into(),
                ))
            }
        }
        deserializer.deserialize_bytes(BytesVisitor)
    }
}

impl<'de> Deserialize<'de> for RawObject<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ObjectVisitor;
        impl<'de> Visitor<'de> for ObjectVisitor {
            type Value = RawObject<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let members = std::iter::from_fn(|| map.next_entry().transpose());
                members.collect::<Result<_, _>>().map(RawObject)
            }
        }
        deserializer.deserialize_map(ObjectVisitor)
    }
}
