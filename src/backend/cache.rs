//! Check results and timings that persist between runs. A lost entry only costs time.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_128;

use super::interface::DeviceProperties;

/// One cache entry: a JSON file that is named by the hash of its key.
pub struct Cache {
    /// `None` where the system has no cache directory.
    path: Option<PathBuf>,
}

impl Cache {
    /// Names the entry for `key` in `subdirectory`. It is valid for this version of the program.
    pub fn new(subdirectory: &str, key: &str) -> Self {
        let versioned_key = format!("{} {key}", env!("CARGO_PKG_VERSION"));
        let name = format!("{:032x}.json", xxh3_128(versioned_key.as_bytes()));
        Self {
            path: get_cache_directory().map(|root| root.join(subdirectory).join(name)),
        }
    }

    /// Names an entry that is valid while the device, its driver and its number format are unchanged.
    pub fn for_device(subdirectory: &str, device: &DeviceProperties, key: &str) -> Self {
        let (name, fingerprint) = (&device.name, &device.fingerprint);
        let dtype = device.layout_rules.compute_dtype;
        Self::new(
            subdirectory,
            &format!("{name} {fingerprint} {dtype:?} {key}"),
        )
    }

    /// Returns the entry's value, unless it is missing or malformed.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&std::fs::read(self.path.as_ref()?).ok()?).ok()
    }

    /// Replaces the entry's value. Does nothing where the cache is not writable.
    pub fn write(&self, value: &impl Serialize) {
        if let Some(path) = &self.path {
            write_atomically(path, value).ok();
        }
    }
}

fn get_cache_directory() -> Option<PathBuf> {
    match std::env::var_os("CHARRNN_CACHE") {
        Some(directory) => Some(directory.into()),
        None => Some(dirs::cache_dir()?.join("charrnn")),
    }
}

/// Renames a temporary file to `path`, since several processes may share the cache.
fn write_atomically(path: &Path, value: &impl Serialize) -> std::io::Result<()> {
    let directory = path.parent().expect("an entry is in a subdirectory");
    std::fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.persist(path)?;
    Ok(())
}
