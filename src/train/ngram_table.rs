//! Decides whether a new run gets an n-gram table, and builds its initial value.

use std::collections::HashSet;
use std::sync::Arc;

use super::dataset::Dataset;
use super::options::{Ngrams, TrainOptions};
use super::plan::Plan;
use crate::data::{Mode, split_into_segments};
use crate::error::Result;
use crate::host_memory;
use crate::model::ngram_counting::{BYTES_PER_TOKEN, SEPARATOR_TOKEN, build_ngram_trie};
use crate::model::ngram_trie::{FIRST_KEY, Key};
use crate::model::{NgramTable, NgramTrie, Shape};
use crate::ops::ngrams::find_child;

/// On a shorter text the table saves only seconds, and does worse on unseen words.
const MIN_PROSE_CHARS: usize = 250_000;
/// N-grams are counted over at most this many characters, which bounds the time and memory.
const MAX_COUNTED_CHARS: usize = 8_000_000;
/// A sample consists of chunks of this length, which cut few n-grams.
const SAMPLE_CHUNK_LEN: usize = 4096;

/// Returns an even sample of about `char_count` training tokens, with a separator after each chunk.
fn sample_tokens(dataset: &Dataset, char_count: usize) -> Vec<u16> {
    let fraction = char_count as f64 / dataset.split.train_chars() as f64;
    let chunks = (dataset.split.train.iter())
        .flat_map(|range| split_into_segments(range.clone(), SAMPLE_CHUNK_LEN, 0));
    let mut tokens = Vec::new();
    let mut offset = 0;
    for chunk in chunks {
        offset += chunk.len();
        if (tokens.len() as f64) < fraction * offset as f64 || fraction >= 1.0 {
            tokens.extend((chunk.next..chunk.end).map(|index| dataset.corpus.token(index) as u16));
            tokens.push(SEPARATOR_TOKEN);
        }
    }
    tokens
}

/// Returns `predicate` of each token's character.
fn classify_tokens(dataset: &Dataset, predicate: fn(char) -> bool) -> Vec<bool> {
    let chars = dataset.corpus.vocabulary().chars();
    chars.iter().copied().map(predicate).collect()
}

/// Returns whether the text is long and mostly recurring words, so that most of what there is to
/// learn is spelling. On music and code the table does no better than a second layer.
pub fn is_prose(dataset: &Dataset) -> bool {
    const SAMPLE_CHARS: usize = 200_000;
    /// Letters are 92% or more of the non-blank characters of prose and verse in the languages
    /// tried, at most 83% of code, and at most 69% of written music.
    const MIN_LETTER_FRACTION: f64 = 0.88;
    /// Recurring words are 36% or more of prose, and at most 13% of word lists and of scripts
    /// without spaces.
    const MIN_RECURRING_FRACTION: f64 = 0.25;
    /// Shorter runs of letters recur by chance.
    const MIN_WORD_LEN: usize = 3;

    if dataset.split.mode != Mode::Text || dataset.split.train_chars() < MIN_PROSE_CHARS {
        return false;
    }
    let is_letter = classify_tokens(dataset, char::is_alphabetic);
    let is_blank = classify_tokens(dataset, char::is_whitespace);
    let ends_word = |token: &u16| is_letter.get(usize::from(*token)) != Some(&true);
    let is_visible = |token: &&u16| is_blank.get(usize::from(**token)) == Some(&false);

    let sample = sample_tokens(dataset, SAMPLE_CHARS);
    let (first_half, second_half) = sample.split_at(sample.len() / 2);
    let earlier_words: HashSet<&[u16]> = first_half.split(ends_word).collect();
    let words = second_half.split(ends_word);
    let letter_count = words.clone().flatten().count();
    let recurs = |word: &&[u16]| word.len() >= MIN_WORD_LEN && earlier_words.contains(word);
    let recurring_count = words.filter(recurs).flatten().count();
    let visible_count = second_half.iter().filter(is_visible).count() as f64;
    letter_count as f64 > MIN_LETTER_FRACTION * visible_count
        && recurring_count as f64 > MIN_RECURRING_FRACTION * visible_count
}

