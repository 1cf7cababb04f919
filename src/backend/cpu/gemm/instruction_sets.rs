//! A microkernel for each instruction set, and which of them this processor can run.

use std::convert::identity;

use pulp::Simd;

use super::microkernel::Microkernel;
use super::packed::Format;
use super::tile::{self, TILE_ROWS, Tile, WIDE_PANELS};
use crate::backend::cpu::math::LANES;

/// A [`Microkernel`] whose tiles are compiled with `features`, which the caller must have detected.
/// `dot`, `widen` and `to_float` are as for [`tile::multiply`], but `dot` takes the `simd` value first.
macro_rules! microkernel {
    (
        name: $name:literal,
        format: $format:ident,
        simd: $simd:ty = $new:expr,
        features: [$($feature:tt),*],
        dot: $dot:expr,
        $(widen: $widen:expr,)?
        to_float: $to_float:expr,
    ) => {{
        // The vectors across one panel, and across a wide tile.
        const NARROW: usize = LANES / <$simd>::F32_LANES;
        const WIDE: usize = WIDE_PANELS * NARROW;
        // With shorter vectors, there are registers for only one wide row.
        const WIDE_ROWS: usize = if NARROW == 1 { TILE_ROWS } else { 1 };
        const FORMAT: Format = Format::$format;

        $(#[target_feature(enable = $feature)])*
        unsafe fn multiply(tile: &Tile, rows: usize, wide: bool) {
            // SAFETY: only `Microkernel::multiply` calls this. It bounds the tile, and exists only
            // where the features do.
            unsafe {
                let simd: $simd = $new;
                let dot = |sum, lhs, rhs| $dot(simd, sum, lhs, rhs);
                let widen = |_sum, _group_sum| {
                    $(let _sum = $widen(_sum, _group_sum);)?
                    _sum
                };
                macro_rules! with_rows {
                    ($rows:literal) => {
                        if $rows <= WIDE_ROWS && wide {
                            tile::multiply::<_, $rows, WIDE>(simd, FORMAT, tile, dot, widen, $to_float)
                        } else {
                            tile::multiply::<_, $rows, NARROW>(simd, FORMAT, tile, dot, widen, $to_float)
                        }
                    };
                }
                match rows {
                    1 => with_rows!(1),
                    2 => with_rows!(2),
                    3 => with_rows!(3),
                    4 => with_rows!(4),
                    5 => with_rows!(5),
                    _ => with_rows!(6),
                }
            }
        }
        // SAFETY: each use of this macro stands behind a test for its features.
        unsafe { Microkernel::new($name, FORMAT, WIDE_ROWS, multiply) }
    }};
}

/// Returns the microkernels that this processor supports, fastest first.
pub fn list_microkernels() -> Vec<Microkernel> {
    let mut microkernels = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        microkernels.extend(avx512());
        microkernels.extend(avx2());
    }
    #[cfg(target_arch = "aarch64")]
    microkernels.extend(neon());
    microkernels.extend([portable()]);
    // Any narrow format beats f32, whatever the vectors' width.
    microkernels.sort_by_key(|microkernel| microkernel.format() == Format::F32);
    microkernels
}

#[inline(always)]
fn fused_multiply_add<S: Simd>(simd: S, sum: S::f32s, lhs: S::f32s, rhs: S::f32s) -> S::f32s {
    simd.mul_add_e_f32s(lhs, rhs, sum)
}

fn portable() -> Microkernel {
    microkernel! {
        name: "portable-f32",
        format: F32,
        simd: pulp::Scalar = pulp::Scalar,
        features: [],
        dot: fused_multiply_add,
        to_float: identity,
    }
}

#[cfg(target_arch = "x86_64")]
fn avx512() -> Vec<Microkernel> {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use pulp::x86::V4;
    use pulp::{cast, f32x16};

    let mut microkernels = Vec::new();
    if !V4::is_available() {
        return microkernels;
    }
    if is_x86_feature_detected!("avx512bf16") {
        microkernels.push(microkernel! {
            name: "avx512-bf16",
            format: Bf16,
            simd: V4 = V4::new_unchecked(),
            features: ["avx512f", "avx512bf16"],
            dot: |_, sum, lhs, rhs| {
                let lhs = transmute::<f32x16, __m512bh>(lhs);
                let rhs = transmute::<f32x16, __m512bh>(rhs);
                cast(_mm512_dpbf16_ps(cast(sum), lhs, rhs))
            },
            to_float: identity,
        });
    }
    if is_x86_feature_detected!("avx512vnni") {
        let vnni = microkernel! {
            name: "avx512-vnni",
            format: I16,
            simd: V4 = V4::new_unchecked(),
            features: ["avx512f", "avx512vnni"],
            dot: |_, sum, lhs, rhs| {
                cast(_mm512_dpwssd_epi32(cast(sum), cast(lhs), cast(rhs)))
            },
            to_float: |sum| cast(_mm512_cvtepi32_ps(cast(sum))),
        };
        // Intel's cores run this twice as fast as their bf16 dot product.
        let is_amd = is_x86_feature_detected!("sse4a");
        let rank = if is_amd { microkernels.len() } else { 0 };
        microkernels.insert(rank, vnni);
        let int8 = microkernel! {
            name: "avx512-i8",
            format: SummedI8,
            simd: V4 = V4::new_unchecked(),
            features: ["avx512f", "avx512vnni"],
            dot: |_, sum, lhs, rhs| {
                cast(_mm512_dpbusd_epi32(cast(sum), cast(lhs), cast(rhs)))
            },
            to_float: |sum| cast(_mm512_cvtepi32_ps(cast(sum))),
        };
        microkernels.insert(0, int8);
    }
    microkernels.push(microkernel! {
        name: "avx512-i16",
        format: I16,
        simd: V4 = V4::new_unchecked(),
        features: ["avx512f", "avx512bw"],
        dot: |_, sum, lhs, rhs| {
            let products = _mm512_madd_epi16(cast(lhs), cast(rhs));
            cast(_mm512_add_epi32(cast(sum), products))
        },
        to_float: |sum| cast(_mm512_cvtepi32_ps(cast(sum))),
    });
    microkernels.push(microkernel! {
        name: "avx512-f32",
        format: F32,
        simd: V4 = V4::new_unchecked(),
        features: ["avx512f"],
        dot: fused_multiply_add,
        to_float: identity,
    });
    microkernels
}

