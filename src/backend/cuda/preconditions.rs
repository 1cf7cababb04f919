//! The limits that every launch must respect, and a sweep over devices and shapes that tests them.

use super::attributes::{DeviceAttributes, WARP_SIZE};
use super::kernel::Launch;

const MAX_BLOCK_THREADS: usize = 1024;
const MAX_GRID_X: usize = i32::MAX as usize;
const MAX_GRID_Y: usize = u16::MAX as usize;

/// Panics if the device would reject `launch`, or if its blocks could deadlock. Either is a bug in
/// the lowering, never in a user's input.
pub fn assert_launchable(attributes: &DeviceAttributes, launch: &Launch) {
    let Launch { kernel, grid, .. } = launch;
    let require = |holds: bool, problem: &str| {
        assert!(holds, "{problem}: {kernel:?} {grid:?} on {attributes:?}");
    };
    require(
        kernel.target.arch <= attributes.arch,
        "the PTX target is too new",
    );
    require(
        kernel.threads.is_multiple_of(WARP_SIZE)
            && (WARP_SIZE..=kernel.defines["THREADS"].min(MAX_BLOCK_THREADS))
                .contains(&kernel.threads),
        "invalid block size",
    );
    require(
        kernel.shared_bytes <= attributes.shared_bytes,
        "too much shared memory",
    );
    require(
        (1..=MAX_GRID_X).contains(&grid.x) && (1..=MAX_GRID_Y).contains(&grid.y),
        "invalid grid size",
    );
    require(
        grid.x.is_multiple_of(kernel.cluster)
            && attributes.max_active_clusters.get(kernel.cluster) > Some(&0),
        "invalid cluster size",
    );
    require(
        !kernel.cooperative
            || attributes.supports_cooperative_launch
                && kernel.cluster == 1
                && grid.x * grid.y <= attributes.multiprocessors,
        "the blocks of a cooperative launch are not co-resident",
    );
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::catalog::create_attributes;
    use super::super::lowering::Lowering;
    use super::super::source::Source;
    use super::super::{generate, lower, ptx, recurrent};
    use super::*;
    use crate::model::{Backward, Parameters, Pass, Sampler, Shape};
    use crate::ops::{Cell, Dtype, LayoutRules, MemoryPlan, Op};

    /// The compute capability and multiprocessor count of a GTX 1660, T4, RTX 3060, A100, RTX 4090,
    /// H100 and RTX 5090, and of two small MIG slices.
    const DEVICES: [(usize, usize); 9] = [
        (75, 22),
        (75, 40),
        (86, 28),
        (80, 108),
        (89, 128),
        (90, 132),
        (120, 170),
        (80, 14),
        (90, 16),
    ];
    const HIDDEN_SIZES: [usize; 11] = [1, 33, 96, 128, 160, 256, 320, 350, 512, 1024, 8192];

    /// Calls `build_ops` for every device, dtype, cell and hidden size, and lowers the result with
    /// each variant. Lowering asserts the preconditions; this asserts that the modules are shipped.
    fn sweep(
        vocab_sizes: &[usize],
        build_ops: impl Fn(&DeviceAttributes, &mut MemoryPlan, &Parameters) -> Vec<Op>,
    ) {
        let mut sources = BTreeSet::<Source>::new();
        let shapes = Cell::ALL
            .iter()
            .flat_map(|&cell| HIDDEN_SIZES.map(|hidden| (cell, hidden)));
        for (cell, hidden) in shapes {
            for (&vocab, layers) in vocab_sizes.iter().zip([1, 2, 3].into_iter().cycle()) {
                for compute_dtype in [Dtype::F16, Dtype::F32] {
                    let shape = Shape {
                        cell,
                        layers,
                        hidden,
                        embed: 32,
                        vocab,
                    };
                    let rules = LayoutRules {
                        compute_dtype,
                        width_multiple: 32,
                        max_concurrent_ops: 1,
                    };
                    let mut plan = MemoryPlan::default();
                    let parameters = Parameters::new(&mut plan, shape, rules, true)
                        .with_ngrams(&mut plan, 1000 * (vocab % 2));
                    for (arch, multiprocessors) in DEVICES {
                        let attributes = create_attributes(arch, multiprocessors, compute_dtype);
                        for op in build_ops(&attributes, &mut plan, &parameters) {
                            sources.extend(lower_with_each_variant(&attributes, &op));
                        }
                    }
                }
            }
        }
        let shipped = ptx::keys();
        assert!(!sources.is_empty());
        for source in sources {
            assert!(shipped.contains(&source.key().as_str()), "{}", source.key());
        }
    }

    fn lower_with_each_variant(attributes: &DeviceAttributes, op: &Op) -> Vec<Source> {
        let mut variants = vec![None];
        if let Op::RecurrentForward(op) | Op::RecurrentBackward(op) = op {
            variants.extend(
                recurrent::list_variants(attributes, op.dims)
                    .into_iter()
                    .map(Some),
            );
        }
        let tasks = variants.into_iter().flat_map(|variant| {
            lower::lower_op(&Lowering::without_memory(attributes, variant), op)
        });
        let list_sources = |launches: &[Launch]| {
            Vec::from_iter(launches.iter().map(|launch| launch.source().clone()))
        };
        tasks
            .flat_map(|task| list_sources(task.launches()))
            .collect()
    }

    #[test]
    fn training_launches_meet_their_preconditions() {
        sweep(&[65, 6000], |_, plan, parameters| {
            let build_ops = |batch_size| {
                let pass = Pass::new(plan, parameters, batch_size, 2, true);
                Backward::new(plan, &pass).build_ops(&pass, 0.1, false)
            };
            [1, 50, 1100].into_iter().flat_map(build_ops).collect()
        });
    }

    #[test]
    fn sampling_launches_meet_their_preconditions() {
        sweep(
            &[2, 17, 40, 65, 78, 256, 257, 6000],
            |attributes, plan, parameters| {
                let ops = [1, 2, 5, 20, 64, 200].map(|sample_count| {
                    Sampler::new(plan, parameters, sample_count, 8).build_fused_op()
                });
                let fused = ops
                    .into_iter()
                    .filter(|op| generate::supports_fused_generate(attributes, op));
                fused.map(Op::Generate).collect()
            },
        );
    }
}
