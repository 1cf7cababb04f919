//! A run's exclusive lock on the path of its model file.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use same_file::Handle;

use crate::error::{Error, Result};
use crate::formats::atomic_file::resolve_symlinks;

/// While this exists, no other run writes to the path. The operating system releases the lock
/// however the process ends.
pub struct OutputLock {
    lock_path: PathBuf,
    lock: Option<Handle>,
    /// The directories that were created for it, innermost first.
    created_directories: Vec<PathBuf>,
}

impl OutputLock {
    /// Creates the model's directory if it is missing, which also checks that it is writable.
    pub fn acquire(model: &Path) -> Result<Self> {
        let target = resolve_symlinks(model)?;
        // The model file cannot be locked, because each save replaces it. The lock file is hidden,
        // so a run that reads the directory as its text skips it.
        let mut name = OsString::from(".");
        name.push(target.file_name().unwrap_or_default());
        name.push(".charrnn-lock");
        let directory = target.parent().unwrap_or(Path::new(""));
        let is_missing =
            |directory: &&Path| !directory.as_os_str().is_empty() && !directory.exists();
        let mut output_lock = Self {
            lock_path: directory.join(name),
            lock: None,
            created_directories: directory
                .ancestors()
                .take_while(is_missing)
                .map(Path::to_owned)
                .collect(),
        };
        output_lock.lock = std::fs::create_dir_all(directory)
            .and_then(|()| try_lock_file(&output_lock.lock_path))
            .map_err(|error| Error::file(model, format!("cannot write there: {error}")))?;
        if output_lock.lock.is_none() {
            return Err(Error::file(model, "another run is writing to it"));
        }
        Ok(output_lock)
    }
}

/// Returns the locked file, or `None` if another process holds the lock.
fn try_lock_file(path: &Path) -> io::Result<Option<Handle>> {
    loop {
        // Windows does not lock a file that is open only for appending.
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?;
        // Any other error means a file system without locks, on which the run proceeds unlocked.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Ok(None);
        }
        // The previous holder may have removed the file between `open` and `try_lock`.
        let locked = Handle::from_file(file)?;
        match Handle::from_path(path) {
            Ok(current) if current == locked => return Ok(Some(locked)),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
}

impl Drop for OutputLock {
    fn drop(&mut self) {
        if let Some(lock) = self.lock.take() {
            std::fs::remove_file(&self.lock_path).ok();
            drop(lock);
        }
        // This leaves a directory that is not empty.
        for directory in &self.created_directories {
            std::fs::remove_dir(directory).ok();
        }
    }
}
