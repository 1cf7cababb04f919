//! Detects the end of a sentence or a line.

/// These end a sentence only before whitespace, unlike the point in 3.14.
const SPACED_TERMINATORS: &str = ".!?…।؟۔";
/// Chinese and Japanese put no space after these.
const UNSPACED_TERMINATORS: &str = "。！？";
/// These may follow a terminator and still belong to its sentence.
const CLOSING_PUNCTUATION: &str = "\"'”’»«)]_*」』）";

/// Returns whether a sentence or a line ends between a text, given as `reversed_chars`, and `next`.
pub fn is_boundary(mut reversed_chars: impl Iterator<Item = char>, next: char) -> bool {
    if next == '\n' {
        // Leading blank lines do not count as a line.
        return reversed_chars.any(|char| !char.is_whitespace());
    }
    let Some(last) = reversed_chars.find(|char| !CLOSING_PUNCTUATION.contains(*char)) else {
        return false;
    };
    if UNSPACED_TERMINATORS.contains(last) {
        return !CLOSING_PUNCTUATION.contains(next) && !UNSPACED_TERMINATORS.contains(next);
    }
    next.is_whitespace() && SPACED_TERMINATORS.contains(last)
}
