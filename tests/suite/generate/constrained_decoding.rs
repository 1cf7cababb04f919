//! Patterns and beams.

use std::collections::{BTreeMap, BTreeSet};

use super::{create_list_sandbox, generate_text, generate_texts, list_backends, parse_samples};
use crate::common::{Sandbox, generate_names, parse_number};

/// Returns the total variation distance between two sets of texts, by one feature of each.
fn compute_distance(first: &[String], second: &[String], get_feature: fn(&str) -> usize) -> f64 {
    let mut differences: BTreeMap<usize, f64> = BTreeMap::new();
    for (texts, sign) in [(first, 1.0), (second, -1.0)] {
        for text in texts {
            *differences.entry(get_feature(text)).or_default() += sign / texts.len() as f64;
        }
    }
    differences.values().map(|it| it.abs()).sum::<f64>() / 2.0
}

/// Compares `--match` with rejection sampling, by length and by first letter.
#[track_caller]
fn assert_matches_rejection_sampling(
    sandbox: &Sandbox,
    options: &str,
    pattern: &str,
    is_match: fn(&str) -> bool,
) {
    let generate_items = |arguments: &str| -> Vec<String> {
        let arguments = format!("--seed 1 --backend cpu {options} {arguments}");
        let stdout = generate_text(sandbox, &arguments);
        stdout.lines().map(str::to_owned).collect()
    };
    let mut expected = generate_items("--count 100000");
    expected.retain(|text| is_match(text));
    let actual = generate_items(&format!("--count 3000 --match {pattern}"));
    assert!(actual.len() == 3000 && actual.iter().all(|text| is_match(text)));
    assert!(expected.len() > 2000, "{}", expected.len());
    // Two samples of these sizes from one distribution over ten values are about 0.03 apart.
    let by_length = compute_distance(&expected, &actual, str::len);
    let by_letter = compute_distance(&expected, &actual, |text| text.as_bytes()[0].into());
    assert!(
        by_length < 0.06 && by_letter < 0.06,
        "{by_length} {by_letter}"
    );
}

#[test]
fn matching_items_are_distributed_as_in_rejection_sampling() {
    let sandbox = create_list_sandbox();
    assert_matches_rejection_sampling(&sandbox, "-t 1", ".*len", |text| text.ends_with("len"));
    // Short items with a `v` are more probable than their first letters alone suggest.
    let is_short_with_v = |text: &str| text.len() <= 5 && text.contains('v');
    let pattern = "v.{0,4}|.v.{0,3}|..v.{0,2}|...v.?|....v";
    assert_matches_rejection_sampling(&sandbox, "-t 0.7 --top-p 0.9", pattern, is_short_with_v);
}

/// Where the pattern constrains nothing the search keeps few hypotheses. A naive version of that
/// would force the phrase in at the end of the text.
#[test]
fn matching_long_texts_are_distributed_as_in_rejection_sampling() {
    const PHRASE: &str = "queen sees a cat";
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 300");
    let options = "-n 300 -t 1 --seed 1 --backend cpu --allow-loops";
    let mut expected = generate_texts(&sandbox, &format!("{options} --count 8000"));
    expected.retain(|text| text.contains(PHRASE));
    let pattern = format!("(?s).*{}.*", PHRASE.replace(' ', r"\x20"));
    let actual = generate_texts(
        &sandbox,
        &format!("{options} --count 200 --match {pattern}"),
    );
    assert!((300..2000).contains(&expected.len()), "{}", expected.len());
    // Two samples of these sizes from one distribution over four values are about 0.06 apart.
    let by_offset = compute_distance(&expected, &actual, |text| text.find(PHRASE).unwrap() / 76);
    let by_first_noun = compute_distance(&expected, &actual, |text| {
        let nouns = ["dog", "miller", "river"].map(|noun| text.find(noun).unwrap_or(usize::MAX));
        (0..nouns.len()).min_by_key(|index| nouns[*index]).unwrap()
    });
    assert!(
        by_offset < 0.13 && by_first_noun < 0.13,
        "{by_offset} {by_first_noun}"
    );
}

