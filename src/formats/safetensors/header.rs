//! The parts of the safetensors header that the reader and the writer share.

use safetensors::Dtype;

/// A longer header is treated as another kind of file.
pub const MAX_HEADER_BYTES: u64 = 64 << 20;
/// A safetensors file starts with its header's length, in this many bytes.
pub const LENGTH_BYTES: usize = 8;

/// The `format` and `format_version` of a file's metadata.
#[derive(Clone, Copy)]
pub struct FileFormat {
    pub name: &'static str,
    /// The version to write, or the highest version to read.
    pub version: u64,
}

/// One tensor's entry in the header.
pub struct TensorEntry {
    pub name: String,
    pub dtype: Dtype,
    pub dims: Vec<usize>,
}

impl TensorEntry {
    pub fn new(name: &str, dtype: Dtype, dims: Vec<usize>) -> Self {
        Self {
            name: name.to_owned(),
            dtype,
            dims,
        }
    }

    pub fn count_bytes(&self) -> usize {
        self.dims.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

pub fn are_all_finite(values: &[f32]) -> bool {
    // There is no early exit, so that the loop vectorizes.
    values
        .iter()
        .fold(true, |all, value| all & value.is_finite())
}
