//! Helpers that the training tests share.

use std::ops::ControlFlow;
use std::process::Child;
#[cfg(unix)]
use std::sync::{Arc, atomic::AtomicBool};
use std::time::Duration;

use charrnn::{
    BackendChoice, BackendKind, BatchSize, DeviceOptions, Event, Length, Model, Text, TrainOptions,
};

use crate::common::{Sandbox, get_fixture_path};

pub const MODEL: &str = "model.safetensors";
pub const RESUME: &str = "model.safetensors.resume";

pub fn read_both_files(sandbox: &Sandbox) -> [Vec<u8>; 2] {
    [MODEL, RESUME].map(|name| sandbox.read(name))
}

/// Returns the `training` metadata of the model.
pub fn read_training_metadata(sandbox: &Sandbox) -> serde_json::Value {
    let model = Model::load(sandbox.path(MODEL)).unwrap();
    serde_json::json!(model.get_training_metadata().unwrap())
}

/// Returns the options of `Sandbox::train`, for tests that must act at a given step.
pub fn build_tiny_options(sandbox: &Sandbox, steps: u64) -> TrainOptions {
    TrainOptions {
        texts: vec![Text::Path(sandbox.path("prose.txt"))],
        output: Some(sandbox.path(MODEL)),
        hidden: Some(24),
        embed: Some(8),
        seq_len: Some(16),
        batch_size: BatchSize::Fixed(8),
        length: Some(Length::Steps(steps)),
        seed: Some(1),
        device: DeviceOptions {
            backend: BackendChoice::Only(BackendKind::Cpu),
            ..Default::default()
        },
        ..Default::default()
    }
}

pub fn stop_at_step(step: u64) -> impl Fn(Event) -> ControlFlow<()> {
    move |event| match event {
        Event::Stepped(progress) if progress.step == step => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    }
}

#[cfg(unix)]
pub fn send_signal(signal: &str, child: &Child) {
    let mut kill = std::process::Command::new("kill");
    kill.args([signal, &child.id().to_string()])
        .status()
        .unwrap();
}

pub fn read_tensor_bytes(file: &[u8], name: &str) -> Vec<u8> {
    safetensors::SafeTensors::deserialize(file)
        .unwrap()
        .tensor(name)
        .unwrap()
        .data()
        .to_vec()
}

/// Starts a run and returns once its log has a line.
pub fn start_run(sandbox: &Sandbox, arguments: &str) -> Child {
    let command = sandbox.command(&format!("train --quiet --log log {arguments}"));
    spawn_and_wait_for_log(sandbox, command)
}

/// Starts `command` and returns once `log` has a line.
pub fn spawn_and_wait_for_log(sandbox: &Sandbox, mut command: std::process::Command) -> Child {
    // A child inherits an ignored SIGHUP, as under `nohup cargo test`, but not a handled one.
    #[cfg(unix)]
    signal_hook::flag::register(
        signal_hook::consts::SIGHUP,
        Arc::new(AtomicBool::new(false)),
    )
    .unwrap();
    std::fs::remove_file(sandbox.path("log")).ok();
    let mut child = command.spawn().unwrap();
    while std::fs::metadata(sandbox.path("log")).map_or(0, |log| log.len()) == 0 {
        assert!(child.try_wait().unwrap().is_none(), "the run ended early");
        std::thread::sleep(Duration::from_millis(2));
    }
    child
}

pub fn read_log(sandbox: &Sandbox) -> Vec<serde_json::Value> {
    let text = String::from_utf8(sandbox.read("log")).unwrap();
    let parse = |line| serde_json::from_str(line).unwrap();
    text.lines().map(parse).collect()
}

/// Returns the `run` metadata of the checkpoint.
pub fn read_trainer_state(sandbox: &Sandbox) -> serde_json::Value {
    let (_, header) = safetensors::SafeTensors::read_metadata(&sandbox.read(RESUME)).unwrap();
    serde_json::from_str(&header.metadata().as_ref().unwrap()["run"]).unwrap()
}

pub fn copy_fixtures(sandbox: &Sandbox, names: &[&str]) {
    for name in names {
        sandbox.write(name, std::fs::read(get_fixture_path(name)).unwrap());
    }
}
