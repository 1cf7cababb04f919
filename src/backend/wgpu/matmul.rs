//! Lowers matmuls. One with a large k and few tiles uses split-k, and one that would run for too
//! long takes several dispatches. Sizes, strides and layouts are arguments, so a job needs few
//! pipelines.

use super::binding::ScratchAllocator;
use super::dispatch::{Dispatch, Grid, MAX_SUBMISSION_MACS};
use super::limits::{DEFAULT_THREADS, MAX_GRID_DIMENSION};
use crate::ops::{Addend, Dtype, Matmul, Matrix, SumRows, View};

/// The number of workgroups that saturates a large GPU.
const TARGET_WORKGROUPS: usize = 256;
/// With this many workgroups, a smaller tile or split-k costs more than it gains.
const MIN_WORKGROUPS: usize = TARGET_WORKGROUPS / 2;
/// With fewer tiles per dispatch, a large GPU would often idle while the last ones finish.
const MIN_TILES_PER_CHUNK: usize = 2 * TARGET_WORKGROUPS;
const SMALL_TILE_SIZE: usize = 64;
/// A large tile reads half as much memory per MAC.
const LARGE_TILE_SIZE: usize = 128;
/// If m or n is at most this, a quarter of a large tile would be padding.
const MAX_NARROW_DIMENSION: usize = LARGE_TILE_SIZE * 3 / 4;
/// With a smaller k, the matmul takes less time than the dispatch that would reduce its splits.
const MIN_K_FOR_SPLITTING: usize = 1024;
/// With a smaller k per split, writing the partial results would dominate.
const MIN_K_PER_SPLIT: usize = 256;
/// Mesa's software driver silently exits longer loops.
const MAX_K_PER_SPLIT: usize = 4096;
/// The largest `STAGE_K` in the shader. The k of a split is a multiple of it.
const STAGE_K: usize = 32;

const LOAD_SEPARATE_ADDEND: &str =
    "fn load_addend(index: u32) -> vec4f { return vec4f(addend[args.addend_offset + index]); }";
const LOAD_IN_PLACE_ADDEND: &str =
    "fn load_addend(index: u32) -> vec4f { return vec4f(result[args.result_offset + index]); }";
const LOAD_DENSE_LHS: &str = "fn load_lhs(index: u32, row: u32, k: u32) -> vec4f {
    return vec4f(lhs[args.lhs_offset + index]);
}";
const LOAD_ONE_HOT_LHS: &str = "fn load_lhs(index: u32, row: u32, k: u32) -> vec4f {
    return vec4f(vec4u((tokens[k] & ~RESET) - row) == COMPONENT_INDICES);
}";

#[derive(Clone, Copy)]
enum Lhs {
    Dense(Matrix),
    /// Column k is the one-hot encoding of token k of this view.
    OneHot(View),
}

/// Stores `result = alpha * lhs * rhs + beta * addend`.
#[derive(Clone, Copy)]
struct Epilogue {
    result: Matrix,
    alpha: f32,
    beta: f32,
    /// It has the layout of `result`, and may be `result`.
    addend: View,
}

impl Epilogue {
    fn new(result: Matrix, alpha: f32, addend: Option<Addend>) -> Self {
        Self {
            result,
            alpha,
            beta: addend.map_or(0.0, |addend| addend.factor),
            addend: addend.map_or(result.view, |addend| addend.view),
        }
    }

    fn add_to(self, dispatch: Dispatch, tiling: &Tiling) -> Dispatch {
        let dispatch = dispatch
            .include("matmul_epilogue")
            .argument("m", tiling.m)
            .argument("n", tiling.n)
            .argument("split_count", tiling.split_count)
            .argument("k_chunk_count", tiling.k_chunk_count)
            .argument("result_stride", self.result.stride)
            .argument("alpha", self.alpha)
            .argument("beta", self.beta)
            .write_vec4s("result", self.result.view)
            .with_offset_argument();
        if self.addend == self.result.view {
            dispatch.function(LOAD_IN_PLACE_ADDEND)
        } else {
            dispatch
                .read_vec4s("addend", self.addend)
                .with_offset_argument()
                .function(LOAD_SEPARATE_ADDEND)
        }
    }
}

/// The partition of a matmul into dispatches and workgroups; see `matmul_split_k.wgsl`.
struct Tiling {
    m: usize,
    n: usize,
    k: usize,
    tile_size: usize,
    tiles_per_chunk: usize,
    /// The number of groups of `tiles_per_chunk` tiles.
    tile_chunk_count: usize,
    /// The number of workgroups that share a tile in one dispatch.
    split_count: usize,
    /// The number of dispatches that each group of tiles takes.
    k_chunk_count: usize,
    k_per_split: usize,
}

