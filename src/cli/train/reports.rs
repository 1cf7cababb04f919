//! The files of `--log` and `--plot`.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use charrnn::{Error, LossPoint, OutputFileKind, Progress, Trained};
use serde_json::json;

use crate::cli::plot;

pub struct ReportFiles {
    log_path: Option<PathBuf>,
    plot_path: Option<PathBuf>,
    /// Whether the log is appended to an earlier one.
    appends: bool,
    log: Option<File>,
}

/// Converts the error to text, so that a report's broken pipe is not mistaken for stdout's.
fn to_write_error(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| anyhow!("cannot write {}: {error}", path.display())
}

impl ReportFiles {
    pub fn new(log_path: Option<PathBuf>, plot_path: Option<PathBuf>, appends: bool) -> Self {
        Self {
            log_path,
            plot_path,
            appends,
            log: None,
        }
    }

    /// Validates both paths, and opens the log.
    pub fn open(&mut self, model: &Path) -> anyhow::Result<()> {
        let resume = model.with_added_extension("resume");
        let mut others = vec![model, &resume];
        if let Some(path) = &self.log_path {
            others.extend(self.plot_path.as_deref());
            validate_report_path(path, OutputFileKind::Log, &others)?;
        }
        if let Some(path) = &self.plot_path {
            validate_report_path(path, OutputFileKind::Plot, &[model, &resume])?;
        }
        if let Some(path) = &self.log_path {
            let mut options = File::options();
            options
                .create(true)
                .write(true)
                .append(self.appends)
                .truncate(!self.appends);
            self.log = Some(options.open(path).map_err(to_write_error(path))?);
        }
        Ok(())
    }

    pub fn write_log_line(&mut self, progress: &Progress, point: LossPoint) -> anyhow::Result<()> {
        let (Some(file), Some(path)) = (&mut self.log, &self.log_path) else {
            return Ok(());
        };
        let mut line = json!(point);
        line["epochs"] = progress.epochs.into();
        line["seconds"] = progress.total_seconds.into();
        line["chars_per_second"] = progress.chars_per_second.into();
        file.write_all(format!("{line}\n").as_bytes())
            .map_err(to_write_error(path))
    }

    pub fn write_plot(&self, trained: &Trained) -> anyhow::Result<()> {
        let Some(path) = &self.plot_path else {
            return Ok(());
        };
        std::fs::write(path, plot::render_svg(trained)?).map_err(to_write_error(path))
    }
}

/// Rejects a `path` that is not writable, is the same file as one of `others`, or holds anything
/// but an earlier report of this `kind`.
fn validate_report_path(path: &Path, kind: OutputFileKind, others: &[&Path]) -> anyhow::Result<()> {
    // Only the file system knows which names are one file, and only once that file exists.
    let is_new = !path.exists();
    if is_new {
        File::create_new(path).map_err(to_write_error(path))?;
    }
    let is_same = |other: &&Path| {
        // Opening a pipe to compare it would block until its other end is opened.
        let are_files = path.is_file() && other.is_file();
        path == *other || (are_files && same_file::is_same_file(path, other).unwrap_or(false))
    };
    let is_shared = others.iter().any(is_same);
    if is_new {
        std::fs::remove_file(path).map_err(to_write_error(path))?;
    }
    if is_shared {
        let problem = "the model, --log and --plot each need a file of their own";
        return Err(Error::usage(problem).into());
    }
    if path.is_file() || path.is_dir() {
        let file = File::options()
            .append(true)
            .open(path)
            .map_err(to_write_error(path))?;
        ensure!(
            file.metadata()?.len() == 0 || OutputFileKind::detect(path) == Some(kind),
            "{} exists and is not an earlier log or plot",
            path.display()
        );
    }
    Ok(())
}
