//! Launches the kernel that samples one token per row.

use super::arguments::{Address, arguments, to_i32};
use super::attributes::WARP_SIZE;
use super::kernel::{DEFAULT_BLOCK_THREADS, Grid, Kernel, Launch};
use super::lowering::Lowering;
use crate::ops::SampleToken;

/// Up to this vocabulary size a warp samples faster than a block, which needs barriers.
pub const MAX_WARP_VOCAB: usize = 256;

arguments! {
    struct SampleTokenArguments {
        logits: Address,
        bias: Address,
        biased_logits: Address,
        tokens: Address,
        sampled_tokens: Address,
        params: Address,
        cols: i32,
        vocab: i32,
        step: i32,
    }
}

pub fn create_launch(lowering: &Lowering, op: &SampleToken) -> Launch {
    let arguments = SampleTokenArguments {
        logits: lowering.address(op.logits.view),
        bias: lowering.address(op.bias),
        biased_logits: lowering.address(op.biased_logits),
        tokens: lowering.address(op.tokens),
        sampled_tokens: lowering.address(op.sampled_tokens),
        params: lowering.address(op.params),
        cols: to_i32(op.logits.cols),
        vocab: to_i32(op.vocab),
        step: to_i32(op.step),
    };
    let mut kernel = Kernel::new(
        lowering.attributes,
        "sample_token.cu",
        "sample_token_by_block",
        DEFAULT_BLOCK_THREADS,
    )
    .with_block_reduction();
    if op.logits.cols <= MAX_WARP_VOCAB {
        kernel.entry = "sample_token_by_warp";
        kernel.threads = WARP_SIZE;
    }
    kernel.launch(Grid::linear(op.logits.rows), &arguments)
}
