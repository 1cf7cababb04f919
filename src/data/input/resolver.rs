//! Resolves each [`Text`] to the sources of its documents, and reports the files that it skips.

use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use same_file::Handle;

use super::decode::{find_encoding, is_binary};
use super::directory::{list_directory, list_ignored_files};
use super::output_file::OutputFileKind;
use super::source::{Source, SourceLocation, Text};
use super::zip;
use crate::data::parse_options::{Format, LoadOptions, has_extension};
use crate::data::quote::quote_list;
use crate::data::version::DataVersion;
use crate::error::{Error, Result};

const SHAKESPEARE: &str = include_str!("../../../models/shakespeare.txt");
/// Extensions of formats that contain text but cannot be read, and what to do about each.
const UNSUPPORTED_FORMATS: [(&[&str], &str); 8] = [
    (
        &["xlsx", "xls", "ods"],
        "a spreadsheet; export it as CSV in UTF-8",
    ),
    (
        &["docx", "odt", "epub", "pdf"],
        "a formatted document; export it as plain text",
    ),
    (
        &["parquet"],
        "a Parquet table; convert it to CSV or JSON lines",
    ),
    (
        &["tar", "tar.gz", "tgz", "tar.xz", "tar.zst", "tar.bz2"],
        "a tar archive; extract it with `tar -xf`, and name the directory",
    ),
    (
        &["7z", "rar"],
        "an archive that is not a zip; extract it, and name the directory",
    ),
    (&["xz"], "compressed with xz; decompress it with `xz -dk`"),
    (
        &["zst"],
        "compressed with Zstandard; decompress it with `zstd -d`",
    ),
    (
        &["bz2"],
        "compressed with bzip2; decompress it with `bzip2 -dk`",
    ),
];

pub struct SourceResolver<'a> {
    options: &'a LoadOptions<'a>,
    encoding: &'static Encoding,
    /// The files of `options.excluded_paths`, and those of standard output and standard error.
    output_handles: Vec<Handle>,
    pub notices: Vec<String>,
    /// The files that were skipped because this process may be writing to them.
    pub skipped_outputs: Vec<PathBuf>,
}

impl<'a> SourceResolver<'a> {
    pub fn new(options: &'a LoadOptions) -> Result<Self> {
        // Opening a named pipe would block.
        let excluded_files = options.excluded_paths.iter().filter(|path| path.is_file());
        let mut output_handles: Vec<Handle> = excluded_files.flat_map(Handle::from_path).collect();
        if options.version >= DataVersion::V3 {
            output_handles.extend([Handle::stdout(), Handle::stderr()].into_iter().flatten());
        }
        Ok(Self {
            options,
            encoding: find_encoding(options.encoding)?,
            output_handles,
            notices: Vec::new(),
            skipped_outputs: Vec::new(),
        })
    }

