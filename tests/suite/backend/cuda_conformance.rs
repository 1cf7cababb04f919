//! The CUDA kernels on the simulator, compared with the reference and with the CPU.

use super::cuda_simulator::{
    SIMULATOR_SOURCES, assert_close, find_compiler, sandbox, take_launches, train_small,
};
use crate::common::{CommandOutput, Sandbox, run_check};

#[test]
fn argument_struct_that_differs_from_the_host_does_not_compile() {
    const HOST_CHECKS: &str = "CHECK_SIZE(Arguments, 24) CHECK_NAMES(values, rows, cols, gain) \
                               CHECK_FIELD(values, Address, 0) CHECK_FIELD(rows, int, 8) \
                               CHECK_FIELD(cols, int, 12) CHECK_FIELD(gain, float, 16)";
    let sandbox = Sandbox::new();
    sandbox.write(
        "arguments.cuh",
        include_str!("../../../kernels/arguments.cuh"),
    );
    for (fields, should_compile) in [
        ("float* values; int rows; int cols; float gain;", true),
        ("float* values; int cols; int rows; float gain;", false),
        ("float* values; int rows; int cols; int gain;", false),
        ("u64 values; int rows; int cols; float gain;", false),
        ("float* values; int rows; int cols;", false),
        (
            "float* values; int rows; int cols; float gain; int extra;",
            false,
        ),
    ] {
        let Some(mut compiler) = find_compiler() else {
            return;
        };
        sandbox.write(
            "main.cpp",
            format!("#include \"arguments.cuh\"\nstruct Arguments {{ {fields} }};\n{HOST_CHECKS}"),
        );
        compiler
            .args(["-fsyntax-only", "-I", SIMULATOR_SOURCES])
            .arg(sandbox.path("main.cpp"));
        let output = CommandOutput::from(compiler.output().unwrap());
        let compiled = output.code == Some(0);
        assert_eq!(compiled, should_compile, "{fields}\n{}", output.stderr);
    }
}

