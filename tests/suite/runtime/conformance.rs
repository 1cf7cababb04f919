//! The conformance suite on the CPU and on wgpu. `backend::cuda_conformance` runs it on the CUDA
//! simulator.

use std::collections::BTreeSet;
use std::path::Path;

use crate::common::{Sandbox, run_check, skip};

fn format_case_flags(names: &[&str]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("--case {name}"))).join(" ")
}

#[test]
fn cpu_passes_quick_cases() {
    let variants = run_check(&Sandbox::new(), "--backend cpu --threads 3");
    assert!(variants.contains("portable-f32"));
}

#[test]
fn cpu_passes_large_cases() {
    let cases = format_case_flags(&[
        "large-vocabulary",
        "narrow-long",
        "loop-cap",
        "width-128",
        "width-300",
        "sampling-256",
        "many-draws",
    ]);
    let variants = run_check(&Sandbox::new(), &format!("--backend cpu {cases}"));
    assert!(variants.contains("fused"));
}

/// There are more threads than some cases have rows. `width-256` is also the shape that `bench` defaults to.
#[test]
fn cpu_passes_with_many_threads() {
    let cases = format_case_flags(&["odd-sizes", "muon", "width-256", "sampling-256"]);
    let arguments = format!("--backend cpu --threads 24 {cases}");
    assert!(run_check(&Sandbox::new(), &arguments).contains("fused"));
}

/// Apple has Accelerate. Elsewhere the CBLAS that is installed with PyTorch replaces it.
#[test]
fn cpu_passes_with_cblas() {
    let mut sandbox = Sandbox::new();
    if !cfg!(target_vendor = "apple") {
        let Ok(python) = std::env::var("CHARRNN_TEST_PYTHON") else {
            return skip("pytorch", "CHARRNN_TEST_PYTHON is not set");
        };
        let library = Path::new(&python).with_file_name("../lib/libcblas.so.3");
        sandbox
            .env
            .push(("CHARRNN_CBLAS", library.display().to_string()));
    }
    let cases = format_case_flags(&[
        "odd-sizes",
        "accumulation",
        "large-vocabulary",
        "narrow-long",
        "width-300",
    ]);
    assert!(run_check(&sandbox, &format!("--backend cpu {cases}")).contains("library"));
}

#[test]
fn environment_variable_selects_kernel_set() {
    let mut sandbox = Sandbox::new();
    sandbox.env.push(("CHARRNN_ENGINE", "portable-f32".into()));
    assert_eq!(
        sandbox.train("prose.txt --steps 20")["variant"],
        "portable-f32"
    );
    sandbox.env.push(("CHARRNN_ENGINE", "abacus".into()));
    sandbox.run("generate").assert_failure(2, "portable-f32");
}

/// Operations overlap, and their tasks end, in an order that differs from run to run.
#[test]
fn overlapping_operations_give_identical_weights_in_every_run() {
    let train_weights = || {
        let sandbox = Sandbox::new();
        let arguments = "train prose.txt --layers 2 --hidden 64 --embed 32 --ngrams 500 --dropout 0.1 \
             --batch-size 32 --seq-len 32 --steps 40 --seed 1 --threads 8 --backend cpu";
        sandbox.run(arguments).assert_success();
        let bytes = sandbox.read("model.safetensors");
        let (header_len, _) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        bytes[size_of::<u64>() + header_len..].to_vec()
    };
    assert!(train_weights() == train_weights());
}

/// With one row and two threads, the layers run as a wavefront.
#[test]
fn a_long_prompt_leaves_the_same_state_on_any_number_of_threads() {
    let sandbox = Sandbox::new();
    let prompt = "Now-is-the-winter-of-our-discontent,".repeat(70);
    let generate_with_threads = |threads: usize| {
        let arguments = format!(
            "generate --prompt {prompt} --length 60 --seed 1 --backend cpu --threads {threads} --json"
        );
        let sample = sandbox.run(&arguments).parse_json();
        (sample["text"].clone(), sample["log_prob"].clone())
    };
    assert_eq!(generate_with_threads(1), generate_with_threads(2));
}

#[test]
fn wgpu_passes_quick_cases() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        assert!(run_check(&sandbox, "--backend wgpu").contains("step"));
    }
}

#[test]
fn wgpu_passes_large_cases() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        let cases = format_case_flags(&["large-vocabulary", "narrow-long", "loop-cap"]);
        assert!(run_check(&sandbox, &format!("--backend wgpu {cases}")).contains("step"));
    }
}

#[test]
fn checking_no_device_is_an_error() {
    let sandbox = Sandbox::new();
    sandbox
        .run("check --device 99")
        .assert_failure(1, "no device was checked");
    sandbox
        .run("check --backend cpu --device 99")
        .assert_failure(1, "no usable cpu device 99");
}

#[test]
fn sampling_and_optimizer_cases_run_on_every_cpu_kernel_set() {
    let arguments = format!(
        "check --backend cpu --json {}",
        format_case_flags(&["odd-sizes", "sampling", "muon"])
    );
    let rows = Sandbox::new().run(&arguments).parse_json();
    let collect_values = |case: &str, key: &str| {
        let rows = rows
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["case"] == case);
        BTreeSet::from_iter(rows.map(|row| row[key].as_str().unwrap()))
    };
    let kernel_sets = collect_values("odd-sizes", "variant");
    assert_eq!(collect_values("sampling", "kernel_set"), kernel_sets);
    assert_eq!(collect_values("muon", "kernel_set"), kernel_sets);
}
