//! Plans a matmul: the tiled kernel, with split-K if there are few tiles, or cuBLASLt if it is
//! large.

use super::arguments::{Address, arguments, to_i32};
use super::attributes::DeviceAttributes;
use super::gemm::{Addend, DeviceMatrix, Gemm};
use super::kernel::{Grid, Kernel, Launch, Task};
use super::lowering::Lowering;
use super::source::Source;
use super::tile::Tile;
use crate::backend::MIN_LIBRARY_MATMUL_MACS;
use crate::ops::{self, Dtype, Matmul, SumRows};

/// Split-K costs a second launch, which pays off only from this `k` on.
const MIN_K_FOR_SPLIT: usize = 2048;
/// With a smaller `k`, a block would spend its time filling and draining its pipeline.
const MIN_K_PER_SPLIT: usize = 256;
/// Every split writes a whole result, so beyond this count a smaller tile fills the device for
/// less.
const SPLITS_BEFORE_SMALLER_TILE: usize = 8;
/// One block computes while another waits for memory, if both fit in shared memory.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// Values per thread of `matmul_split_k_reduce`.
const REDUCED_VALUES_PER_THREAD: usize = 4;

arguments! {
    struct MatmulArguments {
        lhs: Address,
        rhs: Address,
        result: Address,
        addend: Address,
        partials: Address,
        rows: i32,
        cols: i32,
        k: i32,
        lhs_stride: i32,
        rhs_stride: i32,
        result_stride: i32,
        splits: i32,
        result_is_f32: i32,
        scale: f32,
        addend_scale: f32,
    }
}

fn kernel(attributes: &DeviceAttributes, tile: Tile, entry: &'static str) -> Kernel {
    tile.kernel(attributes, "matmul.cu", entry)
}

/// Returns the modules that the device may need.
pub fn list_sources(attributes: &DeviceAttributes) -> Vec<Source> {
    let tiles = Tile::LARGER_TILES.iter().chain([&Tile::SMALL]);
    tiles
        .map(|tile| kernel(attributes, *tile, "").source::<MatmulArguments>())
        .collect()
}

/// A matmul with its tile size and split count.
pub struct MatmulPlan<'a> {
    attributes: &'a DeviceAttributes,
    gemm: Gemm,
    tile: Tile,
    splits: usize,
    /// Whether `lhs` is the one-hot encoding of the tokens at its address.
    one_hot: bool,
    /// Whether cuBLASLt is tried first.
    uses_library: bool,
}

impl<'a> MatmulPlan<'a> {
    fn new(attributes: &'a DeviceAttributes, gemm: Gemm) -> Self {
        let Gemm { rows, cols, k, .. } = gemm;
        let max_splits = if k >= MIN_K_FOR_SPLIT {
            k / MIN_K_PER_SPLIT
        } else {
            1
        };
        let cheap_splits = max_splits.min(SPLITS_BEFORE_SMALLER_TILE);
        let tile = Tile::choose(attributes, Tile::LARGER_TILES, rows, cols, cheap_splits)
            .unwrap_or(Tile::SMALL);
        let count_resident_blocks = attributes.count_resident_blocks(tile.shared_bytes(attributes));
        let target_blocks =
            count_resident_blocks.clamp(1, BLOCKS_PER_MULTIPROCESSOR) * attributes.multiprocessors;
        Self {
            attributes,
            gemm,
            tile,
            splits: (target_blocks / tile.count(rows, cols)).clamp(1, max_splits),
            one_hot: false,
            uses_library: false,
        }
    }

    /// Plans `gemm` for cuBLASLt, whatever its size.
    pub fn uses_library(attributes: &'a DeviceAttributes, gemm: Gemm) -> Self {
        Self {
            uses_library: true,
            ..Self::new(attributes, gemm)
        }
    }

