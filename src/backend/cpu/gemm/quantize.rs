//! Quantizes one block into a format of [`super::packed`].

use super::packed::{Format, MIN_MAGNITUDE};
use super::{quantize_grouped, quantize_i8};
use crate::backend::cpu::math::{self, Bf16, Element, LANES, Lanes, ROUNDING_SHIFT};
use crate::backend::cpu::vectors::{Vectors, write};

/// 2^15, minus the most that rounding a block's 256 values can add to its norm.
const I16_NORM: f32 = 32_760.0;

#[inline(always)]
fn compute_i16_scale(squared_norm: f32) -> f32 {
    (squared_norm.sqrt() + MIN_MAGNITUDE) * (1.0 / I16_NORM)
}

#[inline(always)]
fn round_to_i16(value: f32) -> u16 {
    (value + ROUNDING_SHIFT).to_bits() as u16
}

#[inline(always)]
fn pack_floats<E: Element>(values: &[E], words: &mut [u32]) {
    for (word, value) in words.iter_mut().zip(values) {
        *word = value.to_f32().to_bits();
    }
}

/// Quantizes one block of one line.
#[inline(always)]
pub fn quantize_block<S: Vectors, E: Element>(
    simd: S,
    format: Format,
    values: &[E],
    block: &mut [u32],
) {
    match format {
        Format::F32 => {
            block[0] = 1f32.to_bits();
            pack_floats(values, &mut block[1..]);
        }
        Format::Bf16 => {
            block[0] = 1f32.to_bits();
            math::convert::<E, Bf16>(values, bytemuck::cast_slice_mut(&mut block[1..]));
        }
        Format::I16 => {
            let scale = compute_i16_scale(math::sum_by(values, |value| value * value));
            block[0] = scale.to_bits();
            let factor = 1.0 / scale;
            let halves: &mut [u16] = bytemuck::cast_slice_mut(&mut block[1..]);
            for (half, value) in halves.iter_mut().zip(values) {
                *half = round_to_i16(value.to_f32() * factor);
            }
        }
        Format::I8 | Format::U8 | Format::SummedI8 => {
            quantize_i8::quantize_block(simd, format, values, block);
        }
        #[cfg(target_arch = "x86_64")]
        Format::GroupedI8 | Format::GroupedU8 => {
            quantize_grouped::quantize_block(format, values, block);
        }
        #[cfg(not(target_arch = "x86_64"))]
        Format::GroupedI8 | Format::GroupedU8 => unreachable!("only AVX2 has {format:?}"),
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
    match format {
        Format::F32 => {
            block[0] = [1f32.to_bits(); LANES];
            pack_floats(rows.as_flattened(), block[1..].as_flattened_mut());
        }
        Format::Bf16 | Format::I16 => pack_pairs(simd, format, rows, block),
        Format::I8 | Format::U8 | Format::SummedI8 => {
            quantize_i8::quantize_panel_block(simd, format, rows, block)
        }
        Format::GroupedI8 | Format::GroupedU8 => {
            quantize_grouped::quantize_panel_block(simd, format, rows, block)
        }
    }
}

/// Packs two rows into each word.
#[inline(always)]
fn pack_pairs<S: Vectors, E: Element>(
    simd: S,
    format: Format,
    rows: &[[E; LANES]],
    block: &mut [[u32; LANES]],
) {
    let squared_norms = match format {
        Format::I16 => math::fold_lanes(rows.as_flattened(), 0.0, |sum, value| sum + value * value),
        _ => [0.0; LANES],
    };
    let mut factors: Lanes = [0.0; LANES];
    for lane in 0..LANES {
        let scale = match format {
            Format::I16 => compute_i16_scale(squared_norms[lane]),
            _ => 1.0,
        };
        factors[lane] = 1.0 / scale;
        block[0][lane] = scale.to_bits();
    }
    let half = simd.splat_u32s(16);
    for first in (0..LANES).step_by(S::F32_LANES) {
        let factors = f32::load(simd, &factors[first..]);
        for (words, pair) in block[1..].iter_mut().zip(rows.as_chunks::<2>().0) {
            let mut word = simd.splat_u32s(0);
            for row in pair {
                let values = E::load(simd, &row[first..]);
                // A bf16 microkernel's inputs are already stored in bf16.
                let top_half = if format == Format::Bf16 {
                    values.to_bits()
                } else {
                    let rounded = values.mul_add(factors, values.splat_like(ROUNDING_SHIFT));
                    simd.wrapping_dyn_shl_u32s(rounded.to_bits(), half)
                };
                word = simd.or_u32s(simd.wrapping_dyn_shr_u32s(word, half), top_half);
            }
            write(word, &mut words[first..][..S::F32_LANES]);
        }
    }
}
