//! The `charrnn` command.
#![forbid(unsafe_code)]

mod cli;
#[cfg(feature = "serve")]
mod server;

fn main() -> std::process::ExitCode {
    cli::main()
}
