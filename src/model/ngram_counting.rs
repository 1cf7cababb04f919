//! Builds the n-gram trie from the n-grams and word prefixes that a sample of the text repeats.

use std::ops::Range;

use rayon::prelude::*;

use super::ngram_trie::{FIRST_KEY, Key, NgramTrie};
use crate::ops::ngrams::{MAX_NGRAM_LENGTH, NULL_NODE};

/// Ends each segment of a sample, so that no key spans two segments. It is in no vocabulary.
pub const SEPARATOR_TOKEN: u16 = u16::MAX;
/// The approximate peak memory of counting, per token of the sample.
pub const BYTES_PER_TOKEN: usize = 48;
const TOKEN_BITS: usize = u16::BITS as usize;
const TOKENS_PER_CHUNK: usize = u128::BITS as usize / TOKEN_BITS;

/// A word is truncated to this many chunks. Sixteen letters distinguish nearly all words.
const WORD_CHUNKS: usize = 2;

/// A key that occurs less often than this cannot generalize.
const MIN_COUNT: usize = 2;
/// Each further character multiplies an n-gram's priority by this, because its shorter n-grams
/// already carry most of its information.
const PRIORITY_DECAY_PER_CHAR: f32 = 0.5;
/// A word prefix of any length has the priority of an n-gram of this length.
const WORD_EQUIVALENT_LENGTH: i32 = 4;

/// Tokens packed so that integer order is lexicographic order, padded with [`SEPARATOR_TOKEN`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PackedTokens<const CHUNKS: usize>([u128; CHUNKS]);

impl<const CHUNKS: usize> PackedTokens<CHUNKS> {
    fn new(tokens: &[u16]) -> Self {
        let mut chunks = [0; CHUNKS];
        for index in 0..CHUNKS * TOKENS_PER_CHUNK {
            let token = tokens.get(index).copied().unwrap_or(SEPARATOR_TOKEN);
            let chunk = &mut chunks[index / TOKENS_PER_CHUNK];
            *chunk = *chunk << TOKEN_BITS | u128::from(token);
        }
        Self(chunks)
    }

    fn get_token(&self, index: usize) -> u16 {
        let shift = (TOKENS_PER_CHUNK - 1 - index % TOKENS_PER_CHUNK) * TOKEN_BITS;
        let chunk = self.0.get(index / TOKENS_PER_CHUNK);
        chunk.map_or(SEPARATOR_TOKEN, |chunk| (chunk >> shift) as u16)
    }
}

/// A key that the sample repeats.
#[derive(Clone, Debug)]
struct CountedKey {
    key: Key,
    len: u8,
    is_word: bool,
    /// The range of the sorted n-grams or words that start with this key.
    occurrences: Range<u32>,
}

impl CountedKey {
    fn create_root(is_word: bool, occurrence_count: usize) -> Self {
        Self {
            key: Key {
                parent: NULL_NODE,
                token: SEPARATOR_TOKEN,
            },
            len: 0,
            is_word,
            occurrences: 0..occurrence_count as u32,
        }
    }

    /// The priority never exceeds the parent's, so the keys of highest priority form a trie.
    fn compute_priority(&self) -> f32 {
        let len = if self.is_word {
            WORD_EQUIVALENT_LENGTH
        } else {
            self.len.into()
        };
        self.occurrences.len() as f32 * PRIORITY_DECAY_PER_CHAR.powi(len)
    }

    /// Appends the repeated extensions of this key, whose node is `node_id`, to `children`. Each is
    /// a run of one next token in `sorted`.
    fn append_children<const CHUNKS: usize>(
        &self,
        node_id: usize,
        sorted: &[PackedTokens<CHUNKS>],
        children: &mut Vec<Self>,
    ) {
        let get_next_token = |tokens: &PackedTokens<CHUNKS>| tokens.get_token(self.len.into());
        let mut start = self.occurrences.start;
        let occurrences = &sorted[start as usize..self.occurrences.end as usize];
        for run in occurrences.chunk_by(|a, b| get_next_token(a) == get_next_token(b)) {
            let token = get_next_token(&run[0]);
            let end = start + run.len() as u32;
            if run.len() >= MIN_COUNT && token != SEPARATOR_TOKEN {
                children.push(Self {
                    key: Key {
                        parent: node_id as u32,
                        token,
                    },
                    len: self.len + 1,
                    is_word: self.is_word,
                    occurrences: start..end,
                });
            }
            start = end;
        }
    }
}

/// Returns a trie of at most `max_rows` rows for `sample`, or `None` if no key repeats. `is_letter`
/// has an entry per token. It runs on the current thread pool, and does not depend on its size.
pub fn build_ngram_trie(sample: &[u16], is_letter: &[bool], max_rows: usize) -> Option<NgramTrie> {
    let nodes = count_keys(sample, is_letter);
    let selected = select_nodes(&nodes, max_rows.saturating_sub(FIRST_KEY));
    if selected.is_empty() {
        return None;
    }

    let mut new_ids = Vec::from_iter(0..nodes.len() as u32);
    for (new_id, node_id) in (FIRST_KEY as u32..).zip(&selected) {
        new_ids[*node_id] = new_id;
    }
    let keys = selected.iter().map(|node_id| {
        let Key { parent, token } = nodes[*node_id].key;
        Key {
            parent: new_ids[parent as usize],
            token,
        }
    });
    Some(NgramTrie::new(keys, is_letter.len()).expect("the keys are counted in sorted order"))
}

