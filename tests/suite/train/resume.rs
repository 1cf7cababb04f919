//! A run survives signals, kills and write errors, and resumes to the same result.

use std::ops::ControlFlow;
use std::time::Duration;

use charrnn::{
    BackendChoice, BackendKind, BatchSize, DeviceOptions, Length, Model, Text, TrainOptions,
};

use super::helpers::*;
use crate::common::{Random, Sandbox, TINY, parse_number};

#[test]
fn interrupted_run_resumes_to_the_same_bits() {
    let sandbox = Sandbox::new();
    // A batch of 60 on one thread runs as micro-batches, and has enough epochs for averaging.
    for (lines, batch_size) in [(false, 8), (true, 8), (false, 60)] {
        let options = |name| TrainOptions {
            texts: vec![Text::Path(sandbox.path("prose.txt"))],
            output: Some(sandbox.path(name)),
            force: true,
            lines,
            val_split: Some(charrnn::ValSplit::End),
            hidden: Some(20),
            seq_len: Some(12),
            batch_size: BatchSize::Fixed(batch_size),
            dropout: Some(0.1),
            length: Some(Length::Steps(120)),
            seed: Some(5),
            device: DeviceOptions {
                backend: BackendChoice::Only(BackendKind::Cpu),
                threads: Some(1),
                ..Default::default()
            },
            ..Default::default()
        };
        charrnn::train(&options("whole"), |_| ControlFlow::Continue(())).unwrap();
        assert!(
            charrnn::train(&options("interrupted"), stop_at_step(101))
                .unwrap()
                .interrupted
        );
        assert_eq!(
            String::from_utf8_lossy(&sandbox.read("interrupted.resume"))
                .contains("average.head.bias"),
            batch_size == 60
        );
        std::fs::remove_file(sandbox.path("interrupted")).unwrap();
        assert_eq!(
            sandbox
                .run("train --resume -o interrupted --backend cpu --threads 1 --json")
                .parse_json()["steps"],
            120
        );
        assert!(sandbox.read("whole") == sandbox.read("interrupted"));
        let last = |name| read_tensor_bytes(&sandbox.read(name), "current.rnn.weight_hh_l0");
        assert!(last("whole.resume") == last("interrupted.resume"));
    }
}

#[test]
fn saved_model_has_the_reported_loss_and_training_ignores_the_validation_text() {
    let sandbox = Sandbox::new();
    let text = crate::common::generate_prose(40);
    // Short enough to be validated in one chunk, as `eval` reads it.
    let (trained, held_out) = text.split_at(text.len() - 100);
    let fraction = 99.5 / text.len() as f64;
    let train = |name: &str, tail: &str| {
        sandbox.write("text", format!("{trained}{tail}"));
        let summary = sandbox.train(&format!(
            "text -o {name} --epochs 8 --val-fraction {fraction} --val-split end --precision f32"
        ));
        let resume = sandbox.read(&format!("{name}.resume"));
        (summary, read_tensor_bytes(&resume, "current.head.weight"))
    };
    let (summary, current) = train("model", held_out);
    sandbox.write("tail", held_out);
    let scored = sandbox
        .run("eval tail -m model --backend cpu --precision f32 --json")
        .parse_json();
    assert!(
        (parse_number(&scored["loss"]) - parse_number(&summary["val_loss"])).abs() < 1e-5,
        "{scored} {summary}"
    );

    // Other validation text leaves the training weights as they are.
    assert!(train("other", &held_out.chars().rev().collect::<String>()).1 == current);
}

