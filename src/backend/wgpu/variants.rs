//! The variants of the recurrent operations, and a heuristic order of their speed.

use super::limits::Limits;
use super::sequence::{SequenceKernel, WeightStorage};
use crate::backend::Variant;
use crate::ops::{Dtype, RnnDims};

const RESIDENT: Variant = "resident";
const STREAMED: Variant = "sequence";
const STEP: Variant = "step";

/// The resident weights of a narrower layer leave most registers free, so streaming cannot win.
const MIN_STREAMED_HIDDEN_SIZE: usize = 112;
/// With more weights, one compute unit takes longer to read them than a dispatch takes to start.
const MAX_STREAMED_WEIGHT_COUNT: usize = 4 * 256 * 256;
/// A larger batch fills a GPU in the `step` variant, where more sequences share each weight read.
const MAX_STREAMED_BATCH_SIZE: usize = 256;

pub struct RecurrentKernel {
    pub variant: Variant,
    /// `None` for the variant with one dispatch per time step.
    pub sequence_kernel: Option<SequenceKernel>,
}

/// Returns the kernels that support a layer, the likely fastest first.
pub fn list_kernels(dims: RnnDims, compute_dtype: Dtype, limits: Limits) -> Vec<RecurrentKernel> {
    let step = RecurrentKernel {
        variant: STEP,
        sequence_kernel: None,
    };
    if dims.seq_len == 1 {
        return vec![step];
    }
    let create_kernel = |variant, storage| {
        SequenceKernel::new(dims, compute_dtype, storage, limits).map(|kernel| RecurrentKernel {
            variant,
            sequence_kernel: Some(kernel),
        })
    };
    let resident = create_kernel(RESIDENT, WeightStorage::Resident);
    let may_stream = resident.is_none() || dims.hidden_size >= MIN_STREAMED_HIDDEN_SIZE;
    let streamed = create_kernel(STREAMED, WeightStorage::Streamed).filter(|_| may_stream);

    let prefers_streaming = dims.gate_width() * dims.hidden_size <= MAX_STREAMED_WEIGHT_COUNT
        && dims.batch_size <= MAX_STREAMED_BATCH_SIZE;
    let kernels = if prefers_streaming {
        [resident, streamed, Some(step)]
    } else {
        [resident, Some(step), streamed]
    };
    kernels.into_iter().flatten().collect()
}
