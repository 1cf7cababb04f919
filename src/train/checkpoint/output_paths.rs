//! The paths of a run's files, and the checks that writing them destroys nothing.

use std::path::{Path, PathBuf};

use crate::data::{OutputFileKind, Text};
use crate::error::{Error, Result};
use crate::message::{OptionName, message};
use crate::train::options::TrainOptions;

#[derive(Clone)]
pub struct OutputPaths {
    pub model: PathBuf,
    pub checkpoint: PathBuf,
}

impl OutputPaths {
    pub fn from_options(options: &TrainOptions) -> Option<Self> {
        let model = options.model_path()?;
        Some(Self {
            checkpoint: model.with_added_extension("resume"),
            model,
        })
    }

    /// Rejects paths that hold an input text, a model, a checkpoint or any other user file, unless
    /// `options` allow replacing it.
    pub fn validate(&self, options: &TrainOptions) -> Result<()> {
        let Self { model, checkpoint } = self;
        for path in [model, checkpoint] {
            require_replaceable(path, options.texts.iter().chain(&options.val_texts))?;
        }
        let choose_another = message!["choose another file with ", OptionName("output")];
        // `force` covers the model file, whose name the user chose, but not this file.
        let has_contents = checkpoint.metadata().is_ok_and(|file| file.len() > 0);
        if has_contents && OutputFileKind::detect(checkpoint) != Some(OutputFileKind::Tensors) {
            let problem = "it is not a resume file, but the run needs that name; move it, or ";
            return Err(Error::file(checkpoint, message![problem, choose_another]));
        }
        if options.resume && !checkpoint.exists() {
            let problem = "the file does not exist, so there is no run to resume";
            return Err(Error::file(checkpoint, problem));
        }
        let existing_path = [model, checkpoint].into_iter().find(|path| path.exists());
        let Some(path) = existing_path.filter(|_| !options.resume && !options.force) else {
            return Ok(());
        };
        let mut problem = message!["it exists; "];
        if checkpoint.exists() {
            problem = message![
                problem,
                "continue its run with ",
                OptionName("resume"),
                ", "
            ];
        }
        let problem = message![
            problem,
            "replace it with ",
            OptionName("force"),
            ", or ",
            choose_another
        ];
        Err(Error::file(path, problem))
    }
}

fn require_replaceable<'a>(path: &Path, texts: impl Iterator<Item = &'a Text>) -> Result<()> {
    let Ok(metadata) = path.metadata() else {
        return Ok(());
    };
    if !metadata.is_file() {
        return Err(Error::file(
            path,
            "not a regular file; choose another output",
        ));
    }
    if metadata.permissions().readonly() {
        return Err(Error::file(path, "the file is read-only"));
    }
    if OutputFileKind::detect(path) == Some(OutputFileKind::Tensors) {
        return Ok(());
    }
    // Opening a pipe to compare it would block until it has a writer.
    let is_same_file =
        |file: &PathBuf| file.is_file() && same_file::is_same_file(file, path).unwrap_or(false);
    for text in texts {
        if text.files()?.iter().any(is_same_file) {
            let problem = "it is among the texts to train on; choose another output";
            return Err(Error::file(path, problem));
        }
    }
    Ok(())
}
