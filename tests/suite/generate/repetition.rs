//! The repetition limit.

use super::{generate_text, generate_texts, list_backends};
use crate::common::{Random, Sandbox, generate_prose};

/// Returns the length of the longest stretch of `text` with a period of up to 100 characters.
fn find_longest_periodic_len(text: &str) -> usize {
    let chars: Vec<char> = text.chars().collect();
    let mut longest = 0;
    for period in 1..=100 {
        let mut repeated_count = 0;
        for (earlier, later) in chars.iter().zip(chars.iter().skip(period)) {
            repeated_count = if earlier == later {
                repeated_count + 1
            } else {
                0
            };
            longest = longest.max(period + repeated_count);
        }
    }
    longest
}

/// Returns the length of the longest stretch of `text` that consists of the characters `alphabet`.
fn find_longest_stretch_len(text: &str, alphabet: &str) -> usize {
    let stretches = text.split(|char| !alphabet.contains(char));
    stretches.map(str::len).max().unwrap()
}

/// Returns a sandbox whose model was trained on random letters with `insertion` at intervals.
fn train_with_insertions(mut create_insertion: impl FnMut(&mut Random) -> String) -> Sandbox {
    let mut random = Random(5);
    let mut text = String::new();
    for _ in 0..30 {
        text.extend((0..300).map(|_| random.choose_word("a b c d e f g h")));
        text += &create_insertion(&mut random);
        // The next insertion is too far away to repeat this one.
        text.extend((0..800).map(|_| random.choose_word("a b c d e f g h")));
    }
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", text);
    sandbox.train("text.txt --steps 200");
    sandbox
}

#[test]
fn only_samples_that_reach_the_limit_change() {
    let sandbox = train_with_insertions(|_| "-".repeat(100));
    for backend in list_backends(&sandbox) {
        let arguments = format!("-p --- -n 300 -t 0.9 --count 24 --seed 1 --backend {backend}");
        let limited_texts = generate_texts(&sandbox, &arguments);
        let unlimited_texts = generate_texts(&sandbox, &format!("{arguments} --allow-loops"));
        let mut changed_count = 0;
        for (limited, unlimited) in limited_texts.iter().zip(&unlimited_texts) {
            // A run begins after the first 4-gram, and 200 repeated characters reach the limit.
            let reaches_limit = |text: &str| find_longest_stretch_len(&text[3..], "-") >= 204;
            assert!(!reaches_limit(limited) && limited.len() == 303, "{limited}");
            assert!(limited == unlimited || find_longest_stretch_len(unlimited, "-") >= 200);
            changed_count += usize::from(limited != unlimited);
        }
        assert!(
            (1..24).contains(&changed_count),
            "{changed_count} on {backend}"
        );
    }
}

#[test]
fn irregular_repetition_of_a_few_characters_is_limited() {
    let sandbox = train_with_insertions(|random| {
        String::from_iter((0..100).map(|_| random.choose_word("* -")))
    });
    let arguments = "-p *-*-- -n 1000 --min-p 0.2 --seed 1";
    let unlimited = generate_text(&sandbox, &format!("{arguments} --allow-loops"));
    assert!(find_longest_stretch_len(&unlimited, "*-") > 1000);
    assert!(find_longest_periodic_len(&unlimited) < 200);
    let limited = generate_text(&sandbox, arguments);
    assert!(find_longest_stretch_len(&limited, "*-") < 400, "{limited}");
}

#[test]
fn runs_of_the_training_text_are_allowed() {
    let sandbox = train_with_insertions(|_| "X".repeat(404));
    let run = generate_text(&sandbox, "-p XXXX -n 450 -t 0");
    assert_eq!(run, "X".repeat(454));
    // The limit is 1.25 times the text's run.
    let text = generate_text(&sandbox, "-p XXXX -n 1000 -t 0");
    assert!(find_longest_stretch_len(&text[4..], "X") <= 505, "{text}");
}

#[test]
fn pattern_overrides_the_limit_and_a_beam_obeys_it() {
    let sandbox = train_with_insertions(|_| "-".repeat(100));
    for arguments in ["--match=-{500}", "--match=-{500} --beam 1"] {
        assert_eq!(generate_text(&sandbox, arguments), "-".repeat(500));
    }
    let arguments = "--beam 2 -p --- -n 500";
    let unlimited = generate_texts(&sandbox, &format!("{arguments} --allow-loops"));
    assert_eq!(unlimited[0], "-".repeat(503));
    for text in generate_texts(&sandbox, arguments) {
        assert!(find_longest_stretch_len(&text[3..], "-") <= 204, "{text}");
    }
}

#[test]
fn long_greedy_sample_is_limited_and_equal_when_streamed() {
    let sandbox = Sandbox::new();
    sandbox.write("short.txt", generate_prose(10));
    sandbox.train("short.txt --steps 60");
    let arguments = "--length 6000 --temperature 0";
    let unlimited = generate_text(&sandbox, &format!("{arguments} --allow-loops"));
    assert!(find_longest_periodic_len(&unlimited) > 5000);
    let streamed = generate_text(&sandbox, arguments);
    assert!(find_longest_periodic_len(&streamed) <= 304, "{streamed}");
    assert_eq!(streamed.chars().count(), 6000);
    assert_eq!(generate_texts(&sandbox, arguments), [streamed]);
}

#[test]
fn model_file_without_statistics_has_a_default_limit() {
    let sandbox = Sandbox::new();
    let fixture = crate::common::get_fixture_path("v1.safetensors");
    sandbox.write("model.safetensors", std::fs::read(fixture).unwrap());
    let unlimited = generate_text(&sandbox, "-n 2000 -t 0 --allow-loops");
    assert!(find_longest_periodic_len(&unlimited) > 1500);
    // One period and 31 characters precede the first repeated 32-gram.
    let limited = generate_text(&sandbox, "-n 2000 -t 0");
    assert!(find_longest_periodic_len(&limited) <= 331, "{limited}");
}
