//! What a run holds out, how often it validates, and what it reports.

use serde_json::Value;

use super::helpers::*;
use crate::common::{Sandbox, TINY, generate_names, generate_prose, parse_number};

fn read_validation_points(sandbox: &Sandbox) -> Vec<Value> {
    let mut lines = read_log(sandbox);
    lines.retain(|line| line["val_loss"].is_number());
    lines
}

#[test]
fn appendix_is_learned_and_does_not_decide_the_validation() {
    let sandbox = Sandbox::new();
    sandbox.write("book.txt", generate_prose(800) + &"0123456789".repeat(200));
    let spread = sandbox.train("book.txt --steps 300");
    assert!(parse_number(&spread["val_loss"]) < 0.5, "{spread}");
    assert_eq!(read_training_metadata(&sandbox)["val_split"], "spread");
    let sample = sandbox.run("generate --prompt 012 --length 5 --temperature 0");
    assert!(sample.assert_success().stdout.contains("34567"));

    let reversed_prose: String = generate_prose(78).chars().rev().collect();
    sandbox.write("book.txt", generate_prose(800) + &reversed_prose[1..]);
    let end = format!("train book.txt --steps 300 --force --val-split end {TINY}");
    sandbox.run(&end).assert_failure(1, "on the held-out text");
}

#[test]
fn resumed_run_keeps_its_split_and_a_version_1_run_has_the_end() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 20 --val-split end");
    assert_eq!(sandbox.train("--resume --steps 20")["val_split"], "end");
    assert_eq!(read_training_metadata(&sandbox)["val_split"], "end");
    sandbox
        .run("train --resume --val-split spread")
        .assert_failure(2, "--val-split spread contradicts");

    copy_fixtures(&sandbox, &["v1.safetensors.resume", "v1.txt"]);
    let resume = "train v1.txt --resume -o v1.safetensors --backend cpu --dry-run --json";
    assert_eq!(sandbox.run(resume).parse_json()["val_split"], "end");
}

#[test]
fn long_text_holds_out_a_bounded_number_of_characters() {
    let sandbox = Sandbox::new();
    sandbox.write("long.txt", generate_prose(400).repeat(400));
    let held_out = |options: &str| {
        let plan = sandbox.train(&format!("long.txt --dry-run --ngrams 0{options}"));
        parse_number(&plan["val_chars"])
    };
    assert!((199_000.0..=200_000.0).contains(&held_out("")));
    assert!(held_out(" --val-fraction 0.1") > 350_000.0);
    assert!(held_out(" --val-split end") > 350_000.0);
}

#[test]
fn short_run_validates_four_subsets_and_then_the_full_set() {
    let sandbox = Sandbox::new();
    sandbox.write("long.txt", generate_prose(4000));
    let run = format!("train long.txt --steps 50 --log log --plot plot.svg --json {TINY}");
    let outcome = sandbox.run(&run);
    assert_eq!(outcome.stderr.matches("%)  loss").count(), 5);
    let summary = outcome.parse_json();
    let points = read_validation_points(&sandbox);
    let (last, earlier) = points.split_last().unwrap();
    assert!(earlier.len() == 4 && earlier.iter().all(|point| point["val_partial"] == true));
    assert!(last["val_partial"].is_null() && last["val_loss"] == summary["val_loss"]);

    let plot = String::from_utf8(sandbox.read("plot.svg")).unwrap();
    assert!(plot.contains("baseline") && plot.contains("saved"));

    // Validating does not change what is learned.
    let head = || read_tensor_bytes(&sandbox.read(MODEL), "head.weight");
    let learned = head();
    sandbox.train("long.txt --steps 50 --force --log log --val-every 20");
    let steps: Vec<f64> = read_validation_points(&sandbox)
        .iter()
        .map(|point| parse_number(&point["step"]))
        .collect();
    assert_eq!(steps, [20.0, 40.0, 50.0]);
    assert!(head() == learned && read_training_metadata(&sandbox)["curve"][1][0] == 40);
    sandbox.train("long.txt --steps 7 --force --log log --val-every 0s");
    assert_eq!(read_validation_points(&sandbox).len(), 7);
    sandbox
        .run("train --val-every 0")
        .assert_failure(2, "--val-every");
}

#[test]
fn log_seconds_continue_across_a_resume() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 100 --log log");
    sandbox.train("--resume --steps 10 --log log");
    let seconds: Vec<f64> = read_log(&sandbox)
        .iter()
        .map(|line| parse_number(&line["seconds"]))
        .collect();
    assert!(seconds.len() == 110 && seconds.is_sorted());
}

#[test]
fn summary_of_a_resume_that_gained_nothing_is_of_the_kept_model() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 200 --log log");
    let kept = read_log(&sandbox).pop().unwrap();
    let outcome = sandbox.run("train --resume --steps 10 --lr 1.5 --backend cpu --json");
    assert!(outcome.stderr.contains("still the one from step 200"));
    let summary = outcome.parse_json();
    for key in ["train_loss", "val_loss"] {
        assert!(
            (parse_number(&summary[key]) - parse_number(&kept[key])).abs() < 1e-9,
            "{key}"
        );
    }
}

#[test]
fn suggested_extension_lowers_the_loss() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.run(&format!(
        "train prose.txt --steps 30 --val-split end --json {TINY}"
    ));
    let (_, hint) = outcome
        .stderr
        .split_once("Extend it with: charrnn ")
        .unwrap();
    let longer = sandbox.run(&format!(
        "{} --backend cpu --json",
        hint.lines().next().unwrap()
    ));
    assert!(!longer.stderr.contains("Extend it"));
    assert!(
        parse_number(&longer.parse_json()["val_loss"])
            < parse_number(&outcome.parse_json()["val_loss"]) - 0.1
    );
}

#[test]
fn list_gets_a_hint_of_lines() {
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", generate_names(300));
    for (arguments, is_hinted) in [
        ("names.txt", true),
        ("names.txt --lines", false),
        ("prose.txt", false),
    ] {
        let outcome = sandbox.run(&format!("train {arguments} --dry-run --backend cpu"));
        assert_eq!(
            outcome.assert_success().stderr.contains("--lines"),
            is_hinted,
            "{arguments}"
        );
    }
}

#[test]
fn summary_describes_the_validation_text_and_scores_a_contiguous_section() {
    let sandbox = Sandbox::new();
    let plays = include_str!("../../../models/shakespeare.txt");
    sandbox.write("plays.txt", &plays[..plays.floor_char_boundary(170_000)]);
    let summary = sandbox.train("plays.txt --steps 100");
    let [val_loss, section_loss] =
        ["val_loss", "section_loss"].map(|key| parse_number(&summary[key]));
    assert!(parse_number(&summary["section_chars"]) > 5000.0);
    // A model this small cannot exploit a block's surroundings, so the losses are close.
    assert!(
        val_loss != section_loss && (val_loss - section_loss).abs() < 0.3,
        "{summary}"
    );

    let stdout = sandbox
        .run("train --resume --backend cpu")
        .assert_success()
        .stdout;
    assert!(
        stdout.contains("held out in blocks between training text"),
        "{stdout}"
    );
    assert!(
        stdout.contains(&format!("section loss: {section_loss:.4}")),
        "{stdout}"
    );
    let summary = sandbox.train("plays.txt --steps 30 --val-split end --force");
    assert!(summary["section_loss"].is_null());
}
