//! Compares whole jobs on wgpu with the CPU. The conformance suite checks single operations.

use safetensors::{Dtype, SafeTensors};

use crate::common::{Sandbox, parse_number, run_check};

const MODEL_OPTIONS: &str = "--layers 1 --hidden 16 --ngrams 2000 --seed 1 --precision f32";
const EMBED_SIZE: usize = 20;
const KEYS_PER_TOKEN: usize = 8;

/// Trains `NAME.safetensors`, and returns its n-gram table.
fn train_ngram_table(sandbox: &Sandbox, backend: &str, name: &str, options: &str) -> Vec<i8> {
    let file = format!("{name}.safetensors");
    let command = format!(
        "train prose.txt --backend {backend} -o {file} {MODEL_OPTIONS} --embed {EMBED_SIZE} \
         {options}"
    );
    sandbox.run(&command).assert_success();
    let bytes = sandbox.read(&file);
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let table = tensors.tensor("ngrams.table").unwrap();
    assert_eq!(table.dtype(), Dtype::I8);
    bytemuck::cast_slice(table.data()).to_vec()
}

/// Returns the L2 norm of the difference, relative to that of `expected`. It is not zero, because a
/// different summation order can round a table value the other way.
fn compute_relative_error(table: &[i8], expected: &[i8]) -> f64 {
    assert_eq!(table.len(), expected.len());
    let mut squared_error = 0.0;
    let mut squared_norm = 0.0;
    for (&value, &expected) in table.iter().zip(expected) {
        squared_error += (f64::from(value) - f64::from(expected)).powi(2);
        squared_norm += f64::from(expected).powi(2);
    }
    (squared_error / squared_norm).sqrt()
}

/// As in most runs, the batch has fewer n-gram entries than the table has rows.
#[test]
fn ngram_model_trains_evaluates_and_samples_as_on_the_cpu() {
    let sandbox = Sandbox::new();
    if !sandbox.has_wgpu() {
        return;
    }
    let options = "--batch-size 3 --seq-len 8 --steps 20";
    let table = train_ngram_table(&sandbox, "wgpu", "model", options);
    assert!(3 * 8 * KEYS_PER_TOKEN < table.len() / EMBED_SIZE);
    let expected_table = train_ngram_table(&sandbox, "cpu", "cpu", options);
    let error = compute_relative_error(&table, &expected_table);
    assert!(error < 1e-2, "{error}");
    assert!(table == train_ngram_table(&sandbox, "wgpu", "repeated", options));

    sandbox.write("short.txt", "The queen follows a café.\n".repeat(8));
    let evaluate_loss = |backend: &str| {
        let command = format!("eval short.txt --backend {backend} --precision f32 --json");
        parse_number(&sandbox.run(&command).parse_json()["loss"])
    };
    let difference = evaluate_loss("wgpu") - evaluate_loss("cpu");
    assert!(difference.abs() < 1e-5, "{difference}");

    // At this length, the fused loop takes several dispatches.
    let generate_texts = |backend: &str| {
        let options = "--prompt The --count 3 --length 250 --seed 2 --precision f32 --json";
        let command = format!("generate --backend {backend} {options}");
        sandbox.run(&command).parse_texts()
    };
    assert_eq!(generate_texts("wgpu"), generate_texts("cpu"));
}

/// The trie lookups take two dispatches, and the batch has more entries than the table has rows.
#[test]
fn long_sequence_trains_the_ngram_table_as_on_the_cpu() {
    let sandbox = Sandbox::new();
    if !sandbox.has_wgpu() {
        return;
    }
    let options = "--batch-size 2 --seq-len 1100 --steps 3";
    let table = train_ngram_table(&sandbox, "wgpu", "model", options);
    let expected_table = train_ngram_table(&sandbox, "cpu", "cpu", options);
    let error = compute_relative_error(&table, &expected_table);
    assert!(error < 1e-3, "{error}");
}

#[test]
fn large_ngram_cases_pass() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        let arguments = "--backend wgpu --case ngram-vocabulary --case ngram-hot-row";
        assert!(run_check(&sandbox, arguments).contains("update"));
    }
}

/// The quick conformance cases are narrow enough for resident weights.
#[test]
fn wide_layer_passes_with_streamed_weights() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        let arguments = "--backend wgpu --precision f32 --case width-300";
        assert!(run_check(&sandbox, arguments).contains("sequence"));
    }
}

/// Makes the cache path a regular file, which disables autotuning, so the first variant runs.
fn disable_autotuning(sandbox: &Sandbox) {
    sandbox.write(".cache", "");
}

/// One dispatch per time step would give over 250 for training, and 5,000 for sampling.
#[test]
fn dispatch_count_does_not_grow_with_the_sequence_length() {
    let sandbox = Sandbox::new();
    if !sandbox.has_wgpu() {
        return;
    }
    disable_autotuning(&sandbox);
    let sizes = "--layers 1 --hidden 16 --vocab 16 --batch-size 1 --seq-len 128 --count 1";
    let command = format!("bench --backend wgpu {sizes} --time 1ms --json");
    let rows = sandbox.run(&command).parse_json();
    let get_dispatch_count = |row: usize| parse_number(&rows[row]["dispatches"]);
    assert!((10.0..100.0).contains(&get_dispatch_count(0)), "{rows}");
    assert!((2.0..50.0).contains(&get_dispatch_count(1)), "{rows}");
}

/// A wide model has the largest workgroup, and so the most subgroups to combine in each reduction.
#[test]
fn wide_model_samples_in_few_dispatches() {
    let sandbox = Sandbox::new();
    if sandbox.has_wgpu() {
        disable_autotuning(&sandbox);
        let command = "bench --backend wgpu --layers 1 --hidden 256 --count 1 --time 1ms --json";
        let rows = sandbox.run(command).parse_json();
        assert!(parse_number(&rows[0]["dispatches"]) < 50.0, "{rows}");
    }
}

#[test]
fn unavailable_wgpu_backend_variable_is_named_in_the_error() {
    let mut sandbox = Sandbox::new();
    if !sandbox.has_wgpu() {
        return;
    }
    let unavailable_api = if cfg!(windows) { "metal" } else { "dx12" };
    sandbox.env.push(("WGPU_BACKEND", unavailable_api.into()));
    sandbox
        .run("check --backend wgpu")
        .assert_failure(1, "WGPU_BACKEND");
}
