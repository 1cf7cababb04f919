//! Batch sizing and micro-batches. The properties of plans are tested beside the code that builds them.

use crate::common::{Sandbox, parse_number};

/// Asserts that the batch size grows with the memory budget, and nearly fills it.
pub fn assert_memory_decides(sandbox: &Sandbox, backend: &str) {
    let plan_run = |options: &str| {
        let shape = "--layers 3 --hidden 1024 --seq-len 512 --ngrams 0 --threads 4";
        let arguments = format!("train --dry-run --json {shape} --backend {backend} {options}");
        sandbox.run(&arguments).parse_json()
    };
    // The smallest plan depends on the device's number format and scratch memory.
    let min_bytes = parse_number(&plan_run("--batch-size 1")["planned_bytes"]);
    for batch in ["auto", "max"] {
        let batch_sizes = [1.1, 1.35, 1.6].map(|factor| {
            let budget = (factor * min_bytes).round();
            let plan = plan_run(&format!("--batch-size {batch} --max-memory {budget}"));
            assert_eq!(plan["limited_by"], "memory", "{plan}");
            let planned_bytes = parse_number(&plan["planned_bytes"]);
            assert!((0.7 * budget..=budget).contains(&planned_bytes), "{plan}");
            parse_number(&plan["batch_size"])
        });
        assert!(batch_sizes.is_sorted_by(|a, b| a < b), "{batch_sizes:?}");
    }
    assert!(!sandbox.path("model.safetensors").exists());
}

#[test]
fn memory_decides_on_the_cpu() {
    let mut sandbox = Sandbox::new();
    assert_memory_decides(&sandbox, "cpu");
    // Every processor has this kernel set, whose f32 plans are the largest.
    sandbox.env.push(("CHARRNN_ENGINE", "portable-f32".into()));
    assert_memory_decides(&sandbox, "cpu");
}

#[test]
fn memory_decides_on_wgpu() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        assert_memory_decides(&sandbox, "wgpu");
    }
}

#[test]
fn vulkan_reports_its_budget() {
    let Ok(driver) = std::env::var("CHARRNN_TEST_BUDGET_DRIVER") else {
        return crate::common::skip(
            "vulkan-budget",
            "CHARRNN_TEST_BUDGET_DRIVER names no driver with VK_EXT_memory_budget",
        );
    };
    let mut sandbox = Sandbox::new();
    sandbox.env.push(("VK_DRIVER_FILES", driver));
    let device = &sandbox.run("devices --backend wgpu --json").parse_json()[0];
    assert_eq!(device["free_source"], "Vulkan's memory budget");
    assert!(
        (1.0..=parse_number(&device["total_bytes"])).contains(&parse_number(&device["free_bytes"]))
    );
}

#[test]
fn plan_names_what_limits_the_batch_size() {
    let sandbox = Sandbox::new();
    let get_limit = |arguments: &str| {
        sandbox
            .run(&format!("train --dry-run --json --backend cpu {arguments}"))
            .parse_json()["limited_by"]
            .clone()
    };
    assert_eq!(get_limit("--preset quick"), "learning");
    assert_eq!(get_limit("prose.txt --batch-size max"), "corpus");
    assert_eq!(get_limit("--batch-size 500"), "user");
    sandbox
        .run("train --backend cpu --max-memory 1MiB")
        .assert_failure(1, "--max-memory allows 1.0 MiB; lower --seq-len");
}

#[test]
fn micro_batches_match_the_whole_batch_on_the_cpu() {
    assert_micro_batches_match_whole_batch(&Sandbox::new(), "cpu");
}

#[test]
fn micro_batches_match_the_whole_batch_on_wgpu() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        assert_micro_batches_match_whole_batch(&sandbox, "wgpu");
    }
}

fn assert_micro_batches_match_whole_batch(sandbox: &Sandbox, backend: &str) {
    let arguments = format!(
        "train prose.txt --backend {backend} --precision f32 --threads 2 --hidden 32 \
         --batch-size 13 --steps 12 --dropout 0.2 --seed 1 --json"
    );
    let whole = sandbox.run(&arguments).parse_json();
    let split = sandbox
        .run(&format!(
            "{arguments} -o split --max-memory {}",
            (parse_number(&whole["planned_bytes"]) * 0.6) as u64
        ))
        .parse_json();
    assert!(
        whole["slice_size"] == 13 && parse_number(&split["slice_size"]) < 7.0,
        "{whole} {split}"
    );
    assert!(
        (parse_number(&whole["val_loss"]) - parse_number(&split["val_loss"])).abs() < 1e-4,
        "{whole} {split}"
    );
}

#[test]
fn evaluation_and_sampling_fit_a_memory_budget() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 20");
    let run_with_and_without_limit = |arguments: &str| {
        ["", " --max-memory 400kB"].map(|limit| {
            sandbox.run(&format!(
                "{arguments} --backend cpu --threads 2 --json{limit}"
            ))
        })
    };
    let [unlimited, limited] = run_with_and_without_limit("eval prose.txt --window 20")
        .map(|output| parse_number(&output.parse_json()["loss"]));
    assert!((unlimited - limited).abs() < 1e-6);
    let [unlimited, limited] =
        run_with_and_without_limit("generate --count 90 --length 20 --seed 1")
            .map(|output| output.parse_texts());
    assert!(unlimited == limited && unlimited.len() == 90);
}