impl Tiling {
    fn new(result: Matrix, k: usize) -> Self {
        let (m, n) = (result.rows, result.cols);
        let count_tiles = |tile_size: usize| m.div_ceil(tile_size) * n.div_ceil(tile_size);
        let max_splits = if k >= MIN_K_FOR_SPLITTING {
            k / MIN_K_PER_SPLIT
        } else {
            1
        };
        let uses_large_tiles = m.min(n) > MAX_NARROW_DIMENSION
            && count_tiles(LARGE_TILE_SIZE) * max_splits >= MIN_WORKGROUPS;
        let tile_size = if uses_large_tiles {
            LARGE_TILE_SIZE
        } else {
            SMALL_TILE_SIZE
        };
        let tile_count = count_tiles(tile_size);
        let split_count = if tile_count >= MIN_WORKGROUPS {
            1
        } else {
            (TARGET_WORKGROUPS / tile_count).min(max_splits)
        };
        let k_chunk_count = k.div_ceil(split_count * MAX_K_PER_SPLIT);
        let k_per_split = k
            .div_ceil(split_count * k_chunk_count)
            .next_multiple_of(STAGE_K);
        let macs_per_tile = tile_size * tile_size * split_count * k_per_split;
        let max_tiles_per_chunk =
            (MAX_SUBMISSION_MACS / macs_per_tile).clamp(MIN_TILES_PER_CHUNK, MAX_GRID_DIMENSION);
        let tile_chunk_count = tile_count.div_ceil(max_tiles_per_chunk);
        Self {
            m,
            n,
            k,
            tile_size,
            tiles_per_chunk: tile_count.div_ceil(tile_chunk_count),
            tile_chunk_count,
            split_count,
            k_chunk_count,
            k_per_split,
        }
    }

    fn create_dispatch(&self, file: &'static str) -> Dispatch {
        let grid = Grid {
            x: self.tiles_per_chunk,
            y: 1,
            z: self.split_count,
        };
        let chunk_count = self.tile_chunk_count * self.k_chunk_count;
        Dispatch::new(file, DEFAULT_THREADS, grid)
            .with_chunks(chunk_count, self.m * self.n * self.k / chunk_count)
            .include("matmul_split_k")
            .constant("TILE_SIZE", self.tile_size)
            .argument("tiles_per_chunk", self.tiles_per_chunk)
            .argument("k", self.k)
            .argument("k_per_split", self.k_per_split)
    }
}

pub fn lower_matmul(op: &Matmul) -> Vec<Dispatch> {
    let tiling = Tiling::new(op.result, op.rhs.rows);
    let matmul = build_matmul(Lhs::Dense(op.lhs), op.rhs, &tiling);
    let epilogue = Epilogue::new(op.result, op.scale, op.addend);
    add_epilogue(matmul, epilogue, &tiling)
}

/// Sums rows by token as a matmul with a one-hot lhs, which needs no atomics.
pub fn lower_sum_rows(op: &SumRows) -> Vec<Dispatch> {
    let tiling = Tiling::new(op.result, op.source.rows);
    let matmul = match op.tokens {
        Some(tokens) => build_matmul(Lhs::OneHot(tokens), op.source, &tiling),
        None => build_column_sums(op.source, &tiling),
    };
    let addend = op.accumulate.then_some(Addend {
        factor: 1.0,
        view: op.result.view,
    });
    add_epilogue(matmul, Epilogue::new(op.result, op.scale, addend), &tiling)
}

fn build_column_sums(source: Matrix, tiling: &Tiling) -> Dispatch {
    assert!(tiling.m == 1 && !source.transposed);
    tiling
        .create_dispatch("column_sums")
        .argument("source_stride", source.stride)
        .read_vec4s("source", source.view)
        .with_offset_argument()
}

fn build_matmul(lhs: Lhs, rhs: Matrix, tiling: &Tiling) -> Dispatch {
    let dispatch = tiling
        .create_dispatch("matmul")
        .argument("rhs_stride", rhs.stride)
        .argument("rhs_is_outer_contiguous", !rhs.transposed)
        .read_vec4s("rhs", rhs.view)
        .with_offset_argument();
    match lhs {
        Lhs::Dense(matrix) => dispatch
            .argument("lhs_stride", matrix.stride)
            .argument("lhs_is_outer_contiguous", matrix.transposed)
            .read_vec4s("lhs", matrix.view)
            .with_offset_argument()
            .function(LOAD_DENSE_LHS),
        Lhs::OneHot(tokens) => dispatch
            .argument("lhs_stride", 0_usize)
            .argument("lhs_is_outer_contiguous", true)
            .read_scalars("tokens", tokens)
            .function(LOAD_ONE_HOT_LHS),
    }
}

/// Applies `epilogue` in `matmul` itself or, with split-k, in a dispatch that reduces the splits.
fn add_epilogue(matmul: Dispatch, epilogue: Epilogue, tiling: &Tiling) -> Vec<Dispatch> {
    if tiling.split_count == 1 {
        return vec![epilogue.add_to(matmul, tiling)];
    }

    let partial_rows = tiling.split_count * tiling.m;
    let partial_results = ScratchAllocator::default()
        .allocate(Dtype::F32, partial_rows * tiling.n)
        .matrix(partial_rows, tiling.n);
    let reduce = Dispatch::elementwise("matmul_split_k_reduce", tiling.m * tiling.n)
        .read_vec4s("partial_results", partial_results.view);
    vec![
        Epilogue::new(partial_results, 1.0, None).add_to(matmul, tiling),
        epilogue.add_to(reduce, tiling),
    ]
}
