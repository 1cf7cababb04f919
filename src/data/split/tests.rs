use std::collections::BTreeSet;

use super::*;
use crate::data::{LoadOptions, Text};
use crate::random::{hash_index, to_unit_interval};

fn load_corpus(texts: &[String], mode: Mode, version: DataVersion) -> Corpus {
    let texts: Vec<Text> = texts.iter().cloned().map(Text::Memory).collect();
    let options = LoadOptions {
        mode,
        version,
        ..LoadOptions::default()
    };
    Corpus::load(&options, &texts, &[]).unwrap()
}

/// Returns words that are all different, so that a word identifies a position in the text.
fn generate_words(indices: Range<u32>) -> Vec<String> {
    indices
        .map(|index| format!("{:08x}", hash_index(1, index)))
        .collect()
}

/// Returns the whole words in the training text and in the held-out text.
fn split_words(documents: &[String]) -> [BTreeSet<String>; 2] {
    let corpus = load_corpus(documents, Mode::Text, DataVersion::V3);
    let split = Split::build(&corpus, 0.1, ValSplit::Spread).unwrap();
    [split.train, [split.validation, split.section].concat()].map(|ranges| {
        let texts: Vec<String> = ranges
            .into_iter()
            .map(|range| corpus.text(range).unwrap())
            .collect();
        let words = texts.iter().flat_map(|text| text.split(' '));
        words
            .filter(|word| word.len() == 8)
            .map(str::to_owned)
            .collect()
    })
}

fn compute_seen_share(train: &BTreeSet<String>, held_out: &BTreeSet<String>) -> f64 {
    held_out.intersection(train).count() as f64 / held_out.len() as f64
}

#[test]
fn distinct_items_are_held_out_by_the_hash_of_their_characters() {
    let format_line =
        |index| "é-x".repeat(hash_index(5, index) as usize % 40) + &format!("{index}\n");
    for version in [DataVersion::V2, DataVersion::V3] {
        let corpus = load_corpus(&[(0..203).map(format_line).collect()], Mode::Lines, version);
        let is_held_out = |item: &Range<u32>| {
            let chars = item.clone().map(|position| corpus.char(position).into());
            to_unit_interval(chars.fold(0, hash_index)) < 0.5
        };
        let expected = corpus.items(0..corpus.len() as u32).partition(is_held_out);
        let split = Split::build(&corpus, 0.5, ValSplit::Spread).unwrap();
        assert_eq!((split.validation, split.train), expected);
    }
}

#[test]
fn blocks_are_disjoint_from_training_and_stay_within_documents() {
    let mut counter = 0..;
    let mut next_below = |bound: u32| hash_index(3, counter.next().unwrap()) % bound;
    for case in 0..60 {
        let version = [DataVersion::V2, DataVersion::V3][case % 2];
        let documents: Vec<String> = (0..=next_below(6))
            .map(|index| {
                generate_words(index * 2000..index * 2000 + 1 + next_below(2000)).join(" ")
            })
            .collect();
        let corpus = load_corpus(&documents, Mode::Text, version);
        let fraction = f64::from(next_below(90)) / 100.0;
        let split = Split::build(&corpus, fraction, ValSplit::Spread).unwrap();

        let mut is_used = vec![false; corpus.len()];
        for range in [&split.train, &split.validation, &split.section]
            .into_iter()
            .flatten()
        {
            let contains = |document: &Document| {
                document.range.start <= range.start && range.end < document.range.end
            };
            assert!(corpus.documents().iter().any(contains));
            // The position at `range.end` is the last target.
            for position in range.start..=range.end {
                assert!(!std::mem::replace(&mut is_used[position as usize], true));
            }
        }
        let unused_count = is_used.iter().filter(|is_used| !**is_used).count();
        let share = (split.validation_chars() + split.section_chars()) as f64 / corpus.len() as f64;
        assert!(
            unused_count <= 2 * documents.len(),
            "case {case}: {unused_count}"
        );
        assert!(
            (share - fraction).abs() < 0.01,
            "case {case}: {share}, not {fraction}"
        );
    }
}

