//! Tests that this machine cannot run. The harness counts them as passed and hides what they print,
//! so they are listed after its summary.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Mutex;

/// The names of the skipped tests, by cause.
static SKIPPED: Mutex<BTreeMap<String, BTreeSet<String>>> = Mutex::new(BTreeMap::new());

/// Records that the running test lacks `requirement`, or fails it if `CHARRNN_REQUIRE` lists that.
pub fn skip(requirement: &str, reason: impl std::fmt::Display) {
    let required = std::env::var("CHARRNN_REQUIRE").unwrap_or_default();
    let is_required = required.split(',').any(|name| name == requirement);
    assert!(!is_required, "{requirement} is required, but: {reason}");

    // The harness names each thread after its test.
    let test = std::thread::current().name().unwrap_or("?").to_owned();
    let cause = format!("{requirement}: {reason}");
    let mut skipped = SKIPPED.lock().unwrap();
    skipped.entry(cause).or_default().insert(test);
}

/// Prints the skipped tests when the process exits.
#[dtor::dtor(unsafe)]
fn print_skipped_tests() {
    let mut list = String::new();
    for (cause, tests) in SKIPPED.lock().unwrap().iter() {
        list += &format!("SKIPPED, in whole or in part, without {cause}\n");
        for test in tests {
            list += &format!("    {test}\n");
        }
    }
    std::io::stderr().write_all(list.as_bytes()).ok();
}

/// Runs a test of this executable that needs PyTorch, without it.
#[test]
fn skip_is_listed_after_the_summary_or_fails_if_required() {
    const TEST: &str = "formats::pytorch::trained_models_have_the_same_loss_in_pytorch";
    let run = |required: &str| {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", TEST]);
        command.env_remove("CHARRNN_TEST_PYTHON");
        command.env("CHARRNN_REQUIRE", required);
        command.output().unwrap()
    };
    let allowed = run("wgpu");
    let stderr = String::from_utf8(allowed.stderr).unwrap();
    assert!(allowed.status.success());
    assert!(stderr.contains("without pytorch"), "{stderr}");
    assert!(stderr.contains(TEST), "{stderr}");
    assert!(!run("wgpu,pytorch").status.success());
}
