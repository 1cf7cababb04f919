//! The two kinds of training text.

/// How a model reads its text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Running text: one long sequence.
    #[default]
    Text,
    /// A list, whose items each start from a zero state: lines, the cells of a column, or the text
    /// between separators.
    Lines,
}
