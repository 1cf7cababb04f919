//! Branch-free arithmetic for use inside [`vectorized`].

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use pulp::Simd;

use super::vectors::{Floats, Vectors, read, write};

/// Every width is a multiple of this, so loops need no remainder.
pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// Compiles `$body` once per instruction set and runs the widest. Everything that it calls must be
/// `#[inline(always)]`. With `|simd|`, the body gets that set's [`pulp::Simd`] token.
macro_rules! vectorized {
    (|$simd:ident| $body:expr) => {
        match *$crate::backend::cpu::math::SIMD_ARCH {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($simd) => $body,
            _ => {
                let $simd = pulp::Scalar;
                $body
            }
        }
    };
    ($body:expr) => {
        vectorized!(|_simd| $body)
    };
}
pub(super) use vectorized;

/// Restricts the backend to one kernel set, for comparisons.
pub const ENGINE_VARIABLE: &str = "CHARRNN_ENGINE";

pub static SIMD_ARCH: LazyLock<pulp::Arch> = LazyLock::new(detect_simd_arch);

/// Restricting the matmuls to AVX2, for a comparison, restricts everything else too.
fn detect_simd_arch() -> pulp::Arch {
    #[cfg(target_arch = "x86_64")]
    if std::env::var(ENGINE_VARIABLE).is_ok_and(|name| name.starts_with("avx2")) {
        return pulp::x86::V3::try_new().map_or(pulp::Arch::Scalar, pulp::Arch::V3);
    }
    pulp::Arch::new()
}

/// A type that activations are stored in.
pub trait Element: Pod + Send + Sync {
    fn to_f32(self) -> f32;
    fn from_f32(value: f32) -> Self;
    /// Loads one vector from the start of `values`.
    fn load<S: Vectors>(simd: S, values: &[Self]) -> Floats<S>;
    /// Stores one vector at the start of `values`. Ties may round either way, so it is not for
    /// weights.
    fn store<S: Vectors>(floats: Floats<S>, values: &mut [Self]);
}

impl Element for f32 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn load<S: Vectors>(simd: S, values: &[Self]) -> Floats<S> {
        Floats {
            simd,
            lanes: read(&values[..S::F32_LANES]),
        }
    }

    #[inline(always)]
    fn store<S: Vectors>(floats: Floats<S>, values: &mut [Self]) {
        write(floats.lanes, &mut values[..S::F32_LANES]);
    }
}

/// `half::bf16` branches on NaN in both directions, which stops loops from vectorizing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bf16(pub u16);

impl Element for Bf16 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        // Ties go to even, as they do when weights are loaded, or a resumed run would differ.
        let bits = value.to_bits();
        let is_odd = (bits >> 16) & 1;
        let rounded = bits.wrapping_add(0x7fff + is_odd);
        Self((rounded >> 16) as u16)
    }

    #[inline(always)]
    fn load<S: Vectors>(simd: S, values: &[Self]) -> Floats<S> {
        let halves = simd.load_halves(bytemuck::cast_slice(&values[..S::F32_LANES]));
        Floats::from_bits(
            simd,
            simd.wrapping_dyn_shl_u32s(halves, simd.splat_u32s(16)),
        )
    }

    #[inline(always)]
    fn store<S: Vectors>(floats: Floats<S>, values: &mut [Self]) {
        let simd = floats.simd;
        let rounded = simd.add_u32s(floats.to_bits(), simd.splat_u32s(0x8000));
        let halves = simd.wrapping_dyn_shr_u32s(rounded, simd.splat_u32s(16));
        simd.store_halves(
            halves,
            bytemuck::cast_slice_mut(&mut values[..S::F32_LANES]),
        );
    }
}

#[inline(always)]
pub fn convert<A: Element, B: Element>(source: &[A], result: &mut [B]) {
    for (result, source) in result.iter_mut().zip(source) {
        *result = B::from_f32(source.to_f32());
    }
}

/// `result = scale * source`
#[inline(always)]
pub fn write_scaled<R: Element>(source: &[f32], scale: f32, result: &mut [R]) {
    for (result, source) in result.iter_mut().zip(source) {
        *result = R::from_f32(scale * source);
    }
}

/// `result = scale * source + decay * result`
#[inline(always)]
pub fn add_scaled<R: Element>(source: &[f32], scale: f32, decay: f32, result: &mut [R]) {
    for (result, source) in result.iter_mut().zip(source) {
        *result = R::from_f32(scale * source + decay * result.to_f32());
    }
}

/// `biased_logits = logits + bias`
#[inline(always)]
pub fn add_bias<E: Element>(logits: &[E], bias: &[f32], biased_logits: &mut [f32]) {
    for ((biased, logit), bias) in biased_logits.iter_mut().zip(logits).zip(bias) {
        *biased = logit.to_f32() + bias;
    }
}

/// 1.5 * 2^23. Adding it leaves a small float's nearest integer in the low bits of the sum.
pub const ROUNDING_SHIFT: f32 = 12_582_912.0;

