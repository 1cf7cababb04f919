//! Jobs on `tests/vulkan_proxy.cpp`: software Vulkan with other adapters' limits, or with a fault.

use std::mem::offset_of;
use std::process::Command;

use ash::vk::PhysicalDeviceProperties as Properties;
use serde_json::json;

use super::wgpu_adapters::{Adapter, GPUS};
use crate::common::{CommandOutput, Sandbox, parse_number, skip};

const PROXY_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vulkan_proxy.cpp");
const MODEL_FILE: &str = "model.safetensors";
const RESUME_FILE: &str = "model.safetensors.resume";
const LOG_FILE: &str = "proxy.log";
const TINY_MODEL: &str = "--layers 1 --hidden 16 --embed 16";

/// Returns a sandbox whose only Vulkan driver is the proxy, or `None` if the test must be skipped.
fn create_proxy_sandbox() -> Option<Sandbox> {
    let mut sandbox = Sandbox::new();
    let devices = sandbox.run("devices --backend wgpu").assert_success();
    if !devices.stdout.contains("llvmpipe") {
        skip("wgpu", "Mesa's software driver is not installed");
        return None;
    }
    let library_path = sandbox.path("proxy.so");
    let mut compiler = Command::new("c++");
    compiler.args(["-shared", "-fPIC", PROXY_SOURCE, "-ldl", "-o"]);
    match compiler.arg(&library_path).output() {
        Ok(output) => CommandOutput::from(output).assert_success(),
        Err(error) => {
            skip("wgpu", format!("c++: {error}"));
            return None;
        }
    };
    let manifest = json!({
        "file_format_version": "1.0.0",
        "ICD": { "api_version": "1.1.0", "library_path": library_path },
    });
    sandbox.write("proxy.json", manifest.to_string());
    for (variable, file) in [("VK_DRIVER_FILES", "proxy.json"), ("PROXY_LOG", LOG_FILE)] {
        let path = sandbox.path(file).display().to_string();
        sandbox.env.push((variable, path));
    }
    Some(sandbox)
}

fn set_fault(sandbox: &mut Sandbox, fault: &str, argument: impl ToString) {
    sandbox.env.push(("PROXY_FAULT", fault.into()));
    let argument = argument.to_string();
    sandbox.env.push(("PROXY_FAULT_ARGUMENT", argument));
}

/// Returns how often the proxy has logged `event`, and empties the log.
fn take_event_count(sandbox: &Sandbox, event: &str) -> usize {
    let log = String::from_utf8(sandbox.read(LOG_FILE)).unwrap();
    sandbox.write(LOG_FILE, "");
    log.lines().filter(|line| *line == event).count()
}

fn set_limits(sandbox: &mut Sandbox, adapter: &Adapter) {
    // The backend uses at most 256 threads on Metal.
    let is_metal = adapter.backend == wgpu::Backend::Metal;
    let overrides = [
        (
            offset_of!(Properties, limits.max_compute_work_group_invocations),
            if is_metal { 256 } else { adapter.max_threads },
        ),
        (
            offset_of!(Properties, limits.max_compute_shared_memory_size),
            adapter.max_workgroup_bytes,
        ),
        (
            offset_of!(Properties, limits.max_per_stage_descriptor_storage_buffers),
            adapter.max_bindings.min(32),
        ),
    ];
    let overrides = overrides.map(|(offset, value)| format!("{offset}={value}"));
    sandbox.env.push(("PROXY_LIMITS", overrides.join(" ")));
    // The software driver's subgroup is one SIMD vector, of at most 16 lanes.
    let vector_bits = 32 * adapter.min_subgroup_size.unwrap().min(16);
    let vector_bits = vector_bits.to_string();
    sandbox.env.push(("LP_NATIVE_VECTOR_WIDTH", vector_bits));
}

#[test]
fn default_model_matches_the_cpu_under_the_limits_of_each_gpu() {
    let Some(mut sandbox) = create_proxy_sandbox() else {
        return;
    };
    let train = "train prose.txt --layers 1 --hidden 128 --embed 32 --ngrams 2000 --batch-size 4 \
                 --seq-len 16 --steps 5 --val-fraction 0.01 --seed 1 --force --json";
    let generate = "generate --model model.safetensors --length 30 --seed 1 --json";
    let run = |sandbox: &Sandbox, command: &str, options: &str| {
        let output = sandbox.run(&format!("{command} {options}"));
        output.assert_success()
    };
    let cpu_options = "--backend cpu --precision f32";
    let expected_loss = parse_number(&run(&sandbox, train, cpu_options).parse_json()["val_loss"]);

    for adapter in &GPUS {
        let name = adapter.name;
        set_limits(&mut sandbox, adapter);
        sandbox.env.push(("CHARRNN_CACHE", format!("{name}-cache")));
        let summary = run(&sandbox, train, "--backend wgpu").parse_json();
        assert_eq!(summary["variant"], "resident", "{name}");
        for notice in summary["notices"].as_array().unwrap() {
            let notice = notice.as_str().unwrap();
            assert!(notice.contains("software driver"), "{name}: {notice}");
        }
        let loss = parse_number(&summary["val_loss"]);
        let is_close = (loss - expected_loss).abs() < 5e-3;
        assert!(is_close, "{name}: loss {loss}, expected {expected_loss}");

        let expected_texts = run(&sandbox, generate, cpu_options).parse_texts();
        let output = run(&sandbox, generate, "--backend wgpu");
        assert!(
            !output.stderr.contains("its check"),
            "{name}: {}",
            output.stderr
        );
        assert_eq!(output.parse_texts(), expected_texts, "{name}");
    }
}

