//! The innermost loop: a few rows times a few panels, with every accumulator in a register.
//!
//! Inputs are 32-bit words that hold one f32, two 16-bit values or four bytes, so the microkernels
//! share this loop and differ only in the instruction that multiplies two words.

use pulp::Simd;

use super::packed::{Format, GROUP_WORDS, LINE_SPACING, SCALE_BITS, SUM_BIAS, UNSIGNED_SHIFT};
use crate::backend::cpu::math::LANES;

/// The most rows of a tile. Six rows of four vectors take 24 of AVX-512's 32 registers, and six
/// rows of two take 12 of AVX2's 16.
pub const TILE_ROWS: usize = 6;
/// How many panels a tile spans when there are registers for them. Otherwise it spans one.
pub const WIDE_PANELS: usize = 4;

/// One block of `k` of a few rows times a few panels.
pub struct Tile {
    /// The first row's header, which its data words follow.
    pub lhs: *const u32,
    pub lhs_in_panel: bool,
    /// The first panel's headers, which its data words follow.
    pub rhs: *const u32,
    /// The words from one panel to the next.
    pub panel_stride: usize,
    /// The data words of a line of `rhs`.
    pub words: usize,
    pub result: *mut f32,
    /// The values from one row of the result to the next.
    pub result_stride: usize,
    /// Whether to add to the result, as every block after the first does.
    pub accumulate: bool,
}

/// Computes `ROWS` by `VECTORS` vectors of sums. `dot(sum, lhs, rhs)` adds the products of two
/// vectors of words to a sum, and `to_float` converts a finished sum. Words are passed in float
/// vectors, whatever they hold. In [`Format::GroupedU8`], `dot` sums in 16-bit lanes, and
/// `widen(sum, group_sum)` adds those to a 32-bit sum.
///
/// # Safety
/// The tile's pointers must cover that many rows and vectors.
#[inline(always)]
pub unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    format: Format,
    tile: &Tile,
    dot: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
    widen: impl Fn(S::f32s, S::f32s) -> S::f32s,
    to_float: impl Fn(S::f32s) -> S::f32s,
) {
    // SAFETY: every offset stays within the rows, panels and words that the contract covers.
    unsafe {
        let lhs = |offset: usize| *tile.lhs.add(offset).cast::<f32>();
        let rhs = |word: usize, vector: usize| {
            let column = vector * S::F32_LANES;
            let offset = column / LANES * tile.panel_stride + word * LANES + column % LANES;
            tile.rhs.add(offset).cast::<S::f32s>().read_unaligned()
        };
        let mut starts = [simd.splat_f32s(0.0); VECTORS];
        if format == Format::SummedI8 {
            for (vector, start) in starts.iter_mut().enumerate() {
                *start = decode_offset_correction(simd, rhs(0, vector));
            }
        }
        let mut sums = [starts; ROWS];
        // Adds one word of each row times one word of each column.
        macro_rules! accumulate {
            ($sums:ident, $lhs_word:expr, $lhs_stride:expr, $rhs_word:expr) => {
                for (row, sums) in $sums.iter_mut().enumerate() {
                    let factor = simd.splat_f32s(lhs(row * $lhs_stride + $lhs_word));
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        *sum = dot(*sum, factor, rhs($rhs_word, vector));
                    }
                }
            };
        }
        // Word 0 of a block is its header.
        macro_rules! accumulate_block {
            ($word_stride:expr, $row_stride:expr) => {
                if format == Format::GroupedU8 {
                    for group in 0..tile.words.div_ceil(GROUP_WORDS) {
                        let correction = 1 + group * (GROUP_WORDS + 1);
                        let mut group_sums = [starts; ROWS];
                        for (row, sums) in group_sums.iter_mut().enumerate() {
                            let offset = row * $row_stride + correction * $word_stride;
                            *sums = [simd.splat_f32s(lhs(offset)); VECTORS];
                        }
                        let first = group * GROUP_WORDS;
                        for word in first + 1..tile.words.min(first + GROUP_WORDS) + 1 {
                            let lhs_word = (word + group + 1) * $word_stride;
                            accumulate!(group_sums, lhs_word, $row_stride, word);
                        }
                        // The group's sums need all the registers, so these stay in memory.
                        let sums = std::hint::black_box(&mut sums).as_flattened_mut();
                        for (sum, group_sum) in sums.iter_mut().zip(group_sums.as_flattened()) {
                            *sum = widen(*sum, *group_sum);
                        }
                    }
                } else {
                    for word in 1..tile.words + 1 {
                        accumulate!(sums, word * $word_stride, $row_stride, word);
                    }
                }
            };
        }
        // One copy of the loop per layout, so that its offsets are constants.
        if tile.lhs_in_panel {
            accumulate_block!(LANES, 1);
        } else {
            accumulate_block!(1, LINE_SPACING);
        }

        let lhs_stride = if tile.lhs_in_panel { 1 } else { LINE_SPACING };
        for (row, sums) in sums.into_iter().enumerate() {
            for (vector, sum) in sums.into_iter().enumerate() {
                let offset = row * tile.result_stride + vector * S::F32_LANES;
                let result = tile.result.add(offset).cast::<S::f32s>();
                let lhs_scale = simd.splat_f32s(lhs(row * lhs_stride));
                let mut rhs_scale = rhs(0, vector);
                if format == Format::SummedI8 {
                    let bits = simd.transmute_u32s_f32s(rhs_scale);
                    rhs_scale =
                        simd.transmute_f32s_u32s(simd.and_u32s(bits, simd.splat_u32s(SCALE_BITS)));
                }
                let scale = simd.mul_f32s(lhs_scale, rhs_scale);
                let before = if tile.accumulate {
                    result.read_unaligned()
                } else {
                    simd.splat_f32s(0.0)
                };
                result.write_unaligned(simd.mul_add_e_f32s(to_float(sum), scale, before));
            }
        }
    }
}

/// Returns the initial accumulators that cancel the offset of `lhs`, from [`Format::SummedI8`]
/// headers.
#[inline(always)]
fn decode_offset_correction<S: Simd>(simd: S, headers: S::f32s) -> S::f32s {
    let low_bits = simd.and_u32s(
        simd.transmute_u32s_f32s(headers),
        simd.splat_u32s(!SCALE_BITS),
    );
    let negated_sums = simd.sub_u32s(low_bits, simd.splat_u32s(SUM_BIAS));
    simd.transmute_f32s_u32s(
        simd.wrapping_dyn_shl_u32s(negated_sums, simd.splat_u32s(UNSIGNED_SHIFT)),
    )
}
