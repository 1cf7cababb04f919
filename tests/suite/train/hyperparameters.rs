//! A run's hyperparameters, length and thread count.

use super::helpers::*;
use crate::common::{Sandbox, TINY, parse_number};

#[test]
fn extension_gets_the_defaults_of_the_total_length_except_overrides() {
    let sandbox = Sandbox::new();
    let plan = |arguments: &str| sandbox.train(&format!("{arguments} --dry-run"));
    let short = plan("prose.txt --steps 20");
    sandbox.train("prose.txt --steps 20");
    let extended = plan("--resume --steps 980");
    let long = plan("prose.txt --steps 1000");
    for key in ["dropout", "averages", "lr", "weight_decay"] {
        assert_eq!(extended[key], long[key], "{key}");
        assert_eq!(plan("--resume")[key], short[key], "{key}");
    }
    assert!(short["dropout"] == 0.0 && parse_number(&long["dropout"]) > 0.0);
    assert!(short["averages"] == false && long["averages"] == true);

    sandbox.train("prose.txt --steps 20 --force --dropout 0");
    sandbox.train("--resume --steps 5 --lr 0.03125");
    let extended = plan("--resume --steps 975");
    assert!(
        extended["dropout"] == 0.0 && extended["lr"] == 0.03125,
        "{extended}"
    );
    assert_eq!(extended["weight_decay"], long["weight_decay"]);
}

#[test]
fn version_1_run_keeps_all_hyperparameters_when_extended() {
    let sandbox = Sandbox::new();
    copy_fixtures(&sandbox, &["v1.safetensors.resume", "v1.txt"]);
    let resume = "train v1.txt --resume -o v1.safetensors --backend cpu --dry-run --json";
    let saved = sandbox.run(resume).parse_json();
    let extended = sandbox.run(&format!("{resume} --epochs 50")).parse_json();
    assert!(
        ["dropout", "lr", "weight_decay"]
            .iter()
            .all(|key| saved[key] == extended[key])
    );
}

/// A unit test checks on a simulated clock how the learning rate follows the time.
#[test]
fn time_limit_is_the_schedules_length() {
    let sandbox = Sandbox::new();
    // A loaded machine may take a single step, which need not beat the baseline from scratch.
    sandbox.train("prose.txt --steps 50");
    let summary = sandbox.train("--resume --time 200ms --lr 0.001");
    assert!(summary["interrupted"] == false && summary["planned_steps"].is_null());

    let schedule = &read_trainer_state(&sandbox)["schedule"];
    assert_eq!(schedule["span"]["seconds"], 0.2);
    assert!(parse_number(&schedule["seconds_done"]) >= 0.2);
    assert_eq!(
        parse_number(&schedule["steps_done"]),
        parse_number(&summary["steps"]) - 50.0
    );
}

#[test]
fn default_shape_learns_the_built_in_text() {
    let summary = Sandbox::new()
        .run("train --steps 40 --seed 1 --backend cpu --json")
        .parse_json();
    assert!(summary["cell"] == "lstm" && parse_number(&summary["ngrams"]) > 0.0);
    let gain = parse_number(&summary["baseline_loss"]) - parse_number(&summary["val_loss"]);
    assert!(gain > 0.7, "{summary}");
}

#[test]
fn sixteen_threads_learn_what_one_does() {
    let sandbox = Sandbox::new();
    // One batch is larger than the thread count, and one is smaller.
    for (cell, batch_size) in [("lstm", 37), ("gru", 5)] {
        let [one, sixteen] = [1, 16].map(|threads| {
            let shape = TINY.replace("--batch-size 8", &format!("--batch-size {batch_size}"));
            let arguments = format!(
                "train prose.txt --force --steps 10 --dropout 0.1 --precision f32 --cell {cell} \
                 --threads {threads} {shape}"
            );
            sandbox.run(&arguments).assert_success();
            let bytes = read_tensor_bytes(&sandbox.read(RESUME), "current.rnn.weight_hh_l0");
            bytemuck::pod_collect_to_vec::<u8, f32>(&bytes)
        });
        let differences = one.iter().zip(&sixteen).map(|(a, b)| (a - b).abs());
        let largest = differences.fold(0.0, f32::max);
        assert!(largest < 1e-4, "{cell}: {largest}");
    }
}

#[test]
fn preset_best_trains_a_wider_model_for_longer() {
    let sandbox = Sandbox::new();
    let [quick, best] = ["quick", "best"].map(|preset| {
        let command = format!("train --preset {preset} --backend cpu --dry-run --json");
        sandbox.run(&command).parse_json()
    });
    assert!(quick["hidden"] == 128 && best["hidden"] == 512 && best["embed"] == 64);
    let count_tokens = |plan: &serde_json::Value| -> f64 {
        ["planned_steps", "batch_size", "seq_len"]
            .iter()
            .map(|key| parse_number(&plan[key]))
            .product()
    };
    assert!(count_tokens(&best) > 4.0 * count_tokens(&quick));

    sandbox.write("short.txt", crate::common::generate_prose(120));
    let summary = sandbox
        .run("train short.txt --preset best --backend cpu --seed 1 --json")
        .parse_json();
    assert!(summary["hidden"] == 192 && summary["steps"] == summary["planned_steps"]);
    assert!(parse_number(&summary["val_loss"]) < 0.25 * parse_number(&summary["baseline_loss"]));
}

#[test]
fn plan_warns_of_an_adam_learning_rate_and_states_the_units_of_intervals() {
    let sandbox = Sandbox::new();
    let run = |options: &str| {
        let command = format!("train prose.txt --dry-run --backend cpu {options}");
        sandbox.run(&command).assert_success()
    };
    assert!(run("--lr 1e-3").stderr.contains("Muon needs far higher"));
    assert!(!run("--lr 0.02").stderr.contains("warning"));
    let stdout = run("--val-every 10 --save-every 10").stdout;
    assert!(
        stdout.contains("validation every 10 steps, saving every 10s"),
        "{stdout}"
    );
}