/// Returns the table of `plan` before its first step: the n-grams of the text with zero values,
/// added to the `pretrained` table if there is one. It is `None` if no n-gram recurs.
pub fn build_initial_table(
    options: &TrainOptions,
    dataset: &Dataset,
    plan: &Plan,
    pretrained: Option<&NgramTable>,
) -> Result<Option<NgramTable>> {
    /// A row's parent and token take this much of a model file.
    const FILE_KEY_BYTES: usize = 6;
    /// This keeps the model file of a default run on a million characters under 10 MB.
    const FILE_BYTES_PER_TOKEN: usize = 9;
    /// Training holds a value in 16 bits, its best copy in 8, and 16 more while it saves.
    const TRAINING_VALUE_BYTES: usize = 5;
    /// A row's trie node on the host and the device, and its optimizer state.
    const TRAINING_KEY_BYTES: usize = 28;

    let shape = plan.hyperparameters.shape;
    // N-grams from text that the run never reads would keep zero rows.
    let token_budget = (plan.sizing_tokens as usize).min(MAX_COUNTED_CHARS);
    let counted_chars = (dataset.split.train_chars()).min(token_budget.max(MIN_PROSE_CHARS));
    let max_rows = match options.ngrams {
        Ngrams::Rows(rows) => rows,
        Ngrams::Auto => {
            let file_bytes = FILE_BYTES_PER_TOKEN * token_budget.max(counted_chars);
            let memory_bytes = options.device.max_memory.unwrap_or(u64::MAX) as usize / 2;
            let training_row_bytes = TRAINING_VALUE_BYTES * shape.embed + TRAINING_KEY_BYTES;
            (file_bytes / (shape.embed + FILE_KEY_BYTES)).min(memory_bytes / training_row_bytes)
        }
    };
    host_memory::require_available(counted_chars * BYTES_PER_TOKEN, "counting the n-grams")?;
    let is_letter = classify_tokens(dataset, char::is_alphabetic);
    let sample = sample_tokens(dataset, counted_chars);
    let pool = options.device.build_thread_pool()?;
    let trie = pool.install(|| build_ngram_trie(&sample, &is_letter, max_rows));
    Ok(match pretrained {
        None => trie.map(|trie| NgramTable::empty(Arc::new(trie), shape.embed)),
        Some(table) => {
            (trie.and_then(|trie| extend_table(table, &trie, shape))).or(Some(table.clone()))
        }
    })
}

fn list_child_tokens(trie: &NgramTrie, parent: u32) -> impl Iterator<Item = u32> {
    let nodes = trie.nodes();
    let start = nodes[parent as usize].first_child as usize;
    let end = nodes[parent as usize + 1].first_child as usize;
    nodes[start..end].iter().map(|node| node.token)
}

/// Returns `table` with zero rows for the n-grams of `added` that it lacks, so that the model
/// predicts nearly as before. It is `None` if a trie cannot have that many rows.
fn extend_table(table: &NgramTable, added: &NgramTrie, shape: Shape) -> Option<NgramTable> {
    // Each merged row's node in `table.trie` and in `added`, or the null node.
    let mut sources: Vec<(u32, u32)> = (0..FIRST_KEY as u32).map(|node| (node, node)).collect();
    let mut keys = Vec::new();
    // A trie lists its keys breadth first.
    let mut parent = 0;
    while let Some((old_parent, added_parent)) = sources.get(parent as usize).copied() {
        let mut tokens: Vec<u32> = list_child_tokens(&table.trie, old_parent).collect();
        tokens.extend(list_child_tokens(added, added_parent));
        tokens.sort_unstable();
        tokens.dedup();
        for token in tokens {
            let old_node = find_child(table.trie.nodes(), old_parent, token);
            sources.push((old_node, find_child(added.nodes(), added_parent, token)));
            let token = token as u16;
            keys.push(Key { parent, token });
        }
        parent += 1;
    }
    let trie = NgramTrie::new(keys.into_iter(), shape.vocab).ok()?;
    // The null node's row is zero.
    let get_row =
        |&(node, _): &(u32, u32)| &table.values[node as usize * shape.embed..][..shape.embed];
    Some(NgramTable {
        trie: Arc::new(trie),
        values: Arc::new(sources.iter().flat_map(get_row).copied().collect()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::ngrams::NULL_NODE;
    use crate::ops::{Cell, KEYS_PER_TOKEN};
    use crate::random;

    #[test]
    fn extended_table_has_the_keys_of_both_tries_and_keeps_every_value() {
        let shape = Shape {
            cell: Cell::Lstm,
            layers: 1,
            hidden: 1,
            embed: 2,
            vocab: 5,
        };
        let texts = [(1, 4), (2, 5)].map(|(key, vocab)| {
            Vec::from_iter((0..900).map(|index| (random::hash_index(key, index) % vocab) as u16))
        });
        let is_letter = [false, true, true, true, true];
        let build_trie = |text| build_ngram_trie(text, &is_letter, 500).unwrap();
        let (trie, added) = (build_trie(&texts[0]), build_trie(&texts[1]));
        let mut values = Vec::from_iter((0..2 * trie.rows()).map(|index| (index % 127) as i8 + 1));
        values[..2 * FIRST_KEY].fill(0);
        let table = NgramTable {
            values: Arc::new(values),
            trie: Arc::new(trie),
        };
        let merged = extend_table(&table, &added, shape).unwrap();
        let get_row = |table: &NgramTable, node| table.values[2 * node as usize..][..2].to_vec();

        let [mut in_table, mut in_added, mut in_merged] = [[NULL_NODE; KEYS_PER_TOKEN]; 3];
        for token in texts.concat() {
            table.trie.advance(&mut in_table, token.into());
            added.advance(&mut in_added, token.into());
            merged.trie.advance(&mut in_merged, token.into());
            // The word key is skipped, because where it restarts depends on the trie.
            for key in 0..KEYS_PER_TOKEN - 1 {
                let is_known = in_table[key] != NULL_NODE || in_added[key] != NULL_NODE;
                assert_eq!(in_merged[key] != NULL_NODE, is_known);
                assert_eq!(
                    get_row(&merged, in_merged[key]),
                    get_row(&table, in_table[key])
                );
            }
        }
    }
}
