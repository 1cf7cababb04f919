//! Limits how long a sample may go on without producing a new n-gram.
//!
//! Below a temperature of 1, a repeated character or phrase raises its own probability, and the
//! sample never recovers. A token is *repeated* if the n-gram that ends with it also ends within
//! the preceding [`WINDOW_LEN`] tokens, and a *run* is a sequence of repeated tokens. A run may be
//! somewhat longer than those of the training text.
//!
//! Runs are measured backwards from their end, so each token is tested at most once per order, and
//! most tokens of ordinary text are never tested.

/// The n-gram orders, ascending. The low order detects irregular repetition of a few characters.
/// The high order detects repeated phrases in texts whose short n-grams always repeat, such as DNA.
const ORDERS: [usize; 2] = [4, 32];
/// The longest period that is detected.
const WINDOW_LEN: usize = 1024;
/// The window is scanned in blocks of this many positions, nearest first.
const SCAN_BLOCK_LEN: usize = 128;
/// The number of preceding tokens that testing one token reads.
pub const CONTEXT_LEN: usize = WINDOW_LEN + ORDERS[ORDERS.len() - 1];
/// The lowest limit on a run, which exceeds any ruler or indentation.
pub const MIN_RUN_LIMIT: usize = 200;
/// A sample may be longer than the training text, so its limit is this multiple of the text's run.
const RUN_LIMIT_FACTOR: f64 = 1.25;
/// The longest runs of a training text are ignored while they cover at most this fraction of it.
const OUTLIER_FRACTION: f64 = 1e-3;
/// The training text is tested at this interval, which no run that raises a limit fits into.
const MEASUREMENT_STRIDE: usize = 128;

/// Returns whether the token at `index` is repeated for n-grams of `order`.
fn is_repeated(tokens: &[u16], index: usize, order: usize) -> bool {
    let Some(start) = (index + 1).checked_sub(order) else {
        return false;
    };
    let ngram = &tokens[start..=index];
    let first_candidate = start.saturating_sub(WINDOW_LEN);
    let mut block_starts = (first_candidate..start).step_by(SCAN_BLOCK_LEN).rev();
    block_starts.any(|block_start| {
        // Four tokens of each candidate are compared without branches, which vectorises.
        let mut is_candidate = [true; SCAN_BLOCK_LEN];
        let is_candidate = &mut is_candidate[..SCAN_BLOCK_LEN.min(start - block_start)];
        for offset in [0, 1, 2, 3].map(|probe| probe * (order - 1) / 3) {
            let earlier_tokens = &tokens[block_start + offset..];
            for (is_candidate, token) in is_candidate.iter_mut().zip(earlier_tokens) {
                *is_candidate &= *token == ngram[offset];
            }
        }
        let mut candidates = is_candidate
            .iter()
            .zip(tokens[block_start..].windows(order));
        is_candidate.iter().fold(false, |any, it| any | it)
            && candidates.any(|(is_candidate, earlier)| *is_candidate && earlier == ngram)
    })
}

/// Returns the length of the run that ends `tokens`, given the `run_len` that ends at `start`.
fn extend_run(tokens: &[u16], start: usize, order: usize, run_len: usize) -> usize {
    let mut indices = (start..tokens.len()).rev();
    match indices.find(|index| !is_repeated(tokens, *index, order)) {
        Some(index) => tokens.len() - 1 - index,
        None => run_len + tokens.len() - start,
    }
}

/// Pairs of an n-gram order and the longest run of a training text, outliers excluded. Runs too
/// short to raise a limit may be missed.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct RepetitionStats(pub Vec<(usize, usize)>);

/// Collects the lengths of the runs of one order, block by block.
#[derive(Default)]
struct RunCollector {
    current_len: usize,
    finished_lens: Vec<usize>,
}

impl RunCollector {
    fn add_block(&mut self, tokens: &[u16], start: usize, order: usize) {
        let previous_len = self.current_len;
        self.current_len = extend_run(tokens, start, order, previous_len);
        if self.current_len < tokens.len() - start {
            let indices = start..tokens.len();
            let continuation = indices.take_while(|index| is_repeated(tokens, *index, order));
            self.add_run(previous_len + continuation.count());
        }
    }

    fn end_item(&mut self) {
        let run_len = std::mem::take(&mut self.current_len);
        self.add_run(run_len);
    }

