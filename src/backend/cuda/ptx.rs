//! The PTX that is embedded in the binary. `kernels/ptx/build.py` generates it.

use std::ffi::CString;
use std::io::Read;
use std::sync::LazyLock;

use flate2::read::GzDecoder;
use safetensors::SafeTensors;

use super::source::Source;
use crate::error::{Error, Result};

/// Each module's gzipped text, under its [`Source::key`].
static MODULES: LazyLock<SafeTensors> = LazyLock::new(|| {
    let archive = include_bytes!("../../../kernels/ptx/modules.safetensors");
    SafeTensors::deserialize(archive).expect("the archive is as it was written")
});

/// Returns the keys of all modules, sorted.
pub fn keys() -> Vec<&'static str> {
    let mut keys = MODULES.names();
    keys.sort_unstable();
    keys
}

/// Returns a hash that changes whenever any module does.
pub fn fingerprint() -> u64 {
    xxhash_rust::xxh3::xxh3_64(keys().concat().as_bytes())
}

pub fn text(source: &Source) -> Result<CString> {
    let key = source.key();
    let compressed = MODULES.tensor(&key).map_err(|_| {
        Error::device(format!(
            "this build has no PTX for {key}; run `python3 kernels/ptx/build.py`"
        ))
    })?;
    let mut text = Vec::new();
    let decompressed = GzDecoder::new(compressed.data()).read_to_end(&mut text);
    decompressed.expect("the archive is as it was written");
    Ok(CString::new(text).expect("PTX is text"))
}
