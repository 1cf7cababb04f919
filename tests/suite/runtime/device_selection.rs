//! How a job's device and kernels are selected. No test depends on a measured time: they replace the
//! cached throughputs with their own.

use std::path::PathBuf;

use crate::common::{Sandbox, TINY, parse_number};

/// Returns the files of the cached step timings.
fn list_timings(sandbox: &Sandbox) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(sandbox.path(".cache/timed"))
        .into_iter()
        .flatten();
    let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    // The other entries are JSON objects and arrays.
    files.retain(|file| {
        !std::fs::read_to_string(file)
            .unwrap()
            .starts_with(['{', '['])
    });
    files
}

#[test]
fn small_job_times_nothing_and_dry_run_gives_the_reason() {
    let sandbox = Sandbox::new();
    let summary = sandbox.train("prose.txt --steps 5");
    assert!(summary["variant"].is_string(), "{summary}");

    let dry_run = sandbox.run("train prose.txt --steps 5 --dry-run -o other");
    let stderr = dry_run.assert_success().stderr;
    assert!(
        stderr.contains("before a GPU would have started"),
        "{stderr}"
    );
    assert!(!sandbox.path(".cache/timed").exists());
}

/// `bench` starts an unbounded job, which on a GPU would time every variant.
#[test]
fn unbounded_cpu_job_takes_first_kernel_set_without_timing() {
    let sandbox = Sandbox::new();
    let short_run = sandbox.train("prose.txt --steps 5");
    let shape = TINY.replace(" --seed 1", "");
    let rows = sandbox
        .run(&format!("bench {shape} --time 0.01 --json"))
        .parse_json();
    assert_eq!(rows[0]["variant"], short_run["variant"]);
    assert!(parse_number(&rows[0]["chars_per_second"]) > 0.0);
    assert_eq!(list_timings(&sandbox), [] as [PathBuf; 0]);
}

#[cfg(target_os = "linux")]
mod on_cuda_simulator {
    use super::*;
    use crate::backend::cuda_simulator;

    const BENCH: &str = "bench --backend cuda --layers 1 --hidden 64 --embed 16 --batch-size 2 \
                         --seq-len 4 --time 0.01 --json";

    /// Returns the variant that an unbounded training job selects, and its notices.
    fn run_bench(sandbox: &Sandbox) -> (String, String) {
        let rows = sandbox.run(BENCH).parse_json();
        (
            rows[0]["variant"].as_str().unwrap().into(),
            rows[0]["notices"].to_string(),
        )
    }

    fn set_timings(sandbox: &Sandbox, tokens_per_second: f64) {
        for file in list_timings(sandbox) {
            std::fs::write(file, tokens_per_second.to_string()).unwrap();
        }
    }

    fn set_variable(sandbox: &mut Sandbox, name: &'static str, value: Option<&str>) {
        sandbox.env.retain(|(other, _)| *other != name);
        sandbox.env.extend(value.map(|value| (name, value.into())));
    }

    #[test]
    fn long_job_takes_fastest_variant_and_falls_back_to_runner_up() {
        let Some(mut sandbox) = cuda_simulator::sandbox(&[]) else {
            return;
        };
        // If the first variant's timing is disturbed, only the second run times the others.
        let variants = ["block", "cluster", "cooperative", "library-step", "step"];
        for _ in 0..2 {
            run_bench(&sandbox);
            set_timings(&sandbox, 100.0);
        }
        let timings = list_timings(&sandbox);
        let set_fastest = |fastest: usize, second: usize| {
            for (index, file) in timings.iter().enumerate() {
                let rank = 1 + 2 * u32::from(index == fastest) + u32::from(index == second);
                std::fs::write(file, (100 * rank).to_string()).unwrap();
            }
        };
        let winners = Vec::from_iter((0..timings.len()).map(|index| {
            set_fastest(index, index);
            run_bench(&sandbox).0
        }));
        let find_timing = |variant| winners.iter().position(|winner| winner == variant).unwrap();
        assert!(
            variants
                .iter()
                .all(|variant| winners.iter().any(|winner| winner == variant))
        );

        set_fastest(find_timing("step"), find_timing("cooperative"));
        std::fs::remove_dir_all(sandbox.path(".cache/checked")).unwrap();
        set_variable(&mut sandbox, "SIM_BROKEN", Some("recurrent_forward_step"));
        let (variant, notices) = run_bench(&sandbox);
        assert_eq!(variant, "cooperative");
        assert!(notices.contains("not using the `step` kernel"), "{notices}");
    }

