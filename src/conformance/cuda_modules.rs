//! Lists the CUDA modules that real models need, without a device.

use super::training_step::build_training_ops;
use crate::backend::{CudaCatalog, build_cuda_catalog};
use crate::model::{Parameters, Pass, Sampler, Shape};
use crate::ops::{Cell, Dtype, LayoutRules, MemoryPlan, Op};

#[derive(Clone, Copy)]
struct JobSize {
    hidden: usize,
    batch_size: usize,
    ngram_rows: usize,
}

/// Together, these reach each tile and each variant.
#[rustfmt::skip]
const F16_SIZES: &[JobSize] = &[
    JobSize { hidden: 128, batch_size: 50, ngram_rows: 0 },
    JobSize { hidden: 256, batch_size: 64, ngram_rows: 0 },
    JobSize { hidden: 480, batch_size: 112, ngram_rows: 0 },
    JobSize { hidden: 512, batch_size: 224, ngram_rows: 0 },
    JobSize { hidden: 1024, batch_size: 512, ngram_rows: 0 },
    JobSize { hidden: 128, batch_size: 50, ngram_rows: 1000 },
    JobSize { hidden: 512, batch_size: 224, ngram_rows: 1000 },
];
/// f32 has no persistent kernels, so these only need to reach each tile.
#[rustfmt::skip]
const F32_SIZES: &[JobSize] = &[
    JobSize { hidden: 256, batch_size: 64, ngram_rows: 0 },
    JobSize { hidden: 1024, batch_size: 512, ngram_rows: 0 },
    JobSize { hidden: 256, batch_size: 64, ngram_rows: 1000 },
];
const SEQ_LEN: usize = 4;

/// Returns the PTX modules that the CUDA backend can request.
#[doc(hidden)]
pub fn list_cuda_modules() -> CudaCatalog {
    build_cuda_catalog(|compute_dtype| {
        let sizes = if compute_dtype == Dtype::F16 {
            F16_SIZES
        } else {
            F32_SIZES
        };
        let mut ops = Vec::new();
        for size in sizes {
            for cell in Cell::ALL {
                ops.extend(build_job_ops(*cell, *size, compute_dtype));
            }
        }
        ops
    })
}

/// Returns the operations of a training step, one `SampleToken` and a fused sampling run.
fn build_job_ops(cell: Cell, size: JobSize, compute_dtype: Dtype) -> Vec<Op> {
    let shape = Shape {
        cell,
        layers: 2,
        hidden: size.hidden,
        embed: 64,
        vocab: 65,
    };
    let rules = LayoutRules {
        compute_dtype,
        width_multiple: 32,
        max_concurrent_ops: 1,
    };
    let mut memory = MemoryPlan::default();
    let parameters =
        Parameters::new(&mut memory, shape, rules, true).with_ngrams(&mut memory, size.ngram_rows);
    let pass = Pass::new(&mut memory, &parameters, size.batch_size, SEQ_LEN, true);
    let sampler = Sampler::new(&mut memory, &parameters, 1, 1);

    let mut ops = build_training_ops(&mut memory, &pass, rules.max_concurrent_ops);
    let unfused_ops = sampler.build_unfused_ops().into_iter();
    ops.extend(unfused_ops.filter(|op| matches!(op, Op::SampleToken(_))));
    ops.push(Op::Generate(sampler.build_fused_op()));
    ops
}
