//! Tests of `src/cli`.

mod commands;
mod guide;
