//! Lists the files under a directory.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// The entries under a directory, in name order and without hidden ones.
#[derive(Default)]
pub struct DirectoryListing {
    pub files: Vec<PathBuf>,
    /// Symbolic links that have no target, or that form a loop.
    pub broken_links: Vec<PathBuf>,
}

pub fn is_hidden_name(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

fn is_hidden(entry: &ignore::DirEntry) -> bool {
    #[cfg(windows)]
    {
        use std::os::windows::fs::MetadataExt;
        const FILE_ATTRIBUTE_HIDDEN: u32 = 0x2;
        let attributes = (entry.metadata()).map_or(0, |metadata| metadata.file_attributes());
        if attributes & FILE_ATTRIBUTE_HIDDEN != 0 {
            return true;
        }
    }
    is_hidden_name(entry.file_name())
}

fn walk_directory(directory: &Path, applies_gitignore: bool) -> ignore::Walk {
    // Rules from parent directories would hide the data that a project keeps out of git.
    ignore::WalkBuilder::new(directory)
        .standard_filters(false)
        .git_ignore(applies_gitignore)
        .require_git(false)
        .follow_links(true)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(|entry| !is_hidden(entry))
        .build()
}

fn to_file_path(entry: ignore::DirEntry) -> Option<PathBuf> {
    entry.file_type()?.is_file().then(|| entry.into_path())
}

/// Returns the symbolic link that caused `error`, if a broken one did.
fn find_broken_link(error: &ignore::Error) -> Option<&Path> {
    match error {
        ignore::Error::WithDepth { err, .. } => find_broken_link(err),
        ignore::Error::Loop { child, .. } => Some(child),
        ignore::Error::WithPath { path, .. } if path.is_symlink() && !path.exists() => Some(path),
        _ => None,
    }
}

pub fn list_directory(directory: &Path, applies_gitignore: bool) -> Result<DirectoryListing> {
    let mut listing = DirectoryListing::default();
    for entry in walk_directory(directory, applies_gitignore) {
        match entry {
            Ok(entry) => listing.files.extend(to_file_path(entry)),
            Err(error) => {
                let link =
                    find_broken_link(&error).ok_or_else(|| Error::text(error.to_string()))?;
                if !link.file_name().is_some_and(is_hidden_name) {
                    listing.broken_links.push(link.to_owned());
                }
            }
        }
    }
    Ok(listing)
}

/// Returns the files under `directory` that `.gitignore` rules removed from `listed_files`.
pub fn list_ignored_files(directory: &Path, listed_files: &[PathBuf]) -> Vec<PathBuf> {
    let listed: HashSet<&PathBuf> = listed_files.iter().collect();
    let files = walk_directory(directory, false)
        .flatten()
        .filter_map(to_file_path);
    files.filter(|path| !listed.contains(path)).collect()
}
