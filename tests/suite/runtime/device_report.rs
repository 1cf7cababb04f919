//! `charrnn check --report`

use serde_json::Value;

use crate::common::{Sandbox, parse_number};

#[test]
fn report_checks_repeats_and_times_training() {
    let mut sandbox = Sandbox::new();
    sandbox.env.push(("CHARRNN_ENGINE", "portable-f32".into()));
    let output = sandbox.run("check --report --backend cpu --case adamw --time 10s --json");
    let stdout = output.assert_success().stdout;
    let rows = Vec::from_iter(
        stdout
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert_eq!(rows[1]["test"], "conformance suite");
    assert!(rows.iter().any(|row| row["variant"] == "fused"));

    let training = &rows[2];
    assert_eq!(
        training["test"],
        "train LSTM 1×128 with n-grams, batch 32 × 32"
    );
    assert_eq!(training["variant"], "portable-f32");
    assert_eq!(training["identical_bits"], true);
    assert!(parse_number(&training["error"]) < parse_number(&training["tolerance"]));
    assert!(parse_number(&training["chars_per_second"]) > 0.0);
}

#[cfg(target_os = "linux")]
#[test]
fn markdown_report_continues_after_failed_row_and_names_skipped_tests() {
    let settings = [("SIM_BROKEN", "adamw")];
    let Some(sandbox) = crate::backend::cuda_simulator::sandbox(&settings) else {
        return;
    };
    let output = sandbox.run("check --report --case adamw --precision f32 --time 0");
    let stdout = output.stdout.clone();
    output.assert_failure(1, "checks failed");
    let mut remainder = stdout.as_str();
    for expected in [
        "### cuda device 0",
        "| case adamw, lstm, f32 | update | FAILED |",
        "| step | skipped |",
        "### cpu device 0",
        "| conformance suite | update | ok |",
    ] {
        remainder = remainder
            .split_once(expected)
            .unwrap_or_else(|| panic!("{expected}: {stdout}"))
            .1;
    }
    let mut table_rows = stdout.lines().filter(|line| line.starts_with('|'));
    assert!(
        table_rows.all(|line| line.matches('|').count() == 9),
        "{stdout}"
    );
}
