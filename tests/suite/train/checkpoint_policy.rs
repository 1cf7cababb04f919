//! Only a model that beats the baseline replaces a model file, with a warning if it is worse.

use std::ops::ControlFlow;

use charrnn::{Event, TrainOptions};

use super::helpers::*;
use crate::common::{Sandbox, TINY, generate_prose, parse_number};

/// Returns `command` with the change that a failure's last sentence suggests.
fn apply_hint(command: &str, stderr: &str) -> String {
    let (_, hint) = stderr.split_once("Repeat the command with ").unwrap();
    let mut words: Vec<&str> = command.split(' ').collect();
    if hint.starts_with("--force") {
        words.push("--force");
    }
    for change in hint.split("a lower ").skip(1) {
        let (option, rest) = change.split_once(", such as ").unwrap();
        let value = rest.split([',', '\n']).next().unwrap();
        match words.iter().position(|word| *word == option) {
            Some(index) => words[index + 1] = value,
            None => words.extend([option, value]),
        }
    }
    words.join(" ")
}

#[test]
fn model_is_not_saved_before_it_beats_the_baseline() {
    let sandbox = Sandbox::new();
    let options = TrainOptions {
        lr: Some(1e-9),
        save_every: Some(Default::default()),
        ..build_tiny_options(&sandbox, 5)
    };
    let trained = charrnn::train(&options, |_| {
        assert!(!sandbox.path(MODEL).exists());
        ControlFlow::Continue(())
    })
    .unwrap();
    assert!(!trained.saved && trained.failure.is_some() && !sandbox.path(MODEL).exists());
}

#[test]
fn metadata_records_whether_the_run_finished() {
    let sandbox = Sandbox::new();
    let trained = charrnn::train(&build_tiny_options(&sandbox, 200), stop_at_step(9)).unwrap();
    assert!(trained.saved && trained.failure.is_none());
    assert_eq!(read_training_metadata(&sandbox)["finished"], false);
    sandbox.run("train --resume --backend cpu").assert_success();
    assert_eq!(read_training_metadata(&sandbox)["finished"], true);
}

#[test]
fn run_that_misses_the_baseline_saves_nothing_and_fails() {
    let sandbox = Sandbox::new();
    let diverging = format!("train prose.txt --force --steps 10 --lr 40 {TINY}");
    sandbox
        .run(&diverging)
        .assert_failure(1, "no model was saved");
    let idle = format!("train prose.txt --steps 2 --lr 1e-9 {TINY}");
    sandbox.run(&idle).assert_failure(1, "a longer run");
    assert!(!sandbox.path(MODEL).exists() && !sandbox.path(RESUME).exists());

    sandbox.train("prose.txt --steps 100");
    let good = read_both_files(&sandbox);
    sandbox
        .run(&diverging)
        .assert_failure(1, "was not replaced");
    sandbox
        .run("train --resume --steps 10 --lr 40 --backend cpu")
        .assert_failure(1, "from step 100");
    assert!(read_both_files(&sandbox) == good);
}

#[test]
fn stopping_a_diverged_run_keeps_both_files() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 100 --val-fraction 0");
    let good = read_both_files(&sandbox);
    for step in [101, 110] {
        let options = TrainOptions {
            resume: true,
            lr: Some(100.0),
            ..build_tiny_options(&sandbox, 500)
        };
        let trained = charrnn::train(&options, stop_at_step(step)).unwrap();
        assert!(
            trained
                .failure
                .unwrap()
                .to_string()
                .contains("a lower `lr`")
        );
        assert!(read_both_files(&sandbox) == good);
    }
}

#[test]
fn without_validation_an_unfinished_run_keeps_its_better_model() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 200 --val-fraction 0");
    let good = sandbox.read(MODEL);
    let options = TrainOptions {
        resume: true,
        lr: Some(0.5),
        ..build_tiny_options(&sandbox, 500)
    };
    let trained = charrnn::train(&options, stop_at_step(215)).unwrap();
    assert!(trained.failure.is_none() && !trained.saved && sandbox.read(MODEL) == good);
}

#[test]
fn failure_hint_names_the_hyperparameter_and_works() {
    for (first, options, blamed_flag, other_flag) in [
        (true, "--resume --lr 50", "--lr", "--weight-decay"),
        (
            true,
            "--resume --lr 0.1 --weight-decay 100",
            "--weight-decay",
            "--lr",
        ),
        (false, "prose.txt --lr 40", "--lr", "--weight-decay"),
    ] {
        let sandbox = Sandbox::new();
        if first {
            sandbox.train("prose.txt --steps 60 --val-fraction 0");
        }
        let command = format!("train {options} --steps 150 --save-every 0 {TINY}");
        let failed = sandbox.run(&command);
        let stderr = failed.stderr.clone();
        failed.assert_failure(1, &format!("a lower {blamed_flag}"));
        assert!(!stderr.contains(other_flag), "{stderr}");
        sandbox.run(&apply_hint(&command, &stderr)).assert_success();
        assert_eq!(read_training_metadata(&sandbox)["finished"], true);
    }
}

