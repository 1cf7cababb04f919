//! Finds cuBLASLt in a CUDA toolkit, a conda environment, or the pip packages that PyTorch
//! installs.

use std::env;
use std::path::{Path, PathBuf};

/// Directories under an installation prefix.
const DIRECTORY_PATTERNS: &[&str] = if cfg!(windows) {
    &[
        "bin",
        "bin/x64",
        "Library/bin",
        "Lib/site-packages/nvidia/*/bin",
        "Lib/site-packages/nvidia/*/bin/*",
        "Lib/site-packages/torch/lib",
    ]
} else {
    &[
        "lib64",
        "lib",
        "lib/*-linux-gnu",
        "targets/*/lib",
        "lib/python3*/*-packages/nvidia/*/lib",
    ]
};

/// The supported CUDA major versions, newest first.
const MAJOR_VERSIONS: [usize; 2] = [13, 12];

fn format_file_name(major: usize) -> String {
    if cfg!(windows) {
        format!("cublasLt64_{major}.dll")
    } else {
        format!("libcublasLt.so.{major}")
    }
}

/// Returns `CHARRNN_CUBLASLT` if it is set, or else the newest release that the driver supports.
pub fn find_cublas_lt(driver_version: usize) -> Option<PathBuf> {
    if let Some(path) = env::var_os("CHARRNN_CUBLASLT") {
        // The loader would search for a bare name, and might find another file.
        return std::path::absolute(path).ok().filter(|path| path.is_file());
    }
    let list_directories = list_directories();
    MAJOR_VERSIONS
        .into_iter()
        .filter(|major| *major <= driver_version / 1000)
        .flat_map(|major| {
            list_directories
                .iter()
                .map(move |directory| directory.join(format_file_name(major)))
        })
        .find(|path| path.is_file())
}

fn expand_glob(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let root = glob::Pattern::escape(&root.to_string_lossy());
    match glob::glob(&format!("{root}/{pattern}")) {
        Ok(paths) => paths.flatten().collect(),
        Err(_) => Vec::new(),
    }
}

fn read_path_list(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map_or(Vec::new(), |list| env::split_paths(&list).collect())
}

/// Returns where CUDA, conda or Python may be installed, with explicit settings first.
fn list_prefixes() -> Vec<PathBuf> {
    let mut list_prefixes = Vec::new();
    for variable in ["CUDA_PATH", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"] {
        list_prefixes.extend(read_path_list(variable));
    }
    for binary_directory in read_path_list("PATH") {
        // Python is in its prefix on Windows, and in the prefix's `bin` elsewhere.
        match binary_directory.parent() {
            Some(parent) if !cfg!(windows) => list_prefixes.push(parent.to_owned()),
            _ => list_prefixes.push(binary_directory),
        }
    }
    if let Some(home) = dirs::home_dir() {
        for pattern in [".local", ".pyenv/versions/*"] {
            list_prefixes.extend(expand_glob(&home, pattern));
        }
    }
    for pattern in ["usr/local/cuda*", "opt/cuda", "usr/local", "usr"] {
        list_prefixes.extend(expand_glob(Path::new("/"), pattern));
    }
    list_prefixes
}

fn list_directories() -> Vec<PathBuf> {
    let mut list_directories = read_path_list("LD_LIBRARY_PATH");
    for packages in read_path_list("PYTHONPATH") {
        list_directories.extend(expand_glob(&packages, "nvidia/*/lib"));
    }
    for prefix in list_prefixes() {
        for pattern in DIRECTORY_PATTERNS {
            list_directories.extend(expand_glob(&prefix, pattern));
        }
    }
    list_directories
}
