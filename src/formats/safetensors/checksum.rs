//! The checksum in a file's metadata. It detects corruption, not tampering.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub const CHECKSUM_KEY: &str = "checksum";
/// The metadata keys that the checksum covers besides the tensors. Others may be edited freely.
pub const COVERED_KEYS: [&str; 2] = ["vocab", "run"];

/// A wrapping sum of hashes, so that it does not depend on the order of the tensors.
#[derive(Clone, Copy, Default)]
pub struct Checksum(pub u64);

impl Checksum {
    pub fn add_entry(&mut self, name: &str, bytes: &[u8]) {
        let hash = xxh3_64_with_seed(bytes, xxh3_64(name.as_bytes()));
        self.0 = self.0.wrapping_add(hash);
    }

    /// Returns the metadata value, whose length is constant.
    pub fn to_metadata_value(self) -> String {
        format!("xxh3:{:016x}", self.0)
    }
}
