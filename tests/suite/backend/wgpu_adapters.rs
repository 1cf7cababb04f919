//! The limits of common adapters, and a sweep of every dispatch's preconditions against them.

use charrnn::{Cell, Shape, WgslJob, WgslTarget};
use wgpu::Backend;

pub struct Adapter {
    pub name: &'static str,
    pub backend: Backend,
    pub max_threads: u32,
    pub max_workgroup_bytes: u32,
    pub max_binding_bytes: u32,
    pub max_bindings: u32,
    pub min_subgroup_size: Option<usize>,
    pub has_f16: bool,
}

const GEFORCE: Adapter = Adapter {
    name: "geforce",
    backend: Backend::Vulkan,
    max_threads: 1024,
    max_workgroup_bytes: 48 << 10,
    max_binding_bytes: u32::MAX,
    max_bindings: 1 << 20,
    min_subgroup_size: Some(32),
    has_f16: true,
};
const RADEON: Adapter = Adapter {
    name: "radeon",
    max_workgroup_bytes: 64 << 10,
    ..GEFORCE
};
const IRIS_XE: Adapter = Adapter {
    name: "iris-xe",
    max_workgroup_bytes: 64 << 10,
    max_binding_bytes: 1 << 30,
    max_bindings: 64,
    min_subgroup_size: Some(8),
    ..GEFORCE
};
const M1: Adapter = Adapter {
    name: "m1",
    backend: Backend::Metal,
    max_workgroup_bytes: 32 << 10,
    max_bindings: 29,
    min_subgroup_size: Some(4),
    ..GEFORCE
};
const DX12_DXC: Adapter = Adapter {
    name: "dx12-dxc",
    backend: Backend::Dx12,
    max_workgroup_bytes: 32 << 10,
    max_bindings: 16,
    ..GEFORCE
};
const DX12_FXC: Adapter = Adapter {
    name: "dx12-fxc",
    min_subgroup_size: None,
    has_f16: false,
    ..DX12_DXC
};
/// The limits that WebGPU guarantees.
const MINIMUM: Adapter = Adapter {
    name: "minimum",
    backend: Backend::Vulkan,
    max_threads: 256,
    max_workgroup_bytes: 16 << 10,
    max_binding_bytes: 128 << 20,
    max_bindings: 8,
    min_subgroup_size: None,
    has_f16: false,
};

pub const GPUS: [Adapter; 4] = [M1, RADEON, IRIS_XE, GEFORCE];
const OTHER_ADAPTERS: [Adapter; 3] = [DX12_DXC, DX12_FXC, MINIMUM];

/// Returns every adapter's name and target, once for each precision that it supports.
pub fn list_targets() -> Vec<(&'static str, WgslTarget)> {
    let mut targets = Vec::new();
    for adapter in GPUS.iter().chain(&OTHER_ADAPTERS) {
        let f32_target = WgslTarget {
            backend: adapter.backend,
            limits: wgpu::Limits {
                max_compute_invocations_per_workgroup: adapter.max_threads,
                max_compute_workgroup_size_x: adapter.max_threads,
                max_compute_workgroup_storage_size: adapter.max_workgroup_bytes,
                max_storage_buffer_binding_size: adapter.max_binding_bytes.into(),
                max_storage_buffers_per_shader_stage: adapter.max_bindings,
                ..wgpu::Limits::defaults()
            },
            min_subgroup_size: adapter.min_subgroup_size,
            has_f16: false,
        };
        if adapter.has_f16 {
            let mut f16_target = f32_target.clone();
            f16_target.has_f16 = true;
            targets.push((adapter.name, f16_target));
        }
        targets.push((adapter.name, f32_target));
    }
    targets
}

/// Returns every combination of cell, hidden size and vocabulary size. The other sizes cycle with
/// coprime periods, so each of their values meets many of those.
fn list_sweep_jobs() -> Vec<WgslJob> {
    const HIDDEN_SIZES: [usize; 16] = [
        1, 16, 37, 64, 80, 96, 112, 128, 144, 176, 256, 320, 500, 512, 1030, 2048,
    ];
    const VOCAB_SIZES: [usize; 5] = [2, 65, 78, 600, 6000];
    const BATCH_SIZES: [usize; 7] = [1, 3, 32, 48, 129, 257, 500];
    const SAMPLE_COUNTS: [usize; 4] = [1, 9, 64, 500];
    const EMBED_SIZES: [usize; 3] = [5, 32, 200];
    let mut jobs = Vec::new();
    for &cell in Cell::ALL {
        for hidden in HIDDEN_SIZES {
            for vocab in VOCAB_SIZES {
                let index = jobs.len();
                jobs.push(WgslJob {
                    shape: Shape {
                        cell,
                        layers: [1, 2, 3, 1, 2, 8, 1, 2, 1, 3, 1][index % 11],
                        hidden,
                        embed: EMBED_SIZES[index % EMBED_SIZES.len()],
                        vocab,
                    },
                    ngram_count: if index % 13 < 7 { 100_000 } else { 0 },
                    batch_size: BATCH_SIZES[index % BATCH_SIZES.len()],
                    seq_len: 8,
                    sample_count: SAMPLE_COUNTS[index % SAMPLE_COUNTS.len()],
                });
            }
        }
    }
    jobs
}

#[test]
fn every_dispatch_is_within_the_limits_of_every_adapter() {
    for (name, target) in list_targets() {
        for job in list_sweep_jobs() {
            let training = job.list_training_shaders(&target);
            if let Err(error) = training.and(job.list_sampling_shaders(&target)) {
                panic!("{name}, f16 {}, {job:?}: {error}", target.has_f16);
            }
        }
    }
}

pub const DEFAULT_JOB: WgslJob = WgslJob {
    shape: Shape {
        cell: Cell::Lstm,
        layers: 1,
        hidden: 128,
        embed: 32,
        vocab: 65,
    },
    ngram_count: 200_000,
    batch_size: 32,
    seq_len: 32,
    sample_count: 1,
};

#[test]
fn default_model_gets_the_looping_shaders_on_every_gpu() {
    let is_gpu = |name: &str| GPUS.iter().any(|adapter| adapter.name == name);
    for (name, target) in list_targets().iter().filter(|(name, _)| is_gpu(name)) {
        let mut shaders = DEFAULT_JOB.list_training_shaders(target).unwrap();
        shaders.extend(DEFAULT_JOB.list_sampling_shaders(target).unwrap());
        for expected in ["sequence_forward", "sequence_backward", "generate"] {
            let is_listed = shaders.iter().any(|shader| shader.name() == expected);
            assert!(is_listed, "{name}, f16 {}: no {expected}", target.has_f16);
        }
    }
}

#[test]
fn dispatch_beyond_a_limit_is_an_error_that_names_it() {
    let (_, mut target) = list_targets().remove(0);
    target.limits.max_storage_buffer_binding_size = 1 << 20;
    let error = DEFAULT_JOB.list_training_shaders(&target).err().unwrap();
    let message = error.to_string();
    assert!(message.contains("the size of buffer `trie`"), "{message}");
}