/// Relative error under 3e-7 near zero. Saturates instead of overflowing, and keeps NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Large enough to saturate a gate, and small enough that a product of two results is a normal
    // number.
    const MAX_EXPONENT: f32 = 60.0;
    const MANTISSA_BITS: u32 = 23;

    // e^x = 2^power = 2^n * 2^f, for the nearest integer n.
    let power = (x * std::f32::consts::LOG2_E).clamp(-MAX_EXPONENT, MAX_EXPONENT);
    let shifted = power + ROUNDING_SHIFT;
    let f = power - (shifted - ROUNDING_SHIFT);
    // A minimax fit of 2^f on [-1/2, 1/2], in two halves for a shorter chain.
    const LINEAR: f32 = std::f32::consts::LN_2 - 1.8e-7;
    let square = f * f;
    let high = (0.055_507_336 + 0.009_671_513 * f) + 0.001_326_472_7 * square;
    let fraction = (1.0 + LINEAR * f) + square * (0.240_222_42 + f * high);
    // 2^n is 1.0 with n added to its exponent.
    let exponent = shifted.to_bits() << MANTISSA_BITS;
    fraction * f32::from_bits(exponent.wrapping_add(1f32.to_bits()))
}

#[inline(always)]
pub fn sigmoid<S: Simd>(x: Floats<S>) -> Floats<S> {
    tanh(0.5 * x).mul_add(x.splat_like(0.5), x.splat_like(0.5))
}

/// Within 4e-7. It keeps NaN.
#[inline(always)]
pub fn tanh<S: Simd>(x: Floats<S>) -> Floats<S> {
    /// A minimax fit up to here of `x P(x²) / Q(x²)`. The highest powers come first.
    const MAX_INPUT: f32 = 9.0;
    const P: [f32; 5] = [
        1.341_977_9e-8,
        2.066_123_3e-5,
        0.003_498_994_3,
        0.133_839_79,
        1.0,
    ];
    const Q: [f32; 5] = [7.804_712e-7, 0.000_329_103_52, 0.025_890_2, 0.467_173, 1.0];

    let x = x.clamp_symmetric(MAX_INPUT);
    let square = x * x;
    let mut numerator = x.splat_like(P[0]);
    let mut denominator = x.splat_like(Q[0]);
    for power in 1..P.len() {
        numerator = numerator.mul_add(square, x.splat_like(P[power]));
        denominator = denominator.mul_add(square, x.splat_like(Q[power]));
    }
    x * numerator / denominator
}

/// Folds `values`, whose length is a multiple of [`LANES`], into one accumulator per lane.
#[inline(always)]
pub fn fold_lanes<E: Element>(values: &[E], start: f32, step: impl Fn(f32, f32) -> f32) -> Lanes {
    let mut lanes = [start; LANES];
    for chunk in values.as_chunks::<LANES>().0 {
        for (lane, value) in lanes.iter_mut().zip(chunk) {
            *lane = step(*lane, value.to_f32());
        }
    }
    // Keeps the caller's reduction from being merged into this loop, which would make it scalar.
    std::hint::black_box(lanes)
}

#[inline(always)]
pub fn sum_by<E: Element>(values: &[E], term: impl Fn(f32) -> f32) -> f32 {
    let lanes = fold_lanes(values, 0.0, |sum, value| sum + term(value));
    reduce_pairwise(lanes, |a, b| a + b)
}

#[inline(always)]
pub fn max_by<E: Element>(values: &[E], term: impl Fn(f32) -> f32) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let lanes = fold_lanes(values, f32::NEG_INFINITY, |max, value| {
        larger(max, term(value))
    });
    reduce_pairwise(lanes, larger)
}

/// Reduces in the order that repeatedly halving a vector gives.
#[inline(always)]
fn reduce_pairwise(lanes: Lanes, join: impl Fn(f32, f32) -> f32) -> f32 {
    let quarter: [f32; 4] = std::array::from_fn(|index| {
        join(
            join(lanes[index], lanes[index + 8]),
            join(lanes[index + 4], lanes[index + 12]),
        )
    });
    join(join(quarter[0], quarter[2]), join(quarter[1], quarter[3]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounds_as_loading_does() {
        let values = [
            0x3f80_8000,
            0x3f81_8000,
            0xbf80_8000,
            0x3f80_7fff,
            0x3f80_8001,
        ]
        .map(f32::from_bits);
        assert_eq!(
            crate::ops::Dtype::Bf16.encode_16_bit(&values).unwrap(),
            values.map(|value| super::Bf16::from_f32(value).0)
        );
    }

    #[test]
    fn activations_match_the_standard_library() {
        let tanh =
            |x| vectorized!(|simd| simd.reduce_max_f32s(super::tanh(Floats::splat(simd, x)).lanes));
        let sigmoid = |x| {
            vectorized!(|simd| simd.reduce_max_f32s(super::sigmoid(Floats::splat(simd, x)).lanes))
        };
        for x in (-4000..4000).map(|step| step as f32 / 100.0) {
            assert!(
                (super::exp(x) / x.exp() - 1.0).abs() < 4e-7 * x.abs().max(1.0),
                "exp({x})"
            );
            assert!((tanh(x) - x.tanh()).abs() < 4e-7, "tanh({x})");
        }
        assert_eq!(sigmoid(1e30), 1.0);
        assert_eq!(tanh(-1e30), -1.0);
        assert!(
            super::sigmoid(Floats::splat(pulp::Scalar, f32::NAN))
                .lanes
                .is_nan()
        );
        assert!(
            vectorized!(
                |simd| simd.reduce_sum_f32s(super::tanh(Floats::splat(simd, f32::NAN)).lanes)
            )
            .is_nan()
        );
    }
}
