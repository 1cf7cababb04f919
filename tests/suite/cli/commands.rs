//! The command-line interface: results, output files and usage errors.

use std::ops::ControlFlow;

use crate::common::{CommandOutput, Sandbox, TINY, parse_number};

#[test]
fn both_cells_learn_with_both_optimizers() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "held-out.txt",
        String::from_iter(crate::common::generate_prose(400).chars().skip(9400)),
    );
    for arguments in [
        "--cell lstm",
        "--cell gru",
        "--cell lstm --optimizer adamw --lr 0.02",
        "--cell gru --optimizer adamw --lr 0.02",
    ] {
        let summary = sandbox.train(&format!("prose.txt --steps 300 --force {arguments}"));
        assert!(
            parse_number(&summary["val_loss"]) < 0.35
                && parse_number(&summary["baseline_loss"]) > 2.5,
            "{arguments}: {summary}"
        );
        assert!(
            summary["steps"] == 300 && summary["batch_size"] == 8 && summary["backend"] == "cpu"
        );
        assert!(
            ["parameters", "seconds", "chars_per_second", "train_loss"]
                .iter()
                .all(|key| parse_number(&summary[key]) > 0.0)
        );
        let scored = sandbox.run("eval held-out.txt --json").parse_json();
        assert!(
            (parse_number(&scored["loss"]) - parse_number(&summary["val_loss"])).abs() < 0.05,
            "{scored} {summary}"
        );
    }
}

#[test]
fn wgpu_training_matches_the_cpu() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        let arguments = format!(
            "train prose.txt --steps 8 --precision f32 --dropout 0.1 --val-fraction 0.02 \
             --json --force {TINY}"
        );
        let [cpu, wgpu] = [arguments.clone(), arguments.replace("cpu", "wgpu")]
            .map(|arguments| sandbox.run(&arguments).parse_json());
        assert_eq!(wgpu["backend"], "wgpu");
        assert!(
            (parse_number(&cpu["val_loss"]) - parse_number(&wgpu["val_loss"])).abs() < 1e-3,
            "{cpu} {wgpu}"
        );
    }
}

#[test]
fn validation_text_never_reaches_the_optimizer() {
    let sandbox = Sandbox::new();
    let losses = ["ab", "ba"].map(|end| {
        sandbox.write("text.txt", "abba\n".repeat(180) + &end.repeat(50));
        sandbox
            .run(&format!(
                "train text.txt --val-split end --steps 40 --force {TINY}"
            ))
            .assert_success();
        crate::train::helpers::read_tensor_bytes(
            &sandbox.read("model.safetensors.resume"),
            "current.head.weight",
        )
    });
    assert_eq!(losses[0], losses[1]);
}

#[test]
fn log_and_plot_are_written_and_overwrite_nothing_else() {
    let sandbox = Sandbox::new();
    let name = if cfg!(unix) {
        "a<b>&\u{1b}.txt"
    } else {
        "a&b.txt"
    };
    sandbox.write(name, sandbox.read("prose.txt"));
    let output = sandbox
        .run(&format!(
            "train {name} --steps 30 --log log --plot plot.svg {TINY}"
        ))
        .assert_success();
    let log = String::from_utf8(sandbox.read("log")).unwrap();
    let plot = String::from_utf8(sandbox.read("plot.svg")).unwrap();
    let last: serde_json::Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    assert!(
        log.lines().count() == 30 && last["step"] == 30 && parse_number(&last["val_loss"]) > 0.0
    );
    assert!(
        plot.contains("&amp;")
            && plot.contains("validation")
            && !plot.contains("<b>")
            && !plot.contains('\u{1b}')
    );
    assert!(!output.stderr.contains('\u{1b}') && output.stdout.contains("bits per character"));

    sandbox
        .run(&format!("train prose.txt --force --log prose.txt {TINY}"))
        .assert_failure(1, "prose.txt is an output of this command");
    sandbox
        .run(&format!(
            "train prose.txt --force --plot nowhere/plot.svg {TINY}"
        ))
        .assert_failure(1, "cannot write");
    sandbox
        .run(&format!("train prose.txt -o new --plot new {TINY}"))
        .assert_failure(2, "a file of their own");
}

#[test]
fn fine_tuning_matches_characters_by_identity() {
    let sandbox = Sandbox::new();
    let base = sandbox.train("prose.txt --steps 200 -o base");
    // New characters that sort first would shift every index.
    sandbox.write(
        "more.txt",
        format!("!#\n{}", crate::common::generate_prose(400)),
    );
    let tuned = sandbox
        .run("train more.txt --init-from base --steps 1 --lr 1e-6 --backend cpu --json")
        .parse_json();
    assert_eq!(
        parse_number(&tuned["vocab"]),
        parse_number(&base["vocab"]) + 2.0
    );
    assert!(
        (parse_number(&tuned["val_loss"]) - parse_number(&base["val_loss"])).abs() < 0.03,
        "{base} {tuned}"
    );
    sandbox
        .run("train more.txt --init-from base --hidden 25 -o other")
        .assert_failure(2, "--hidden 25 contradicts");
}

