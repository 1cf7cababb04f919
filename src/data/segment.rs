//! Ranges of a corpus that are read from a zero state.

use std::ops::Range;

/// The inputs are the positions `next..end`. Each input's target is the following character.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Segment {
    /// The next input position.
    pub next: u32,
    /// The first input whose loss counts. Earlier ones only warm up the state.
    pub scored: u32,
    pub end: u32,
}

impl From<Range<u32>> for Segment {
    fn from(inputs: Range<u32>) -> Self {
        Self {
            next: inputs.start,
            scored: inputs.start,
            end: inputs.end,
        }
    }
}

impl Segment {
    /// Returns the number of remaining inputs.
    pub fn len(self) -> usize {
        self.end.saturating_sub(self.next) as usize
    }
}

/// Splits `inputs` into segments that each score `scored_len` positions. All but the first start
/// `warm_up_len` positions early.
pub fn split_into_segments(
    inputs: Range<u32>,
    scored_len: usize,
    warm_up_len: usize,
) -> impl Iterator<Item = Segment> + Clone {
    inputs
        .clone()
        .step_by(scored_len)
        .map(move |scored| Segment {
            next: scored.saturating_sub(warm_up_len as u32).max(inputs.start),
            scored,
            end: (scored as usize + scored_len).min(inputs.end as usize) as u32,
        })
}
