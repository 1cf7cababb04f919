//! Selects validation blocks by their position in the text.

use std::ops::Range;

use crate::data::corpus::Corpus;

/// A block's length is this multiple of the square root of the held-out length, so that more text
/// gives both more and longer blocks. Many blocks sample the text evenly, and in a long block few
/// characters are scored from a cold state.
pub const BLOCK_LEN_FACTOR: f64 = 8.0;

/// Returns blocks that cover `fraction` of `0..len`, each centered in an equal interval.
pub fn select_spread(len: usize, fraction: f64) -> Vec<Range<u32>> {
    let held_out_len = len as f64 * fraction;
    let block_count = (held_out_len.sqrt() / BLOCK_LEN_FACTOR).round().max(1.0);
    let spacing = len as f64 / block_count;
    let block_len = (held_out_len / block_count).round() as u32;
    let blocks = (0..block_count as u32).map(|index| {
        let start = ((f64::from(index) + (1.0 - fraction) / 2.0) * spacing) as u32;
        start..start + block_len
    });
    blocks.filter(|block| !block.is_empty()).collect()
}

/// Returns the last `fraction` of each document.
pub fn select_ends(corpus: &Corpus, fraction: f64) -> Vec<Range<u32>> {
    let ranges = corpus.documents().iter().map(|document| &document.range);
    ranges
        .map(|range| range.start + (range.len() as f64 * (1.0 - fraction)) as u32..range.end)
        .collect()
}
