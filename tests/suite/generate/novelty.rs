//! `--novel`: new items, and the longest passage shared with known texts.

use std::collections::HashSet;

use charrnn::{Novelty, Text};

use super::{create_list_sandbox, generate_text, generate_texts};
use crate::common::{Random, Sandbox, generate_names};

#[test]
fn longest_shared_passage_is_reported_as_the_model_read_it() {
    let sandbox = Sandbox::new();
    sandbox.write("known.txt", "xx-abcde-yy\r\nabc");
    for prompt in ["abc,zabcdez", "abc,zabçdéz"] {
        let command = format!("generate --prompt {prompt} --length 0 --json --novel known.txt");
        let sample = sandbox.run(&command).parse_json();
        assert!(sample["longest_shared"] == "abcde" && sample["longest_shared_chars"] == 5);
    }
}

/// Returns the first of the longest shared passages, by brute force.
fn find_longest_shared<'a>(sample: &'a str, documents: &[String]) -> &'a str {
    let mut longest = "";
    for end in (0..=sample.len()).filter(|end| sample.is_char_boundary(*end)) {
        for (start, _) in sample[..end].char_indices() {
            let passage = &sample[start..end];
            let is_known = documents.iter().any(|document| document.contains(passage));
            if is_known && passage.chars().count() > longest.chars().count() {
                longest = passage;
            }
        }
    }
    longest
}

#[test]
fn longest_shared_passage_matches_brute_force() {
    let mut random = Random(3);
    for _ in 0..500 {
        // The shorter side is indexed, and that may be either.
        let [documents, samples] = [(); 2].map(|()| {
            [(); 3].map(|()| {
                let len = random.next_below(25);
                String::from_iter((0..len).map(|_| random.choose_word("a a b 語")))
            })
        });
        let novelty = Novelty::new(&documents.clone().map(Text::Memory), None).unwrap();
        let samples = samples.each_ref().map(String::as_str);
        let expected = samples.map(|sample| find_longest_shared(sample, &documents));
        assert_eq!(novelty.longest_shared(&samples).unwrap(), expected);
    }
}

#[test]
fn items_are_new_whatever_the_spelling_of_the_prompt() {
    let sandbox = create_list_sandbox();
    let known = generate_names(600);
    sandbox.write("upper_case.txt", known.trim_end().to_uppercase());
    for mode in ["--count 30 --seed 1", "--beam 30"] {
        let expected = generate_texts(&sandbox, &format!("{mode} -p ka --novel names.txt"));
        assert_eq!(HashSet::<&String>::from_iter(&expected).len(), 30);
        let is_new = |item: &String| item.starts_with("ka") && known.lines().all(|it| it != item);
        assert!(expected.iter().all(is_new), "{expected:?}");

        for (prompt, file) in [("Ká", "names.txt"), ("ka", "upper_case.txt")] {
            let items = generate_texts(&sandbox, &format!("{mode} -p {prompt} --novel {file}"));
            let items = items.iter().map(|item| item.replacen(prompt, "ka", 1));
            assert_eq!(Vec::from_iter(items), expected);
        }
    }
    let greedy = sandbox.run("generate --count 3 --temperature 0 --novel prose.txt");
    greedy.assert_failure(1, "found only 1 of 3");
}

#[test]
fn rejected_copies_and_duplicates_are_counted() {
    let sandbox = create_list_sandbox();
    let known = generate_names(600);
    let mut expected_items = Vec::new();
    let (mut copy_count, mut duplicate_count) = (0, 0);
    let unfiltered = generate_text(&sandbox, "--count 900 --seed 1");
    for item in unfiltered.lines() {
        if expected_items.len() == 150 {
            break;
        } else if known.lines().any(|line| line == item) {
            copy_count += 1;
        } else if expected_items.contains(&item) {
            duplicate_count += 1;
        } else {
            expected_items.push(item);
        }
    }
    let output = sandbox.run("generate --count 150 --seed 1 --novel names.txt");
    let output = output.assert_success();
    assert_eq!(Vec::from_iter(output.stdout.lines()), expected_items);
    let expected = format!("dropped {copy_count} copies, {duplicate_count} duplicates");
    assert!(output.stderr.contains(&expected), "{}", output.stderr);
}
