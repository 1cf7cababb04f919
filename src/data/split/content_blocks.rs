//! Selects validation blocks by their content, so that the same passages are held out when a text
//! grows, is reordered, or occurs in several copies.
//!
//! 1. Every *shingle*, a run of [`SHINGLE_LEN`] characters, has a hash. The shingles with the
//!    smallest hashes are the anchors (a bottom-k sample), and a candidate block starts at each.
//! 2. A second pass finds each candidate's copies, exact or edited, by the shingles they share.
//! 3. Candidates are held out with their copies, smallest hash first, until the fraction is met.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use super::position_blocks::BLOCK_LEN_FACTOR;
use super::sum_lengths;
use crate::data::corpus::Corpus;
use crate::error::Result;
use crate::host_memory;

/// The rolling hash shifts by this many bits for each character.
const HASH_SHIFT: u32 = 3;
/// The characters on which the rolling hash depends.
const SHINGLE_LEN: u32 = u64::BITS.div_ceil(HASH_SHIFT);
/// The block length stops growing here, because a longer block of a grown text would include
/// characters on which an earlier run trained.
const MAX_BLOCK_LEN: f64 = 1024.0;
/// The contiguous section's share of the held-out text.
const SECTION_SHARE: f64 = 1.0 / 3.0;
/// The loss on a shorter section would be mostly noise.
const MIN_SECTION_LEN: usize = 5000;
/// One shingle in this many is compared in the search for copies.
const SHINGLE_SAMPLE_RATE: u64 = 4;
/// A shingle with more occurrences is boilerplate, which the model must learn, and is no evidence
/// of a copy.
const MAX_COPIES: usize = 8;
/// Matching shingles at most this far apart belong to one copy.
const MAX_MATCH_GAP: u32 = 256;
/// A copy shares at least this many sampled shingles with its block, which is about 70 consecutive
/// characters. Fewer are a common phrase.
const MIN_COPY_MATCHES: usize = 12;
/// With the section's copies, the held-out text may exceed the fraction by this factor.
const MAX_HELD_OUT_EXCESS: f64 = 3.0;
/// The memory for each sampled shingle: its table entry and a few matches.
const BYTES_PER_SHINGLE: usize = 96;

/// Sorted, disjoint character ranges.
pub struct Blocks {
    /// Everything that is not trained on: `validation`, `section` and the section's copies.
    pub held_out: Vec<Range<u32>>,
    pub validation: Vec<Range<u32>>,
    pub section: Option<Range<u32>>,
}

/// Selects `fraction` of the corpus. Returns `None` if the text is so repetitive that no part of
/// that size would be unseen.
pub fn select_blocks(corpus: &Corpus, fraction: f64) -> Result<Option<Blocks>> {
    let len = corpus.len();
    let held_out_len = len as f64 * fraction;
    let block_len = (BLOCK_LEN_FACTOR * held_out_len.sqrt()).min(MAX_BLOCK_LEN);
    // Random blocks overlap, so k of them cover 1 - exp(-k * block_len / len) of the text.
    let expected_count = -(1.0 - fraction).max(0.01).ln() * len as f64 / block_len;
    let hasher = ShingleHasher::new(corpus);
    let anchor_count = (1.5 * expected_count) as usize + 16;
    let anchors = find_anchors(&hasher, anchor_count);
    if anchors.len() < anchor_count {
        // The whole text has fewer distinct shingles than that.
        return Ok(None);
    }
    let to_range = |start: u32, range_len: usize| start..len.min(start as usize + range_len) as u32;

    let section_len = (held_out_len * SECTION_SHARE) as usize;
    let section = (anchors.iter().map(|start| to_range(*start, section_len)))
        .find(|range| section_len >= MIN_SECTION_LEN && range.len() == section_len);
    let blocks = anchors
        .iter()
        .map(|start| to_range(*start, block_len as usize));
    let candidates: Vec<Range<u32>> = section.iter().cloned().chain(blocks).collect();
    let Some(copies) = find_copies(&hasher, &candidates)? else {
        return Ok(None);
    };

    let mut groups = candidates.into_iter().zip(copies);
    let mut held_out = RangeSet::default();
    if section.is_some() {
        for (range, copies) in groups.by_ref().take(1) {
            for range in copies.into_iter().chain([range]) {
                held_out.insert(range);
            }
        }
    }
    let target_len = held_out_len.round() as usize - section.as_ref().map_or(0, Range::len);
    let mut validation = RangeSet::default();
    let mut remaining_len = target_len;
    for (block, copies) in groups {
        if remaining_len == 0 {
            break;
        }
        // A block with copies is taken whole, because a prefix of an edited copy is not aligned.
        let max_len = if copies.is_empty() {
            remaining_len
        } else {
            len
        };
        let block = to_range(block.start, block.len().min(max_len));
        for range in copies.into_iter().chain([block]) {
            for added in held_out.insert(range) {
                remaining_len = remaining_len.saturating_sub(added.len());
                validation.insert(added);
            }
        }
    }
    let blocks = Blocks {
        held_out: held_out.into_ranges(),
        validation: validation.into_ranges(),
        section,
    };
    // In templated text, such as a log, every passage resembles a copy of every block.
    let is_near_target = (target_len / 2..=2 * target_len)
        .contains(&sum_lengths(&blocks.validation))
        && sum_lengths(&blocks.held_out) as f64 <= MAX_HELD_OUT_EXCESS * held_out_len;
    Ok(is_near_target.then_some(blocks))
}

