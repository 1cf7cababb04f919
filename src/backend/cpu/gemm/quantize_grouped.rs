//! Quantizes one block into the formats that `vpmaddubsw` multiplies.
//!
//! That instruction adds two products of an unsigned and a signed byte into a saturating 16-bit
//! lane. Widening each result would cost as much as multiplying in 16 bits, so a microkernel sums
//! [`GROUP_WORDS`] results in wrapping 16-bit lanes first. A word has two such lanes, each fed by
//! one *pair* of its bytes. A block's scale is the smallest that satisfies two bounds:
//!
//! - the magnitudes of a pair sum to at most 128, so that 255 times them does not saturate;
//! - the values that feed one lane of a group have an L2 norm under 2^7.5, so that by
//!   Cauchy-Schwarz their dot product fits the lane.
//!
//! `rhs` is offset by 128 to make it unsigned. Each group of `lhs` starts with a word that cancels
//! the offset modulo 2^16, which is the lanes' initial value.

use super::packed::{Format, GROUP_WORDS, MAX_I8, MIN_MAGNITUDE, UNSIGNED_SHIFT};
use super::quantize_i8::{get_rounding_shift, max_magnitudes, quantize_word};
use crate::backend::cpu::math::{Element, LANES};
use crate::backend::cpu::vectors::{Floats, Vectors, write};

const GROUP_VALUES: usize = 4 * GROUP_WORDS;
/// 2^7.5, minus the most that rounding a lane's 16 values can add to their norm.
const MAX_LANE_NORM: f32 = 179.0;

#[inline(always)]
fn compute_scale(max_pair_sum: f32, max_squared_norm: f32) -> f32 {
    let pair_scale = (max_pair_sum + MIN_MAGNITUDE) * (1.0 / MAX_I8);
    pair_scale.max(max_squared_norm.sqrt() * (1.0 / MAX_LANE_NORM))
}

/// Quantizes one block of one line.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn quantize_block<E: Element>(format: Format, values: &[E], block: &mut [u32]) {
    use std::arch::x86_64::{__m256, __m256i};

    use pulp::x86::V3;
    use pulp::{Simd, cast};

    /// A `vpermilps` selector that swaps the two values of each pair.
    const SWAP_PAIRS: i32 = 0b10_11_00_01;

    let simd = V3::try_new().expect("only an AVX2 microkernel has this format");
    let V3 {
        avx,
        avx2,
        sse2,
        fma,
        ..
    } = simd;
    let mut max_pair_sums = avx._mm256_setzero_ps();
    let mut max_squared_norms = avx._mm256_setzero_si256();
    for group in values.chunks(GROUP_VALUES) {
        let mut squares = avx._mm256_setzero_ps();
        for values in group.as_chunks::<8>().0 {
            let magnitudes: __m256 = cast(simd.abs_f32s(E::load(simd, values).lanes));
            let swapped = avx._mm256_permute_ps::<SWAP_PAIRS>(magnitudes);
            max_pair_sums =
                avx._mm256_max_ps(max_pair_sums, avx._mm256_add_ps(magnitudes, swapped));
            squares = fma._mm256_fmadd_ps(magnitudes, magnitudes, squares);
        }
        squares = avx._mm256_add_ps(squares, avx._mm256_permute_ps::<SWAP_PAIRS>(squares));
        squares = avx._mm256_add_ps(squares, avx._mm256_permute2f128_ps::<1>(squares, squares));
        // Compared as bits, NaN is the largest.
        max_squared_norms = avx2._mm256_max_epu32(max_squared_norms, cast(squares));
    }
    let max_squared_norms = Floats::from_bits(simd, cast(max_squared_norms));
    let scale = compute_scale(
        simd.reduce_max_f32s(cast(max_pair_sums)),
        simd.reduce_max_f32s(max_magnitudes(simd, [max_squared_norms].into_iter()).lanes),
    );
    block[0] = scale.to_bits();

    let factor = 1.0 / scale;
    let offsets = avx._mm256_set1_epi8(i8::MIN);
    let mut index = 1;
    for group in values.chunks(GROUP_VALUES) {
        let mut integers = [avx._mm256_setzero_si256(); 4];
        for (integers, values) in integers.iter_mut().zip(group.as_chunks::<8>().0) {
            *integers = avx._mm256_cvtps_epi32(cast((factor * E::load(simd, values)).lanes));
        }
        let [a, b, c, d] = integers;
        let interleaved =
            avx2._mm256_packs_epi16(avx2._mm256_packs_epi32(a, b), avx2._mm256_packs_epi32(c, d));
        let order: __m256i = cast([0, 4, 1, 5, 2, 6, 3, 7_u32]);
        let mut bytes = avx2._mm256_permutevar8x32_epi32(interleaved, order);
        if format == Format::GroupedU8 {
            bytes = avx2._mm256_xor_si256(bytes, offsets);
        } else {
            let [low, high] = cast(avx2._mm256_maddubs_epi16(offsets, bytes));
            let mut sums = sse2._mm_add_epi16(low, high);
            sums = sse2._mm_add_epi16(sums, sse2._mm_bsrli_si128::<8>(sums));
            sums = sse2._mm_add_epi16(sums, sse2._mm_bsrli_si128::<4>(sums));
            write(
                sse2._mm_sub_epi16(sse2._mm_setzero_si128(), sums),
                &mut block[index..][..1],
            );
            index += 1;
        }
        // A block has space for whole groups.
        write(bytes, &mut block[index..][..GROUP_WORDS]);
        index += GROUP_WORDS;
    }
}

