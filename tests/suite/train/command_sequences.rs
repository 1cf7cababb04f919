//! Random sequences of training commands, signals and kills never destroy a model or another file.

use std::collections::BTreeMap;
use std::time::Duration;

use super::helpers::*;
use crate::common::{Random, Sandbox, TINY, parse_number};

const SEQUENCE_COUNT: u64 = 4;
const COMMANDS_PER_SEQUENCE: usize = 12;
/// Signals arrive from before the first step to after a short run's last.
const MAX_WAIT_MICROS: usize = 80_000;

/// Returns every file that is not the run's. A kill can leave a hidden lock or temporary file.
fn read_other_files(sandbox: &Sandbox) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in std::fs::read_dir(sandbox.path("")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let is_run_file =
            name == MODEL || name == RESUME || name.starts_with(&format!(".{MODEL}."));
        if !is_run_file && sandbox.path(&name).is_file() {
            files.insert(name.clone(), sandbox.read(&name));
        }
    }
    files
}

fn compute_unigram_loss(text: &str) -> f64 {
    let mut counts = BTreeMap::new();
    for char in text.chars() {
        *counts.entry(char).or_insert(0.0) += 1.0;
    }
    let total: f64 = counts.values().sum();
    counts
        .values()
        .map(|count| -count / total * (count / total).ln())
        .sum()
}

/// Runs a random command, perhaps signals it, and returns what it did.
fn run_random_command(sandbox: &Sandbox, random: &mut Random, val_fraction: &str) -> String {
    let start =
        random.choose_word("prose.txt prose.txt_--force --resume --resume --resume_--force");
    let lr = random.choose_word("0.05 0.05 0.05 1e-9 3 100");
    let signal = random.choose_word("none none -INT -TERM -HUP -KILL -KILL");
    let steps = if signal == "none" {
        random.choose_word("10 40")
    } else {
        random.choose_word("40 5000")
    };
    let arguments = format!(
        "train {} -q --steps {steps} --lr {lr} --save-every {} --val-fraction {val_fraction} \
         --threads 1 {TINY}",
        start.replace('_', " "),
        random.choose_word("0 10ms 60s"),
    );
    let wait = Duration::from_micros(random.next_below(MAX_WAIT_MICROS) as u64);
    let child = sandbox.command(&arguments).spawn().unwrap();
    if signal != "none" {
        std::thread::sleep(wait);
        send_signal(signal, &child);
    }
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let action = format!("{arguments}, {signal} after {wait:?}: {stderr}");
    assert!(
        matches!(output.status.code(), None | Some(0 | 1 | 130)),
        "{action}"
    );
    assert!(
        !stderr.contains("damaged") && !stderr.contains("another run"),
        "{action}"
    );
    assert!(
        output.status.code() != Some(0) || sandbox.path(MODEL).exists(),
        "{action}"
    );
    action
}

#[test]
fn model_is_absent_or_beats_the_baseline_and_no_other_file_changes() {
    /// Training scores a sample of the text, and this test scores all of it.
    const SAMPLING_ERROR: f64 = 0.05;

    let mut models_checked = 0;
    for seed in 0..SEQUENCE_COUNT {
        let sandbox = Sandbox::new();
        let mut random = Random(seed);
        let val_fraction = ["0", "0.1"][seed as usize % 2];
        for suffix in ["lock", "partial", "resume.partial", "tmp"] {
            sandbox.write(&format!("{MODEL}.{suffix}"), suffix);
        }
        let others = read_other_files(&sandbox);
        let baseline = compute_unigram_loss(std::str::from_utf8(&others["prose.txt"]).unwrap());
        let mut last_model = None;
        for _ in 0..COMMANDS_PER_SEQUENCE {
            let action = run_random_command(&sandbox, &mut random, val_fraction);
            assert!(read_other_files(&sandbox) == others, "{action}");
            let model = std::fs::read(sandbox.path(MODEL)).ok();
            if model != last_model {
                assert!(model.is_some(), "{action}");
                let scored = sandbox
                    .run("eval prose.txt --backend cpu --json")
                    .parse_json();
                assert!(
                    parse_number(&scored["loss"]) < baseline + SAMPLING_ERROR,
                    "{action} {scored}"
                );
                models_checked += 1;
            }
            last_model = model;
        }
    }
    assert!(models_checked >= SEQUENCE_COUNT, "{models_checked}");
}
