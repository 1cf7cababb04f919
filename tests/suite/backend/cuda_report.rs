//! A smoke test of `benches/gpu_report.py` on the CUDA simulator.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::cuda_simulator;
use crate::common::CommandOutput;

/// Replaces compute-sanitizer. `memcheck` runs the requested cases on the CPU, which is quicker
/// than the simulator and rejects an unknown case too. `racecheck` reports a hazard.
const MOCK_SANITIZER: &str = r#"#!/bin/sh
tool=$2 binary=$5
shift 7
[ "$tool" = memcheck ] || { echo "========= 1 hazard"; exit 9; }
[ -n "$CHARRNN_CLUSTERS" ] || "$binary" check --backend=cpu --precision=f32 "$@" || exit
echo "========= 0 errors"
"#;

#[test]
fn gpu_report_prints_every_row_even_after_a_failure() {
    let Some(sandbox) = cuda_simulator::sandbox(&[("SIM_FREE", "1048576")]) else {
        return;
    };
    let sanitizer = "bin/compute-sanitizer";
    sandbox.write(sanitizer, MOCK_SANITIZER);
    std::fs::set_permissions(sandbox.path(sanitizer), PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!(
        "{}:{}",
        sandbox.path("bin").display(),
        std::env::var("PATH").unwrap()
    );

    let output = Command::new("python3")
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/benches/gpu_report.py"
        ))
        .args([
            env!("CARGO_BIN_EXE_charrnn"),
            "--only",
            "sanitize",
            "memory",
        ])
        .envs(sandbox.env.iter().cloned())
        .env("PATH", path)
        .output();
    let output = CommandOutput::from(output.unwrap());
    assert_eq!(output.code, Some(1), "{}", output.stderr);
    // The simulated card has 1 MiB free, and no NVML to name the process that holds the rest.
    for expected_row in [
        "| memcheck | 0 errors | ok |",
        "| memcheck, no clusters | 0 errors | ok |",
        "| racecheck | 1 hazard | FAILED |",
        "| racecheck, no clusters | 1 hazard | FAILED |",
        "| nearly full card | ",
        "| full card | 1 MiB free: ran on cpu, tried_cuda=True, names_holder=False | FAILED |",
    ] {
        assert!(output.stdout.contains(expected_row), "{}", output.stdout);
    }
}
