//! Explicit SIMD vectors, for the loops that the compiler does not vectorize: pulp's, with
//! operators and with the narrow loads and stores that it lacks.

use std::ops::{Add, Div, Mul, Sub};

use pulp::Simd;

/// Each slice has as many values as a vector has lanes.
pub trait Vectors: Simd {
    fn load_halves(self, halves: &[u16]) -> Self::u32s;
    /// The lanes are signed.
    fn to_floats(self, lanes: Self::u32s) -> Self::f32s;
    /// The lanes must fit 16 bits.
    fn store_halves(self, lanes: Self::u32s, halves: &mut [u16]);
    /// Each lane's low byte.
    fn store_bytes(self, lanes: Self::u32s, bytes: &mut [u8]);
}

#[inline(always)]
pub fn get_lane_count<S: Simd>(_: S) -> usize {
    S::F32_LANES
}

#[inline(always)]
pub fn read<T: bytemuck::Pod, V: bytemuck::Pod>(values: &[T]) -> V {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(values))
}

/// Stores as much of the start of `vector` as `values` holds.
#[inline(always)]
pub fn write<T: bytemuck::Pod, V: bytemuck::Pod>(vector: V, values: &mut [T]) {
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
    bytes.copy_from_slice(&bytemuck::bytes_of(&vector)[..bytes.len()]);
}

impl Vectors for pulp::Scalar {
    #[inline(always)]
    fn to_floats(self, lanes: Self::u32s) -> Self::f32s {
        lanes as i32 as f32
    }

    #[inline(always)]
    fn load_halves(self, halves: &[u16]) -> u32 {
        halves[0].into()
    }

    #[inline(always)]
    fn store_halves(self, lane: u32, halves: &mut [u16]) {
        halves[0] = lane as u16;
    }

    #[inline(always)]
    fn store_bytes(self, lane: u32, bytes: &mut [u8]) {
        bytes[0] = lane as u8;
    }
}

#[cfg(target_arch = "x86_64")]
impl Vectors for pulp::x86::V4 {
    #[inline(always)]
    fn to_floats(self, lanes: Self::u32s) -> Self::f32s {
        pulp::cast(self.avx512f._mm512_cvtepi32_ps(pulp::cast(lanes)))
    }

    #[inline(always)]
    fn load_halves(self, halves: &[u16]) -> Self::u32s {
        pulp::cast(self.avx512f._mm512_cvtepu16_epi32(read(halves)))
    }

    #[inline(always)]
    fn store_halves(self, lanes: Self::u32s, halves: &mut [u16]) {
        write(
            self.avx512f._mm512_cvtepi32_epi16(pulp::cast(lanes)),
            halves,
        );
    }

    #[inline(always)]
    fn store_bytes(self, lanes: Self::u32s, bytes: &mut [u8]) {
        write(self.avx512f._mm512_cvtepi32_epi8(pulp::cast(lanes)), bytes);
    }
}

#[cfg(target_arch = "x86_64")]
impl Vectors for pulp::x86::V3 {
    #[inline(always)]
    fn to_floats(self, lanes: Self::u32s) -> Self::f32s {
        pulp::cast(self.avx._mm256_cvtepi32_ps(pulp::cast(lanes)))
    }

    #[inline(always)]
    fn load_halves(self, halves: &[u16]) -> Self::u32s {
        pulp::cast(self.avx2._mm256_cvtepu16_epi32(read(halves)))
    }

    #[inline(always)]
    fn store_halves(self, lanes: Self::u32s, halves: &mut [u16]) {
        let [low, high] = pulp::cast(lanes);
        write(self.sse4_1._mm_packus_epi32(low, high), halves);
    }

    #[inline(always)]
    fn store_bytes(self, lanes: Self::u32s, bytes: &mut [u8]) {
        let [low, high] = pulp::cast(self.and_u32s(lanes, self.splat_u32s(u8::MAX.into())));
        let halves = self.sse4_1._mm_packus_epi32(low, high);
        write(self.sse2._mm_packus_epi16(halves, halves), bytes);
    }
}

#[cfg(target_arch = "aarch64")]
impl Vectors for pulp::aarch64::Neon {
    #[inline(always)]
    fn to_floats(self, lanes: Self::u32s) -> Self::f32s {
        // SAFETY: `self` proves the instructions.
        pulp::cast(unsafe { std::arch::aarch64::vcvtq_f32_s32(pulp::cast(lanes)) })
    }

    #[inline(always)]
    fn load_halves(self, halves: &[u16]) -> Self::u32s {
        // SAFETY: `self` proves the instructions.
        pulp::cast(unsafe { std::arch::aarch64::vmovl_u16(read(halves)) })
    }

    #[inline(always)]
    fn store_halves(self, lanes: Self::u32s, halves: &mut [u16]) {
        // SAFETY: `self` proves the instructions.
        write(
            unsafe { std::arch::aarch64::vmovn_u32(pulp::cast(lanes)) },
            halves,
        );
    }

    #[inline(always)]
    fn store_bytes(self, lanes: Self::u32s, bytes: &mut [u8]) {
        use std::arch::aarch64::{vcombine_u16, vmovn_u16, vmovn_u32};

        // SAFETY: `self` proves the instructions.
        unsafe {
            let halves = vmovn_u32(pulp::cast(lanes));
            write(vmovn_u16(vcombine_u16(halves, halves)), bytes);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Floats<S: Simd> {
    pub simd: S,
    pub lanes: S::f32s,
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self {
            simd,
            lanes: simd.splat_f32s(value),
        }
    }

    #[inline(always)]
    pub fn from_bits(simd: S, bits: S::u32s) -> Self {
        Self {
            simd,
            lanes: simd.transmute_f32s_u32s(bits),
        }
    }

    #[inline(always)]
    pub fn to_bits(self) -> S::u32s {
        self.simd.transmute_u32s_f32s(self.lanes)
    }

    #[inline(always)]
    fn with(self, lanes: S::f32s) -> Self {
        Self { lanes, ..self }
    }

    #[inline(always)]
    pub fn splat_like(self, value: f32) -> Self {
        Self::splat(self.simd, value)
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        self.with(
            self.simd
                .mul_add_e_f32s(self.lanes, factor.lanes, term.lanes),
        )
    }

    /// Clamps to `-limit..=limit`, and preserves NaN.
    #[inline(always)]
    pub fn clamp_symmetric(self, limit: f32) -> Self {
        let simd = self.simd;
        let [min, max] = [simd.splat_f32s(-limit), simd.splat_f32s(limit)];
        if S::F32_LANES == 1 {
            return self.splat_like(simd.reduce_sum_f32s(self.lanes).clamp(-limit, limit));
        }
        // Given NaN, x86 returns the second operand, and ARM returns NaN.
        self.with(simd.min_f32s(max, simd.max_f32s(min, self.lanes)))
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $vector_method:ident) => {
        impl<S: Simd> $trait for Floats<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.with(self.simd.$vector_method(self.lanes, other.lanes))
            }
        }

        impl<S: Simd> $trait<Floats<S>> for f32 {
            type Output = Floats<S>;

            #[inline(always)]
            fn $method(self, other: Floats<S>) -> Floats<S> {
                other.splat_like(self).$method(other)
            }
        }
    };
}
operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);
