//! `charrnn eval`

mod output;

use std::path::PathBuf;

use charrnn::{EvalOptions, Evaluator, Model, Part};

use super::options::{self, CommonArguments, ItemArguments};
use output::{OutputFormat, ResultWriter};

const EXAMPLES: &str = "\
Examples:
  charrnn eval held-out.txt
  charrnn eval --per-line --tsv candidates.txt
  charrnn eval -m small.safetensors -m large.safetensors held-out.txt";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Arguments {
    /// Files, directories, .gz or .zip archives, or - for stdin
    #[arg(value_name = "TEXT", required = true)]
    texts: Vec<PathBuf>,
    /// A model file, or `builtin`; repeat it to compare models [default: ./model.safetensors if it
    /// exists, else builtin]
    #[arg(short, long, value_name = "FILE")]
    model: Vec<PathBuf>,
    /// Reset the state every N characters
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Print a row for each line, item or table row as it arrives, scored from a zero state; a model
    /// with labels also classifies it
    #[arg(long)]
    per_line: bool,
    /// Copy this column of a table to each output row; may be repeated
    #[arg(long, value_name = "NAME")]
    keep: Vec<String>,
    /// Print a header and tab-separated columns for each file or line
    #[arg(long, conflicts_with = "json")]
    tsv: bool,
    /// Print one JSON object for each file or line
    #[arg(long, conflicts_with_all = ["json", "tsv"])]
    jsonl: bool,
    #[command(flatten)]
    items: ItemArguments,
    /// Score each item in the class that this column gives, and with --per-line report the accuracy
    /// [default: sum over all classes]
    #[arg(long, value_name = "NAME", requires = "column")]
    label: Option<String>,
    /// The encoding of every text, such as shift_jis [default: UTF-8]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
    #[command(flatten)]
    common: CommonArguments,
}

impl Arguments {
    fn get_output_format(&self) -> OutputFormat {
        match (self.common.json, self.jsonl, self.tsv) {
            (true, _, _) => OutputFormat::Json,
            (_, true, _) => OutputFormat::JsonLines,
            (_, _, true) => OutputFormat::Tsv,
            _ => OutputFormat::Plain,
        }
    }

    fn load_models(&self) -> charrnn::Result<Vec<Model>> {
        let load_model = |path| options::load_model_or_default(path, &self.common);
        match self.model.is_empty() {
            true => Ok(vec![load_model(None)?]),
            false => self
                .model
                .iter()
                .map(|path| load_model(Some(path)))
                .collect(),
        }
    }
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let common = &arguments.common;
    let models = arguments.load_models()?;
    let options = EvalOptions {
        window: arguments.window,
        per_line: arguments.per_line,
        keep: arguments.keep.clone(),
        encoding: arguments.encoding.clone(),
        parsing: arguments.items.to_parse_options(arguments.label.as_deref()),
        device: common.to_device_options(),
    };
    let texts = options::parse_text_sources(&arguments.texts);
    let mut evaluator = Evaluator::new(&Vec::from_iter(&models), &texts, &options)?;
    common.print_device(evaluator.selected_device());
    let mut printed_notice_count = evaluator.selected_device().notices.len();

    let mut writer = ResultWriter::new(&arguments, &models);
    let mut parts: Vec<Part> = Vec::new();
    loop {
        let part = evaluator.next().transpose()?;
        for notice in &evaluator.selected_device().notices[printed_notice_count..] {
            common.print_notice(notice);
            printed_notice_count += 1;
        }
        let Some(part) = part else { break };
        parts.push(part);
        if parts.len() == models.len() {
            writer.write_row(&parts)?;
            parts.clear();
        }
        // The next part may have to wait for more input.
        if evaluator.size_hint().0 == 0 {
            writer.flush()?;
        }
    }
    Ok(writer.finish(evaluator.scores())?)
}