#[test]
fn devices_bench_and_completions_succeed() {
    let sandbox = Sandbox::new();
    let cpu = &sandbox.run("devices --backend cpu --json").parse_json()[0];
    assert!(
        cpu["index"] == 0
            && parse_number(&cpu["free_bytes"]) <= parse_number(&cpu["total_bytes"])
            && cpu["free_source"].is_string()
    );
    let sizes = "--hidden 16 --batch-size 2 --seq-len 8 --count 3";
    let rows = sandbox
        .run(&format!("bench --backend cpu {sizes} --time 10ms --json"))
        .parse_json();
    assert!(
        rows[0]["task"] == "train"
            && rows[1]["count"] == 3
            && parse_number(&rows[1]["chars_per_second"]) > 0.0
    );
    assert!(
        sandbox
            .run("completions bash")
            .assert_success()
            .stdout
            .contains("--init-from")
    );
    sandbox
        .run("generate --backend cpu --device 1")
        .assert_failure(1, "no usable cpu device 1");
}

#[test]
fn numbers_out_of_range_are_usage_errors() {
    let sandbox = Sandbox::new();
    let never_zero = [
        (
            "train",
            "layers hidden embed seq-len batch-size epochs steps time lr threads",
        ),
        ("generate", "count top-k"),
        ("eval prose.txt", "window"),
        ("bench", "layers hidden vocab batch-size seq-len count"),
    ];
    let may_be_zero = [
        ("train", "dropout weight-decay clip val-fraction"),
        ("generate", "length temperature min-p top-p"),
    ];
    for (commands, values) in [
        (&never_zero[..], &["0", "-1", "NaN", "99999999999"][..]),
        (&may_be_zero, &["-1", "NaN", "inf", "99999999999"]),
    ] {
        for (command, option) in commands
            .iter()
            .flat_map(|(command, options)| options.split(' ').map(move |option| (command, option)))
        {
            let name = if option == "vocab" {
                "vocab".into()
            } else {
                format!("--{option}")
            };
            values.iter().for_each(|value| {
                sandbox
                    .run(&format!("{command} --{option} {value}"))
                    .assert_failure(2, &name)
            });
        }
    }
    sandbox
        .run("train --steps 1 --epochs 1")
        .assert_failure(2, "cannot be used with");
}

#[test]
fn check_and_bench_report_only_what_ran() {
    let sandbox = Sandbox::new();
    sandbox
        .run("check --device 9")
        .assert_failure(1, "no device was checked");
    let output =
        sandbox.run("bench --backend cpu --threads 1 --hidden 16 --count 5000 --time 1ms --json");
    let notices = output.stderr.clone();
    let sample_count = &output.parse_json()[0]["count"];
    assert!(parse_number(sample_count) < 5000.0);
    assert!(notices.contains(&format!("5000 sequences in batches of {sample_count}")));
}

#[test]
fn no_message_echoes_a_control_character() {
    let sandbox = Sandbox::new();
    for arguments in [
        "@",
        "train --@",
        "train --cell @",
        "train --time 1@",
        "train @",
        "generate --length @",
        "generate --max-memory 1@",
        "generate --prompt @ --match a",
        "generate --match (@",
        "generate --label @",
        "generate -m @",
        "eval prose.txt --encoding @",
        "check --case @",
    ] {
        let output = sandbox.run(&arguments.replace('@', "x\u{7}\u{1b}[2J\u{9b}"));
        let is_control = |char: char| char.is_control() && char != '\n';
        assert!(matches!(output.code, Some(1 | 2)), "{arguments}");
        assert!(!output.stderr.contains(is_control), "{:?}", output.stderr);
    }
}

#[test]
fn commands_warn_about_an_unfinished_model() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 60 -o done");
    let directory = sandbox.path("");
    let options = charrnn::TrainOptions {
        texts: vec![charrnn::Text::Path(directory.join("prose.txt"))],
        output: Some(directory.join("model.safetensors")),
        hidden: Some(24),
        length: Some(charrnn::Length::Steps(1000)),
        ..Default::default()
    };
    let stop_early = |event: charrnn::Event| match event {
        charrnn::Event::Stepped(progress) if progress.step >= 100 => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    charrnn::train(&options, stop_early).unwrap();
    for command in ["generate --length 5", "eval prose.txt", "inspect"] {
        let warns = |command: &str| {
            sandbox
                .run(command)
                .assert_success()
                .stderr
                .contains("not finished")
        };
        assert!(warns(command) && !warns(&format!("{command} -m done")));
    }
}

#[test]
fn drivers_print_nothing_without_a_display() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("devices --backend wgpu");
    let output = CommandOutput::from(command.env_remove("XDG_RUNTIME_DIR").output().unwrap());
    assert!(!output.assert_success().stderr.contains("XDG_RUNTIME_DIR"));
}
