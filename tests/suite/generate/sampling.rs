//! Sampling running text: seeds, filters, lengths, stop texts and output.

use std::io::Read;

use super::{generate_text, generate_texts, list_backends, parse_samples};
use crate::common::{CommandOutput, Sandbox, TINY, generate_names, parse_number};

#[test]
fn builtin_model_generates_without_training() {
    let output = Sandbox::new().run("generate --prompt ROMEO: --length 200");
    let CommandOutput { stdout, stderr, .. } = output.assert_success();
    assert!(stdout.starts_with("ROMEO:\n"), "{stdout}");
    assert_eq!(stdout.chars().count(), 206);
    assert!(stderr.contains("built-in"));
}

#[test]
fn reported_seed_reproduces_the_sample() {
    let sandbox = Sandbox::new();
    let [first, second] =
        [(); 2].map(|()| sandbox.run("generate --length 100 --json").parse_json());
    assert_ne!(first["text"], second["text"]);
    let arguments = format!("--length 100 --count 3 --seed {}", first["seed"]);
    let reproduced = generate_texts(&sandbox, &arguments);
    assert!(reproduced[0] == first["text"] && reproduced[0] != reproduced[1]);
}

#[test]
fn filters_that_keep_one_token_are_greedy() {
    let sandbox = Sandbox::new();
    let generate = |option| generate_text(&sandbox, &format!("-n 150 --prompt KING {option}"));
    let greedy = generate("--temperature 0");
    for option in ["--top-k 1", "--top-p 0", "--min-p 1", "--temperature 1e-30"] {
        assert_eq!(generate(option), greedy, "{option}");
    }
}

#[test]
fn sample_ends_with_its_first_stop_text() {
    let sandbox = Sandbox::new();
    let arguments = "--prompt the --stop the --stop ing --count 8 --length 5000 --seed 1";
    for text in generate_texts(&sandbox, arguments) {
        assert!(text.ends_with("the") || text.ends_with("ing"), "{text}");
        let stop_count = text[3..].matches("the").count() + text[3..].matches("ing").count();
        assert_eq!(stop_count, 1, "{text}");
    }
    assert_eq!(generate_text(&sandbox, "--prompt the --length 0"), "the");
}

#[test]
fn natural_length_ends_at_a_sentence_or_line_boundary() {
    let sandbox = Sandbox::new();
    let arguments = "--count 6 --seed 1 --precision f32";
    let longer_texts = generate_texts(&sandbox, &format!("{arguments} --length 1400"));
    for (text, longer) in generate_texts(&sandbox, arguments).iter().zip(longer_texts) {
        assert!(longer.len() == 1400 && longer.starts_with(text));
        assert!((1000..1200).contains(&text.len()), "{}", text.len());
        assert!(text.ends_with(['\n', '.', '!', '?']), "{text}");
    }
    sandbox.write("endless.txt", "abcdefg".repeat(300));
    sandbox.train("endless.txt --steps 20");
    assert_eq!(generate_text(&sandbox, "--quiet").len(), 1400);
}

#[test]
fn closed_pipe_exits_successfully_without_a_message() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("generate --length 4000000000 --quiet --backend cpu");
    let mut child = command.spawn().unwrap();
    let mut stdout = child.stdout.take().unwrap();
    stdout.read_exact(&mut [0; 100]).unwrap();
    drop(stdout);
    let output = CommandOutput::from(child.wait_with_output().unwrap());
    assert_eq!(output.assert_success().stderr, "");
}

#[test]
fn control_characters_are_exact_in_a_pipe_and_escaped_in_messages() {
    const LINE: &str = "\u{1b}[2J\u{9b}x";
    let sandbox = Sandbox::new();
    sandbox.write("escapes.txt", format!("{LINE}\n").repeat(200));
    let output = sandbox.run(&format!("train escapes.txt --steps 100 {TINY}"));
    let stderr = output.assert_success().stderr;
    assert!(stderr.contains("\\u{1b}[2J") && !stderr.contains(['\u{1b}', '\u{9b}']));
    assert_eq!(generate_text(&sandbox, "-n 6 -t 0"), LINE);
    assert_eq!(generate_texts(&sandbox, "-n 6 -t 0"), [LINE]);
}

/// Compares `log_prob` with what `eval` computes for the same characters on the CPU.
fn assert_log_probs_match_eval(sandbox: &Sandbox, arguments: &str) {
    let evaluate = |model: &str, text: &str| {
        let command = format!("eval - -m {model} --json --precision f32 --backend cpu");
        parse_number(&sandbox.pipe(&command, text).parse_json()["log_prob"])
    };
    let command = format!("generate --seed 1 --precision f32 --json {arguments}");
    let prompt_log_prob = evaluate("text", "The");
    let output = sandbox.run(&format!("{command} -m text -p The -n 30 --stop q"));
    for (index, sample) in parse_samples(output).iter().enumerate() {
        let text = sample["text"].as_str().unwrap();
        let expected_reason = if text.ends_with('q') {
            "stop"
        } else {
            "length"
        };
        assert!(sample["index"] == index && sample["finish"] == expected_reason);
        assert_eq!(sample["chars"], text.chars().count() - 3);
        let error = parse_number(&sample["log_prob"]) - (evaluate("text", text) - prompt_log_prob);
        assert!(error.abs() < 1e-3, "{sample}");
    }
    for item in parse_samples(sandbox.run(&format!("{command} -m list"))) {
        let text = item["text"].as_str().unwrap();
        assert!(item["finish"] == "end_of_item" && item["chars"] == text.len());
        let error = parse_number(&item["log_prob"]) - evaluate("list", text);
        assert!(error.abs() < 1e-3, "{item}");
    }
}

#[test]
fn log_prob_ignores_temperature_and_filters() {
    const SAMPLING: &str = "--count 3 --top-k 4";
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", generate_names(600));
    sandbox.train("names.txt --lines --steps 100 -o list");
    sandbox.train("prose.txt --steps 100 -o text");
    for backend in list_backends(&sandbox) {
        assert_log_probs_match_eval(&sandbox, &format!("{SAMPLING} --backend {backend}"));
    }
    sandbox.train("prose.txt --steps 100 --ngrams 500 -o text --force");
    for arguments in [SAMPLING, "--beam 3", &format!("{SAMPLING} --match (?s).*")] {
        assert_log_probs_match_eval(&sandbox, &format!("{arguments} --backend cpu"));
    }
}
