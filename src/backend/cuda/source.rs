//! The kernels' source files, and the options that specialize one as a module.

use std::collections::{BTreeMap, BTreeSet};

use super::attributes;
use crate::backend::embedded::{File, files};
use crate::ops::RuntimeParams;

const FILES: &[File] = files![
    directory: "kernels",
    suffix: "",
    "arguments.cuh",
    "cell.cuh",
    "common.cuh",
    "cross_entropy.cu",
    "sample_token.cu",
    "sample_token.cuh",
    "dropout.cu",
    "persistent_exchange.cuh",
    "gather.cu",
    "generate.cu",
    "generate_exchange.cuh",
    "intrinsics.cuh",
    "flagged_words.cuh",
    "matmul.cu",
    "ngrams.cuh",
    "ngrams_add.cu",
    "ngrams_find.cu",
    "ngrams_record.cu",
    "ngrams_update.cu",
    "recurrent.cuh",
    "persistent.cu",
    "persistent.cuh",
    "persistent_backward.cuh",
    "persistent_forward.cuh",
    "recurrent_step.cu",
    "squared_norm.cu",
    "tile.cuh",
    "update.cu",
];

/// Adds the text of the file `name`, and of everything that it includes, to `texts`.
fn collect_sources(name: &str, texts: &mut BTreeSet<&'static str>) {
    let file = FILES.iter().find(|file| file.name == name);
    let text = file.expect("every kernel file is listed").text;
    if !texts.insert(text) {
        return;
    }
    for linear in text.lines() {
        if let Some(included) = linear.strip_prefix("#include ") {
            collect_sources(included.trim_matches('"'), texts);
        }
    }
}

/// The instruction set of a module. A driver compiles it for that architecture or any later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub arch: usize,
    /// The oldest NVRTC with that instruction set, since a driver rejects PTX newer than itself.
    nvrtc: &'static str,
    /// The same release, as `cuDriverGetVersion` numbers it.
    min_driver_version: usize,
}

impl Target {
    pub const TURING: Self = Self {
        arch: attributes::TURING,
        nvrtc: "12.0.140",
        min_driver_version: 12_000,
    };
    pub const AMPERE: Self = Self {
        arch: attributes::AMPERE,
        ..Self::TURING
    };
    /// `st.async` came one release after clusters.
    pub const HOPPER: Self = Self {
        arch: attributes::HOPPER,
        nvrtc: "12.1.105",
        min_driver_version: 12_010,
    };

    pub fn is_supported(self, arch: usize, driver_version: usize) -> bool {
        arch >= self.arch && driver_version >= self.min_driver_version
    }
}

pub type Defines = BTreeMap<String, usize>;

/// Everything that determines one PTX module.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source {
    pub file: &'static str,
    pub target: Target,
    pub defines: Defines,
    /// C++ that compares the file's arguments with the host's.
    pub checks: String,
}

impl Source {
    /// Returns the NVRTC release as a pip requirement.
    pub fn compiler(&self) -> String {
        format!("nvidia-cuda-nvrtc-cu12=={}", self.target.nvrtc)
    }

    /// Returns the translation unit.
    pub fn main_text(&self) -> String {
        let include = format!("#include \"{}\"", self.file);
        let params = format!("CHECK_SIZE(RuntimeParams, {})", size_of::<RuntimeParams>());
        format!("{include}\n{params}\n{}", self.checks)
    }

    pub fn options(&self) -> Vec<String> {
        let mut options = vec![
            format!("--gpu-architecture=compute_{}", self.target.arch),
            "--std=c++17".into(),
            // Lambdas and constructors then need no `__device__`.
            "-default-device".into(),
        ];
        for (name, value) in &self.defines {
            options.push(format!("-D{name}={value}"));
        }
        options
    }

    /// Returns the module's name in the archive. The hash covers all inputs, so stale PTX never
    /// loads.
    pub fn key(&self) -> String {
        let mut texts = BTreeSet::new();
        collect_sources(self.file, &mut texts);
        let mut inputs = self.compiler() + &self.options().join(" ") + &self.main_text();
        inputs.extend(texts);
        let hash = xxhash_rust::xxh3::xxh3_64(inputs.as_bytes());

        let mut key = format!("{hash:016x} {} compute_{}", self.file, self.target.arch);
        for (name, value) in &self.defines {
            key += &format!(" {name}={value}");
        }
        key
    }
}
