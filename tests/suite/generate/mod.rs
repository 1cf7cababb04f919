//! Tests of `src/generate`.

mod constrained_decoding;
mod lists;
mod novelty;
mod prompts;
mod repetition;
mod sampling;
mod stepper;

use serde_json::Value;

use crate::common::{CommandOutput, Sandbox, generate_names};

/// Returns a sandbox whose `model.safetensors` was trained on the list in its `names.txt`.
fn create_list_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", generate_names(600));
    sandbox.train("names.txt --lines --steps 200");
    sandbox
}

#[track_caller]
fn parse_samples(output: CommandOutput) -> Vec<Value> {
    let stdout = output.assert_success().stdout;
    let samples = stdout.lines().map(serde_json::from_str);
    samples.collect::<Result<_, _>>().unwrap()
}

#[track_caller]
fn generate_text(sandbox: &Sandbox, arguments: &str) -> String {
    let output = sandbox.run(&format!("generate {arguments}"));
    output.assert_success().stdout
}

#[track_caller]
fn generate_texts(sandbox: &Sandbox, arguments: &str) -> Vec<String> {
    let output = sandbox.run(&format!("generate {arguments} --json"));
    output.parse_texts()
}

fn list_backends(sandbox: &Sandbox) -> Vec<&'static str> {
    match sandbox.has_wgpu() {
        true => vec!["cpu", "wgpu"],
        false => vec!["cpu"],
    }
}
