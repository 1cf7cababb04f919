//! The order in which training reads its text.
//!
//! Each epoch cuts the text at random offsets and shuffles the segments. A sequence of the batch
//! carries its state along a segment and starts the next from zero, so the model learns both long
//! context and cold starts, and any part of an epoch is an unbiased sample of the text.

use std::ops::Range;

use crate::data::{Corpus, Mode, Segment, Split};
use crate::random;
use crate::runtime::batch::Batch;

/// This separates the shuffle's random numbers from others of the same seed.
const SHUFFLE_KEY: u32 = 1;
/// The mean length of a segment in sequences, so that most sequences start with context.
const SEQUENCES_PER_SEGMENT: usize = 5;
/// Shorter sequences get the segments of this length.
const MIN_SEQ_LEN: usize = 64;

/// The loader's position, which a checkpoint stores.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct DataLoaderState {
    epoch: u32,
    #[serde(rename = "dealt")]
    next_segment_index: usize,
    /// The unread rest of each sequence's segment.
    #[serde(rename = "rows")]
    pub sequences: Vec<Segment>,
}

impl DataLoaderState {
    pub fn new(batch_size: usize) -> Self {
        Self {
            epoch: 0,
            next_segment_index: 0,
            sequences: vec![Segment::default(); batch_size],
        }
    }

    /// Skips the rest of this epoch, including the sequences' current segments.
    pub fn start_next_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.next_segment_index = 0;
        self.sequences.fill(Segment::default());
    }
}

pub struct DataLoader {
    key: u32,
    mean_segment_len: usize,
    /// The epoch that `segments` were shuffled for.
    shuffled_epoch: Option<u32>,
    segments: Vec<Range<u32>>,
}

impl DataLoader {
    pub fn new(seed: u64, seq_len: usize) -> Self {
        Self {
            key: random::hash_index(random::derive_key(seed), SHUFFLE_KEY),
            mean_segment_len: SEQUENCES_PER_SEGMENT * seq_len.max(MIN_SEQ_LEN),
            shuffled_epoch: None,
            segments: Vec::new(),
        }
    }

    /// Writes the next tokens of the batch's sequences `indices` to `micro_batch`. Indices past the
    /// batch size are padding. `split.train` must not be empty.
    pub fn fill_micro_batch(
        &mut self,
        corpus: &Corpus,
        split: &Split,
        state: &mut DataLoaderState,
        micro_batch: &mut Batch,
        indices: Range<usize>,
    ) {
        for (row, index) in indices.enumerate() {
            let Some(mut segment) = state.sequences.get(index).copied() else {
                micro_batch.fill_row(row, corpus, &mut Segment::default(), || None, drop);
                continue;
            };
            let take_next = || Some(self.take_segment(split, state));
            micro_batch.fill_row(row, corpus, &mut segment, take_next, drop);
            state.sequences[index] = segment;
        }
    }

    fn take_segment(&mut self, split: &Split, state: &mut DataLoaderState) -> Segment {
        loop {
            if self.shuffled_epoch != Some(state.epoch) {
                self.shuffle_segments(split, state.epoch);
            }
            if let Some(segment) = self.segments.get(state.next_segment_index) {
                state.next_segment_index += 1;
                return segment.clone().into();
            }
            state.epoch = state.epoch.wrapping_add(1);
            state.next_segment_index = 0;
        }
    }

    fn shuffle_segments(&mut self, split: &Split, epoch: u32) {
        let key = random::hash_index(self.key, epoch);
        let mut counter = 0..;
        let mut next_random = || random::hash_index(key, counter.next().unwrap_or(0));
        self.shuffled_epoch = Some(epoch);
        self.segments.clear();
        match split.mode {
            Mode::Lines => self.segments.extend_from_slice(&split.train),
            Mode::Text => {
                for range in &split.train {
                    let mut start = range.start;
                    while start < range.end {
                        // Lengths are exponential, so every offset is equally likely to be a cut.
                        let uniform = random::to_unit_interval(next_random());
                        let len = -(1.0 - uniform).ln() * self.mean_segment_len as f32;
                        let end = range.end.min(start.saturating_add(1 + len as u32));
                        self.segments.push(start..end);
                        start = end;
                    }
                }
            }
        }
        for last in (1..self.segments.len()).rev() {
            let other = (u64::from(next_random()) * (last as u64 + 1)) >> u32::BITS;
            self.segments.swap(last, other as usize);
        }
    }
}
