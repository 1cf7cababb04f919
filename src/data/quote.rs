//! Quotes text for messages, and unescapes command-line arguments.

use unicode_normalization::char::is_combining_mark;

/// The base on which a combining mark is shown by itself.
const DOTTED_CIRCLE: char = '\u{25cc}';
/// This many names fill a few lines of a message.
const MAX_LISTED_NAMES: usize = 40;

/// Returns whether `char` is a combining mark other than a variation selector, which has no glyph.
fn is_visible_mark(char: char) -> bool {
    let is_selector = matches!(char, '\u{fe00}'..='\u{fe0f}' | '\u{e0100}'..='\u{e01ef}');
    is_combining_mark(char) && !is_selector
}

/// Returns `char` in single quotes, escaped if it is not printable.
pub fn quote_char(char: char) -> String {
    if is_visible_mark(char) {
        format!("'{DOTTED_CIRCLE}{char}'")
    } else {
        format!("{char:?}")
    }
}

/// Returns `text` in double quotes and on one line, with unprintable characters escaped.
pub fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    if text.starts_with(is_visible_mark) {
        quoted.push(DOTTED_CIRCLE);
    }
    for char in text.chars() {
        if is_visible_mark(char) || char == '\'' {
            quoted.push(char);
        } else {
            quoted.extend(char.escape_debug());
        }
    }
    quoted.push('"');
    quoted
}

/// Replaces the escape sequences `\n`, `\t` and `\\` in a command-line argument. Any other backslash
/// is literal.
pub fn unescape(argument: &str) -> String {
    let parts = argument.split("\\\\");
    let parts = parts.map(|part| part.replace("\\n", "\n").replace("\\t", "\t"));
    parts.collect::<Vec<_>>().join("\\")
}

/// Quotes and joins `names`, of which it lists only the first few.
pub fn quote_list(names: impl ExactSizeIterator<Item = impl AsRef<str>>) -> String {
    let omitted_count = names.len().saturating_sub(MAX_LISTED_NAMES);
    let listed = names
        .take(MAX_LISTED_NAMES)
        .map(|name| quote(name.as_ref()));
    let list = Vec::from_iter(listed).join(", ");
    match omitted_count {
        0 => list,
        _ => format!("{list} and {omitted_count} more"),
    }
}