/// Returns the ids of the `max_keys` nodes of highest priority, in ascending order.
fn select_nodes(nodes: &[CountedKey], max_keys: usize) -> Vec<usize> {
    let mut selected = Vec::from_iter(FIRST_KEY..nodes.len());
    if selected.len() > max_keys {
        let priorities: Vec<f32> = nodes.par_iter().map(CountedKey::compute_priority).collect();
        // A tie goes to the lower id, so a parent is never dropped while its child is kept.
        selected.select_nth_unstable_by(max_keys, |a, b| {
            priorities[*b].total_cmp(&priorities[*a]).then(a.cmp(b))
        });
        selected.truncate(max_keys);
        selected.par_sort_unstable();
    }
    selected
}

/// Returns every repeated key of `sample`, as trie nodes in breadth-first order.
fn count_keys(sample: &[u16], is_letter: &[bool]) -> Vec<CountedKey> {
    let pack_ngram = |start: usize| {
        PackedTokens::<1>::new(&sample[start..sample.len().min(start + MAX_NGRAM_LENGTH)])
    };
    let is_word_boundary = |token: &u16| is_letter.get(usize::from(*token)) != Some(&true);
    let (ngrams, words) = rayon::join(
        || {
            let mut ngrams: Vec<_> = (0..sample.len()).into_par_iter().map(pack_ngram).collect();
            ngrams.par_sort_unstable();
            ngrams
        },
        || {
            let words = sample.split(is_word_boundary).filter(|it| !it.is_empty());
            let mut words = Vec::from_iter(words.map(PackedTokens::<WORD_CHUNKS>::new));
            words.par_sort_unstable();
            words
        },
    );

    // NULL_NODE, NGRAM_ROOT and WORD_ROOT.
    let mut nodes = vec![
        CountedKey::create_root(false, 0),
        CountedKey::create_root(false, ngrams.len()),
        CountedKey::create_root(true, words.len()),
    ];
    let mut level = 0..nodes.len();
    while !level.is_empty() {
        let append_children = |mut children: Vec<CountedKey>, node_id: usize| {
            let node = &nodes[node_id];
            if node.is_word {
                node.append_children(node_id, &words, &mut children);
            } else {
                node.append_children(node_id, &ngrams, &mut children);
            }
            children
        };
        let parents = level.clone().into_par_iter();
        let batches: Vec<_> = parents.fold(Vec::new, append_children).collect();
        for children in batches {
            nodes.extend(children);
        }
        level = level.end..nodes.len();
    }
    nodes
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::ops::ngrams::{NGRAM_ROOT, WORD_ROOT};
    use crate::random;

    /// Token 0 separates words.
    const IS_LETTER: [bool; 4] = [false, true, true, true];

    /// Returns the keys of `trie`, each as its root followed by its tokens.
    fn spell_keys(trie: &NgramTrie) -> Vec<Vec<u16>> {
        let mut spellings = Vec::from_iter((0..FIRST_KEY as u16).map(|root| vec![root]));
        for key in trie.keys() {
            spellings.push([&spellings[key.parent as usize][..], &[key.token]].concat());
        }
        spellings.split_off(FIRST_KEY)
    }

    #[test]
    fn trie_has_exactly_the_repeated_keys_on_any_thread_count() {
        for seed in 0..8 {
            let sample_token = |index| match random::hash_index(seed, index) % 41 {
                40 => SEPARATOR_TOKEN,
                value => value as u16 % 4,
            };
            let sample = Vec::from_iter((0..3000).map(sample_token));

            let mut counts: HashMap<Vec<u16>, usize> = HashMap::new();
            let mut count_prefixes = |root: u32, tokens: &[u16], max_len: usize| {
                for len in 1..=tokens.len().min(max_len) {
                    let key = [&[root as u16], &tokens[..len]].concat();
                    *counts.entry(key).or_default() += 1;
                }
            };
            for segment in sample.split(|token| *token == SEPARATOR_TOKEN) {
                for start in 0..segment.len() {
                    count_prefixes(NGRAM_ROOT, &segment[start..], MAX_NGRAM_LENGTH);
                }
                for word in segment.split(|token| *token == 0) {
                    count_prefixes(WORD_ROOT, word, WORD_CHUNKS * TOKENS_PER_CHUNK);
                }
            }
            counts.retain(|_, count| *count >= MIN_COUNT);
            let mut expected = Vec::from_iter(counts.into_keys());
            expected.sort_by_key(|key| (key.len(), key.clone()));

            let pool = rayon::ThreadPoolBuilder::new().num_threads(1 + seed as usize);
            let pool = pool.build().unwrap();
            let trie = pool.install(|| build_ngram_trie(&sample, &IS_LETTER, usize::MAX));
            assert_eq!(spell_keys(&trie.unwrap()), expected);
        }
    }
}
