//! Writes a safetensors file one tensor at a time, so that no second copy of the tensors is needed.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use serde_json::{Value, json};

use super::checksum::{CHECKSUM_KEY, COVERED_KEYS, Checksum};
use super::header::{FileFormat, MAX_HEADER_BYTES, TensorEntry, are_all_finite};
use crate::error::{Error, Result};
use crate::formats::atomic_file::create_atomic_file;

/// The tensors start at a multiple of this many bytes.
const ALIGNMENT: usize = 8;

/// An uncommitted file. The file at its path is unchanged until [`commit`](Self::commit).
pub struct TensorWriter<'a> {
    path: &'a Path,
    file: AtomicWriteFile,
    /// The `safetensors` crate would need all tensors at once, and orders the metadata randomly.
    header: Value,
    pending_entries: std::vec::IntoIter<TensorEntry>,
    checksum: Checksum,
}

impl<'a> TensorWriter<'a> {
    pub fn create(
        path: &'a Path,
        format: FileFormat,
        mut metadata: BTreeMap<&str, String>,
        entries: Vec<TensorEntry>,
    ) -> Result<Self> {
        metadata.insert("format", format.name.to_owned());
        metadata.insert("format_version", format.version.to_string());
        let mut checksum = Checksum::default();
        for key in COVERED_KEYS {
            if let Some(value) = metadata.get(key) {
                checksum.add_entry(key, value.as_bytes());
            }
        }
        let mut header = json!({ "__metadata__": metadata });
        let mut start = 0;
        for entry in &entries {
            let end = start + entry.count_bytes();
            header[&entry.name] =
                json!({ "dtype": entry.dtype, "shape": entry.dims, "data_offsets": [start, end] });
            start = end;
        }
        let mut writer = Self {
            path,
            file: create_atomic_file(path)?,
            header,
            pending_entries: entries.into_iter(),
            checksum,
        };
        writer.write_header()?;
        Ok(writer)
    }

    /// Writes the header with the checksum so far. A second call overwrites it at the same length.
    fn write_header(&mut self) -> Result<()> {
        self.header["__metadata__"][CHECKSUM_KEY] = self.checksum.to_metadata_value().into();
        let mut header = self.header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(ALIGNMENT), b' ');
        let len = header.len() as u64;
        if len > MAX_HEADER_BYTES {
            return Err(Error::file(
                self.path,
                format!("its header would have {len} bytes, over the limit of {MAX_HEADER_BYTES}"),
            ));
        }
        self.file.rewind().map_err(Error::io(self.path))?;
        let bytes = [&len.to_le_bytes(), header.as_slice()].concat();
        self.file.write_all(&bytes).map_err(Error::io(self.path))
    }

    /// Writes the next listed tensor, of any dtype.
    pub fn write_values(&mut self, values: &[impl bytemuck::Pod]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let entry = self.pending_entries.next().expect("every tensor is listed");
        assert_eq!(bytes.len(), entry.count_bytes(), "{}", entry.name);
        self.checksum.add_entry(&entry.name, bytes);
        self.file.write_all(bytes).map_err(Error::io(self.path))
    }

    /// Writes the next listed tensor, unless it has values that the reader would reject.
    pub fn write_floats(&mut self, values: &[f32]) -> Result<()> {
        if !are_all_finite(values) {
            return Err(Error::file(
                self.path,
                "a tensor has values that are not finite",
            ));
        }
        self.write_values(values)
    }

    /// Flushes the file to disk, and atomically replaces the file at its path.
    pub fn commit(mut self) -> Result<()> {
        assert_eq!(
            self.pending_entries.len(),
            0,
            "every listed tensor is written"
        );
        self.write_header()?;
        self.file.commit().map_err(Error::io(self.path))
    }
}