    #[test]
    fn short_job_loads_driver_only_if_recorded_gpu_run_finishes_first() {
        let Some(sandbox) = cuda_simulator::sandbox(&[]) else {
            return;
        };
        let options = "--layers 1 --hidden 64 --embed 16 --batch-size 2 --seq-len 4 --threads 1";
        sandbox.write("prose.txt", crate::common::generate_prose(6000));
        // The untimed estimate of this job is about two seconds.
        let get_reason = || {
            let arguments =
                format!("train prose.txt {options} --ngrams 0 --steps 200000 --dry-run --json");
            sandbox.run(&arguments).parse_json()["reason"].to_string()
        };
        assert!(get_reason().contains("too little to start a GPU"));
        assert!(!sandbox.path(".cache/timed").exists());

        // An unbounded job times the GPU, and records the run once that timing is undisturbed.
        for _ in 0..2 {
            sandbox
                .run(&format!("bench {options} --time 0.01"))
                .assert_success();
            set_timings(&sandbox, 100.0);
        }
        let entries = std::fs::read_dir(sandbox.path(".cache/timed")).unwrap();
        let is_record = |file: &PathBuf| std::fs::read_to_string(file).unwrap().starts_with('{');
        let record = entries
            .map(|entry| entry.unwrap().path())
            .find(is_record)
            .unwrap();
        // With a record, the job times the CPU too.
        get_reason();
        set_timings(&sandbox, 1e6);
        for (startup_seconds, expected) in [(1e6, "too little"), (0.0, "s on cuda")] {
            let contents = serde_json::json!({ "startup_seconds": startup_seconds, "tokens_per_second": 1e12 });
            std::fs::write(&record, contents.to_string()).unwrap();
            let reason = get_reason();
            assert!(reason.contains(expected), "{reason}");
        }
    }

    #[test]
    fn crash_during_timing_excludes_variant_from_next_run() {
        let Some(mut sandbox) = cuda_simulator::sandbox(&[("SIM_LOST_AFTER", "0")]) else {
            return;
        };
        sandbox.run(BENCH).assert_failure(1, "was timed");
        set_variable(&mut sandbox, "SIM_LOST_AFTER", None);
        let notices = run_bench(&sandbox).1;
        assert!(
            notices.contains("crashed the device in an earlier run"),
            "{notices}"
        );
    }

    /// The first crash is in the startup check. The second is in the job, whose check is cached.
    #[test]
    fn crash_in_or_after_startup_check_excludes_variant_from_next_run() {
        let Some(mut sandbox) = cuda_simulator::sandbox(&[("SIM_LOST_AFTER", "0")]) else {
            return;
        };
        sandbox.write("short.txt", "The cat sees a dog.\n");
        sandbox.train("prose.txt --steps 5");
        // `--device` keeps `auto` from sending so small a job straight to the CPU.
        let eval = "eval short.txt -m model.safetensors --device 0";
        let crashed = sandbox.run(eval).assert_success().stderr;
        assert!(crashed.contains("the device was lost"), "{crashed}");
        assert!(!crashed.contains("failed its check"), "{crashed}");
        assert!(crashed.contains("device: cpu"), "{crashed}");

        let count_exclusions = |sandbox: &mut Sandbox| {
            set_variable(sandbox, "SIM_LOST_AFTER", None);
            let stderr = sandbox.run(eval).assert_success().stderr;
            assert!(stderr.contains("device: cuda"), "{stderr}");
            stderr
                .matches("crashed the device in an earlier run")
                .count()
        };
        assert_eq!(count_exclusions(&mut sandbox), 1);
        set_variable(&mut sandbox, "SIM_LOST_AFTER", Some("0"));
        sandbox
            .run(eval)
            .assert_failure(1, "can no longer use the card");
        assert_eq!(count_exclusions(&mut sandbox), 2);
    }
}
