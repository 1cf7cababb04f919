//! `charrnn export`

use std::path::PathBuf;

use anyhow::Context;
use charrnn::OutputFileKind;

use super::options::{CommonArguments, ModelArguments};
use super::terminal::{self, Stdout};

const EXAMPLES: &str = "\
Examples:
  charrnn export
  charrnn export -m names.safetensors -o names.onnx
  charrnn export --json > metadata.json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The ONNX file to write; missing directories are created
    #[arg(short, long, value_name = "FILE", default_value = "model.onnx")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    common: CommonArguments,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let common = &arguments.common;
    let path = &arguments.output;
    let name = path.display();
    let is_directory = path.is_dir() || name.to_string().ends_with(std::path::is_separator);
    anyhow::ensure!(!is_directory, "{name} is a directory; give -o a file name");
    // charrnn cannot read an export back, so that would lose the model.
    anyhow::ensure!(
        OutputFileKind::detect(path) != Some(OutputFileKind::Tensors),
        "{name} is a model or resume file, which an export never replaces; choose another -o"
    );
    anyhow::ensure!(
        arguments.force || !path.exists(),
        "{name} exists; add --force to replace it, or choose another -o"
    );

    let model = arguments.model.load(common)?;
    if let Some(directory) = path.parent() {
        std::fs::create_dir_all(directory).with_context(|| directory.display().to_string())?;
    }
    model.export_onnx(path)?;

    let size = terminal::format_bytes(path.metadata()?.len() as usize);
    common.print_notice(format!("wrote {name} ({size})"));
    let mut stdout = Stdout::new();
    if common.json {
        stdout.write_json(&model.onnx_metadata())?;
    }
    Ok(stdout.flush()?)
}