    fn add_run(&mut self, run_len: usize) {
        if run_len >= MEASUREMENT_STRIDE {
            self.finished_lens.push(run_len);
        }
    }

    fn find_longest_run(mut self, token_count: usize) -> usize {
        self.finished_lens.sort_unstable_by(|a, b| b.cmp(a));
        let mut covered_count = 0;
        let longest = self.finished_lens.into_iter().find(|run_len| {
            covered_count += run_len;
            covered_count as f64 > OUTLIER_FRACTION * token_count as f64
        });
        longest.unwrap_or(0)
    }
}

impl RepetitionStats {
    /// Measures a training text. In a list, `item_end` separates items, which are measured alone.
    pub fn measure(mut tokens: impl Iterator<Item = u32>, item_end: Option<u32>) -> Self {
        let mut collectors = ORDERS.map(|_| RunCollector::default());
        let mut buffer: Vec<u16> = Vec::new();
        let mut token_count = 0;
        let mut has_more = true;
        while has_more {
            let start = buffer.len();
            let mut next_in_item = || {
                let token = tokens.next();
                has_more = token.is_some();
                token.filter(|_| token != item_end)
            };
            let block = std::iter::from_fn(&mut next_in_item).take(MEASUREMENT_STRIDE);
            buffer.extend(block.map(|token| token as u16));
            token_count += buffer.len() - start;
            if buffer.len() >= MEASUREMENT_STRIDE {
                for (collector, order) in collectors.iter_mut().zip(ORDERS) {
                    collector.add_block(&buffer, start, order);
                }
            }
            if buffer.len() - start < MEASUREMENT_STRIDE {
                collectors.iter_mut().for_each(RunCollector::end_item);
                buffer.clear();
            } else if buffer.len() > 2 * CONTEXT_LEN {
                buffer.drain(..buffer.len() - CONTEXT_LEN);
            }
        }
        let longest_runs = collectors.map(|collector| collector.find_longest_run(token_count));
        Self(ORDERS.into_iter().zip(longest_runs).collect())
    }

    /// Returns the statistics assumed for a model file without any. The low order is unlimited,
    /// since the text may have a small alphabet, and a run of a list may fill its longest item.
    pub fn assume(longest_item: Option<usize>) -> Self {
        Self(vec![(ORDERS[ORDERS.len() - 1], longest_item.unwrap_or(0))])
    }
}

/// The run length, for each of [`ORDERS`], at which a sample must produce a new n-gram.
#[derive(Clone, Copy)]
pub struct RepetitionLimit([usize; ORDERS.len()]);

impl RepetitionLimit {
    pub fn new(stats: &RepetitionStats) -> Self {
        Self(ORDERS.map(|order| {
            let entry = stats.0.iter().find(|entry| entry.0 == order);
            entry.map_or(usize::MAX, |(_, longest_run)| {
                ((*longest_run as f64 * RUN_LIMIT_FACTOR) as usize).max(MIN_RUN_LIMIT)
            })
        }))
    }

    /// Returns whether a sample of `token_count` tokens can reach the limit.
    pub fn is_reachable_in(self, token_count: usize) -> bool {
        self.0.iter().any(|limit| *limit < token_count)
    }
}

/// A run that has reached its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RepetitionLoop {
    /// The index after the run's last token.
    pub end: usize,
    order: usize,
}

impl RepetitionLoop {
    /// Returns whether appending `token` to `tokens` would continue the run. `tokens` is restored.
    pub fn is_continued_by(self, tokens: &mut Vec<u16>, token: u16) -> bool {
        tokens.push(token);
        let is_continued = is_repeated(tokens, tokens.len() - 1, self.order);
        tokens.pop();
        is_continued
    }
}

/// The length, for each of [`ORDERS`], of the run that ends a sample.
#[derive(Clone, Copy, Default)]
pub struct RepetitionTracker([usize; ORDERS.len()]);

impl RepetitionTracker {
    /// Advances over `tokens[start..]`, and stops at the first run that reaches `limit`. That run
    /// restarts from zero, so the caller must end it or accept it.
    pub fn advance(
        &mut self,
        tokens: &[u16],
        mut start: usize,
        limit: RepetitionLimit,
    ) -> Option<RepetitionLoop> {
        let limited_indices = (0..ORDERS.len()).filter(|index| limit.0[*index] < usize::MAX);
        while start < tokens.len() {
            let allowances = (limited_indices.clone()).map(|index| limit.0[index] - self.0[index]);
            let end = start + allowances.fold(tokens.len() - start, usize::min);
            for index in limited_indices.clone() {
                self.0[index] = extend_run(&tokens[..end], start, ORDERS[index], self.0[index]);
            }
            if let Some(index) = (limited_indices.clone()).find(|i| self.0[*i] == limit.0[*i]) {
                // An n-gram that is new at one order is new at every higher order.
                self.0[index..].fill(0);
                let order = ORDERS[index];
                return Some(RepetitionLoop { end, order });
            }
            start = end;
        }
        None
    }

