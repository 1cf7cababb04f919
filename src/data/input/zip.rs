//! Reads the members of a zip archive, without extracting them to disk.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flate2::read::DeflateDecoder;
use rawzip::{CompressionMethod, FileReader, ZipArchive, ZipArchiveEntryWayfinder};

use super::directory::is_hidden_name;
use crate::error::{Error, Result};

pub struct ZipMember {
    /// The archive's path, joined with the member's name.
    pub path: PathBuf,
    archive: Rc<ZipArchive<FileReader>>,
    location: ZipArchiveEntryWayfinder,
    method: CompressionMethod,
    is_encrypted: bool,
}

fn create_zip_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::text(format!("cannot unzip {}: {cause}", path.display()))
}

/// Returns the archive's files in name order, without hidden ones.
pub fn list_members(path: &Path) -> Result<Vec<ZipMember>> {
    let to_error = |cause| create_zip_error(path, cause);
    let file = std::fs::File::open(path).map_err(Error::io(path))?;
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = Rc::new(ZipArchive::from_file(file, &mut buffer).map_err(to_error)?);
    let mut entries = archive.entries(&mut buffer);
    let mut members = Vec::new();
    while let Some(entry) = entries.next_entry().map_err(to_error)? {
        let name = String::from_utf8_lossy(entry.file_path().as_bytes()).into_owned();
        let name = rawzip::path::ZipFilePath::from_str(&name);
        let name = Path::new(name.as_str());
        if entry.is_dir() || entry.mode().is_symlink() || name.iter().any(is_hidden_name) {
            continue;
        }
        members.push(ZipMember {
            path: path.join(name),
            archive: archive.clone(),
            location: entry.wayfinder(),
            method: entry.compression_method(),
            is_encrypted: entry.flags().is_encrypted(),
        });
    }
    members.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(members)
}

impl ZipMember {
    /// Returns the size that the archive declares. Reading fails if the member is larger.
    pub fn get_uncompressed_size(&self) -> u64 {
        self.location.uncompressed_size_hint()
    }

    pub fn open(&self) -> Result<Box<dyn Read + '_>> {
        if self.is_encrypted {
            return Err(create_zip_error(
                &self.path,
                "it is encrypted; extract it first",
            ));
        }
        let entry = self.archive.get_entry(self.location);
        let entry = entry.map_err(|cause| create_zip_error(&self.path, cause))?;
        let reader: Box<dyn Read> = match self.method {
            CompressionMethod::STORE => Box::new(entry.reader()),
            CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(entry.reader())),
            method => {
                let cause = format!("its method is {method}, not deflate; extract it first");
                return Err(create_zip_error(&self.path, cause));
            }
        };
        Ok(Box::new(entry.verifying_reader(reader)))
    }
}
