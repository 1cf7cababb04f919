//! Reads a safetensors file that need not be trusted, one tensor at a time.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};

use super::checksum::{CHECKSUM_KEY, COVERED_KEYS, Checksum};
use super::header::{FileFormat, LENGTH_BYTES, MAX_HEADER_BYTES, TensorEntry, are_all_finite};
use crate::error::{Error, Result};
use crate::message::Message;

pub struct TensorReader<R> {
    source: R,
    path: PathBuf,
    header: Metadata,
    data_start: u64,
    /// The checksum of the tensors in `checksummed`, which are those read so far.
    checksum: Checksum,
    checksummed: HashSet<String>,
}

impl TensorReader<File> {
    pub fn open(path: &Path, format: FileFormat) -> Result<Self> {
        Self::new(File::open(path).map_err(Error::io(path))?, path, format)
    }
}

/// Reads `len` bytes, or fewer at the end of `source`.
fn read_up_to(source: &mut impl Read, len: u64, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source
        .take(len)
        .read_to_end(&mut bytes)
        .map_err(Error::io(path))?;
    Ok(bytes)
}

impl<R: Read + Seek> TensorReader<R> {
    /// Checks the header against the file's length before any size in it is allocated.
    pub fn new(mut source: R, path: &Path, format: FileFormat) -> Result<Self> {
        let to_malformed_error =
            |problem: &str| Error::file(path, format!("not a valid safetensors file: {problem}"));
        let prefix = read_up_to(&mut source, LENGTH_BYTES as u64, path)?;
        let prefix = prefix
            .try_into()
            .map_err(|_| to_malformed_error("it is too short"))?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > MAX_HEADER_BYTES {
            return Err(to_malformed_error("it has no header"));
        }
        let header = read_up_to(&mut source, header_len, path)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| to_malformed_error(&error.to_string()))?;

        let data_start = LENGTH_BYTES as u64 + header_len;
        let expected = data_start.saturating_add(header.data_len() as u64);
        let len = source.seek(SeekFrom::End(0)).map_err(Error::io(path))?;
        if len != expected {
            return Err(to_malformed_error(&format!(
                "it has {len} bytes where its header describes {expected}"
            )));
        }
        let reader = Self {
            source,
            path: path.into(),
            header,
            data_start,
            checksum: Checksum::default(),
            checksummed: HashSet::new(),
        };
        reader.require_format(format)?;
        Ok(reader)
    }

    fn require_format(&self, format: FileFormat) -> Result<()> {
        if self.find_metadata("format") != Some(format.name) {
            return Err(self.to_error(format!(
                "its metadata does not give the format as {:?}",
                format.name
            )));
        }
        match self.get_metadata("format_version")?.parse::<u64>() {
            Ok(version) if version > format.version => Err(self.to_error(format!(
                "format version {version} is newer than this charrnn; upgrade it"
            ))),
            Ok(1..) => Ok(()),
            _ => Err(self.to_error("its format_version is not valid")),
        }
    }

    pub fn to_error(&self, problem: impl Into<Message>) -> Error {
        Error::file(&self.path, problem)
    }

    pub fn find_metadata(&self, key: &str) -> Option<&str> {
        let metadata = self.header.metadata().as_ref()?;
        metadata.get(key).map(String::as_str)
    }

    pub fn get_metadata(&self, key: &str) -> Result<&str> {
        self.find_metadata(key)
            .ok_or_else(|| self.to_error(format!("its metadata has no {key:?}")))
    }

    pub fn parse_metadata<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<T> {
        serde_json::from_str(self.get_metadata(key)?)
            .map_err(|error| self.to_error(format!("its {key:?} is not valid: {error}")))
    }

    pub fn list_tensor_names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn get_tensor_info(&self, name: &str) -> Result<&TensorInfo> {
        self.header
            .info(name)
            .ok_or_else(|| self.to_error(format!("it has no tensor {name}")))
    }

    /// Reads a tensor that must have the dtype and dimensions of `entry`.
    pub fn read_values<T: bytemuck::Pod>(&mut self, entry: &TensorEntry) -> Result<Vec<T>> {
        let TensorEntry { name, dtype, dims } = entry;
        let actual = self.get_tensor_info(name)?;
        if actual.shape != *dims {
            return Err(self.to_error(format!(
                "{name} has shape {:?} where {dims:?} is expected",
                actual.shape
            )));
        }
        if actual.dtype != *dtype {
            let hint = if *dtype == safetensors::Dtype::F32 {
                "; in PyTorch, save `model.float()`"
            } else {
                ""
            };
            return Err(self.to_error(format!("{name} is {:?}, not {dtype:?}{hint}", actual.dtype)));
        }
        self.read_unchecked(name)
    }

    /// Reads an f32 tensor whose values must also be finite.
    pub fn read_floats(&mut self, entry: &TensorEntry) -> Result<Vec<f32>> {
        let values = self.read_values(entry)?;
        if !are_all_finite(&values) {
            return Err(self.to_error(format!("{} holds values that are not finite", entry.name)));
        }
        Ok(values)
    }

    fn read_unchecked<T: bytemuck::Pod>(&mut self, name: &str) -> Result<Vec<T>> {
        let (start, end) = self.get_tensor_info(name)?.data_offsets;
        let mut values = bytemuck::allocation::try_zeroed_vec((end - start) / size_of::<T>())
            .map_err(|()| self.to_error("too large for this machine's memory"))?;
        let bytes = bytemuck::cast_slice_mut(&mut values);
        let offset = SeekFrom::Start(self.data_start + start as u64);
        self.source.seek(offset).map_err(Error::io(&self.path))?;
        self.source
            .read_exact(bytes)
            .map_err(Error::io(&self.path))?;
        if self.checksummed.insert(name.to_owned()) {
            self.checksum.add_entry(name, bytes);
        }
        Ok(values)
    }

    /// Returns whether the checksum matches or is absent. It reads the tensors not yet read.
    pub fn verify_checksum(&mut self) -> Result<bool> {
        if self.find_metadata(CHECKSUM_KEY).is_none() {
            return Ok(true);
        }
        for name in self.list_tensor_names() {
            if !self.checksummed.contains(&name) {
                self.read_unchecked::<u8>(&name)?;
            }
        }
        let mut checksum = self.checksum;
        for key in COVERED_KEYS {
            if let Some(value) = self.find_metadata(key) {
                checksum.add_entry(key, value.as_bytes());
            }
        }
        Ok(self.get_metadata(CHECKSUM_KEY)? == checksum.to_metadata_value())
    }
}
