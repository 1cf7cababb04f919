//! Tests of `src/server`.

mod access_control;
mod completions;
mod harness;
mod logprobs;
mod playground;
mod scheduling;
mod validation;
