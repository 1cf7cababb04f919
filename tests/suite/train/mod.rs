//! Tests of `src/train`.

mod checkpoint_policy;
#[cfg(unix)]
mod command_sequences;
mod fine_tuning;
pub mod helpers;
mod hyperparameters;
mod ngrams;
mod output_files;
pub mod resume;
mod short_lists;
mod validation;
mod warm_restarts;
