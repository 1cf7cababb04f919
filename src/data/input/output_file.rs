//! Recognizes the files that charrnn writes, by their first bytes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// More than the length of any signature below.
const PREFIX_BYTES: u64 = 256;
/// A safetensors file begins with the length of its JSON header, as a `u64`.
const SAFETENSORS_HEADER_OFFSET: usize = size_of::<u64>();
const PLOT_SIGNATURE: &str = "<svg width=\"800\" height=\"480\" viewBox=\"0 0 800 480\" \
    xmlns=\"http://www.w3.org/2000/svg\">\n\
    <rect x=\"0\" y=\"0\" width=\"800\" height=\"480\" opacity=\"1\" fill=\"#FFFFFF\"";

/// A kind of file that `charrnn train` writes. Such files are skipped in a directory of texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputFileKind {
    /// A model or a resume file, complete or truncated.
    Tensors,
    /// A training log in JSON lines.
    Log,
    /// An SVG plot of the loss.
    Plot,
}

impl OutputFileKind {
    /// Returns the kind of the file at `path`, or `None` if it is another kind or is unreadable.
    pub fn detect(path: &Path) -> Option<Self> {
        // Reading from a pipe would consume its contents.
        if !path.is_file() {
            return None;
        }
        let mut prefix = Vec::new();
        let mut reader = File::open(path).ok()?.take(PREFIX_BYTES);
        reader.read_to_end(&mut prefix).ok()?;
        if prefix.starts_with(PLOT_SIGNATURE.as_bytes()) {
            return Some(Self::Plot);
        }
        if let Some(rest) = prefix.strip_prefix(b"{\"step\":") {
            let digit_count = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let is_log = rest[digit_count..].starts_with(b",\"train_loss\":");
            return is_log.then_some(Self::Log);
        }
        let header = prefix.get(SAFETENSORS_HEADER_OFFSET..)?;
        (header.starts_with(b"{\"__metadata__\"")).then_some(Self::Tensors)
    }
}