/// The finalizer of SplitMix64.
fn mix_bits(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// A gear hash that disregards case, and the kind of white space or punctuation.
struct ShingleHasher<'a> {
    corpus: &'a Corpus,
    /// `[symbol]`
    gears: Vec<u64>,
}

impl<'a> ShingleHasher<'a> {
    fn new(corpus: &'a Corpus) -> Self {
        let fold_char = |char: char| match char {
            '‘' | '’' | '“' | '”' | '"' => '\'',
            _ if char.is_whitespace() => ' ',
            _ => char.to_lowercase().next().unwrap_or(char),
        };
        let gears = corpus
            .chars
            .iter()
            .map(|char| mix_bits(fold_char(*char).into()));
        Self {
            corpus,
            gears: gears.collect(),
        }
    }

    /// Calls `visit` with the start and the hash of each shingle in `range`.
    fn for_each(&self, range: Range<u32>, mut visit: impl FnMut(u32, u64)) {
        let symbols = &*self.corpus.symbols;
        let mut state = 0_u64;
        for position in range.clone() {
            state = (state << HASH_SHIFT).wrapping_add(self.gears[symbols.get(position)]);
            if position - range.start + 1 >= SHINGLE_LEN {
                visit(position + 1 - SHINGLE_LEN, mix_bits(state));
            }
        }
    }

    /// Visits every shingle that lies within one document.
    fn for_each_in_corpus(&self, mut visit: impl FnMut(u32, u64)) {
        for document in self.corpus.documents() {
            self.for_each(document.range.clone(), &mut visit);
        }
    }
}

/// Returns the first occurrences of the `count` shingles with the smallest hashes, smallest first.
fn find_anchors(hasher: &ShingleHasher, count: usize) -> Vec<u32> {
    let mut start_by_hash = BTreeMap::new();
    let mut threshold = u64::MAX;
    hasher.for_each_in_corpus(|start, hash| {
        if hash < threshold {
            start_by_hash.entry(hash).or_insert(start);
            if start_by_hash.len() > count
                && let Some((largest, _)) = start_by_hash.pop_last()
            {
                threshold = largest;
            }
        }
    });
    start_by_hash.into_values().collect()
}

/// Uses a key that is already a hash as its own hash.
#[derive(Default)]
struct IdentityHasher(u64);

impl Hasher for IdentityHasher {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are u64")
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }
}

/// A sampled shingle of a candidate block.
struct IndexedShingle {
    candidate_index: u32,
    start: u32,
    occurrence_count: u32,
}

/// An occurrence of an indexed shingle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ShingleMatch {
    candidate_index: u32,
    start: u32,
    /// Where the candidate itself has the shingle.
    original_start: u32,
    key: u64,
}

