//! The startup check. `backend::cuda_faults` and `backend::wgpu_faults` break each GPU kernel in turn.

use crate::common::Sandbox;

/// Rounding errors are most likely to exceed the tolerance in the narrowest model.
#[test]
fn correct_kernels_pass_and_are_not_checked_again() {
    let sandbox = Sandbox::new();
    if !sandbox.has_wgpu() {
        return;
    }
    let train_and_list_cache_times = || {
        let output = sandbox.run(
            "train prose.txt --backend wgpu --layers 1 --hidden 8 --embed 8 --batch-size 8 --seq-len 8 \
             --steps 40 --dropout 0.1 --ngrams 50 --optimizer muon --seed 1 --force",
        );
        let stderr = output.assert_success().stderr;
        assert!(!stderr.contains("failed its check"), "{stderr}");
        let entries = std::fs::read_dir(sandbox.path(".cache/checked")).unwrap();
        let mut times = Vec::from_iter(
            entries.map(|entry| entry.unwrap().metadata().unwrap().modified().unwrap()),
        );
        times.sort();
        times
    };
    let first = train_and_list_cache_times();
    assert_eq!(
        first.len(),
        5,
        "loss, gradient, dropout, optimizer and n-gram update"
    );
    assert_eq!(train_and_list_cache_times(), first);
}

/// A row-major `cblas_sgemm` whose results are multiplied by `FACTOR`.
#[cfg(target_os = "linux")]
const CBLAS_SOURCE: &str = r#"
extern "C" void cblas_sgemm(int, int transpose_a, int transpose_b, int m, int n, int k, float,
                            const float* a, int lda, const float* b, int ldb, float, float* c, int ldc) {
    const int TRANSPOSED = 112;
    for (int row = 0; row < m; row++) {
        for (int col = 0; col < n; col++) {
            float sum = 0;
            for (int i = 0; i < k; i++) {
                sum += a[transpose_a == TRANSPOSED ? i * lda + row : row * lda + i] *
                       b[transpose_b == TRANSPOSED ? col * ldb + i : i * ldb + col];
            }
            c[row * ldc + col] = FACTOR * sum;
        }
    }
}
"#;

#[cfg(target_os = "linux")]
#[test]
fn cblas_is_checked_and_falls_back_to_built_in_kernels() {
    use crate::backend::cuda_simulator::find_compiler;
    use crate::common::CommandOutput;

    for (factor, is_correct) in [("1", true), ("1.2", false)] {
        let Some(mut compiler) = find_compiler() else {
            return;
        };
        let mut sandbox = Sandbox::new();
        sandbox.write("cblas.cpp", CBLAS_SOURCE.replace("FACTOR", factor));
        compiler.current_dir(sandbox.path(""));
        compiler.args(["-O1", "-shared", "-fPIC", "cblas.cpp", "-o", "cblas.so"]);
        CommandOutput::from(compiler.output().unwrap()).assert_success();
        sandbox.env.push((
            "CHARRNN_CBLAS",
            sandbox.path("cblas.so").display().to_string(),
        ));

        let summary = sandbox.train("prose.txt --steps 5 --optimizer muon");
        assert_eq!(summary["variant"] == "library", is_correct, "{summary}");
        let has_notice = summary["notices"]
            .to_string()
            .contains("not using the `library` kernel");
        assert_eq!(has_notice, !is_correct, "{summary}");
    }
}
