//! The command line: argument parsing, progress bars and output.

mod bench;
mod check;
mod devices;
mod eval;
mod export;
pub mod generate;
mod inspect;
pub mod options;
mod plot;
mod progress;
mod summary;
pub mod terminal;
mod train;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  charrnn generate --prompt \"ROMEO:\"    Sample from the built-in model
  charrnn train novel.txt               Train on a text
  charrnn generate                      Sample from the trained model
  charrnn train --lines names.txt       Train on a list";
/// The exit status of a usage error, the same as clap's.
const USAGE_EXIT_CODE: u8 = 2;

/// Train and sample character-level LSTMs and GRUs
#[derive(Parser)]
#[command(name = "charrnn", version, after_help = EXAMPLES, propagate_version = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model on text
    Train(Box<train::Arguments>),
    /// Generate text with a model
    Generate(generate::Arguments),
    /// Score text with a model
    Eval(eval::Arguments),
    /// Describe a model, or show its prediction for each character of a text
    Inspect(inspect::Arguments),
    /// Serve a playground and OpenAI's completions API
    #[cfg(feature = "serve")]
    Serve(crate::server::Arguments),
    /// Export a model as ONNX, for other languages and browsers
    Export(export::Arguments),
    /// List devices and their free memory
    Devices(options::CommonArguments),
    /// Compare each device's kernels with the reference model
    Check(check::Arguments),
    /// Time training and sampling
    Bench(bench::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn run_command(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Train(arguments) => return train::run(*arguments),
        Command::Generate(arguments) => generate::run(arguments)?,
        Command::Eval(arguments) => eval::run(arguments)?,
        Command::Inspect(arguments) => inspect::run(arguments)?,
        #[cfg(feature = "serve")]
        Command::Serve(arguments) => crate::server::run(arguments)?,
        Command::Export(arguments) => export::run(arguments)?,
        Command::Devices(common) => devices::run(&common)?,
        Command::Check(arguments) => check::run(arguments)?,
        Command::Bench(arguments) => bench::run(arguments)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "charrnn", &mut script);
            std::io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn parse_arguments() -> Arguments {
    // On Windows, the shell leaves wildcards to the program.
    Arguments::try_parse_from(wild::args_os()).unwrap_or_else(|error| {
        // Clap echoes an invalid argument, so the error is recreated from escaped arguments.
        let escaped = wild::args_os().map(|argument| {
            terminal::escape_control_chars(&argument.to_string_lossy()).into_owned()
        });
        let error = Arguments::try_parse_from(escaped).err().unwrap_or(error);
        error.exit()
    })
}

/// Returns the flag that sets a library option.
pub fn format_flag(option: charrnn::OptionName) -> String {
    match option.0 {
        "output" => "-o".to_owned(),
        "pattern" => "--match".to_owned(),
        "val_texts" => "--val-text".to_owned(),
        name => format!("--{}", name.replace('_', "-")),
    }
}

fn report_error(error: anyhow::Error) -> ExitCode {
    // A reader such as `head` closed the pipe, which is not a failure.
    if let Some(cause) = error.downcast_ref::<std::io::Error>()
        && cause.kind() == ErrorKind::BrokenPipe
    {
        return ExitCode::SUCCESS;
    }
    let causes = error.chain().map(|cause| match cause.downcast_ref() {
        Some(error) => charrnn::Error::to_message(error).format_with(format_flag),
        None => cause.to_string(),
    });
    terminal::print_notice(format!("error: {}", Vec::from_iter(causes).join(": ")));
    match error.downcast_ref() {
        Some(charrnn::Error::Usage(_)) => ExitCode::from(USAGE_EXIT_CODE),
        _ => ExitCode::FAILURE,
    }
}

pub fn main() -> ExitCode {
    charrnn::prepare_process();
    // With a handler, exceeding the file size limit is a write error instead of a fatal signal.
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default()).ok();
    run_command(parse_arguments().command).unwrap_or_else(report_error)
}