    pub fn matmul(lowering: &Lowering<'a>, op: &Matmul) -> Self {
        let gemm = Gemm {
            lhs: lowering.to_device_matrix(op.lhs),
            rhs: lowering.to_device_matrix(op.rhs),
            result: lowering.to_device_matrix(op.result),
            rows: op.result.rows,
            cols: op.result.cols,
            k: op.rhs.rows,
            scale: op.scale,
            addend: op.addend.map(|ops::Addend { factor, view }| Addend {
                factor,
                address: lowering.address(view),
            }),
            workspace: lowering.scratch,
        };
        let is_large = gemm.rows * gemm.cols * gemm.k >= MIN_LIBRARY_MATMUL_MACS;
        Self {
            uses_library: lowering.attributes.has_blas && is_large,
            ..Self::new(lowering.attributes, gemm)
        }
    }

    /// Plans the sum as a matmul with a one-hot matrix, which needs no atomics and is
    /// deterministic.
    pub fn sum_rows(lowering: &Lowering<'a>, op: &SumRows) -> Self {
        assert!(!op.source.transposed);
        let result = lowering.to_device_matrix(op.result);
        let gemm = Gemm {
            lhs: DeviceMatrix {
                address: lowering.address_or_null(op.tokens),
                stride: 0,
                transposed: true,
                dtype: lowering.attributes.compute_dtype,
            },
            rhs: lowering.to_device_matrix(op.source),
            result,
            rows: op.result.rows,
            cols: op.result.cols,
            k: op.source.rows,
            scale: op.scale,
            addend: op.accumulate.then_some(Addend {
                factor: 1.0,
                address: result.address,
            }),
            workspace: lowering.scratch,
        };
        Self {
            one_hot: true,
            ..Self::new(lowering.attributes, gemm)
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        let mut bytes = 0;
        if self.splits > 1 {
            bytes = self.splits * self.gemm.rows * self.gemm.cols * size_of::<f32>();
        }
        if self.uses_library {
            bytes = bytes.max(self.attributes.get_blas_workspace_bytes());
        }
        bytes
    }

    pub fn to_task(&self) -> Task {
        if self.uses_library {
            Task::Library {
                gemm: self.gemm,
                fallback: self.launches(),
            }
        } else {
            Task::Launches(self.launches())
        }
    }

    fn launches(&self) -> Vec<Launch> {
        let gemm = &self.gemm;
        let arguments = MatmulArguments {
            lhs: gemm.lhs.address,
            rhs: gemm.rhs.address,
            result: gemm.result.address,
            addend: gemm.addend.map_or(Address::NULL, |addend| addend.address),
            partials: gemm.workspace,
            rows: to_i32(gemm.rows),
            cols: to_i32(gemm.cols),
            k: to_i32(gemm.k),
            lhs_stride: to_i32(gemm.lhs.stride),
            rhs_stride: to_i32(gemm.rhs.stride),
            result_stride: to_i32(gemm.result.stride),
            splits: to_i32(self.splits),
            result_is_f32: (gemm.result.dtype == Dtype::F32).into(),
            scale: gemm.scale,
            addend_scale: gemm.addend.map_or(0.0, |addend| addend.factor),
        };
        let entry = match (gemm.lhs.transposed, gemm.rhs.transposed) {
            _ if self.one_hot => "sum_rows",
            (false, false) => "matmul_nn",
            (false, true) => "matmul_nt",
            (true, false) => "matmul_tn",
            (true, true) => "matmul_tt",
        };
        let mut kernel = kernel(self.attributes, self.tile, entry);
        // A transposed `lhs` means a weight gradient, which only the optimizer step waits for.
        kernel.high_priority = !gemm.lhs.transposed;

        let grid = Grid {
            x: self.tile.count(gemm.rows, gemm.cols),
            y: self.splits,
        };
        let mut launches = vec![kernel.launch(grid, &arguments)];
        if self.splits > 1 {
            let reduce = kernel.create_helper("matmul_split_k_reduce");
            let threads = gemm.rows * gemm.cols / REDUCED_VALUES_PER_THREAD;
            launches.push(reduce.launch(reduce.create_grid(threads), &arguments));
        }
        launches
    }
}
