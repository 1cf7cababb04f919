//! More training never gives a worse model.

use std::ops::ControlFlow;

use charrnn::{Event, Interval, Ngrams, Text, TrainOptions};

use super::helpers::*;
use crate::common::{Random, Sandbox, parse_number};

/// Writes a list with little structure and much to memorize.
fn write_list(sandbox: &Sandbox) {
    let mut random = Random(4);
    let mut text = String::new();
    for _ in 0..200 {
        for _ in 0..4 {
            text += random.choose_word("b d f g k l m n p r s t");
            text += random.choose_word("a e i o u");
        }
        text.push('\n');
    }
    sandbox.write("list.txt", text);
}

#[test]
fn long_run_on_a_short_text_begins_with_the_default_run() {
    let sandbox = Sandbox::new();
    write_list(&sandbox);
    for kind in ["--lines", "--ngrams 300"] {
        let train = |length: &str| {
            let arguments = "train list.txt --hidden 32 --seed 1 --backend cpu --force --log log";
            sandbox
                .run(&format!("{arguments} --json {kind}{length}"))
                .parse_json()
        };
        let default = train("");
        let default_log = read_log(&sandbox);
        let steps = default["steps"].as_u64().unwrap();
        let epochs = 4.0 * parse_number(&default["epochs"]);
        for length in [
            format!(" --steps {}", 10 * steps),
            format!(" --epochs {epochs}"),
        ] {
            let long = train(&length);
            assert!(long["steps"] == long["planned_steps"] && long["stage_end"] == steps);
            assert!(parse_number(&long["val_loss"]) <= parse_number(&default["val_loss"]));
            for (ours, theirs) in read_log(&sandbox).iter().zip(&default_log) {
                assert_eq!(ours["val_loss"], theirs["val_loss"]);
            }
        }
    }
}

#[test]
fn timed_run_stops_after_a_cycle_without_gain_and_can_be_replayed() {
    let sandbox = Sandbox::new();
    write_list(&sandbox);
    let train = "train list.txt --lines --hidden 32 --backend cpu --force --json";
    // The limit is long enough that the clock shortens no cycle.
    let outcome = sandbox.run(&format!("{train} --time 1h --seed 1"));
    assert!(outcome.stderr.contains("ended before its time limit"));
    let summary = outcome.parse_json();
    assert!(summary["exhausted"] == true && summary["interrupted"] == false);

    let model = sandbox.read(MODEL);
    let replay = summary["replay"].as_str().unwrap();
    sandbox
        .run(&format!("{} {replay}", train.replace(" --hidden 32", "")))
        .assert_success();
    assert!(sandbox.read(MODEL) == model);
}

#[test]
fn run_resumes_bit_for_bit_within_and_between_cycles() {
    let sandbox = Sandbox::new();
    sandbox.write("prose.txt", crate::common::generate_prose(60));
    let continue_run = |_: Event| ControlFlow::Continue(());
    for ngrams in [Ngrams::Rows(0), Ngrams::Rows(200)] {
        let options = TrainOptions {
            force: true,
            ngrams,
            ..build_tiny_options(&sandbox, 700)
        };
        let whole = charrnn::train(&options, continue_run).unwrap();
        let cycle_end = whole.plan.cycle_end_step.unwrap();
        for step in [cycle_end - 3, cycle_end, 2 * cycle_end] {
            charrnn::train(&options, stop_at_step(step)).unwrap();
            let rest = TrainOptions {
                resume: true,
                length: None,
                ..options.clone()
            };
            let resumed = charrnn::train(&rest, continue_run).unwrap();
            assert_eq!(resumed.progress.val_loss, whole.progress.val_loss);
            assert_eq!(resumed.best_step, whole.best_step);
        }
    }
}

#[test]
fn warm_restart_is_announced() {
    let sandbox = Sandbox::new();
    write_list(&sandbox);
    let command = "train list.txt --lines --hidden 32 --seed 1 --backend cpu --epochs 30 --json";
    let output = sandbox.run(command);
    let stderr = output.stderr.clone();
    let cycle_end = &output.parse_json()["stage_end"];
    assert!(
        stderr.contains(&format!("warm restart after step {cycle_end}:")),
        "{stderr}"
    );
}

#[test]
fn overfitted_run_saves_its_weight_average_with_scaled_logits() {
    let sandbox = Sandbox::new();
    write_list(&sandbox);
    let list = sandbox.read("list.txt");
    let (training_items, validation_items) = list.split_at(list.len() / 2);
    sandbox.write("list.txt", training_items);
    sandbox.write("validation.txt", validation_items);
    let read_floats = |file: &str, name: &str| -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&read_tensor_bytes(&sandbox.read(file), name))
    };
    let options = TrainOptions {
        texts: vec![Text::Path(sandbox.path("list.txt"))],
        val_texts: vec![Text::Path(sandbox.path("validation.txt"))],
        lines: true,
        force: true,
        lr: Some(0.2),
        weight_decay: Some(0.0),
        val_every: Some(Interval::Steps(1000)),
        ..build_tiny_options(&sandbox, 60)
    };
    charrnn::train(&options, stop_at_step(59)).unwrap();
    let partial_average = read_floats(RESUME, "average.head.weight");
    let count = parse_number(&read_trainer_state(&sandbox)["schedule"]["averaged"]) as f32;
    // Each of the steps from 43 to 59 is a snapshot.
    assert_eq!(count, 17.0);

    sandbox.train("--resume");
    let scale = parse_number(&read_training_metadata(&sandbox)["head_scale"]) as f32;
    assert!((0.8..0.95).contains(&scale), "{scale}");
    let last_weights = read_floats(RESUME, "current.head.weight");
    for (index, saved) in read_floats(MODEL, "head.weight").into_iter().enumerate() {
        let average = (count * partial_average[index] + last_weights[index]) / (count + 1.0);
        assert!((saved - scale * average).abs() < 1e-5, "{index}");
    }
}
