//! Splits a corpus into training and validation text.

mod content_blocks;
mod items;
mod position_blocks;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::ops::Range;

use super::corpus::{Corpus, Document};
use super::mode::Mode;
use super::quote::quote_list;
use super::segment::{Segment, split_into_segments};
use super::version::DataVersion;
use crate::error::{Error, Result};
use crate::message::{OptionName, message};

/// A validation scores about this many characters at most, which gives a stable mean.
const MAX_VALIDATION_CHARS: usize = 200_000;
const DEFAULT_VAL_FRACTION: f64 = 0.1;
/// A validation has about this many segments, which fill a batch of any size.
const VALIDATION_SEGMENT_COUNT: usize = 128;
/// The unscored characters that precede a segment's scored ones, to initialize the state.
const WARM_UP_CHARS: usize = 64;
/// In a shorter segment the warm-up would be most of the computation.
const MIN_SEGMENT_LEN: usize = 2 * WARM_UP_CHARS;
/// Token frequencies are counted over about this many characters, which gives three digits.
const FREQUENCY_SAMPLE_CHARS: usize = 1 << 22;
/// The additive smoothing of token counts.
const PSEUDO_COUNT: f64 = 0.5;
/// Less held-out text than this is too short to be recognized by its content.
const MIN_CONTENT_SPLIT_CHARS: usize = 32;
const REPEATED_TEXT_NOTICE: &str = "the text is so repetitive that most of the validation text \
    also occurs in the training text, so the validation loss does not estimate the loss on new text";

/// Which part of running text is held out for validation. A list always holds out whole items.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ValSplit {
    /// Blocks throughout the text.
    #[default]
    Spread,
    /// The end of each file, as in published benchmarks.
    End,
}

impl ValSplit {
    /// Returns the value for a model or resume file that records none.
    pub(crate) fn unrecorded() -> Self {
        Self::End
    }

    /// Returns the default validation fraction for a text of `char_count` characters.
    pub(crate) fn default_fraction(self, char_count: usize) -> f64 {
        match self {
            Self::Spread => {
                DEFAULT_VAL_FRACTION.min(MAX_VALIDATION_CHARS as f64 / char_count as f64)
            }
            Self::End => DEFAULT_VAL_FRACTION,
        }
    }
}

/// Ranges of input positions. Each input's target is the next character. No input or target of
/// `validation` or `section` is an input or target of `train`.
#[derive(Default)]
pub struct Split {
    pub mode: Mode,
    pub train: Vec<Range<u32>>,
    pub validation: Vec<Range<u32>>,
    /// One contiguous held-out section, cut at document boundaries. It is only reported.
    section: Vec<Range<u32>>,
    /// Messages about training text that was skipped, or that the validation text repeats.
    pub notices: Vec<String>,
}

fn sum_lengths(ranges: &[Range<u32>]) -> usize {
    ranges.iter().map(Range::len).sum()
}

/// Returns the positions in `chars` whose target is also in `chars`, if there are any.
fn to_input_range(chars: Range<u32>) -> Option<Range<u32>> {
    (chars.len() > 1).then(|| chars.start..chars.end - 1)
}

/// Cuts sorted, disjoint character `ranges` at document boundaries, and returns their inputs.
fn to_input_ranges(corpus: &Corpus, ranges: &[Range<u32>]) -> Vec<Range<u32>> {
    let mut inputs = Vec::new();
    for document in corpus.documents() {
        let Range { start, end } = document.range;
        let overlapping = ranges[ranges.partition_point(|range| range.end <= start)..]
            .iter()
            .take_while(|range| range.start < end);
        let clipped = overlapping.map(|range| range.start.max(start)..range.end.min(end));
        inputs.extend(clipped.filter_map(to_input_range));
    }
    inputs
}

/// Returns the gaps between sorted, disjoint `ranges` in `0..len`.
fn complement_ranges(ranges: &[Range<u32>], len: usize) -> Vec<Range<u32>> {
    let starts = std::iter::once(0).chain(ranges.iter().map(|range| range.end));
    let ends = ranges.iter().map(|range| range.start).chain([len as u32]);
    starts.zip(ends).map(|(start, end)| start..end).collect()
}

impl Split {
    /// Holds out the corpus's validation documents or, if it has none, `fraction` of its text.
    /// Nothing is held out if no training text would remain.
    pub fn build(corpus: &Corpus, fraction: f64, val_split: ValSplit) -> Result<Self> {
        let mut split = Self {
            mode: corpus.mode,
            ..Self::default()
        };
        if corpus.val_document_count > 0 {
            split.hold_out_documents(corpus)?;
            return Ok(split);
        }
        match (corpus.mode, val_split) {
            (Mode::Lines, _) => items::hold_out_items(&mut split, corpus, fraction)?,
            (Mode::Text, ValSplit::Spread) => split.hold_out_blocks(corpus, fraction)?,
            (Mode::Text, ValSplit::End) => {
                split.hold_out_ranges(corpus, &position_blocks::select_ends(corpus, fraction));
            }
        }
        if split.train.is_empty() && fraction > 0.0 {
            return Self::build(corpus, 0.0, val_split);
        }
        Ok(split)
    }

    fn hold_out_ranges(&mut self, corpus: &Corpus, ranges: &[Range<u32>]) {
        self.train = to_input_ranges(corpus, &complement_ranges(ranges, corpus.len()));
        self.validation = to_input_ranges(corpus, ranges);
    }