/// Quantizes one block of a panel, from `[value][line]` to `[word][line]`.
#[inline(always)]
pub fn quantize_panel_block<S: Vectors, E: Element>(
    simd: S,
    format: Format,
    rows: &[[E; LANES]],
    block: &mut [[u32; LANES]],
) {
    let (headers, words) = block.split_first_mut().expect("a block has a header");
    let shift = Floats::splat(simd, get_rounding_shift(format));
    for first in (0..LANES).step_by(S::F32_LANES) {
        let lanes = first..first + S::F32_LANES;
        let scales = bytemuck::cast_slice_mut(&mut headers[lanes.clone()]);
        compute_panel_scales(simd, rows, first, scales);
        let factors = 1.0 / f32::load(simd, scales);

        let has_correction = format == Format::GroupedI8;
        let groups = words.chunks_mut(GROUP_WORDS + usize::from(has_correction));
        for (words, rows) in groups.zip(rows.chunks(GROUP_VALUES)) {
            let (correction, words) = words.split_at_mut(has_correction.into());
            let mut negated_sums = [simd.splat_u32s(0); 2];
            for (words, quad) in words.iter_mut().zip(rows.as_chunks::<4>().0) {
                let (word, [a, b, c, d]) = quantize_word(quad, first, factors, shift);
                write(word, &mut words[lanes.clone()]);
                negated_sums[0] = simd.sub_u32s(negated_sums[0], simd.add_u32s(a, b));
                negated_sums[1] = simd.sub_u32s(negated_sums[1], simd.add_u32s(c, d));
            }
            if let [correction] = correction {
                let [low, high] = negated_sums;
                let low = simd.wrapping_dyn_shl_u32s(low, simd.splat_u32s(UNSIGNED_SHIFT));
                let high = simd.wrapping_dyn_shl_u32s(high, simd.splat_u32s(UNSIGNED_SHIFT + 16));
                let word = simd.or_u32s(simd.and_u32s(low, simd.splat_u32s(0xffff)), high);
                write(word, &mut correction[lanes.clone()]);
            }
        }
    }
}

/// Writes the `scales` of one vector of lines, from line `first` on.
#[inline(always)]
fn compute_panel_scales<S: Vectors, E: Element>(
    simd: S,
    rows: &[[E; LANES]],
    first: usize,
    scales: &mut [f32],
) {
    let mut max_pair_sums = simd.splat_f32s(0.0);
    let mut max_squared_norms = Floats::splat(simd, 0.0);
    for group in rows.chunks(GROUP_VALUES) {
        let mut squares = [Floats::splat(simd, 0.0); 2];
        for quad in group.as_chunks::<4>().0 {
            for (squares, [a, b]) in squares.iter_mut().zip(quad.as_chunks().0) {
                let (a, b) = (E::load(simd, &a[first..]), E::load(simd, &b[first..]));
                let pair_sums = simd.add_f32s(simd.abs_f32s(a.lanes), simd.abs_f32s(b.lanes));
                max_pair_sums = simd.max_f32s(max_pair_sums, pair_sums);
                *squares = *squares + a.mul_add(a, b * b);
            }
        }
        max_squared_norms = max_magnitudes(
            simd,
            [max_squared_norms, squares[0], squares[1]].into_iter(),
        );
    }
    let mut squared_norms = [0.0; LANES];
    f32::store(max_squared_norms, &mut squared_norms);
    write(max_pair_sums, scales);
    for (scale, squared_norm) in scales.iter_mut().zip(squared_norms) {
        *scale = compute_scale(*scale, squared_norm);
    }
}