    /// Removes the last `token_count` tokens from the runs.
    pub fn rewind(&mut self, token_count: usize) {
        self.0 = self.0.map(|run_len| run_len.saturating_sub(token_count));
    }

    /// Returns the number of trailing tokens that are part of a run.
    pub fn get_run_len(self) -> usize {
        self.0.into_iter().max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random;

    /// Returns the run length after each token, computed from the definition.
    fn list_run_lens(tokens: &[u16], order: usize) -> Vec<usize> {
        let mut run_len = 0;
        let advance = |end: usize| {
            let earlier_ends = end.saturating_sub(WINDOW_LEN).max(order)..end;
            let get_ngram = |end: usize| &tokens[end - order..end];
            let is_repeated = earlier_ends.rev().any(|it| get_ngram(it) == get_ngram(end));
            run_len = if is_repeated { run_len + 1 } else { 0 };
            run_len
        };
        (1..=tokens.len()).map(advance).collect()
    }

    /// Returns three periodic sections whose runs are near the lowest limit.
    fn generate_tokens(seed: u32) -> Vec<u16> {
        let mut counter = 0..;
        let mut next_below =
            |bound| random::hash_index(seed, counter.next().unwrap()) as usize % bound;
        let mut tokens = Vec::new();
        for _ in 0..3 {
            let max_period = [3, 30, 150, 1100][next_below(4)];
            let unit = Vec::from_iter((0..=next_below(max_period)).map(|_| next_below(9) as u16));
            let len = unit.len() + MIN_RUN_LIMIT - 50 + next_below(70);
            tokens.extend(unit.iter().cycle().take(len));
        }
        tokens
    }

    #[test]
    fn tracker_matches_the_definition_for_any_chunk_size() {
        let limit = RepetitionLimit([MIN_RUN_LIMIT + 10, MIN_RUN_LIMIT - 30]);
        let mut loop_count = 0;
        for seed in 0..100 {
            let tokens = generate_tokens(seed);
            let ends = ORDERS
                .into_iter()
                .zip(limit.0)
                .filter_map(|(order, limit)| {
                    let run_lens = list_run_lens(&tokens, order);
                    Some(run_lens.iter().position(|run_len| *run_len == limit)? + 1)
                });
            let expected_end = ends.min();

            let chunk_len = 1 + seed as usize * 3;
            let mut tracker = RepetitionTracker::default();
            let detected = (0..tokens.len()).step_by(chunk_len).find_map(|start| {
                tracker.advance(&tokens[..tokens.len().min(start + chunk_len)], start, limit)
            });
            assert_eq!(detected.map(|detected| detected.end), expected_end);
            loop_count += usize::from(detected.is_some());
        }
        assert!((10..90).contains(&loop_count), "{loop_count}");
    }

    #[test]
    fn stats_match_the_definition_within_each_item() {
        const ITEM_END: u32 = 9;
        for seed in 0..30 {
            let items = [generate_tokens(seed), vec![1; 5], generate_tokens(!seed)];
            let find_longest_run = |order| {
                let run_lens = items.iter().flat_map(|item| list_run_lens(item, order));
                let longest = run_lens.filter(|len| *len >= MEASUREMENT_STRIDE).max();
                (order, longest.unwrap_or(0))
            };
            let tokens = items.join(&(ITEM_END as u16)).into_iter().map(u32::from);
            let stats = RepetitionStats::measure(tokens, Some(ITEM_END));
            assert_eq!(stats.0, ORDERS.map(find_longest_run));
        }
    }

    #[test]
    fn stats_ignore_a_rare_run() {
        let measure = |len| {
            let noise = (0..len).map(|index| random::hash_index(1, index) % 100);
            RepetitionStats::measure(noise.chain([100; 504]), None).0[0].1
        };
        assert_eq!([measure(400_000), measure(600_000)], [500, 0]);
    }
}
