//! Launches the row-wise kernels: gather, dropout and cross-entropy.

use super::arguments::{Address, arguments, to_i32};
use super::attributes::{CHUNK_BYTES, DeviceAttributes, WARP_SIZE};
use super::kernel::{DEFAULT_BLOCK_THREADS, Grid, Kernel, Launch};
use super::lowering::Lowering;
use crate::ops::{CrossEntropy, Dropout, Gather};

arguments! {
    #[derive(Default)]
    struct GatherArguments {
        table: Address,
        tokens: Address,
        result: Address,
        rows: i32,
        cols: i32,
        table_rows: i32,
        table_stride: i32,
        result_stride: i32,
    }
}

fn create_gather_kernel(attributes: &DeviceAttributes) -> Kernel {
    Kernel::new(attributes, "gather.cu", "gather", DEFAULT_BLOCK_THREADS)
}

pub fn gather(lowering: &Lowering, op: &Gather) -> Launch {
    let arguments = GatherArguments {
        table: lowering.address(op.table.view),
        tokens: lowering.address(op.tokens),
        result: lowering.address(op.result.view),
        rows: to_i32(op.result.rows),
        cols: to_i32(op.result.cols),
        table_rows: to_i32(op.table.rows),
        table_stride: to_i32(op.table.stride),
        result_stride: to_i32(op.result.stride),
    };
    let bytes = op.result.rows * op.result.cols * lowering.attributes.compute_dtype.bytes();
    let kernel = create_gather_kernel(lowering.attributes);
    kernel.launch(kernel.create_grid(bytes / CHUNK_BYTES), &arguments)
}

/// Returns a launch of one cluster whose blocks each fill a multiprocessor. It is only for
/// occupancy queries and never runs. Any kernel would do, and every job loads this one.
pub fn create_cluster_probe(attributes: &DeviceAttributes, blocks: usize) -> Launch {
    let kernel = Kernel {
        shared_bytes: attributes.shared_bytes,
        cluster: blocks,
        ..create_gather_kernel(attributes)
    };
    kernel.launch(Grid::linear(blocks), &GatherArguments::default())
}

arguments! {
    struct DropoutArguments {
        values: Address,
        params: Address,
        token_count: i32,
        cols: i32,
        batch_size: i32,
        salt: u32,
        threshold: u32,
        keep_scale: f32,
    }
}

pub fn dropout(lowering: &Lowering, op: &Dropout) -> Launch {
    let arguments = DropoutArguments {
        values: lowering.address(op.values.view),
        params: lowering.address(op.params),
        token_count: to_i32(op.values.rows),
        cols: to_i32(op.values.cols),
        batch_size: to_i32(op.batch_size),
        salt: op.salt,
        threshold: op.threshold(),
        keep_scale: op.keep_scale(),
    };
    let chunks = op.values.view.bytes() / CHUNK_BYTES;
    let kernel = Kernel::new(
        lowering.attributes,
        "dropout.cu",
        "dropout",
        DEFAULT_BLOCK_THREADS,
    );
    kernel.launch(kernel.create_grid(chunks), &arguments)
}

arguments! {
    struct CrossEntropyArguments {
        logits: Address,
        bias: Address,
        targets: Address,
        losses: Address,
        rows: i32,
        cols: i32,
        vocab: i32,
        gradient_scale: f32,
    }
}

pub fn cross_entropy(lowering: &Lowering, op: &CrossEntropy) -> Launch {
    let arguments = CrossEntropyArguments {
        logits: lowering.address(op.logits.view),
        bias: lowering.address(op.bias),
        targets: lowering.address(op.targets),
        losses: lowering.address(op.losses),
        rows: to_i32(op.logits.rows),
        cols: to_i32(op.logits.cols),
        vocab: to_i32(op.vocab),
        gradient_scale: op.gradient_scale.unwrap_or(0.0),
    };
    let kernel = Kernel::new(
        lowering.attributes,
        "cross_entropy.cu",
        "cross_entropy",
        DEFAULT_BLOCK_THREADS,
    );
    kernel.launch(kernel.create_grid(WARP_SIZE * op.logits.rows), &arguments)
}
