//! The startup check on the simulator: it launches every kernel that the job launches, and detects
//! a fault in any of them.

use std::collections::{BTreeMap, BTreeSet};

use super::cuda_simulator::{sandbox, take_launches};
use crate::common::{CommandOutput, Sandbox, generate_prose};

const TRAIN: &str = "train prose.txt --steps 2 --seed 1 --val-fraction 0.005 --force";
const GENERATE: &str = "generate --prompt The --length 6 --seed 1";

/// A command on the simulator.
struct Job {
    sandbox: Sandbox,
    command: String,
}

impl Job {
    fn new(settings: &[(&'static str, &str)], command: &str) -> Option<Self> {
        Some(Self {
            sandbox: sandbox(settings)?,
            // With a device index, `auto` starts on the GPU and may fall back to the CPU.
            command: format!("{command} --device 0"),
        })
    }

    /// Samples from a model that the CPU has trained with `options` on `text`.
    fn for_sampling(settings: &[(&'static str, &str)], text: &str, options: &str) -> Option<Self> {
        let job = Self::new(settings, GENERATE)?;
        job.sandbox.write("text.txt", text);
        let train = format!("train text.txt --steps 1 --seed 1 --backend cpu {options}");
        job.sandbox.run(&train).assert_success();
        Some(job)
    }

    /// Runs the command with a further fault, and returns its notices of failed startup checks.
    fn collect_notices(&self, fault: Option<(&str, &str)>) -> Vec<String> {
        let mut command = self.sandbox.command(&self.command);
        if let Some((name, prefix)) = fault {
            let existing = self.sandbox.env.iter().filter(|(other, _)| *other == name);
            let mut prefixes = Vec::from_iter(existing.map(|(_, value)| value.as_str()));
            prefixes.push(prefix);
            let cache = self.sandbox.path(&format!("cache {prefix}"));
            command
                .env(name, prefixes.join(","))
                .env("CHARRNN_CACHE", cache);
        }
        let output = CommandOutput::from(command.output().unwrap());
        let stderr = output.assert_success().stderr;
        let notices = stderr.lines().filter(|line| line.contains("its check"));
        notices.map(str::to_owned).collect()
    }

    /// Returns the number of launches of each pair of a kernel and a module since the last call.
    fn count_launches(&self) -> BTreeMap<(String, String), usize> {
        let mut counts = BTreeMap::new();
        for launch in take_launches(&self.sandbox) {
            *counts.entry((launch.kernel, launch.module)).or_default() += 1;
        }
        counts
    }

    /// Asserts that the startup check launches each of the job's kernels from the job's module, that
    /// the job launches `kernels`, and that breaking any of those causes a new notice.
    #[track_caller]
    fn assert_kernels_are_checked(&self, kernels: &str) {
        // The second run finds the checks cached, so its launches are the job's own.
        let baseline = self.collect_notices(None);
        let first_run = self.count_launches();
        self.collect_notices(None);
        let job = self.count_launches();
        // A check that fails is not cached, and runs both times.
        if baseline.is_empty() {
            let unchecked = Vec::from_iter(job.iter().filter(|it| first_run[it.0] <= *it.1));
            assert!(unchecked.is_empty(), "not checked: {unchecked:#?}");
        }

        let launched = BTreeSet::from_iter(job.keys().map(|(kernel, _)| kernel.as_str()));
        for kernel in kernels.split_whitespace() {
            assert!(launched.contains(kernel), "{kernel}: {launched:?}");
            let notices = self.collect_notices(Some(("SIM_BROKEN", &format!("{kernel} "))));
            let is_detected = notices.iter().any(|notice| !baseline.contains(notice));
            assert!(is_detected, "{kernel}: {notices:?}");
        }
    }
}

#[test]
fn training_on_clusters_with_ngrams_dropout_and_muon_is_checked() {
    let options = "--layers 1 --hidden 64 --embed 16 --ngrams 300 --dropout 0.1 \
                   --optimizer muon --batch-size 8 --seq-len 5";
    let Some(job) = Job::new(&[], &format!("{TRAIN} {options}")) else {
        return;
    };
    job.assert_kernels_are_checked(
        "adamw apply_update cross_entropy dropout gather matmul_nn matmul_nt matmul_tn momentum \
         ngrams_add ngrams_apply ngrams_clear ngrams_find ngrams_record ngrams_sum normalize \
         persistent_backward persistent_forward squared_norm sum_rows",
    );
}

/// The weight gradients of a batch of 2,048 tokens are split-K matmuls.
#[test]
fn split_k_matmul_is_checked() {
    let options = "--layers 1 --hidden 32 --embed 16 --ngrams 0 --optimizer adamw \
                   --batch-size 32 --seq-len 64";
    let Some(job) = Job::new(&[], &format!("{TRAIN} {options}")) else {
        return;
    };
    job.assert_kernels_are_checked("matmul_split_k_reduce");
}

/// A stale flag is mistaken for new data only in a sequence of two or three tokens.
#[test]
fn cooperative_training_is_checked() {
    let options = "--layers 1 --hidden 160 --embed 16 --ngrams 0 --optimizer adamw \
                   --batch-size 8 --seq-len 3";
    let Some(job) = Job::new(&[("SIM_CARD", "T4")], &format!("{TRAIN} {options}")) else {
        return;
    };
    job.assert_kernels_are_checked("persistent_backward persistent_clear persistent_forward");
}

#[test]
fn per_step_training_is_checked_with_and_without_cublas_lt() {
    let options = "--layers 1 --hidden 32 --embed 16 --ngrams 0 --optimizer adamw \
                   --batch-size 8 --seq-len 5 --precision f32";
    for (settings, kernels) in [
        (
            &[][..],
            "recurrent_backward_step recurrent_forward_step recurrent_start",
        ),
        (
            &[("SIM_BROKEN", "recurrent_forward_step")],
            "cublasLtMatmul recurrent_backward_cells recurrent_forward_cells",
        ),
    ] {
        let Some(job) = Job::new(settings, &format!("{TRAIN} {options}")) else {
            return;
        };
        job.assert_kernels_are_checked(kernels);
    }
}

#[test]
fn fused_sampling_is_checked() {
    let text = generate_prose(100);
    for (card, options, kernels) in [
        (
            "default",
            "--layers 1 --hidden 64 --ngrams 300",
            "generate_in_registers",
        ),
        (
            "GTX 1660",
            "--layers 3 --hidden 128 --ngrams 0",
            "generate_in_shared",
        ),
        (
            "GTX 1660",
            "--layers 3 --hidden 256 --ngrams 300",
            "generate_streaming",
        ),
    ] {
        let Some(job) = Job::for_sampling(&[("SIM_CARD", card)], &text, options) else {
            return;
        };
        job.assert_kernels_are_checked(kernels);
    }
}

/// A stale flag is mistaken for new data only in a run of one token through one layer.
#[test]
fn cooperative_sampling_of_one_token_is_checked() {
    let (text, options) = (generate_prose(100), "--layers 1 --hidden 256 --ngrams 0");
    let Some(mut job) = Job::for_sampling(&[("SIM_CARD", "GTX 1660")], &text, options) else {
        return;
    };
    job.command = job.command.replace("--length 6", "--length 1");
    job.assert_kernels_are_checked("generate_clear");
}

#[test]
fn unfused_sampling_is_checked() {
    let small_vocabulary = generate_prose(100);
    let large_vocabulary =
        String::from_iter(('A'..).filter(|char| char.is_alphabetic()).take(300)).repeat(10);
    for (text, kernel) in [
        (small_vocabulary, "sample_token_by_warp"),
        (large_vocabulary, "sample_token_by_block"),
    ] {
        let settings = [("SIM_BROKEN", "generate_")];
        let Some(job) = Job::for_sampling(&settings, &text, "--layers 1 --hidden 32") else {
            return;
        };
        job.assert_kernels_are_checked(kernel);
    }
}

#[test]
fn mbarrier_that_ignores_its_phase_is_detected() {
    let options = "--layers 1 --hidden 64 --embed 16 --ngrams 0 --batch-size 8 --seq-len 8";
    let text = generate_prose(100);
    let (Some(training), Some(sampling)) = (
        Job::new(&[], &format!("{TRAIN} {options}")),
        Job::for_sampling(&[], &text, options),
    ) else {
        return;
    };
    for (job, kernel) in [
        (&training, "persistent_forward"),
        (&training, "persistent_backward"),
        (&sampling, "generate_"),
    ] {
        let notices = job.collect_notices(Some(("SIM_BROKEN_MBARRIER", kernel)));
        assert_eq!(notices.len(), 1, "{kernel}: {notices:?}");
    }
}