#[cfg(target_arch = "x86_64")]
fn avx2() -> Vec<Microkernel> {
    use std::arch::x86_64::*;

    use pulp::cast;
    use pulp::x86::V3;

    let mut microkernels = Vec::new();
    if !V3::is_available() {
        return microkernels;
    }
    if is_x86_feature_detected!("avxvnni") {
        microkernels.push(microkernel! {
            name: "avx2-i8",
            format: SummedI8,
            simd: V3 = V3::new_unchecked(),
            features: ["avx2", "fma", "avxvnni"],
            dot: |_, sum, lhs, rhs| {
                cast(_mm256_dpbusd_avx_epi32(cast(sum), cast(lhs), cast(rhs)))
            },
            to_float: |sum| cast(_mm256_cvtepi32_ps(cast(sum))),
        });
        microkernels.push(microkernel! {
            name: "avx2-vnni",
            format: I16,
            simd: V3 = V3::new_unchecked(),
            features: ["avx2", "fma", "avxvnni"],
            dot: |_, sum, lhs, rhs| {
                cast(_mm256_dpwssd_avx_epi32(cast(sum), cast(lhs), cast(rhs)))
            },
            to_float: |sum| cast(_mm256_cvtepi32_ps(cast(sum))),
        });
    }
    microkernels.push(microkernel! {
        name: "avx2-maddubs",
        format: GroupedU8,
        simd: V3 = V3::new_unchecked(),
        features: ["avx2", "fma"],
        dot: |_, sum, lhs, rhs| {
            let products = _mm256_maddubs_epi16(cast(rhs), cast(lhs));
            cast(_mm256_add_epi16(cast(sum), products))
        },
        widen: |sum, group_sum| {
            let widened = _mm256_madd_epi16(cast(group_sum), _mm256_set1_epi16(1));
            cast(_mm256_add_epi32(cast(sum), widened))
        },
        to_float: |sum| cast(_mm256_cvtepi32_ps(cast(sum))),
    });
    microkernels.push(microkernel! {
        name: "avx2-i16",
        format: I16,
        simd: V3 = V3::new_unchecked(),
        features: ["avx2", "fma"],
        dot: |_, sum, lhs, rhs| {
            let products = _mm256_madd_epi16(cast(lhs), cast(rhs));
            cast(_mm256_add_epi32(cast(sum), products))
        },
        to_float: |sum| cast(_mm256_cvtepi32_ps(cast(sum))),
    });
    microkernels.push(microkernel! {
        name: "avx2-f32",
        format: F32,
        simd: V3 = V3::new_unchecked(),
        features: ["avx2", "fma"],
        dot: fused_multiply_add,
        to_float: identity,
    });
    microkernels
}

#[cfg(target_arch = "aarch64")]
fn neon() -> Vec<Microkernel> {
    use std::arch::aarch64::*;
    use std::arch::{asm, is_aarch64_feature_detected};

    use pulp::aarch64::Neon;
    use pulp::cast;

    /// Stable Rust has no intrinsic for `bfdot`.
    #[inline]
    #[target_feature(enable = "bf16")]
    fn dot_pairs(mut sum: float32x4_t, lhs: float32x4_t, rhs: float32x4_t) -> float32x4_t {
        // SAFETY: it has only these registers as operands, and the feature is enabled.
        unsafe {
            asm!(
                "bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h",
                inout(vreg) sum,
                in(vreg) lhs,
                in(vreg) rhs,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    let mut microkernels = Vec::new();
    if !Neon::is_available() {
        return microkernels;
    }
    if is_aarch64_feature_detected!("dotprod") {
        microkernels.push(microkernel! {
            name: "neon-i8",
            format: I8,
            simd: Neon = Neon::new_unchecked(),
            features: ["neon", "dotprod"],
            dot: |_, sum, lhs, rhs| cast(vdotq_s32(cast(sum), cast(lhs), cast(rhs))),
            to_float: |sum| cast(vcvtq_f32_s32(cast(sum))),
        });
    }
    // Apple's cores have four multipliers for f32, and Accelerate besides.
    if is_aarch64_feature_detected!("bf16") && !cfg!(target_vendor = "apple") {
        microkernels.push(microkernel! {
            name: "neon-bf16",
            format: Bf16,
            simd: Neon = Neon::new_unchecked(),
            features: ["neon", "bf16"],
            dot: |_, sum, lhs, rhs| cast(dot_pairs(cast(sum), cast(lhs), cast(rhs))),
            to_float: identity,
        });
    }
    microkernels.push(microkernel! {
        name: "neon-f32",
        format: F32,
        simd: Neon = Neon::new_unchecked(),
        features: ["neon"],
        dot: fused_multiply_add,
        to_float: identity,
    });
    microkernels
}