    fn hold_out_blocks(&mut self, corpus: &Corpus, fraction: f64) -> Result<()> {
        let spread_blocks = position_blocks::select_spread(corpus.len(), fraction);
        if corpus.version < DataVersion::V3 || sum_lengths(&spread_blocks) < MIN_CONTENT_SPLIT_CHARS
        {
            self.hold_out_ranges(corpus, &spread_blocks);
        } else if let Some(blocks) = content_blocks::select_blocks(corpus, fraction)? {
            let train_ranges = complement_ranges(&blocks.held_out, corpus.len());
            self.train = to_input_ranges(corpus, &train_ranges);
            self.validation = to_input_ranges(corpus, &blocks.validation);
            self.section = to_input_ranges(corpus, blocks.section.as_slice());
        } else {
            self.hold_out_ranges(corpus, &spread_blocks);
            self.notices.push(REPEATED_TEXT_NOTICE.into());
        }
        Ok(())
    }

    fn hold_out_documents(&mut self, corpus: &Corpus) -> Result<()> {
        if self.mode == Mode::Lines {
            items::count_items_checked(corpus)?;
        }
        let collect_inputs = |documents: &[&Document]| -> Vec<Range<u32>> {
            let ranges = documents.iter().map(|document| document.range.clone());
            match corpus.mode {
                Mode::Lines => ranges.flat_map(|range| corpus.items(range)).collect(),
                Mode::Text => ranges.filter_map(to_input_range).collect(),
            }
        };
        let (documents, val_documents) = corpus.partition_documents();
        // Comparing contents finds a validation file in a directory, an archive or a copy alike.
        let val_hashes: HashSet<u64> = val_documents.iter().map(|document| document.hash).collect();
        let (duplicates, train_documents): (Vec<&Document>, Vec<&Document>) =
            documents.iter().partition(|document| {
                corpus.version >= DataVersion::V3 && val_hashes.contains(&document.hash)
            });
        self.train = collect_inputs(&train_documents);
        self.validation = collect_inputs(&Vec::from_iter(val_documents));
        if duplicates.is_empty() || self.validation.is_empty() {
            return Ok(());
        }
        let names = quote_list(duplicates.iter().map(|document| document.name.as_str()));
        if self.train.is_empty() {
            return Err(Error::text(message![
                format!("nothing to train on: the text of {names} is also given as "),
                OptionName("val_texts"),
            ]));
        }
        (self.notices).push(format!("not training on the validation text in {names}"));
        Ok(())
    }

    pub fn train_chars(&self) -> usize {
        sum_lengths(&self.train)
    }

    pub fn validation_chars(&self) -> usize {
        sum_lengths(&self.validation)
    }

    pub fn section_chars(&self) -> usize {
        sum_lengths(&self.section)
    }

    /// Returns the segments that each validation scores: all of a small validation set, or an
    /// evenly spaced sample of a large one. They do not depend on the batch size or the device.
    pub fn sample_validation(&self) -> Vec<Segment> {
        self.sample_for_full_batches(&self.validation)
    }

    /// Returns an evenly spaced sample of about `char_count` validation characters, in segments so
    /// short that they fill a batch.
    pub fn sample_validation_subset(&self, char_count: usize) -> Vec<Segment> {
        self.sample_segments(&self.validation, char_count, MIN_SEGMENT_LEN)
    }

    /// Returns the segments of the contiguous held-out section. Only long running text has one.
    pub fn sample_section(&self) -> Vec<Segment> {
        self.sample_for_full_batches(&self.section)
    }

    fn sample_for_full_batches(&self, ranges: &[Range<u32>]) -> Vec<Segment> {
        let char_count = sum_lengths(ranges).min(MAX_VALIDATION_CHARS);
        let segment_len = char_count.div_ceil(VALIDATION_SEGMENT_COUNT);
        self.sample_segments(
            ranges,
            MAX_VALIDATION_CHARS,
            segment_len.max(MIN_SEGMENT_LEN),
        )
    }

    fn sample_segments(
        &self,
        ranges: &[Range<u32>],
        char_count: usize,
        segment_len: usize,
    ) -> Vec<Segment> {
        let segments: Vec<Segment> = match self.mode {
            Mode::Lines => ranges.iter().cloned().map(Segment::from).collect(),
            Mode::Text => (ranges.iter().cloned())
                .flat_map(|range| split_into_segments(range, segment_len, WARM_UP_CHARS))
                .collect(),
        };
        let sample_count = (segments.len() * char_count)
            .div_ceil(sum_lengths(ranges).max(1))
            .min(segments.len());
        (0..sample_count)
            .map(|index| segments[index * segments.len() / sample_count])
            .collect()
    }

    /// Returns each token's smoothed frequency among the training targets, from a sample.
    pub fn compute_token_frequencies(&self, corpus: &Corpus) -> Vec<f64> {
        let mut counts = vec![PSEUDO_COUNT; corpus.vocabulary().chars().len()];
        // An odd stride does not alias with a text of period two.
        let stride = (self.train_chars() / FREQUENCY_SAMPLE_CHARS) | 1;
        for position in self.train.iter().cloned().flatten().step_by(stride) {
            counts[corpus.token(position + 1) as usize] += 1.0;
        }
        let total: f64 = counts.iter().sum();
        counts.into_iter().map(|count| count / total).collect()
    }
}
