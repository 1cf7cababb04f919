//! Recovery from errors of the CUDA driver, on the simulator.

use super::cuda_simulator::{assert_close, find_compiler, sandbox, train_small};
use crate::common::{CommandOutput, parse_number};

const ONE_STEP: &str = "--steps 1 --batch-size 5 --backend cuda";

#[test]
fn failed_kernel_check_falls_back_to_next_variant() {
    let Some(sandbox) = sandbox(&[("SIM_BROKEN", "persistent_backward,generate")]) else {
        return;
    };
    let stderr = train_small(&sandbox, ONE_STEP).assert_success().stderr;
    assert!(
        stderr.contains("not using the `cluster` kernel"),
        "{stderr}"
    );
    let output = sandbox.run("generate --length 5 --backend cuda");
    let stderr = output.assert_success().stderr;
    assert!(
        stderr.contains("not using the fused sampling kernel"),
        "{stderr}"
    );
}

#[test]
fn failed_kernel_check_without_fallback_stops_training() {
    for (kernel, cause) in [
        ("recurrent,persistent", "no kernel passed"),
        ("dropout", "dropout failed its check"),
        ("adamw", "failed its check"),
        ("squared_norm", "failed its check"),
    ] {
        let Some(sandbox) = sandbox(&[("SIM_BROKEN", kernel)]) else {
            return;
        };
        train_small(&sandbox, &format!("{ONE_STEP} --dropout 0.1")).assert_failure(1, cause);
    }
}

#[test]
fn illegal_address_ends_the_use_of_the_card() {
    let Some(sandbox) = sandbox(&[("SIM_FAULTY", "persistent_backward")]) else {
        return;
    };
    train_small(&sandbox, ONE_STEP).assert_failure(1, "can no longer use the card");
}

/// Covers the mbarriers of a cluster, and the polling of a cooperative launch.
#[test]
fn deadlock_moves_the_job_to_the_cpu_and_the_next_run_avoids_the_kernel() {
    for clusters in ["allowed", "none"] {
        let Some(sandbox) = sandbox(&[
            ("SIM_DROPPED_WRITES", "generate"),
            ("CHARRNN_CLUSTERS", clusters),
        ]) else {
            return;
        };
        let options = "--hidden 256 --steps 1 --backend cpu";
        sandbox
            .run(&format!("train prose.txt --layers 1 {options}"))
            .assert_success();
        // With a device index, `auto` does not send so small a job straight to the CPU.
        let generate = "generate --length 5 --seed 1 --device 0";

        let first = sandbox.run(generate).assert_success().stderr;
        assert!(first.contains("deadlock"), "{first}");
        assert!(first.contains("device: cpu"), "{first}");

        let second = sandbox.run(generate).assert_success().stderr;
        assert!(!second.contains("deadlock"), "{second}");
        assert!(second.contains("in an earlier run"), "{second}");
        assert!(second.contains("device: cuda"), "{second}");
    }
}

#[test]
fn sticky_and_unknown_error_codes_are_reported() {
    const STICKY: &str = "this process can no longer use the card";
    for (code, remedy) in [
        ("226", STICKY),
        ("721", STICKY),
        ("810", STICKY),
        ("911", STICKY),
        ("987", "check the card with `nvidia-smi`"),
    ] {
        let Some(sandbox) = sandbox(&[("SIM_LOST_AFTER", "0"), ("SIM_LOST_ERROR", code)]) else {
            return;
        };
        train_small(&sandbox, ONE_STEP).assert_failure(1, &format!("(error {code}); {remedy}"));
    }
}

#[test]
fn toolkit_stub_does_not_hide_the_driver() {
    let (Some(mut sandbox), Some(mut compiler)) = (sandbox(&[]), find_compiler()) else {
        return;
    };
    // 34 is CUDA_ERROR_STUB_LIBRARY.
    sandbox.write("stubs/stub.cpp", "extern \"C\" int cuInit() { return 34; }");
    compiler.current_dir(sandbox.path("stubs")).args([
        "-shared",
        "-fPIC",
        "stub.cpp",
        "-o",
        "libcuda.so",
    ]);
    CommandOutput::from(compiler.output().unwrap()).assert_success();
    let stub_directory = sandbox.path("stubs");
    for (name, value) in &mut sandbox.env {
        if *name == "LD_LIBRARY_PATH" {
            *value = format!("{}:{value}", stub_directory.display());
        }
    }
    let output = sandbox.run("devices --backend cuda").assert_success();
    assert!(output.stdout.contains("(simulated)"), "{}", output.stdout);
}

#[test]
fn unusable_card_is_explained_or_skipped() {
    for (name, value, cause) in [
        ("SIM_DRIVER", "11080", "install NVIDIA driver 525"),
        ("SIM_INIT_ERROR", "100", "CUDA_VISIBLE_DEVICES"),
        ("SIM_INIT_ERROR", "803", "reboot"),
        ("SIM_ARCH", "61", "--backend wgpu"),
        ("SIM_CONTEXT_ERROR", "2", "out of memory"),
        ("SIM_FREE", "6000000", "lower --seq-len"),
    ] {
        let Some(sandbox) = sandbox(&[(name, value)]) else {
            return;
        };
        train_small(&sandbox, "--steps 1 --backend cuda").assert_failure(1, cause);
        let summary = train_small(&sandbox, "--steps 1 --json --device 0").parse_json();
        assert_eq!(summary["backend"], "cpu");
        sandbox.run("devices").assert_success();
    }
}

#[test]
fn failed_allocation_shrinks_the_micro_batch() {
    let Some(mut sandbox) = sandbox(&[]) else {
        return;
    };
    let options = "--steps 1 --batch-size 64 --backend cuda --json";
    let whole = train_small(&sandbox, options).parse_json();

    let free_bytes = parse_number(&whole["planned_bytes"]) - 1000.0;
    sandbox
        .env
        .push(("SIM_REALLY_FREE", free_bytes.to_string()));
    let shrunk = train_small(&sandbox, &format!("{options} --force")).parse_json();
    assert_eq!(shrunk["batch_size"], 64);
    assert!(parse_number(&shrunk["slice_size"]) < 64.0, "{shrunk}");
    assert_close(&shrunk["val_loss"], &whole["val_loss"], 1e-3);
}

#[test]
fn run_on_a_lost_device_resumes_on_the_cpu() {
    let Some(mut sandbox) = sandbox(&[]) else {
        return;
    };
    // This caches the startup check, so that the device is lost during training.
    train_small(&sandbox, &format!("{ONE_STEP} -o first")).assert_success();
    // The first save evaluates a sample of the text, which takes about 112 graph launches.
    sandbox.env.push(("SIM_LOST_AFTER", "130".into()));
    let options = "--steps 20 --batch-size 5 --backend cuda --save-every 0";
    train_small(&sandbox, options).assert_failure(1, "--resume continues");
    let resumed = sandbox.run("train --resume --backend cpu --json");
    assert_eq!(resumed.parse_json()["steps"], 20);
}

#[test]
fn integrated_card_reports_free_host_memory() {
    let Some(sandbox) = sandbox(&[("SIM_INTEGRATED", "1"), ("SIM_FREE", "6000000")]) else {
        return;
    };
    let plan = train_small(&sandbox, "--steps 1 --backend cuda --dry-run --json").parse_json();
    assert!(parse_number(&plan["free_bytes"]) > 6e6, "{plan}");
}

#[test]
fn free_memory_limits_the_batch_size() {
    let Some(sandbox) = sandbox(&[]) else { return };
    crate::runtime::memory_budget::assert_memory_decides(&sandbox, "cuda");
}