#[test]
fn harmful_extension_is_reported() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 200");
    let good = sandbox.read(MODEL);
    let outcome = sandbox
        .run("train --resume --steps 10 --lr 1.5 --backend cpu")
        .assert_success();
    assert!(
        outcome.stderr.contains("made it worse"),
        "{}",
        outcome.stderr
    );
    assert!(!outcome.stderr.contains("overfits") && sandbox.read(MODEL) == good);
}

#[test]
fn worse_model_gives_a_warning() {
    let sandbox = Sandbox::new();
    let stderr = |arguments: &str| {
        sandbox
            .run(&format!("train -q {arguments} {TINY}"))
            .assert_success()
            .stderr
    };
    assert_eq!(stderr("prose.txt --steps 200"), "");
    let tuning = format!("prose.txt -o tuned --init-from {MODEL} --steps 5 --lr 0.5");
    assert!(stderr(&tuning).contains("worse than the one that it started from"));
    assert!(stderr("prose.txt --force --steps 20").contains("worse than the one that it replaced"));
    assert_eq!(stderr("prose.txt --force --steps 60"), "");
    // Losses on other texts do not compare.
    sandbox.write("other.txt", generate_prose(500));
    assert_eq!(stderr("other.txt --force --steps 10"), "");
}

#[test]
fn resume_rejects_another_runs_model() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 100");
    let better = sandbox.read(MODEL);
    sandbox.train("prose.txt --steps 20 --force");
    let own = sandbox.read(MODEL);

    sandbox.write(MODEL, &better);
    for length in ["", " --steps 5"] {
        sandbox
            .run(&format!("train --resume{length}"))
            .assert_failure(1, "not the model of the run");
        assert!(sandbox.read(MODEL) == better);
    }
    sandbox
        .run("train --resume --force --backend cpu")
        .assert_success();
    assert!(sandbox.read(MODEL) == own);
}

#[test]
fn failed_save_is_retried() {
    let sandbox = Sandbox::new();
    let options = TrainOptions {
        save_every: Some(Default::default()),
        ..build_tiny_options(&sandbox, 20)
    };
    // A file cannot replace a directory.
    let mut failures = 0;
    let trained = charrnn::train(&options, |event| {
        match event {
            Event::Planned(_) => std::fs::create_dir(sandbox.path(MODEL)).unwrap(),
            Event::SaveFailed(_) => {
                failures += 1;
                std::fs::remove_dir(sandbox.path(MODEL)).unwrap();
            }
            _ => {}
        }
        ControlFlow::Continue(())
    });
    assert!(trained.unwrap().saved && failures == 1);
}

#[test]
fn failed_last_checkpoint_still_saves_the_model_and_gives_a_hint() {
    let sandbox = Sandbox::new();
    let options = build_tiny_options(&sandbox, 20);
    let error = charrnn::train(&options, |event| {
        if let Event::Planned(_) = event {
            std::fs::create_dir(sandbox.path(RESUME)).unwrap();
        }
        ControlFlow::Continue(())
    });
    let error = error.unwrap_err().to_string();
    assert!(
        error.contains("from step 20") && error.contains("`init_from`"),
        "{error}"
    );
    assert!(parse_number(&read_training_metadata(&sandbox)["val_loss"]) > 0.0);
}

#[test]
fn model_copied_to_the_output_during_a_run_is_not_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 5 -o other");
    let other_model = sandbox.read("other");
    let options = TrainOptions {
        save_every: Some(Default::default()),
        ..build_tiny_options(&sandbox, 40)
    };
    let result = charrnn::train(&options, |event| {
        if matches!(event, Event::Stepped(progress) if progress.step == 30) {
            sandbox.write(MODEL, &other_model);
        }
        ControlFlow::Continue(())
    });
    let error = result.unwrap_err().to_string();
    assert!(
        error.contains("put there during the run") && error.contains("at step 40"),
        "{error}"
    );
    sandbox
        .run("train --resume")
        .assert_failure(1, "not the model of the run");
    assert!(sandbox.read(MODEL) == other_model);
    assert_eq!(sandbox.train("--resume --force")["best_step"], 40);
    assert_eq!(read_training_metadata(&sandbox)["steps"], 40);
}

#[test]
fn extension_without_validation_does_not_replace_a_better_model() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 200 --val-fraction 0");
    let better_model = sandbox.read(MODEL);
    let output = sandbox.run("train --resume --steps 5 --lr 0.5 --backend cpu -q");
    assert!(
        output
            .assert_success()
            .stderr
            .contains("holds the model from step 200")
    );
    assert!(sandbox.read(MODEL) == better_model);
    sandbox.train("--resume --force");
    assert_eq!(read_training_metadata(&sandbox)["steps"], 205);
}

#[test]
fn extension_that_would_overfit_an_unvalidated_ngram_table_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --epochs 1 --ngrams 500 --val-fraction 0");
    let files = read_both_files(&sandbox);
    sandbox
        .run("train --resume --steps 30")
        .assert_failure(2, "at least --epochs 1");
    assert!(read_both_files(&sandbox) == files);
    assert_eq!(sandbox.train("--resume --epochs 1")["output"], MODEL);
}