/// One test covers both faults, so that the startup check runs once.
#[test]
fn cpu_resumes_a_run_after_a_lost_device_or_a_dropped_submission() {
    let Some(mut sandbox) = create_proxy_sandbox() else {
        return;
    };
    for (fault, expected_error) in [
        ("device-lost", "the device was lost"),
        ("dropped-submission", "a submission was not executed"),
    ] {
        set_fault(&mut sandbox, fault, RESUME_FILE);
        let output = sandbox.run(&format!(
            "train prose.txt {TINY_MODEL} --batch-size 4 --seq-len 16 --steps 300 --backend wgpu \
             --save-every 0"
        ));
        assert!(output.stderr.contains(expected_error), "{}", output.stderr);
        assert!(!output.stderr.contains("panicked"), "{}", output.stderr);
        output.assert_failure(1, "--resume");

        let resumed = sandbox.run("train --resume --backend cpu --json");
        assert_eq!(resumed.parse_json()["steps"], 300);
        for file in [MODEL_FILE, RESUME_FILE] {
            std::fs::remove_file(sandbox.path(file)).unwrap();
        }
    }
}

/// wgpu keeps the device after a failed `vkCreateBuffer`, but loses it after a failed submission.
#[test]
fn training_uses_micro_batches_after_running_out_of_memory() {
    const BATCH_SIZE: f64 = 128.0;
    /// About 5 MiB of this is the backend's and wgpu's own buffers.
    const DEVICE_BYTES: usize = 8 << 20;
    let Some(mut sandbox) = create_proxy_sandbox() else {
        return;
    };
    let command = format!(
        "train prose.txt {TINY_MODEL} --ngrams 0 --batch-size {BATCH_SIZE} --seq-len 64 --steps 2 \
         --seed 1 --backend wgpu --precision f32 --force --json"
    );
    let expected = sandbox.run(&command).parse_json();
    assert_eq!(parse_number(&expected["slice_size"]), BATCH_SIZE);
    let expected_device_count = take_event_count(&sandbox, "device");

    for (fault, loses_device) in [
        ("buffer-out-of-memory", false),
        ("submit-out-of-memory", true),
    ] {
        set_fault(&mut sandbox, fault, DEVICE_BYTES);
        let summary = sandbox.run(&command).parse_json();
        assert!(parse_number(&summary["slice_size"]) < BATCH_SIZE, "{fault}");
        let difference = parse_number(&summary["val_loss"]) - parse_number(&expected["val_loss"]);
        assert!(difference.abs() < 1e-4, "{fault}: {difference}");
        let has_reopened = take_event_count(&sandbox, "device") > expected_device_count;
        assert_eq!(has_reopened, loses_device, "{fault}");
    }
}

/// The options give this small text the model and the batch that a 1 MB text gets by default.
#[test]
fn cold_default_run_compiles_under_35_pipelines() {
    let Some(sandbox) = create_proxy_sandbox() else {
        return;
    };
    let command = "train prose.txt --backend wgpu --hidden 128 --ngrams 2000 --batch-size 32 \
                   --seq-len 32 --steps 1 --seed 1 --json";
    assert_eq!(sandbox.run(command).parse_json()["optimizer"], "muon");
    let pipeline_count = take_event_count(&sandbox, "pipeline");
    assert!((20..35).contains(&pipeline_count), "{pipeline_count}");
}

/// Runs `command` once for each pipeline that it creates, with that pipeline's dispatches dropped.
fn assert_each_broken_pipeline_is_reported(sandbox: &mut Sandbox, command: &str) {
    sandbox.run(command).assert_success();
    let pipeline_count = take_event_count(sandbox, "pipeline");
    for index in 0..pipeline_count {
        set_fault(sandbox, "broken-pipeline", index);
        sandbox
            .env
            .push(("CHARRNN_CACHE", format!("cache-{index}")));
        let stderr = sandbox.run(command).stderr;
        let is_reported = ["its check", "a submission was not executed"]
            .iter()
            .any(|message| stderr.contains(message));
        assert!(
            is_reported,
            "pipeline {index} of {pipeline_count}: {stderr}"
        );
    }
}

#[test]
#[ignore = "slow; `.ci/cross shaders` runs this"]
fn startup_check_detects_each_broken_training_pipeline() {
    if let Some(mut sandbox) = create_proxy_sandbox() {
        // The weight gradients of 1,024 positions use split-k.
        let command = format!(
            "train prose.txt {TINY_MODEL} --ngrams 2000 --dropout 0.1 --batch-size 32 --seq-len 32 \
             --steps 1 --seed 1 --backend wgpu --force"
        );
        assert_each_broken_pipeline_is_reported(&mut sandbox, &command);
    }
}

#[test]
#[ignore = "slow; `.ci/cross shaders` runs this"]
fn startup_check_detects_each_broken_sampling_pipeline() {
    if let Some(mut sandbox) = create_proxy_sandbox() {
        sandbox.train("prose.txt --ngrams 2000 --steps 1");
        let command = "generate --model model.safetensors --prompt The --length 9 --backend wgpu";
        assert_each_broken_pipeline_is_reported(&mut sandbox, command);
    }
}