/// Runs the conformance `cases` on the simulator, and asserts which variants they cover.
#[track_caller]
fn assert_conforms(
    settings: &[(&'static str, &str)],
    cases: &[&str],
    expected_variants: &[&str],
    absent_variants: &[&str],
) {
    let Some(sandbox) = sandbox(settings) else {
        return;
    };
    let mut arguments = String::from("--backend cuda");
    arguments.extend(cases.iter().flat_map(|case| [" --case ", case]));
    let variants = run_check(&sandbox, &arguments);
    for variant in expected_variants {
        assert!(variants.contains(*variant), "{variant}: {variants:?}");
    }
    for variant in absent_variants {
        assert!(!variants.contains(*variant), "{variant}: {variants:?}");
    }
}

#[test]
fn every_variant_conforms_on_hopper() {
    let variants = [
        "block",
        "cluster",
        "cooperative",
        "expanded",
        "fused",
        "library-step",
        "step",
        "update",
    ];
    assert_conforms(&[], &[], &variants, &[]);
}

#[test]
fn kernels_conform_on_turing() {
    assert_conforms(
        &[("SIM_ARCH", "75"), ("SIM_SEED", "1")],
        &["odd-sizes", "sampling"],
        &["block", "cooperative", "fused"],
        &["cluster"],
    );
}

/// Compute capability 8.6 has 100 KiB of shared memory. At 300 units the batch needs two launches.
#[test]
fn kernels_conform_on_consumer_ampere() {
    assert_conforms(
        &[("SIM_ARCH", "86"), ("SIM_SEED", "2")],
        &["many-rows", "width-300"],
        &["cooperative"],
        &["cluster"],
    );
}

/// On 16 blocks, the first model's f16 weights fit in registers and the second's in shared memory.
/// In f32, compute capability 8.6 reads both from global memory.
#[test]
fn wide_model_samples_with_and_without_clusters() {
    for arch in ["90", "86"] {
        let cases = ["sampling-256", "ngram-sampling-300"];
        assert_conforms(&[("SIM_ARCH", arch)], &cases, &["fused"], &[]);
    }
}

#[test]
fn oldest_driver_runs_hopper_without_clusters() {
    assert_conforms(
        &[("SIM_DRIVER", "12000"), ("SIM_SEED", "3")],
        &["odd-sizes", "sampling"],
        &["cooperative", "fused"],
        &["cluster"],
    );
}

#[test]
fn large_vocabulary_and_wide_cluster_conform() {
    assert_conforms(&[], &["large-vocabulary", "width-300"], &["cluster"], &[]);
}

#[test]
fn large_ngram_tables_conform() {
    let cases = ["ngram-vocabulary", "ngram-hot-row"];
    assert_conforms(&[], &cases, &["update"], &[]);
}

/// Returns whether the conformance cases of the `library-step` variant call `cublasLtMatmul`.
fn calls_cublas_lt(sandbox: &Sandbox) -> bool {
    let variants = run_check(sandbox, "--backend cuda --case odd-sizes");
    assert!(variants.contains("library-step"), "{variants:?}");
    let launches = take_launches(sandbox);
    launches.iter().any(|it| it.kernel == "cublasLtMatmul")
}

#[test]
fn cublas_lt_is_found_on_the_library_path_and_called() {
    let Some(mut sandbox) = sandbox(&[]) else {
        return;
    };
    sandbox.env.retain(|(name, _)| *name != "CHARRNN_CUBLASLT");
    assert!(calls_cublas_lt(&sandbox));
}

#[test]
fn unusable_cublas_lt_falls_back_to_our_matmul() {
    for setting in [("SIM_NO_ALGORITHM", "1"), ("CHARRNN_CUBLASLT", "prose.txt")] {
        let Some(sandbox) = sandbox(&[setting]) else {
            return;
        };
        assert!(!calls_cublas_lt(&sandbox), "{setting:?}");
    }
}

/// The projection, the output layer and their gradients reach cuBLASLt's minimum size, with each
/// transposition, with f32 results, and with an addend in the second micro-batch.
#[test]
fn training_with_large_matmuls_on_cublas_lt_matches_the_cpu() {
    let Some(sandbox) = sandbox(&[]) else { return };
    let train_on = |backend: &str| {
        let arguments = format!(
            "train prose.txt --layers 1 --hidden 64 --embed 4096 --ngrams 10 --seq-len 32 \
             --batch-size 32 --steps 2 --seed 1 --val-fraction 0.005 --optimizer adamw \
             --backend {backend} -o {backend} --json"
        );
        sandbox.run(&arguments).parse_json()["val_loss"].clone()
    };
    assert_close(&train_on("cuda"), &train_on("cpu"), 0.01);
    let launches = take_launches(&sandbox);
    assert!(launches.iter().any(|it| it.kernel == "cublasLtMatmul"));
}

/// Trains on both backends, then evaluates and samples the CPU's model on both.
fn assert_matches_cpu(ngram_count: usize) {
    let Some(sandbox) = sandbox(&[]) else { return };
    let options = format!("--ngrams {ngram_count} --steps 6 --batch-size 5 --dropout 0.1 --json");
    let cuda = train_small(&sandbox, &format!("{options} -o cuda --device 0")).parse_json();
    let cpu = train_small(&sandbox, &format!("{options} -o cpu --backend cpu")).parse_json();
    assert_eq!(cuda["backend"], "cuda");
    assert_eq!(cuda["ngrams"], ngram_count);
    assert_close(&cuda["val_loss"], &cpu["val_loss"], 0.01);

    let run = |command: &str, backend: &str| {
        let arguments = format!("{command} -m cpu --precision f32 --json --backend {backend}");
        sandbox.run(&arguments).parse_json()
    };
    sandbox.write("short.txt", "The cat sees a dog.\n");
    let eval = "eval short.txt";
    assert_close(&run(eval, "cuda")["loss"], &run(eval, "cpu")["loss"], 1e-5);
    let generate = "generate --prompt The --length 12 --seed 3 --top-k 9";
    assert_eq!(run(generate, "cuda")["text"], run(generate, "cpu")["text"]);
}

#[test]
fn training_evaluation_and_sampling_match_the_cpu() {
    assert_matches_cpu(0);
}

#[test]
fn training_evaluation_and_sampling_with_ngrams_match_the_cpu() {
    assert_matches_cpu(300);
}

/// The sequences are longer than one chunk of the lookup, and the batch's gradient sums need more
/// than one round of the update.
#[test]
fn ngram_training_on_a_large_batch_matches_the_cpu() {
    let Some(sandbox) = sandbox(&[]) else { return };
    let train_on = |backend: &str| {
        let arguments = format!(
            "train prose.txt --layers 1 --hidden 32 --embed 512 --ngrams 500 --seq-len 70 \
             --batch-size 8 --steps 2 --seed 1 --val-fraction 0.005 --optimizer adamw \
             --precision f32 --backend {backend} -o {backend} --json"
        );
        sandbox.run(&arguments).parse_json()["val_loss"].clone()
    };
    assert_close(&train_on("cuda"), &train_on("cpu"), 1e-4);
}

#[test]
fn trained_weights_do_not_depend_on_the_order_of_warps_and_writes() {
    for arch in ["90", "86"] {
        let train_with_seed = |seed| {
            let sandbox = sandbox(&[("SIM_ARCH", arch), ("SIM_SEED", seed)])?;
            let options = "--ngrams 300 --steps 3 --batch-size 9 --backend cuda -o model";
            train_small(&sandbox, options).assert_success();
            Some(sandbox.read("model"))
        };
        assert!(train_with_seed("1") == train_with_seed("2"), "sm_{arch}");
    }
}
