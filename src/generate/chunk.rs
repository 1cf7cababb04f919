//! The output of a generator.

/// Part of a sample. All chunks of one sample precede those of the next.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TextChunk {
    /// The next text. A sample's first chunk begins with the prompt. An item of a list is one
    /// chunk, without its line end.
    pub text: String,
    /// The summary of the whole sample, in its last chunk only.
    pub summary: Option<SampleSummary>,
    /// The item's class, if the model has labels.
    pub label: Option<String>,
}

/// Statistics of a whole sample.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct SampleSummary {
    /// The sample's index in the output, from zero.
    pub index: usize,
    /// The number of generated characters, which excludes the prompt.
    #[serde(rename = "chars")]
    pub char_count: usize,
    /// If requested, the natural logarithm of the probability of those characters and of the token
    /// that ended an item or a sentence, given the label and the prompt. It is computed before
    /// temperature and filters.
    pub log_prob: Option<f64>,
    /// Why the sample ended.
    #[serde(rename = "finish")]
    pub finish_reason: FinishReason,
}

/// Why a sample ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The sample reached the requested length.
    Length,
    /// The model generated a stop text.
    Stop,
    /// The model ended an item of a list.
    EndOfItem,
    /// No length was requested, and a sentence or a line ended.
    EndOfSentence,
    /// No length was requested, and the pattern allows no further character.
    EndOfPattern,
}
