//! `train` and `generate` on the simulator, configured as each of seven common cards.

use super::cuda_simulator::{assert_close, sandbox, take_launches};

const SHAKESPEARE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/shakespeare.txt");

/// One layer of the default model's width, with n-grams, dropout and Muon.
const TRAIN: &str = "train shakespeare.txt --layers 1 --hidden 128 --embed 32 --ngrams 200 \
                     --dropout 0.1 --seq-len 8 --batch-size 16 --steps 3 --val-fraction 0.002 \
                     --seed 1 --json";

/// Asserts that `card` trains on `expected_variant` and samples with the fused kernel, that nothing
/// falls back, and that the results are the CPU's.
fn assert_card_matches_cpu(card: &str, expected_variant: &str) {
    let Some(sandbox) = sandbox(&[("SIM_CARD", card)]) else {
        return;
    };
    let text = std::fs::read_to_string(SHAKESPEARE).unwrap();
    sandbox.write(
        "shakespeare.txt",
        String::from_iter(text.chars().take(60_000)),
    );
    let run = |command: &str, backend: &str| {
        let output = sandbox.run(&format!("{command} --backend {backend}"));
        assert!(!output.stderr.contains("not using"), "{}", output.stderr);
        output.parse_json()
    };

    let cuda = run(&format!("{TRAIN} -o cuda"), "cuda");
    let cpu = run(&format!("{TRAIN} -o cpu --precision f32"), "cpu");
    assert_eq!(cuda["variant"], expected_variant);
    assert_close(&cuda["val_loss"], &cpu["val_loss"], 2e-3);

    // The built-in model's padded vocabulary is not a multiple of the 32 blocks of a large group.
    take_launches(&sandbox);
    let generate = "generate -m builtin --prompt KING --length 8 --seed 1 --json";
    let cpu = run(&format!("{generate} --precision f32"), "cpu");
    assert_eq!(run(generate, "cuda")["text"], cpu["text"]);
    let launches = take_launches(&sandbox);
    let has_launched = |prefix| launches.iter().any(|it| it.kernel.starts_with(prefix));
    assert!(has_launched("generate_") && !has_launched("sample_token"));
}

#[test]
fn gtx_1660_matches_the_cpu() {
    assert_card_matches_cpu("GTX 1660", "block");
}

#[test]
fn t4_matches_the_cpu() {
    assert_card_matches_cpu("T4", "block");
}

#[test]
fn rtx_3060_matches_the_cpu() {
    assert_card_matches_cpu("RTX 3060", "block");
}

#[test]
fn a100_matches_the_cpu() {
    assert_card_matches_cpu("A100", "block");
}

#[test]
fn rtx_4090_matches_the_cpu() {
    assert_card_matches_cpu("RTX 4090", "block");
}

#[test]
fn h100_matches_the_cpu() {
    assert_card_matches_cpu("H100", "cluster");
}

#[test]
fn rtx_5090_matches_the_cpu() {
    assert_card_matches_cpu("RTX 5090", "cluster");
}
