//! The library's error type.

use std::io;
use std::path::{Path, PathBuf};

use crate::message::{Message, OptionName, message};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.to_message())]
#[non_exhaustive]
pub enum Error {
    /// An option is out of range or conflicts with another. The first option that the message
    /// names is the invalid one.
    Usage(Message),
    /// A text or prompt cannot be used.
    Text(Message),
    /// A model or resume file is malformed, or must not be overwritten.
    File {
        /// The file's path.
        path: PathBuf,
        /// What is wrong with the file.
        problem: Message,
    },
    /// A file operation failed.
    Io {
        /// The file's path.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A device is missing, unusable or was lost.
    Device(Message),
    /// The job does not fit in the device's free memory.
    OutOfMemory(Message),
    /// The loss or the weights stopped being finite.
    Diverged(Message),
}

impl Error {
    /// Returns the whole message, for a front end to format with its own option names.
    pub fn to_message(&self) -> Message {
        match self {
            Self::Usage(message)
            | Self::Text(message)
            | Self::Device(message)
            | Self::OutOfMemory(message)
            | Self::Diverged(message) => message.clone(),
            Self::File { path, problem } => {
                message![format!("{}: ", path.display()), problem.clone()]
            }
            Self::Io { path, cause } => format!("{}: {cause}", path.display()).into(),
        }
    }

    /// Creates an [`Error::Usage`].
    pub fn usage(message: impl Into<Message>) -> Self {
        Self::Usage(message.into())
    }

    pub(crate) fn text(message: impl Into<Message>) -> Self {
        Self::Text(message.into())
    }

    pub(crate) fn device(message: impl Into<Message>) -> Self {
        Self::Device(message.into())
    }

    pub(crate) fn out_of_memory(message: impl Into<Message>) -> Self {
        Self::OutOfMemory(message.into())
    }

    pub(crate) fn diverged(message: impl Into<Message>) -> Self {
        Self::Diverged(message.into())
    }

    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            path: path.to_owned(),
            cause,
        }
    }

    pub(crate) fn file(path: &Path, problem: impl Into<Message>) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }
}

/// Rejects a `value` of the option `name` that lies outside `range`. NaN lies outside every range.
pub(crate) fn require_within<T>(
    name: &'static str,
    value: T,
    range: std::ops::RangeInclusive<T>,
) -> Result<()>
where
    T: PartialOrd + std::fmt::Display,
{
    if range.contains(&value) {
        return Ok(());
    }
    let (min, max) = range.into_inner();
    Err(Error::usage(message![
        OptionName(name),
        format!(" must be between {min} and {max}, not {value}"),
    ]))
}
