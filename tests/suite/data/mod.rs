//! Tests of `src/data`.

mod directories;
pub mod fixtures;
mod labels;
mod released_versions;
mod separators;
mod splits;
mod tables;
mod texts;
