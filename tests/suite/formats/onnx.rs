//! Exported models, run in ONNX Runtime.

use serde_json::{Value, json};

use crate::clients::{Clients, LABELLED_TRAIN_ARGUMENTS, generate_labelled_table};
use crate::common::{Sandbox, generate_names, generate_prose, parse_number};

const TOLERANCE: f64 = 1e-4;
const F32_OPTIONS: &str = "--backend cpu --precision f32 --json";
const EVALUATION_SCRIPT: &str = "tests/clients/score_onnx.py";
const EXAMPLE_SCRIPT: &str = "examples/generate_onnx.py";

/// Exports `model`, and returns the loss of each character of `samples` in ONNX Runtime.
#[track_caller]
fn compute_onnx_losses(
    clients: &Clients,
    sandbox: &Sandbox,
    model: &str,
    samples: &[Value],
) -> Vec<f64> {
    sandbox
        .run(&format!("export -m {model} --force"))
        .assert_success();
    sandbox.write("samples.json", json!(samples).to_string());
    let output = clients.run(sandbox, EVALUATION_SCRIPT, &["model.onnx", "samples.json"]);
    let rows: Vec<Vec<f64>> = serde_json::from_value(output.parse_json()).unwrap();
    rows.concat()
}

#[track_caller]
fn assert_eval_agrees(sandbox: &Sandbox, arguments: &str, onnx_losses: &[f64]) {
    let summary = sandbox
        .run(&format!("eval {arguments} {F32_OPTIONS}"))
        .parse_json();
    assert_eq!(summary["chars"], onnx_losses.len());
    let mean = onnx_losses.iter().sum::<f64>() / onnx_losses.len() as f64;
    assert!(
        (parse_number(&summary["loss"]) - mean).abs() < TOLERANCE,
        "{mean} {summary}"
    );
}

/// Compares ONNX Runtime's losses on `file` with those of `eval` in the mean, and with those of
/// `inspect` character by character.
#[track_caller]
fn assert_same_losses(clients: &Clients, sandbox: &Sandbox, model: &str, file: &str) {
    let text = String::from_utf8(sandbox.read(file)).unwrap();
    let is_list = sandbox
        .run(&format!("inspect -m {model} --json"))
        .parse_json()["mode"]
        == "lines";
    let samples = match is_list {
        true => Vec::from_iter(text.lines().map(|item| json!({ "text": item }))),
        false => vec![json!({ "text": text })],
    };
    let onnx_losses = compute_onnx_losses(clients, sandbox, model, &samples);
    assert_eval_agrees(sandbox, &format!("{file} -m {model}"), &onnx_losses);

    let inspections = sandbox
        .run(&format!("inspect {file} -m {model} {F32_OPTIONS}"))
        .parse_json();
    let inspections = inspections.as_array().unwrap().iter();
    let losses: Vec<f64> = inspections.filter_map(|it| it["loss"].as_f64()).collect();
    assert_eq!(losses.len(), onnx_losses.len());
    for (index, (loss, onnx_loss)) in losses.iter().zip(onnx_losses).enumerate() {
        assert!(
            (loss - onnx_loss).abs() < TOLERANCE,
            "{loss} and {onnx_loss} at {index}"
        );
    }
}

#[test]
fn losses_match_for_both_cells_on_text_and_lists_with_and_without_ngrams() {
    let Some(clients) = Clients::find() else {
        return;
    };
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", generate_names(300));
    // Each text ends with n-grams that the trie lacks.
    sandbox.write(
        "some-prose.txt",
        generate_prose(20) + "The  teeth of a lead cow.\n",
    );
    sandbox.write("some-names.txt", generate_names(30) + "almond\nk\n");
    for (text, options) in [
        ("prose.txt", "--cell lstm --ngrams 0"),
        ("prose.txt", "--cell gru --ngrams 500"),
        ("names.txt", "--cell gru --ngrams 0 --lines"),
        ("names.txt", "--cell lstm --ngrams 500 --lines"),
    ] {
        sandbox.train(&format!("{text} {options} --steps 100 --force -o model"));
        assert_same_losses(&clients, &sandbox, "model", &format!("some-{text}"));
    }
}

