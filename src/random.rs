//! Counter-based random numbers. Kernels and shaders compute the same values, so dropout masks and
//! samples match across devices.

const GOLDEN_RATIO: u32 = 0x9e37_79b9;

/// Returns the random word at `index` in the sequence of `key`. The result can serve as another
/// key.
#[inline(always)]
pub fn hash_index(key: u32, index: u32) -> u32 {
    // The multipliers are those of the public-domain hash lowbias32.
    let mut x = key ^ index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO);
    x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

/// Derives a 32-bit key from a user's seed.
pub fn derive_key(seed: u64) -> u32 {
    hash_index(hash_index(0, (seed >> 32) as u32), seed as u32)
}

/// Maps a random word to a uniform value in `[0, 1)`.
#[inline(always)]
pub fn to_unit_interval(word: u32) -> f32 {
    (word >> 8) as f32 / (1 << 24) as f32
}

/// Returns a random seed of at most nine digits, so that a user can retype it.
pub fn generate_seed() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) % 1_000_000_000
}