#[test]
fn thirty_kills_each_leave_files_that_load_and_resume() {
    let sandbox = Sandbox::new();
    let mut random = Random(3);
    sandbox.train("prose.txt --steps 5");
    for _ in 0..30 {
        let mut child = start_run(
            &sandbox,
            "--resume --steps 300 --save-every 0 --backend cpu",
        );
        std::thread::sleep(Duration::from_micros(random.next_below(20_000) as u64));
        child.kill().unwrap();
        child.wait().unwrap();
        Model::load(sandbox.path("model.safetensors")).unwrap();
    }
    assert!(
        parse_number(
            &sandbox
                .run("train --resume --backend cpu --json")
                .parse_json()["steps"]
        ) >= 305.0
    );
}

#[cfg(unix)]
#[test]
fn signals_save_and_a_forced_run_replaces_only_when_finished() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 5");
    let old = sandbox.read("model.safetensors");
    for (signal, arguments) in [
        ("-INT", format!("prose.txt --force --time 60s {}", TINY)),
        ("-TERM", "--resume --backend cpu".into()),
        ("-HUP", "--resume --backend cpu".into()),
    ] {
        let child = start_run(&sandbox, &arguments);
        sandbox
            .run("train prose.txt --force")
            .assert_failure(1, "another run is writing");
        send_signal(signal, &child);
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(130));
        assert!(sandbox.read("model.safetensors") == old);
    }
    sandbox
        .run("train --resume --steps 5 --backend cpu")
        .assert_success();
    assert!(sandbox.read("model.safetensors") != old);
}

#[cfg(unix)]
#[test]
fn sighup_does_not_stop_a_run_under_nohup() {
    let sandbox = Sandbox::new();
    let mut command = std::process::Command::new("nohup");
    command
        .arg(env!("CARGO_BIN_EXE_charrnn"))
        .args(format!("train prose.txt -q --log log --steps 1500 {TINY}").split(' '))
        .current_dir(sandbox.path(""))
        .stdout(std::process::Stdio::null());
    let mut child = spawn_and_wait_for_log(&sandbox, command);
    send_signal("-HUP", &child);
    assert_eq!(child.wait().unwrap().code(), Some(0));
}

#[cfg(unix)]
#[test]
fn closed_stdout_keeps_the_plot_and_the_exit_code() {
    let sandbox = Sandbox::new();
    for (length, code) in [("--steps 500", 0), ("--time 60s", 130)] {
        let arguments = format!("prose.txt --force --plot {code}.svg {length} {TINY}");
        let mut child = start_run(&sandbox, &arguments);
        drop(child.stdout.take());
        if code != 0 {
            send_signal("-INT", &child);
        }
        assert_eq!(child.wait().unwrap().code(), Some(code));
        assert!(sandbox.read(&format!("{code}.svg")).starts_with(b"<svg"));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn file_size_limit_is_an_error_that_keeps_the_last_save() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 5");
    let before = read_both_files(&sandbox);
    // A limit on file sizes fails a write halfway, as a full disk does.
    let script = format!(
        "ulimit -f 20; exec '{}' train --resume --steps 5 --backend cpu",
        env!("CARGO_BIN_EXE_charrnn")
    );
    let output = std::process::Command::new("sh")
        .args(["-c", &script])
        .current_dir(sandbox.path(""))
        .output()
        .unwrap();
    crate::common::CommandOutput::from(output)
        .assert_failure(1, "at step 5; --resume continues the run");
    assert!(read_both_files(&sandbox) == before);
}

#[test]
fn resuming_extends_and_refuses_what_has_changed() {
    let sandbox = Sandbox::new();
    let first = sandbox.train("prose.txt --steps 20");
    assert!(
        sandbox
            .run("train --resume --backend cpu")
            .assert_success()
            .stderr
            .contains("already finished")
    );
    let longer = sandbox
        .run(
            "train --resume --steps 30 --backend cpu --precision f32 --max-memory 600kB \
             --threads 1 --json",
        )
        .parse_json();
    assert!(
        longer["steps"] == 50
            && parse_number(&longer["slice_size"]) < 8.0
            && parse_number(&longer["val_loss"]) < parse_number(&first["val_loss"]),
        "{longer}"
    );
    sandbox
        .run("train --resume --seq-len 99")
        .assert_failure(2, "--seq-len 99 contradicts");
    sandbox.write(
        "prose.txt",
        crate::common::generate_prose(400).replacen("cat", "act", 1),
    );
    sandbox
        .run("train --resume --steps 1")
        .assert_failure(1, "prose.txt has changed");
}

#[test]
fn divergence_keeps_the_best_model() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 50");
    let good = read_tensor_bytes(&sandbox.read("model.safetensors"), "head.weight");
    sandbox
        .run("train --resume --steps 400 --lr 1000 --backend cpu")
        .assert_failure(1, "lower --lr");
    assert!(read_tensor_bytes(&sandbox.read("model.safetensors"), "head.weight") == good);
    sandbox
        .run("train --resume --steps 5 --backend cpu")
        .assert_success();
}

