//! Selects a list's validation items by the hash of their text, so that the duplicates of an item
//! that is not frequent are all on one side, and stay there when the list grows or is reordered.

use std::collections::HashMap;
use std::ops::Range;

use super::{REPEATED_TEXT_NOTICE, Split, sum_lengths};
use crate::data::corpus::Corpus;
use crate::data::version::DataVersion;
use crate::error::Result;
use crate::{host_memory, random};

/// The number of items that are hashed in one interleaved loop.
const HASH_LANES: usize = 8;
/// An item with more occurrences than this is frequent, even if every other item is.
const MAX_COPIES: usize = 8;
/// A class's held-out share may exceed the validation fraction by this factor.
const MAX_CLASS_EXCESS: f64 = 1.5;

/// Returns the number of items, if there is enough memory to train on them.
pub fn count_items_checked(corpus: &Corpus) -> Result<usize> {
    let item_count = corpus.items(0..corpus.len() as u32).count();
    // Each item's range is stored in the split, and again in the data loader's shuffled copy.
    let byte_count = 2 * item_count * size_of::<Range<u32>>();
    host_memory::require_available(byte_count, "the list's items")?;
    Ok(item_count)
}

pub fn hold_out_items(split: &mut Split, corpus: &Corpus, fraction: f64) -> Result<()> {
    let item_count = count_items_checked(corpus)?;
    let hashes = hash_items(corpus, item_count);
    let items = || (corpus.items(0..corpus.len() as u32)).zip(hashes.iter().copied());
    let is_candidate = |hash: u32| f64::from(random::to_unit_interval(hash)) < fraction;
    split.train.reserve_exact(item_count);
    if corpus.version < DataVersion::V3 || fraction == 0.0 {
        for (item, hash) in items() {
            match is_candidate(hash) {
                true => split.validation.push(item),
                false => split.train.push(item),
            }
        }
        split.train.shrink_to_fit();
        return Ok(());
    }

    let get_class = |item: &Range<u32>| corpus.symbols.get(item.start);
    let mut frequent_counts = find_frequent_items(&hashes);
    let mut classes = vec![ClassItems::default(); corpus.chars.len()];
    for (item, hash) in items().filter(|(_, hash)| !frequent_counts.contains_key(hash)) {
        let class = &mut classes[get_class(&item)];
        class.count += 1;
        class
            .candidate_hashes
            .extend(is_candidate(hash).then_some(hash));
    }
    let limits = classes
        .iter_mut()
        .map(|class| class.find_hash_limit(fraction));
    let hash_limits: Vec<u64> = limits.collect();

    // A frequent item is split by occurrence. Validation without it would select the weights and
    // the logit scale that underestimate it most.
    let mut has_unseen_item = false;
    for (item, hash) in items() {
        if let Some(seen_count) = frequent_counts.get_mut(&hash) {
            *seen_count += 1;
            let count_held_out = |count: usize| (count as f64 * fraction) as usize;
            if count_held_out(*seen_count) > count_held_out(*seen_count - 1) {
                split.validation.push(item);
                continue;
            }
        } else if u64::from(hash) < hash_limits[get_class(&item)] {
            has_unseen_item = true;
            split.validation.push(item);
            continue;
        }
        split.train.push(item);
    }
    if !has_unseen_item && !split.validation.is_empty() {
        split.notices.push(REPEATED_TEXT_NOTICE.into());
    }
    split.train.shrink_to_fit();
    Ok(())
}

/// Returns a zero counter for the hash of each item that occurs too often to hold out whole: more
/// than twice as often as the median item, or more than [`MAX_COPIES`] times. The median tells
/// several copies of a list from a list with frequent items.
fn find_frequent_items(hashes: &[u32]) -> HashMap<u32, usize> {
    let mut sorted = hashes.to_vec();
    sorted.sort_unstable();
    let groups = || sorted.chunk_by(u32::eq);
    let mut histogram = [0; MAX_COPIES + 1];
    for group in groups() {
        histogram[group.len().min(MAX_COPIES)] += 1;
    }
    let distinct_count: usize = histogram.iter().sum();
    let median = (1..MAX_COPIES)
        .find(|count| 2 * histogram[..=*count].iter().sum::<usize>() >= distinct_count)
        .unwrap_or(MAX_COPIES);
    let max_count = MAX_COPIES.min(2 * median);
    let frequent = groups().filter(|group| group.len() > max_count);
    frequent.map(|group| (group[0], 0)).collect()
}

/// The items of one class that are not frequent. A list without labels has one class.
#[derive(Clone, Default)]
struct ClassItems {
    count: usize,
    /// The hashes that are below the validation fraction.
    candidate_hashes: Vec<u32>,
}

impl ClassItems {
    /// Returns the hash below which this class's items are held out. It is lower than the
    /// validation fraction if chance would otherwise remove too much of a small class.
    fn find_hash_limit(&mut self, fraction: f64) -> u64 {
        let max_share_count = (self.count as f64 * fraction * MAX_CLASS_EXCESS).round() as usize;
        let max_count = max_share_count.min(self.count.saturating_sub(1));
        self.candidate_hashes.sort_unstable();
        match (
            self.candidate_hashes.get(max_count),
            self.candidate_hashes.last(),
        ) {
            (Some(first_excess), _) => u64::from(*first_excess),
            (None, Some(last)) => u64::from(*last) + 1,
            (None, None) => 0,
        }
    }
}

/// Returns the hash of each item.
fn hash_items(corpus: &Corpus, item_count: usize) -> Vec<u32> {
    // The first input is the item end or a label, whose character depends on the order of the rows.
    let hash_first_input = |item: &Range<u32>| match corpus.version {
        DataVersion::V1 | DataVersion::V2 => random::hash_index(0, corpus.char(item.start).into()),
        DataVersion::V3 => random::hash_index(0, '\n'.into()),
    };
    let mut hashes = Vec::with_capacity(item_count + HASH_LANES);
    let mut items = corpus.items(0..corpus.len() as u32).fuse();
    while hashes.len() < item_count {
        let lanes: [_; HASH_LANES] = std::array::from_fn(|_| items.next().unwrap_or(0..1));
        let seeds = lanes.each_ref().map(hash_first_input);
        let texts = lanes.map(|item| item.start + 1..item.end);
        hashes.extend(hash_interleaved(corpus, &texts, seeds));
    }
    hashes.truncate(item_count);
    hashes
}

/// Hashes several ranges in one loop, which hides the latency of each hash's dependency chain.
fn hash_interleaved(
    corpus: &Corpus,
    ranges: &[Range<u32>; HASH_LANES],
    mut hashes: [u32; HASH_LANES],
) -> [u32; HASH_LANES] {
    let update = |hash, position| random::hash_index(hash, corpus.char(position).into());
    // Beyond this length most lanes would be idle.
    let interleaved_len = (sum_lengths(ranges) / HASH_LANES * 5 / 4) as u32;
    for offset in 0..interleaved_len {
        for (hash, range) in hashes.iter_mut().zip(ranges) {
            let position = range.start.saturating_add(offset);
            let next = update(*hash, position.min(range.end));
            *hash = std::hint::select_unpredictable(position < range.end, next, *hash);
        }
    }
    for (hash, range) in hashes.iter_mut().zip(ranges) {
        *hash = (range.start.saturating_add(interleaved_len)..range.end).fold(*hash, update);
    }
    hashes
}
