//! Arguments that several commands share.

use std::path::{Path, PathBuf};

use charrnn::{
    BackendChoice, BackendKind, Cell, DeviceOptions, Format, Model, Optimizer, ParseOptions,
    Precision, SelectedDevice, Text,
};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::terminal;

pub const DEFAULT_MODEL: &str = "model.safetensors";
/// The name that selects the built-in model in place of a file.
pub const BUILTIN_MODEL: &str = "builtin";

/// Creates a parser for a library enum, which does not implement clap's traits.
pub fn create_enum_parser<T: Copy + Send + Sync + 'static>(
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> impl TypedValueParser<Value = T> {
    let choices = Vec::from_iter(choices);
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name)).try_map(move |argument| {
        choices
            .iter()
            .find(|(name, _)| *name == argument)
            .map(|(_, value)| *value)
            .ok_or("not a choice")
    })
}

pub fn create_cell_parser() -> impl TypedValueParser<Value = Cell> {
    create_enum_parser(Cell::ALL.iter().map(|cell| (cell.name(), *cell)))
}

fn create_backend_parser() -> impl TypedValueParser<Value = BackendChoice> {
    let choices = BackendKind::ALL
        .iter()
        .map(|kind| (kind.name(), BackendChoice::Only(*kind)));
    create_enum_parser([("auto", BackendChoice::Auto)].into_iter().chain(choices))
}

fn create_precision_parser() -> impl TypedValueParser<Value = Precision> {
    create_enum_parser([("auto", Precision::Auto), ("f32", Precision::F32)])
}

pub fn create_optimizer_parser() -> impl TypedValueParser<Value = Optimizer> {
    create_enum_parser([("muon", Optimizer::Muon), ("adamw", Optimizer::AdamW)])
}

/// Parses a duration such as `90s` or `1h 30m`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    match text.parse() {
        Ok(seconds) => {
            std::time::Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string())
        }
        Err(_) => humantime::parse_duration(text).map_err(|error| error.to_string()),
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device and output")]
pub struct CommonArguments {
    /// The backend; auto tries CUDA, then a GPU through wgpu, then the CPU
    #[arg(long, default_value = "auto", value_parser = create_backend_parser())]
    backend: BackendChoice,
    /// The device's index, as `charrnn devices` lists it
    #[arg(long, value_name = "N")]
    device: Option<usize>,
    /// auto multiplies in 16 or 8 bits where that is faster; f32 never does
    #[arg(long, default_value = "auto", value_parser = create_precision_parser())]
    precision: Precision,
    /// Use at most this much device memory, such as 512MiB or 2GB
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<bytesize::ByteSize>,
    /// CPU threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Print JSON, and nothing else, on stdout
    #[arg(long)]
    pub json: bool,
    /// Print no progress or notices
    #[arg(short, long)]
    pub quiet: bool,
}

impl CommonArguments {
    pub fn to_device_options(&self) -> DeviceOptions {
        if !self.quiet {
            charrnn::set_startup_listener(|line| terminal::print_notice(line));
        }
        DeviceOptions {
            backend: self.backend,
            device: self.device,
            precision: self.precision,
            max_memory: self.max_memory.map(|size| size.0),
            threads: self.threads,
        }
    }

    pub fn print_notice(&self, line: impl AsRef<str>) {
        if !self.quiet {
            terminal::print_notice(line);
        }
    }

    pub fn print_device(&self, selected: &SelectedDevice) {
        for notice in &selected.notices {
            self.print_notice(notice);
        }
        self.print_notice(format!(
            "device: {} ({})",
            selected.backend, selected.device
        ));
    }
}

pub fn load_model(path: &Path) -> charrnn::Result<Model> {
    if path.as_os_str() == BUILTIN_MODEL {
        Model::builtin()
    } else {
        Model::load(path)
    }
}

/// Prints a notice if the run that wrote the model was interrupted or is still running.
pub fn warn_if_unfinished(model: &Model, path: &Path, common: &CommonArguments) {
    if (model.get_training_metadata()).is_some_and(|metadata| !metadata.is_finished()) {
        common.print_notice(format!(
            "{0} is from a run that has not finished; `charrnn train --resume -o {0}` continues it",
            path.display()
        ));
    }
}

#[derive(clap::Args)]
pub struct ModelArguments {
    /// A model file, or `builtin` [default: ./model.safetensors if it exists, else builtin]
    #[arg(short, long, value_name = "FILE")]
    model: Option<PathBuf>,
}

impl ModelArguments {
    pub fn load(&self, common: &CommonArguments) -> charrnn::Result<Model> {
        load_model_or_default(self.model.as_deref(), common)
    }
}

/// Loads the model at `path`. The default is [`DEFAULT_MODEL`] if it exists, or the built-in model.
pub fn load_model_or_default(
    path: Option<&Path>,
    common: &CommonArguments,
) -> charrnn::Result<Model> {
    let path = match path {
        Some(path) => path,
        None if Path::new(DEFAULT_MODEL).exists() => {
            common.print_notice(format!("model: ./{DEFAULT_MODEL}"));
            Path::new(DEFAULT_MODEL)
        }
        None => {
            common.print_notice("model: the built-in Shakespeare model");
            Path::new(BUILTIN_MODEL)
        }
    };
    let model = load_model(path)?;
    warn_if_unfinished(&model, path, common);
    Ok(model)
}

const FORMATS: [(&str, Format); 4] = [
    ("text", Format::Text),
    ("csv", Format::Csv),
    ("tsv", Format::Tsv),
    ("jsonl", Format::Jsonl),
];

/// The options that split texts into items.
#[derive(clap::Args)]
pub struct ItemArguments {
    /// Take each cell of this column of a .csv, .tsv, .jsonl or .json table as an item; without a
    /// header, give its number, from 1
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// Split the text into items at this separator, which may contain \n, \t and \\
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "column"
    )]
    separator: Option<String>,
    /// The format of every file [default: by each file's extension]
    #[arg(long, value_parser = create_enum_parser(FORMATS))]
    format: Option<Format>,
}

impl ItemArguments {
    /// Converts to the library's options. `label` is the name of the label column.
    pub fn to_parse_options(&self, label: Option<&str>) -> ParseOptions {
        ParseOptions {
            format: self.format,
            column: self.column.clone(),
            label: label.map(str::to_owned),
            separator: self.separator.as_deref().map(charrnn::unescape),
        }
    }
}

pub fn parse_text_source(path: &Path) -> Text {
    if path.as_os_str() == "-" {
        Text::Stdin
    } else {
        Text::Path(path.into())
    }
}

pub fn parse_text_sources(paths: &[PathBuf]) -> Vec<Text> {
    paths.iter().map(|path| parse_text_source(path)).collect()
}