/// Returns the copies of each candidate, or `None` if most of their shingles are boilerplate.
/// A shingle that several candidates share belongs to the first.
fn find_copies(
    hasher: &ShingleHasher,
    candidates: &[Range<u32>],
) -> Result<Option<Vec<Vec<Range<u32>>>>> {
    // The rotation moves the sample's zero bits away from those that select a bucket.
    let to_key = |hash: u64| {
        hash.is_multiple_of(SHINGLE_SAMPLE_RATE)
            .then(|| hash.rotate_left(32))
    };
    let shingle_count = sum_lengths(candidates) / SHINGLE_SAMPLE_RATE as usize;
    host_memory::require_available(shingle_count * BYTES_PER_SHINGLE, "the validation split")?;
    let mut index = HashMap::<_, _, BuildHasherDefault<IdentityHasher>>::default();
    for (candidate_index, candidate) in (0..).zip(candidates) {
        hasher.for_each(candidate.clone(), |start, hash| {
            if let Some(key) = to_key(hash) {
                index.entry(key).or_insert(IndexedShingle {
                    candidate_index,
                    start,
                    occurrence_count: 0,
                });
            }
        });
    }

    let mut matches = Vec::new();
    hasher.for_each_in_corpus(|start, hash| {
        if let Some(key) = to_key(hash)
            && let Some(shingle) = index.get_mut(&key)
        {
            shingle.occurrence_count += 1;
            let is_original = candidates[shingle.candidate_index as usize].contains(&start);
            if !is_original && shingle.occurrence_count as usize <= MAX_COPIES {
                matches.push(ShingleMatch {
                    candidate_index: shingle.candidate_index,
                    start,
                    original_start: shingle.start,
                    key,
                });
            }
        }
    });
    let is_boilerplate = |shingle: &IndexedShingle| shingle.occurrence_count as usize > MAX_COPIES;
    let boilerplate_count = index
        .values()
        .filter(|shingle| is_boilerplate(shingle))
        .count();
    // A text with a short period has so few distinct shingles that the sample may miss them.
    let max_distinct_count = shingle_count.min(hasher.corpus.len() / SHINGLE_SAMPLE_RATE as usize);
    let is_periodic = index.len() * MAX_COPIES * MAX_COPIES < max_distinct_count;
    if is_periodic || 2 * boilerplate_count >= index.len() {
        return Ok(None);
    }
    matches.retain(|found| !is_boilerplate(&index[&found.key]));
    matches.sort_unstable();

    let mut copies = vec![Vec::new(); candidates.len()];
    let clusters = matches.chunk_by(|previous, next| {
        previous.candidate_index == next.candidate_index
            && next.start - previous.start <= MAX_MATCH_GAP
    });
    for cluster in clusters.filter(|cluster| cluster.len() >= MIN_COPY_MATCHES) {
        let (first, last) = (cluster[0], cluster[cluster.len() - 1]);
        let candidate = &candidates[first.candidate_index as usize];
        // An edit hides the shingles around it, so a copy may extend beyond its matches.
        let before = (first.original_start - candidate.start).min(MAX_MATCH_GAP);
        let after = (candidate.end - last.original_start).min(MAX_MATCH_GAP);
        let end = (last.start + after).min(hasher.corpus.len() as u32);
        copies[first.candidate_index as usize].push(first.start.saturating_sub(before)..end);
    }
    Ok(Some(copies))
}

/// A set of positions, as disjoint ranges.
#[derive(Default)]
struct RangeSet {
    end_by_start: BTreeMap<u32, u32>,
}

impl RangeSet {
    /// Adds `range`, and returns the parts of it that were not in the set.
    fn insert(&mut self, range: Range<u32>) -> Vec<Range<u32>> {
        let mut added = Vec::new();
        let mut gap_end = range.end;
        let earlier = self.end_by_start.range(..range.end).rev();
        for (&start, &end) in earlier.take_while(|(_, end)| **end > range.start) {
            added.push(end..gap_end);
            gap_end = start;
        }
        added.push(range.start..gap_end);
        added.retain(|gap| !gap.is_empty());
        (self.end_by_start).extend(added.iter().map(|gap| (gap.start, gap.end)));
        added
    }

    /// Returns the sorted ranges, with adjacent ones merged.
    fn into_ranges(self) -> Vec<Range<u32>> {
        let mut ranges: Vec<Range<u32>> = Vec::new();
        for (start, end) in self.end_by_start {
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        ranges
    }
}
