//! Turns files, directories, archives and standard input into blocks of decoded text.

mod decode;
mod directory;
mod output_file;
mod resolver;
mod source;
mod zip;

pub(super) use decode::{BLOCK_BYTES, BlockDecoder, CarriageReturn, DecodeOptions};
pub use output_file::OutputFileKind;
pub(super) use resolver::SourceResolver;
pub(super) use source::Source;
pub use source::Text;
