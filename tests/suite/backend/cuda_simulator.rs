//! The harness for the CUDA simulator in `tests/cuda_sim`, which runs the real kernels and launch
//! code on the host. `tests/cuda_sim/settings.h` lists its settings.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;

use crate::common::{CommandOutput, Sandbox, parse_number, skip};

pub const SIMULATOR_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_sim");
const KERNEL_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels");

/// The sandbox's file for `SIM_LAUNCH_LOG`.
const LAUNCH_LOG: &str = "launches.tsv";

/// Returns a command for the C++ compiler, or records a skip if there is none.
pub fn find_compiler() -> Option<Command> {
    if let Err(error) = Command::new("c++").arg("--version").output() {
        skip("cuda-stand-in", format!("c++: {error}"));
        return None;
    }
    let mut compiler = Command::new("c++");
    compiler.arg("-std=c++17");
    Some(compiler)
}

fn list_files(directory: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).unwrap();
    let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    files.retain(|file| file.is_file());
    files.sort();
    files
}

/// Returns a directory that is named after the contents of `files`. If it does not exist, `files`
/// are copied into it and `build` runs on it.
fn build_cached(files: &[PathBuf], build: impl FnOnce(&Path)) -> PathBuf {
    let contents = Vec::from_iter(files.iter().flat_map(|file| std::fs::read(file).unwrap()));
    let hash = xxhash_rust::xxh3::xxh3_64(&contents);
    let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let directory = parent.join(format!("cuda-{hash:x}"));
    if !directory.exists() {
        let staging = tempfile::tempdir_in(parent).unwrap();
        for file in files {
            std::fs::copy(file, staging.path().join(file.file_name().unwrap())).unwrap();
        }
        build(staging.path());
        // This fails if another test process finished first.
        std::fs::rename(&staging, &directory).ok();
    }
    directory
}

fn build_libraries(directory: &Path) {
    for arguments in [
        "driver.cpp runtime.cpp -ldl -o libcuda.so.1",
        "cublaslt.cpp -o libcublasLt.so.13",
    ] {
        let mut compiler = find_compiler().unwrap();
        // A fortified longjmp refuses to jump to another fiber's stack.
        compiler
            .current_dir(directory)
            .args(["-O3", "-march=native", "-U_FORTIFY_SOURCE", "-shared"])
            .args(["-fPIC", "-fno-semantic-interposition"])
            .args(arguments.split(' '));
        CommandOutput::from(compiler.output().unwrap()).assert_success();
    }
}

/// Returns the directory of the simulator's libraries, and that of the kernel sources.
fn get_directories() -> &'static (PathBuf, PathBuf) {
    static DIRECTORIES: OnceLock<(PathBuf, PathBuf)> = OnceLock::new();
    DIRECTORIES.get_or_init(|| {
        // The simulator's `intrinsics.cuh` is copied last, and replaces the real one.
        let mut kernel_files = list_files(KERNEL_SOURCES);
        let headers = ["intrinsics.cuh", "runtime.h", "compiler.h"];
        kernel_files.extend(headers.map(|name| Path::new(SIMULATOR_SOURCES).join(name)));
        (
            build_cached(&list_files(SIMULATOR_SOURCES), build_libraries),
            build_cached(&kernel_files, |_| ()),
        )
    })
}

/// Returns a sandbox whose only GPU is the simulator, or `None` without a C++ compiler. Tests share
/// compiled kernels, but not the results of startup checks.
pub fn sandbox(settings: &[(&'static str, &str)]) -> Option<Sandbox> {
    find_compiler()?;
    let (library_directory, kernel_directory) = get_directories();
    let cublas_path = library_directory.join("libcublasLt.so.13");

    let mut sandbox = Sandbox::new();
    let paths = [
        ("LD_LIBRARY_PATH", library_directory.clone()),
        ("CHARRNN_CUBLASLT", cublas_path),
        ("SIM_KERNEL_DIRECTORY", kernel_directory.clone()),
        ("SIM_LAUNCH_LOG", sandbox.path(LAUNCH_LOG)),
        ("VK_DRIVER_FILES", sandbox.path("none")),
    ];
    for (name, path) in paths {
        sandbox.env.push((name, path.display().to_string()));
    }
    for (name, value) in settings {
        sandbox.env.push((name, value.to_string()));
    }
    Some(sandbox)
}

/// One executed kernel launch or cuBLASLt call.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Launch {
    pub kernel: String,
    /// The source file, the target and the defines.
    pub module: String,
    /// The block counts, as `XxY`.
    pub grid: String,
}

/// Returns the launches since the last call, in execution order.
pub fn take_launches(sandbox: &Sandbox) -> Vec<Launch> {
    let log = std::fs::read_to_string(sandbox.path(LAUNCH_LOG)).unwrap_or_default();
    sandbox.write(LAUNCH_LOG, "");
    let parse_line = |line: &str| {
        let fields = Vec::from_iter(line.split('\t').map(str::to_owned));
        let [kernel, module, grid] = fields.try_into().unwrap();
        Launch {
            kernel,
            module,
            grid,
        }
    };
    log.lines().map(parse_line).collect()
}

/// Trains a model that is small enough for the simulator, with further `options`.
pub fn train_small(sandbox: &Sandbox, options: &str) -> CommandOutput {
    sandbox.run(&format!(
        "train prose.txt --layers 1 --hidden 64 --embed 16 --seq-len 4 --seed 1 \
         --val-fraction 0.005 --optimizer adamw {options}"
    ))
}

#[track_caller]
pub fn assert_close(actual: &Value, expected: &Value, tolerance: f64) {
    let difference = (parse_number(actual) - parse_number(expected)).abs();
    assert!(difference < tolerance, "{actual} differs from {expected}");
}
