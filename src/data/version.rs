//! The version of the rules by which a text is read and split.

/// A resume file records positions in its corpus, so a resumed run must read and split the text by
/// the rules with which it began. Everything else uses [`CURRENT`](Self::CURRENT).
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(try_from = "u32", into = "u32")]
pub enum DataVersion {
    /// Has no tables, keeps the white space of a list, and disregards `.gitignore`.
    V1 = 1,
    /// Parses TSV with lenient CSV quoting, keeps invisible characters and the case of labels, and
    /// chooses validation blocks by position.
    V2 = 2,
    /// Is described in `docs/texts.md`.
    V3 = 3,
}

impl DataVersion {
    pub const CURRENT: Self = Self::V3;

    /// Returns the version of a resume file that records none. `has_parsing` is whether the file
    /// has the key `parsing`.
    pub fn infer_unrecorded(has_parsing: bool) -> Self {
        if has_parsing { Self::V2 } else { Self::V1 }
    }
}

impl Default for DataVersion {
    fn default() -> Self {
        Self::CURRENT
    }
}

impl From<DataVersion> for u32 {
    fn from(version: DataVersion) -> Self {
        version as Self
    }
}

impl TryFrom<u32> for DataVersion {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        [Self::V1, Self::V2, Self::V3]
            .into_iter()
            .find(|version| *version as u32 == number)
            .ok_or_else(|| format!("data_version {number} requires a newer release of charrnn"))
    }
}
