//! Model files are exchanged in both directions with `benches/torch_peer.py`. `CHARRNN_TEST_PYTHON`
//! names a Python that has PyTorch.

use std::process::Command;

use serde_json::Value;

use crate::common::{CommandOutput, Sandbox, generate_names, parse_number, skip};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/torch_peer.py");

struct Peer {
    python: String,
}

impl Peer {
    fn find() -> Option<Self> {
        let Ok(python) = std::env::var("CHARRNN_TEST_PYTHON") else {
            skip("pytorch", "CHARRNN_TEST_PYTHON is not set");
            return None;
        };
        Some(Self { python })
    }

    fn run(&self, sandbox: &Sandbox, arguments: &str) -> Value {
        let mut command = Command::new(&self.python);
        command.arg(SCRIPT).args(arguments.split(' '));
        command.current_dir(sandbox.path(""));
        CommandOutput::from(command.output().unwrap()).parse_json()
    }
}

/// Evaluates the file `model`, and compares its loss with PyTorch's.
#[track_caller]
fn assert_same_loss(sandbox: &Sandbox, arguments: &str, expected: &Value, tolerance: f64) {
    let command = format!("eval {arguments} -m model --precision f32 --json");
    let summary = sandbox.run(&command).parse_json();
    assert_eq!(summary["chars"], expected["chars"]);
    let difference = parse_number(&summary["loss"]) - parse_number(&expected["loss"]);
    assert!(difference.abs() < tolerance, "{summary} {expected}");
}

#[test]
fn pytorch_models_have_the_same_loss_in_charrnn() {
    let Some(peer) = Peer::find() else { return };
    let sandbox = Sandbox::new();
    let mut backends = vec!["cpu"];
    if sandbox.has_wgpu() {
        backends.push("wgpu");
    }
    for (cell, window, tolerance) in [("lstm", " --window 50", 1e-4), ("gru", "", 1e-3)] {
        let make = format!("random model prose.txt --cell {cell} --hidden 37 --embed 9");
        peer.run(&sandbox, &make);
        let expected = peer.run(&sandbox, &format!("score model prose.txt{window}"));
        for backend in &backends {
            let arguments = format!("prose.txt --backend {backend}{window}");
            assert_same_loss(&sandbox, &arguments, &expected, tolerance);
        }
    }
}

#[test]
fn trained_models_have_the_same_loss_in_pytorch() {
    let Some(peer) = Peer::find() else { return };
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", generate_names(300));
    for (text, model, mode) in [
        ("prose.txt", "lstm", ""),
        ("names.txt", "gru", " --lines"),
        ("names.txt", "gru --ngrams 400", " --lines"),
    ] {
        sandbox.train(&format!(
            "{text} --cell {model}{mode} --steps 100 --force -o model"
        ));
        let expected = peer.run(&sandbox, &format!("score model {text}{mode}"));
        assert_same_loss(&sandbox, text, &expected, 1e-4);
    }
}

#[test]
fn documented_recipe_matches_eval_for_both_format_versions() {
    const MANUAL: &str = include_str!("../../../docs/model-format.md");
    const EVALUATION: &str = r#"
text = open("short.txt", encoding="utf-8").read()
targets = torch.tensor([vocab.index(char) for char in text[1:]])
loss = nn.functional.cross_entropy(logits(text[:-1]), targets).item()
json.dump({"loss": loss, "chars": len(targets)}, open("score.json", "w"))
"#;
    let Some(peer) = Peer::find() else { return };
    let sandbox = Sandbox::new();
    let recipe = MANUAL.split("```python").nth(1).unwrap();
    let recipe = recipe.split("```").next().unwrap();
    sandbox.write("recipe.py", format!("{recipe}{EVALUATION}"));
    sandbox.write("short.txt", crate::common::generate_prose(40));
    for ngrams in [0, 2000] {
        sandbox.train(&format!("prose.txt --steps 100 --force --ngrams {ngrams}"));
        let mut python = Command::new(&peer.python);
        python.arg("recipe.py").current_dir(sandbox.path(""));
        CommandOutput::from(python.output().unwrap()).assert_success();
        let expected = serde_json::from_slice(&sandbox.read("score.json")).unwrap();
        sandbox.write("model", sandbox.read("model.safetensors"));
        assert_same_loss(&sandbox, "short.txt", &expected, 1e-4);
    }
}