#[test]
fn blocks_stay_held_out_when_the_text_grows_or_is_reordered() {
    for word_count in [3000, 30_000] {
        let words = generate_words(0..word_count);
        let chapters: Vec<String> = words
            .chunks(words.len() / 10)
            .map(|chunk| chunk.join(" "))
            .collect();
        let [train, _] = split_words(&chapters);
        let preface = generate_words(word_count..word_count * 103 / 100).join(" ");
        let [_, held_out] = split_words(&[vec![preface], chapters.clone()].concat());
        let seen_share = compute_seen_share(&train, &held_out);
        assert!(seen_share < 0.04, "{word_count} words, grown: {seen_share}");

        // A block or the section that crosses the end of a chapter continues in another.
        let [_, held_out] = split_words(&Vec::from_iter(chapters.into_iter().rev()));
        let seen_share = compute_seen_share(&train, &held_out);
        assert!(
            seen_share < 0.25,
            "{word_count} words, reordered: {seen_share}"
        );
    }
}

#[test]
fn blocks_are_held_out_in_an_edited_copy() {
    for word_count in [3000, 30_000] {
        let words = generate_words(0..word_count);
        let edit_word = |(index, word): (u32, &String)| match hash_index(7, index) % 8 {
            0 => "edited".to_owned(),
            _ => word.clone(),
        };
        let edited: Vec<String> = (0..).zip(&words).map(edit_word).collect();
        let [train, held_out] = split_words(&[words.join(" "), edited.join(" ")]);
        let seen_share = compute_seen_share(&train, &held_out);
        assert!(seen_share < 0.03, "{word_count} words: {seen_share}");
        assert!(train.len() > words.len() * 8 / 10);
    }
}

#[test]
fn only_repetitive_text_gets_a_notice() {
    let count_notices = |texts: &[String], mode| {
        let corpus = load_corpus(texts, mode, DataVersion::V3);
        let split = Split::build(&corpus, 0.1, ValSplit::Spread).unwrap();
        (split.validation_chars(), split.notices.len())
    };
    let periodic = ["ab".repeat(500), "cd".repeat(999) + "c𝄞"];
    assert_eq!(count_notices(&periodic, Mode::Text), (99 + 199, 1));
    assert_eq!(
        count_notices(&["red\ngreen\nblue\n".repeat(100)], Mode::Lines),
        (150, 1)
    );
    for word_count in [2, 10, 40, 100, 1000] {
        let text = generate_words(0..word_count).join(" ");
        assert_eq!(count_notices(&[text], Mode::Text).1, 0, "{word_count}");
    }
}

#[test]
fn frequent_item_is_on_both_sides_at_its_frequency() {
    let list = generate_words(0..1000).join("\navery\n") + "\navery";
    let corpus = load_corpus(&[list], Mode::Lines, DataVersion::V3);
    let split = Split::build(&corpus, 0.1, ValSplit::Spread).unwrap();
    let count_frequent = |items: &[Range<u32>]| items.iter().filter(|item| item.len() == 6).count();
    assert_eq!(
        (
            count_frequent(&split.train),
            count_frequent(&split.validation)
        ),
        (900, 100)
    );
    assert!(split.notices.is_empty());
}

#[test]
fn templated_text_holds_out_about_the_fraction() {
    const NOUNS: [&str; 6] = ["cat", "dog", "horse", "miller", "queen", "river"];
    let format_line = |index: u32| {
        let choose = |key| hash_index(key, index) as usize % NOUNS.len();
        let verb = ["sees", "likes", "follows"][choose(2) / 2];
        format!("The {} {verb} a {}.\n", NOUNS[choose(1)], NOUNS[choose(3)])
    };
    for line_count in [100, 200, 400, 1000, 4000, 10_000] {
        let corpus = load_corpus(
            &[(0..line_count).map(format_line).collect()],
            Mode::Text,
            DataVersion::V3,
        );
        let split = Split::build(&corpus, 0.1, ValSplit::Spread).unwrap();
        let train_share = split.train_chars() as f64 / corpus.len() as f64;
        assert!(
            (0.79..0.96).contains(&train_share),
            "{line_count} lines: {train_share}"
        );
    }
}