    /// Returns the sources of `texts`, in order.
    pub fn resolve<'t>(&mut self, texts: &'t [Text]) -> Result<Vec<Source<'t>>> {
        let mut sources = Vec::new();
        for text in texts {
            let (name, location) = match text {
                Text::Path(path) => {
                    sources.extend(self.resolve_path(path)?);
                    continue;
                }
                Text::Stdin => ("stdin", SourceLocation::Stdin),
                Text::Shakespeare => (
                    "the built-in Shakespeare",
                    SourceLocation::Memory(SHAKESPEARE),
                ),
                Text::Memory(text) => ("the text", SourceLocation::Memory(text)),
            };
            sources.push(self.create_source(Path::new(name), location)?);
        }
        match texts.first() {
            Some(Text::Path(path)) if sources.is_empty() => Err(Error::text(format!(
                "{} is an output of this command, so it cannot be its input",
                path.display()
            ))),
            _ => Ok(sources),
        }
    }

    fn resolve_path<'t>(&mut self, root: &Path) -> Result<Vec<Source<'t>>> {
        let is_directory = root.metadata().map_err(Error::io(root))?.is_dir();
        if is_directory {
            let paths = self.list_input_files(root)?;
            let sources = self.expand_archives(paths)?;
            return self.filter_sources(root, sources);
        }
        if self.options.version >= DataVersion::V3 {
            reject_unsupported_format(root)?;
            if root.is_file() && self.is_output(root)? {
                self.report_skipped_paths(&[root.to_owned()], "output of this command");
                self.skipped_outputs.push(root.to_owned());
                return Ok(Vec::new());
            }
        }
        let sources = self.expand_archives(vec![root.to_owned()])?;
        match has_extension(root, "zip") {
            true => self.filter_sources(root, sources),
            false => Ok(sources),
        }
    }

    fn is_output(&self, file: &Path) -> Result<bool> {
        let handle = Handle::from_path(file).map_err(Error::io(file))?;
        Ok(self.output_handles.contains(&handle))
    }

    fn list_input_files(&mut self, directory: &Path) -> Result<Vec<PathBuf>> {
        let version = self.options.version;
        let listing = list_directory(directory, version >= DataVersion::V2)?;
        let ignored_files = list_ignored_files(directory, &listing.files);
        self.report_skipped_paths(&ignored_files, "matched by .gitignore");
        self.report_skipped_paths(&listing.broken_links, "broken symbolic link");
        let mut files = Vec::new();
        for path in listing.files {
            // A file that `tee` has created for this process's output is still empty.
            let is_empty = || path.metadata().is_ok_and(|metadata| metadata.len() == 0);
            if self.is_output(&path)? || (version >= DataVersion::V3 && is_empty()) {
                self.skipped_outputs.push(path);
            } else if OutputFileKind::detect(&path).is_none() {
                files.push(path);
            }
        }
        Ok(files)
    }

    fn expand_archives<'t>(&self, paths: Vec<PathBuf>) -> Result<Vec<Source<'t>>> {
        let mut sources = Vec::new();
        for path in paths {
            if !has_extension(&path, "zip") {
                sources.push(self.create_source(&path.clone(), SourceLocation::File(path))?);
                continue;
            }
            for member in zip::list_members(&path)? {
                let member_path = member.path.clone();
                sources.push(self.create_source(&member_path, SourceLocation::ZipMember(member))?);
            }
        }
        Ok(sources)
    }

    fn create_source<'t>(&self, path: &Path, location: SourceLocation<'t>) -> Result<Source<'t>> {
        let is_gzipped = has_extension(path, "gz");
        let inner_path = match is_gzipped {
            true => path.with_extension(""),
            false => path.to_owned(),
        };
        let parsing = &self.options.parsing;
        let mut source = Source {
            name: path.display().to_string(),
            format: parsing.format.unwrap_or(Format::from_path(&inner_path)),
            encoding: match location {
                SourceLocation::Memory(_) => UTF_8,
                _ => self.encoding,
            },
            location,
            is_gzipped,
        };
        if self.options.version >= DataVersion::V3
            && parsing.format.is_none()
            && has_extension(&inner_path, "json")
            && (parsing.column.is_some() || source.is_stream() || is_json_array(&source)?)
        {
            source.format = Format::Jsonl;
        }
        Ok(source)
    }

    /// Selects the text files, or else the tables, of the directory or archive `root`.
    fn filter_sources<'t>(
        &mut self,
        root: &Path,
        sources: Vec<Source<'t>>,
    ) -> Result<Vec<Source<'t>>> {
        let mut binaries = Vec::new();
        let mut tables = Vec::new();
        let mut texts = Vec::new();
        for source in sources {
            match source.format {
                _ if is_binary(&source.read_prefix()?, source.encoding) => binaries.push(source),
                Format::Text => texts.push(source),
                _ => tables.push(source),
            }
        }
        let sum_sizes =
            |sources: &[Source]| sources.iter().map(Source::get_stored_size).sum::<u64>();
        let has_column = self.options.parsing.column.is_some();
        self.report_skipped_sources(&binaries, "not text");
        // Without a column, reading the first table fails with the list of its columns.
        if !tables.is_empty() && (has_column || sum_sizes(&tables) > sum_sizes(&texts)) {
            self.report_skipped_sources(&texts, "not a table");
            return Ok(tables);
        }
        if texts.is_empty() {
            let notices = self.notices.iter().map(|notice| format!("; {notice}"));
            return Err(Error::text(format!(
                "{} contains no text files, apart from any that are hidden or charrnn's own{}",
                root.display(),
                String::from_iter(notices)
            )));
        }
        self.report_skipped_sources(&tables, "a table needs --column or --format text");
        Ok(texts)
    }

    fn report_skipped_sources(&mut self, sources: &[Source], reason: &str) {
        let paths: Vec<PathBuf> = sources.iter().map(|source| (&source.name).into()).collect();
        self.report_skipped_paths(&paths, reason);
    }

    fn report_skipped_paths(&mut self, paths: &[PathBuf], reason: &str) {
        let names = quote_list(paths.iter().map(|path| path.to_string_lossy()));
        match paths.len() {
            0 => {}
            1 => (self.notices).push(format!("skipped 1 file ({reason}): {names}")),
            count => (self.notices).push(format!("skipped {count} files ({reason}): {names}")),
        }
    }
}

fn is_json_array(source: &Source) -> Result<bool> {
    let prefix = source.read_prefix()?;
    let (text, _, _) = source.encoding.decode(&prefix);
    Ok(text.trim_start().starts_with('['))
}

fn reject_unsupported_format(path: &Path) -> Result<()> {
    let name = path.to_string_lossy().to_lowercase();
    let has_suffix = |extension: &&str| name.ends_with(&format!(".{extension}"));
    let mut formats = UNSUPPORTED_FORMATS.iter();
    match formats.find(|(extensions, _)| extensions.iter().any(has_suffix)) {
        Some((_, advice)) => Err(Error::text(format!("{} is {advice}", path.display()))),
        None => Ok(()),
    }
}
