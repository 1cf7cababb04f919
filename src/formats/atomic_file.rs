//! Atomic replacement of an output file.

use std::io;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::error::{Error, Result};

/// Linux reports a loop after this many symbolic links.
const MAX_SYMLINK_DEPTH: usize = 40;

/// Returns whether `path` is a directory, or is spelled as one, as in `hub/` or `hub/.`.
pub fn is_directory_path(path: &Path) -> bool {
    let spelling = path.to_string_lossy();
    let last_component = spelling.rsplit(std::path::is_separator).next();
    matches!(last_component, Some("" | "." | "..")) || path.is_dir()
}

/// Returns the file that a write to `path` reaches. Unlike `canonicalize`, this follows a
/// symbolic link whose target does not exist yet.
pub fn resolve_symlinks(path: &Path) -> Result<PathBuf> {
    let mut resolved = path.to_owned();
    for _ in 0..MAX_SYMLINK_DEPTH {
        let Ok(target) = resolved.read_link() else {
            return Ok(resolved);
        };
        resolved.pop();
        resolved.push(target);
    }
    Err(Error::file(path, "too many levels of symbolic links"))
}

/// Opens a temporary file that replaces the file at `path` on `commit`, keeping that file's mode.
/// If `path` is a symbolic link, its target is replaced and the link stays.
///
/// # Errors
/// [`Error::Io`] if `path` is a directory or a special file, or cannot be written.
pub fn create_atomic_file(path: &Path) -> Result<AtomicWriteFile> {
    let target = resolve_symlinks(path)?;
    let file = if is_directory_path(&target) {
        Err(io::ErrorKind::IsADirectory.into())
    } else if target.exists() && !target.is_file() {
        Err(io::Error::other("not a regular file"))
    } else {
        AtomicWriteFile::open(&target)
    };
    file.map_err(Error::io(path))
}