#[test]
fn rare_pattern_is_found_and_impossible_pattern_is_rejected() {
    let sandbox = create_list_sandbox();
    let arguments = "--count 20 --seed 1 --match u[a-z]{2}kk[a-z]";
    let items = generate_texts(&sandbox, arguments);
    let is_match = |item: &String| item.len() == 6 && item.starts_with('u') && &item[3..5] == "kk";
    assert!(items.len() == 20 && items.iter().all(is_match), "{items:?}");
    assert_eq!(generate_texts(&sandbox, arguments), items);
    for (arguments, cause) in [
        ("--match .*x", "--match matches no text of the model's"),
        ("--match mi.* --prompt ka", "begins with the prompt"),
        ("--match .{40}", "at least 40 characters, but --length is 8"),
        ("--match (ka", "unclosed group"),
        ("--match a{99999999}", "too complex"),
        ("-m builtin --match (ab)+ -n 7", "exactly 7"),
    ] {
        let output = sandbox.run(&format!("generate {arguments}"));
        output.assert_failure(2, cause);
    }
    let filtered = sandbox.run("generate --match uuu --top-k 1");
    filtered.assert_failure(1, "found only 0 of 1");
}

/// Returns all items of up to four letters that start with `k`, in descending probability.
fn rank_all_items(sandbox: &Sandbox) -> Vec<String> {
    let letters = BTreeSet::from_iter(generate_names(600).replace('\n', "").chars());
    let mut items = vec!["k".to_owned()];
    let mut index = 0;
    while items[index].len() < 4 {
        let prefix = items[index].clone();
        items.extend(letters.iter().map(|letter| format!("{prefix}{letter}")));
        index += 1;
    }
    let output = sandbox.pipe("eval - --per-line --json --precision f32", items.join("\n"));
    let mut rows = output.parse_json()["lines"].as_array().unwrap().clone();
    rows.sort_by(|a, b| parse_number(&b["log_prob"]).total_cmp(&parse_number(&a["log_prob"])));
    Vec::from_iter(
        rows.iter()
            .map(|row| row["text"].as_str().unwrap().to_owned()),
    )
}

#[test]
fn beam_returns_the_most_probable_items_in_order() {
    let sandbox = create_list_sandbox();
    let ranked = rank_all_items(&sandbox);
    let search =
        |options: &str| generate_texts(&sandbox, &format!("-p k -n 3 --precision f32 {options}"));
    for backend in list_backends(&sandbox) {
        assert_eq!(
            search(&format!("--beam 8 --backend {backend}")),
            ranked[..8]
        );
    }
    let ending_in_o = ranked.iter().filter(|item| item.ends_with('o'));
    let expected: Vec<String> = ending_in_o.take(3).cloned().collect();
    assert_eq!(search("--beam 3 --match .*o"), expected);
    sandbox.write("known.txt", &ranked[0]);
    assert_eq!(search("--beam 3 --novel known.txt"), ranked[1..4]);
    let all_matches = generate_texts(&sandbox, "--beam 5 --match kami|rotu");
    assert_eq!(all_matches.len(), 2);
}

#[test]
fn running_text_is_searched_with_and_without_ngrams() {
    let sandbox = Sandbox::new();
    for ngram_count in [0, 500] {
        sandbox.train(&format!(
            "prose.txt --steps 200 --force --ngrams {ngram_count}"
        ));
        for line in generate_texts(&sandbox, r"--count 5 --seed 1 --match The.*queen\.") {
            assert!(
                line.starts_with("The") && line.ends_with("queen."),
                "{line}"
            );
            assert!(!line.contains('\n'));
        }
        for text in generate_texts(&sandbox, "-n 60 --count 2 --seed 1 --match [^c]*") {
            assert!(text.chars().count() == 60 && !text.contains('c'), "{text}");
        }
        for length_option in ["", " -n 1500"] {
            let arguments = format!(r"--seed 1 --match (?s)The.*dog\.{length_option}");
            let text = generate_text(&sandbox, &arguments);
            assert!(text.starts_with("The") && text.ends_with("dog."), "{text}");
            assert_eq!(text.chars().count() == 1500, !length_option.is_empty());
        }
        let beam = parse_samples(sandbox.run("generate --beam 60 -p The --json"));
        let log_probs = Vec::from_iter(beam.iter().map(|it| parse_number(&it["log_prob"])));
        assert_eq!(log_probs.len(), 60);
        assert!(log_probs.is_sorted_by(|a, b| a >= b), "{log_probs:?}");
    }
}
