//! Tests through the binary and the library, in one executable so that they link once.

mod backend;
mod cli;
mod clients;
mod common;
mod data;
mod eval;
mod formats;
mod generate;
mod runtime;
mod server;
mod skipped;
mod train;