#[cfg(unix)]
#[test]
fn signal_that_is_delivered_twice_still_saves_the_run() {
    let sandbox = Sandbox::new();
    // `timeout` signals the process and then its group. Both arrive here while it is stopped.
    for signals in [["-TERM", "-TERM"], ["-INT", "-TERM"], ["-HUP", "-INT"]] {
        let child = start_run(&sandbox, &format!("prose.txt --force --time 60s {TINY}"));
        std::fs::remove_file(sandbox.path(RESUME)).ok();
        for signal in ["-STOP", signals[0], signals[1], "-CONT", "-TERM"] {
            send_signal(signal, &child);
        }
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(130));
        assert!(sandbox.path(RESUME).exists(), "{signals:?}");
    }
}

#[test]
fn checkpoint_of_many_files_has_one_digest_that_detects_a_change() {
    let sandbox = Sandbox::new();
    for (index, line) in crate::common::generate_prose(300).lines().enumerate() {
        sandbox.write(&format!("texts/{index}.txt"), format!("{line}\n"));
    }
    sandbox.train("texts --steps 20");
    let documents = &read_trainer_state(&sandbox)["material"]["documents"];
    assert_eq!(documents.as_array().unwrap().len(), 1);
    assert_eq!(sandbox.train("--resume --steps 5")["steps"], 25);
    let mut text = sandbox.read("texts/123.txt");
    text.swap(1, 2);
    sandbox.write("texts/123.txt", text);
    sandbox
        .run("train --resume --steps 5")
        .assert_failure(1, "the set of input files has changed");
}

#[test]
fn released_fine_tune_resumes_in_the_middle_of_its_second_cycle() {
    const CHECKPOINT: &str = "v2-fine-tune.safetensors.resume";
    let sandbox = Sandbox::new();
    copy_fixtures(&sandbox, &[CHECKPOINT, "v1.txt"]);
    let options = TrainOptions {
        texts: vec![Text::Path(sandbox.path("v1.txt"))],
        output: Some(sandbox.path("v2-fine-tune.safetensors")),
        resume: true,
        device: build_tiny_options(&sandbox, 1).device,
        ..Default::default()
    };
    let trained = charrnn::train(&options, stop_at_step(700)).unwrap();
    let plan = &trained.plan;
    assert_eq!((trained.first_step, plan.cycle_end_step), (615, Some(693)));
    assert_eq!(
        (plan.lr, plan.dropout, plan.planned_steps),
        (0.022, 0.25, Some(200_000))
    );
    assert!(plan.initial_val_loss.is_some() && plan.may_have_seen_validation);
    assert!(trained.saved && trained.val_loss.unwrap() < 0.273);
}

#[test]
fn summary_of_a_resumed_run_has_this_calls_and_the_total_steps() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 20");
    let output = sandbox.run("train --resume --steps 5 --backend cpu");
    let stdout = output.assert_success().stdout;
    assert!(
        stdout.contains("trained: 5 steps") && stdout.contains("; 25 steps and"),
        "{stdout}"
    );
}