#[test]
fn losses_match_with_labels_and_the_example_accepts_a_label() {
    let Some(clients) = Clients::find() else {
        return;
    };
    let sandbox = Sandbox::new();
    let table = generate_labelled_table();
    sandbox.write("table.csv", &table);
    sandbox.train(&format!("{LABELLED_TRAIN_ARGUMENTS} --steps 200 -o model"));
    let rows = table.lines().skip(1).filter_map(|row| row.split_once(','));
    let samples = Vec::from_iter(rows.map(|(text, label)| json!({ "text": text, "label": label })));
    let onnx_losses = compute_onnx_losses(&clients, &sandbox, "model", &samples);
    assert_eval_agrees(
        &sandbox,
        &format!("{LABELLED_TRAIN_ARGUMENTS} -m model"),
        &onnx_losses,
    );

    let item = clients
        .run(&sandbox, EXAMPLE_SCRIPT, &["model.onnx", "KA", "loud"])
        .assert_success();
    assert!(item.stdout.starts_with("KA"), "{}", item.stdout);
}

#[test]
fn losses_match_for_multi_line_items() {
    let Some(clients) = Clients::find() else {
        return;
    };
    let sandbox = Sandbox::new();
    let couplet = |name: &str| format!("{name}\n{name}!");
    let items = Vec::from_iter(generate_names(200).lines().map(couplet));
    sandbox.write("couplets.txt", items.join("\n%\n"));
    let source = r"couplets.txt --separator \n%\n";
    sandbox.train(&format!("{source} --steps 100 -o model"));
    let samples = Vec::from_iter(items.iter().map(|item| json!({ "text": item })));
    let onnx_losses = compute_onnx_losses(&clients, &sandbox, "model", &samples);
    assert_eval_agrees(&sandbox, &format!("{source} -m model"), &onnx_losses);
}

#[test]
fn losses_match_for_the_builtin_model() {
    let Some(clients) = Clients::find() else {
        return;
    };
    let sandbox = Sandbox::new();
    let text = "ROMEO:\nIs the day so young? Zzz, quoth the xylophone.\n";
    sandbox.write("lines.txt", text);
    assert_same_losses(&clients, &sandbox, "builtin", "lines.txt");
}

#[test]
fn example_generates_text_and_items() {
    let Some(clients) = Clients::find() else {
        return;
    };
    let sandbox = Sandbox::new();
    sandbox
        .run("export -m builtin -o text.onnx")
        .assert_success();
    let text = clients
        .run(&sandbox, EXAMPLE_SCRIPT, &["text.onnx", "ROMEO:"])
        .assert_success();
    assert!(text.stdout.starts_with("ROMEO:"), "{}", text.stdout);
    assert_eq!(text.stdout.chars().count(), "ROMEO:\n".len() + 200);

    sandbox.write("names.txt", generate_names(300));
    sandbox.train("names.txt --lines --steps 200");
    sandbox.run("export").assert_success();
    let item = clients
        .run(&sandbox, EXAMPLE_SCRIPT, &["model.onnx", "ka"])
        .assert_success();
    assert!(item.stdout.starts_with("ka"), "{}", item.stdout);
    assert_eq!(item.stdout.lines().count(), 1);
    assert!(item.stdout.len() < 100, "{}", item.stdout);
}

#[test]
fn export_overwrites_a_file_only_with_force_and_never_a_model() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 50");
    let model = sandbox.read("model.safetensors");
    let metadata = sandbox.run("export -o web/model.onnx --json").parse_json();
    let exported = sandbox.read("web/model.onnx");
    let inspection = sandbox.run("inspect --json").parse_json();
    assert_eq!(metadata["vocab"], inspection["vocabulary"]);
    // Two layers of 24 units, each with two states.
    assert_eq!(metadata["state_size"], 96);

    sandbox
        .run("export -o web")
        .assert_failure(1, "is a directory");
    sandbox
        .run("export -o prose.txt")
        .assert_failure(1, "--force");
    sandbox.run("export -o prose.txt --force").assert_success();
    assert!(sandbox.read("prose.txt") == exported);
    let over_model = sandbox.run("export -o model.safetensors --force");
    over_model.assert_failure(1, "never replaces");
    assert!(sandbox.read("model.safetensors") == model);
}

#[test]
fn export_to_a_directory_path_creates_nothing() {
    let sandbox = Sandbox::new();
    let output = sandbox.run("export -m builtin -o hub/");
    output.assert_failure(1, "is a directory");
    assert!(!sandbox.path("hub").exists());
}

#[cfg(unix)]
#[test]
fn export_writes_through_a_symbolic_link() {
    let sandbox = Sandbox::new();
    sandbox.write("target.onnx", "old");
    std::os::unix::fs::symlink("target.onnx", sandbox.path("model.onnx")).unwrap();
    sandbox.run("export -m builtin --force").assert_success();
    assert!(sandbox.path("model.onnx").is_symlink());
    assert!(sandbox.read("target.onnx") != b"old");
}
