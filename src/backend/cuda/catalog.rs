//! Lists every PTX module that the backend can request, on any device.

use std::collections::{BTreeMap, BTreeSet};

use super::attributes::{DeviceAttributes, HOPPER, TURING};
use super::lowering::Lowering;
use super::source::{Defines, Source};
use super::{generate, lower, matmul, ptx, recurrent};
use crate::ops::{Dtype, Op};

/// The compute capabilities that the modules are assembled for, as a test.
const ARCHS: [usize; 7] = [75, 80, 86, 89, 90, 100, 120];
/// A multiple of the largest cluster size, close to a large device's count.
const MULTIPROCESSORS: usize = 112;

/// How `kernels/ptx/build.py` compiles one module.
#[derive(Debug, serde::Serialize)]
pub struct ModuleRecipe {
    /// The module's name in the archive.
    pub key: String,
    file: &'static str,
    target: usize,
    defines: Defines,
    compiler: String,
    main: String,
    options: Vec<String>,
    /// The members of [`ARCHS`] that load the module.
    archs: BTreeSet<usize>,
}

/// The modules that the backend needs, and those that this build contains.
#[derive(Debug)]
pub struct Catalog {
    /// One recipe per required module.
    pub recipes: Vec<ModuleRecipe>,
    /// The keys in this build's archive.
    pub shipped: Vec<&'static str>,
}

/// Returns the published attributes of a device of `arch` with so many `multiprocessors`.
pub fn create_attributes(
    arch: usize,
    multiprocessors: usize,
    compute_dtype: Dtype,
) -> DeviceAttributes {
    let shared_kibibytes = match arch {
        TURING => 64,
        80 => 163,
        90 | 100 => 227,
        _ => 99,
    };
    let count_active_clusters = |size| match size {
        1 => multiprocessors,
        2.. if arch >= HOPPER => multiprocessors / size,
        _ => 0,
    };
    DeviceAttributes {
        arch,
        multiprocessors,
        shared_bytes: shared_kibibytes << 10,
        multiprocessor_shared_bytes: (shared_kibibytes + 1) << 10,
        supports_cooperative_launch: true,
        compute_dtype,
        max_active_clusters: std::array::from_fn(count_active_clusters),
        has_blas: true,
    }
}

/// A kernel with size classes lists its own modules. The others have one each, found through `ops`.
fn list_sources(attributes: &DeviceAttributes, ops: &[Op]) -> BTreeSet<Source> {
    let mut sources = BTreeSet::new();
    sources.extend(matmul::list_sources(attributes));
    sources.extend(recurrent::list_sources(attributes));
    sources.extend(generate::list_sources(attributes));
    for op in ops {
        if matches!(op, Op::Generate(op) if !generate::supports_fused_generate(attributes, op)) {
            continue;
        }
        for task in lower::lower_op(&Lowering::without_memory(attributes, None), op) {
            sources.extend(task.launches().iter().map(|launch| launch.source().clone()));
        }
    }
    sources
}

/// Builds the catalog. `build_ops` returns every kind of operation for a compute dtype.
pub fn build_catalog(build_ops: impl Fn(Dtype) -> Vec<Op>) -> Catalog {
    let mut archs_by_source: BTreeMap<Source, BTreeSet<usize>> = BTreeMap::new();
    for compute_dtype in [Dtype::F16, Dtype::F32] {
        let ops = build_ops(compute_dtype);
        for arch in ARCHS {
            for source in list_sources(
                &create_attributes(arch, MULTIPROCESSORS, compute_dtype),
                &ops,
            ) {
                archs_by_source.entry(source).or_default().insert(arch);
            }
        }
    }
    let create_recipe = |(source, archs): (Source, _)| ModuleRecipe {
        key: source.key(),
        file: source.file,
        target: source.target.arch,
        compiler: source.compiler(),
        main: source.main_text(),
        options: source.options(),
        defines: source.defines,
        archs,
    };
    Catalog {
        recipes: archs_by_source.into_iter().map(create_recipe).collect(),
        shipped: ptx::keys(),
    }
}
