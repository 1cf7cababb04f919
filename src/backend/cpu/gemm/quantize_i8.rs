//! Quantizes one block into the int8 formats.

use super::packed::{Format, MAX_I8, MIN_MAGNITUDE, SCALE_BITS, SUM_BIAS, UNSIGNED_SHIFT};
use crate::backend::cpu::math::{Element, LANES, ROUNDING_SHIFT};
use crate::backend::cpu::vectors::{Floats, Vectors, write};

/// Returns each lane's largest magnitude. NaN gives infinity, so that it propagates to the result.
#[inline(always)]
pub fn max_magnitudes<S: Vectors>(simd: S, vectors: impl Iterator<Item = Floats<S>>) -> Floats<S> {
    // Magnitudes order as their bits do.
    let mut max_magnitude = simd.splat_u32s(0);
    for vector in vectors {
        max_magnitude = simd.max_u32s(
            max_magnitude,
            simd.transmute_u32s_f32s(simd.abs_f32s(vector.lanes)),
        );
    }
    let infinity = simd.splat_u32s(f32::INFINITY.to_bits());
    Floats::from_bits(simd, simd.min_u32s(max_magnitude, infinity))
}

/// Returns the addend that leaves a value's rounded byte in the low bits of the sum.
#[inline(always)]
pub fn get_rounding_shift(format: Format) -> f32 {
    let offset = if matches!(format, Format::U8 | Format::GroupedU8) {
        1 << UNSIGNED_SHIFT
    } else {
        0
    };
    ROUNDING_SHIFT + offset as f32
}

/// Returns the dequantization scales for `magnitudes`. If a sum shares the header word, the scale
/// is rounded up to its [`SCALE_BITS`].
#[inline(always)]
fn compute_scales<S: Vectors>(format: Format, magnitudes: Floats<S>) -> Floats<S> {
    let simd = magnitudes.simd;
    let exact = (1.0 / MAX_I8) * (MIN_MAGNITUDE + magnitudes);
    if format != Format::SummedI8 {
        return exact;
    }
    let rounded_up = simd.add_u32s(exact.to_bits(), simd.splat_u32s(!SCALE_BITS));
    Floats::from_bits(simd, simd.and_u32s(rounded_up, simd.splat_u32s(SCALE_BITS)))
}

/// Returns the header words of blocks with these `scales`, whose signed bytes have these `sums`.
#[inline(always)]
fn encode_header<S: Vectors>(format: Format, scales: Floats<S>, sums: S::u32s) -> S::u32s {
    let simd = scales.simd;
    let sum_bits = if format == Format::SummedI8 {
        !SCALE_BITS
    } else {
        0
    };
    let biased = simd.sub_u32s(simd.splat_u32s(SUM_BIAS), sums);
    simd.or_u32s(
        scales.to_bits(),
        simd.and_u32s(biased, simd.splat_u32s(sum_bits)),
    )
}

/// Quantizes one block of one line.
#[inline(always)]
pub fn quantize_block<S: Vectors, E: Element>(
    simd: S,
    format: Format,
    values: &[E],
    block: &mut [u32],
) {
    let vectors = values.chunks_exact(S::F32_LANES).map(
        #[inline(always)]
        |values| E::load(simd, values),
    );
    let max_magnitude = simd.reduce_max_f32s(max_magnitudes(simd, vectors).lanes);
    let scale = compute_scales(format, Floats::splat(pulp::Scalar, max_magnitude));
    let (first, words) = block.split_first_mut().expect("it has a scale");
    let bytes: &mut [u8] = &mut bytemuck::cast_slice_mut(words)[..values.len()];
    let factor = Floats::splat(simd, 1.0 / scale.lanes);
    let shift = Floats::splat(simd, get_rounding_shift(format));
    for (bytes, values) in bytes
        .chunks_exact_mut(S::F32_LANES)
        .zip(values.chunks_exact(S::F32_LANES))
    {
        simd.store_bytes(
            E::load(simd, values).mul_add(factor, shift).to_bits(),
            bytes,
        );
    }
    let mut sum: i16 = 0;
    if format == Format::SummedI8 {
        sum = bytes
            .iter()
            .fold(0, |sum, byte| sum.wrapping_add((*byte as i8).into()));
    }
    *first = encode_header(format, scale, sum as u32);
}

/// Quantizes four rows of one vector of lines, from line `first` on. Returns their word, and each
/// row's rounded value in the low 16 bits of its lanes.
#[inline(always)]
pub fn quantize_word<S: Vectors, E: Element>(
    quad: &[[E; LANES]; 4],
    first: usize,
    factors: Floats<S>,
    shift: Floats<S>,
) -> (S::u32s, [S::u32s; 4]) {
    let simd = factors.simd;
    let mut word = simd.splat_u32s(0);
    let mut rounded = [word; 4];
    for (rounded, row) in rounded.iter_mut().zip(quad) {
        *rounded = E::load(simd, &row[first..])
            .mul_add(factors, shift)
            .to_bits();
        // Each byte enters at the top and shifts the earlier ones down.
        let top_byte = simd.wrapping_dyn_shl_u32s(*rounded, simd.splat_u32s(24));
        word = simd.or_u32s(
            simd.wrapping_dyn_shr_u32s(word, simd.splat_u32s(8)),
            top_byte,
        );
    }
    (word, rounded)
}

/// Quantizes one block of a panel, from `[value][line]` to `[word][line]`.
#[inline(always)]
pub fn quantize_panel_block<S: Vectors, E: Element>(
    simd: S,
    format: Format,
    rows: &[[E; LANES]],
    block: &mut [[u32; LANES]],
) {
    let (headers, words) = block.split_first_mut().expect("it has a scale");
    let shift = Floats::splat(simd, get_rounding_shift(format));
    for first in (0..LANES).step_by(S::F32_LANES) {
        let lanes = first..first + S::F32_LANES;
        let vectors = rows.iter().map(
            #[inline(always)]
            |row| E::load(simd, &row[first..]),
        );
        let scales = compute_scales(format, max_magnitudes(simd, vectors));
        let factors = 1.0 / scales;
        // Only the low 16 bits are used, and the rounding shift has none of those set.
        let mut sums = simd.splat_u32s(0);
        for (words, quad) in words.iter_mut().zip(rows.as_chunks::<4>().0) {
            let (word, rounded) = quantize_word(quad, first, factors, shift);
            for rounded in rounded {
                sums = simd.add_u32s(sums, rounded);
            }
            write(word, &mut words[lanes.clone()]);
        }
        write(encode_header(format, scales, sums), &mut headers[lanes]);
    }
}
