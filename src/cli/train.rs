//! `charrnn train`

mod reports;
mod signals;

use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use charrnn::{
    BatchSize, Cell, Error, Event, Interval, Length, Ngrams, Optimizer, Preset, TrainOptions,
    ValSplit,
};

use self::reports::ReportFiles;
use self::signals::{INTERRUPTED_EXIT_CODE, StopFlag};
use super::options::{
    self, BUILTIN_MODEL, CommonArguments, DEFAULT_MODEL, ItemArguments, create_enum_parser,
};
use super::{format_flag, progress, summary, terminal};

const PRESETS: [(&str, Preset); 2] = [("quick", Preset::Quick), ("best", Preset::Best)];
const SPLITS: [(&str, ValSplit); 2] = [("spread", ValSplit::Spread), ("end", ValSplit::End)];
const LENGTH_HEADING: &str = "Length (one of; the default follows from the text)";
const EXAMPLES: &str = "\
Examples:
  charrnn train                              The built-in Shakespeare
  charrnn train novels/ --time 5m            A directory, for five minutes
  charrnn train pets.csv --column name       A column of a table
  charrnn train --resume --epochs 2          Two more epochs
  charrnn train poe.txt --init-from builtin  Fine-tune";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Arguments {
    /// Files, directories, .gz or .zip archives, or - for stdin [default: the built-in Shakespeare]
    #[arg(value_name = "TEXT")]
    texts: Vec<PathBuf>,
    /// The model file, or a directory for it; FILE.resume is kept beside it
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_MODEL)]
    output: PathBuf,
    /// Replace an existing model, once this run has finished
    #[arg(long)]
    force: bool,
    /// Continue the run of FILE; with a length, train that much more
    #[arg(long, conflicts_with = "init_from")]
    resume: bool,
    /// Fine-tune this model, or `builtin`
    #[arg(long, value_name = "FILE")]
    init_from: Option<PathBuf>,
    /// Learn each line as an item of a list
    #[arg(long, conflicts_with = "separator")]
    lines: bool,
    #[command(flatten)]
    items: ItemArguments,
    /// Learn each item in the class that this column gives it
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
    /// Validate on this text, and hold nothing else out; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with_all = ["val_fraction", "val_split"])]
    val_text: Vec<PathBuf>,
    /// The texts' encoding, as in latin1 [default: UTF-8, or UTF-16 with a byte-order mark]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
    /// best trains a larger model for ten to twenty times as long
    #[arg(long, default_value = "quick", value_parser = create_enum_parser(PRESETS))]
    preset: Preset,
    /// Write the losses to this file as JSON lines
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Plot the losses to this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// How often to save; a bare number is seconds [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = options::parse_duration)]
    save_every: Option<Duration>,
    /// Print the plan and stop
    #[arg(long)]
    dry_run: bool,

    /// Passes over the training text
    #[arg(long, value_name = "N", group = "length", help_heading = LENGTH_HEADING)]
    epochs: Option<f64>,
    /// Optimizer steps
    #[arg(long, value_name = "N", group = "length", help_heading = LENGTH_HEADING)]
    steps: Option<u64>,
    /// Wall-clock time, as in 90s or 10m; the run ends sooner once it stops improving
    #[arg(long, group = "length", value_parser = options::parse_duration, help_heading = LENGTH_HEADING)]
    time: Option<Duration>,

    #[command(flatten)]
    hyperparameters: HyperparameterArguments,
    #[command(flatten)]
    common: CommonArguments,
}

#[derive(clap::Args)]
#[command(
    next_help_heading = "Model and optimizer (defaults follow from the text; --dry-run shows them)"
)]
struct HyperparameterArguments {
    /// The recurrent cell
    #[arg(long, value_parser = options::create_cell_parser())]
    cell: Option<Cell>,
    /// Recurrent layers, 1 to 8
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// The hidden size of each layer
    #[arg(long, value_name = "N")]
    hidden: Option<usize>,
    /// The embedding size
    #[arg(long, value_name = "N")]
    embed: Option<usize>,
    /// The maximum rows of the n-gram table; auto gives long prose one, and 0 disables it
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = parse_ngrams)]
    ngrams: Ngrams,
    /// The sequence length that gradients are backpropagated through
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// auto grows with the run's length; max is the largest that fits
    #[arg(long, value_name = "auto|max|N", default_value = "auto", value_parser = parse_batch_size)]
    batch_size: BatchSize,
    /// The optimizer [default: muon]
    #[arg(long, value_parser = options::create_optimizer_parser())]
    optimizer: Option<Optimizer>,
    /// The peak learning rate
    #[arg(long, value_name = "X")]
    lr: Option<f32>,
    /// The dropout probability on each layer's output
    #[arg(long, value_name = "X")]
    dropout: Option<f32>,
    /// Decoupled weight decay
    #[arg(long, value_name = "X")]
    weight_decay: Option<f32>,
    /// The maximum gradient norm; 0 disables clipping [default: 1]
    #[arg(long, value_name = "X")]
    clip: Option<f32>,
    /// The fraction held out for validation [default: 0.1, or less of a very long text]
    #[arg(long, value_name = "X")]
    val_fraction: Option<f64>,
    /// Hold out blocks spread through the text, or the end of each file [default: spread]
    #[arg(long, value_name = "WHERE", value_parser = create_enum_parser(SPLITS))]
    val_split: Option<ValSplit>,
    /// Validate every N steps, or at an interval such as 30s [default: 5 to 20 times]
    #[arg(long, value_name = "N|TIME", value_parser = parse_interval)]
    val_every: Option<Interval>,
    /// Makes the run repeatable, unless --time sets its length [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

fn parse_ngrams(text: &str) -> Result<Ngrams, &'static str> {
    match text {
        "auto" => Ok(Ngrams::Auto),
        number => number
            .parse()
            .map(Ngrams::Rows)
            .map_err(|_| "expected auto or a number"),
    }
}

fn parse_interval(text: &str) -> Result<Interval, &'static str> {
    let steps = text.parse().map(Interval::Steps).ok();
    let time = humantime::parse_duration(text).map(Interval::Time).ok();
    steps
        .or(time)
        .ok_or("expected a number of steps, or a time such as 30s")
}

fn parse_batch_size(text: &str) -> Result<BatchSize, &'static str> {
    match text {
        "auto" => Ok(BatchSize::Auto),
        "max" => Ok(BatchSize::Max),
        number => number
            .parse()
            .map(BatchSize::Fixed)
            .map_err(|_| "expected auto, max or a number"),
    }
}

impl Arguments {
    fn to_train_options(&self) -> charrnn::Result<TrainOptions> {
        if self.output.as_os_str() == BUILTIN_MODEL && !self.output.is_dir() {
            return Err(Error::usage(
                "`builtin` names the built-in model; choose another -o, or write ./builtin",
            ));
        }
        let mut init_from = None;
        if let Some(path) = &self.init_from {
            let model = options::load_model(path)?;
            options::warn_if_unfinished(&model, path, &self.common);
            init_from = Some(model);
        }
        let length = (self.epochs.map(Length::Epochs))
            .or(self.steps.map(Length::Steps))
            .or(self.time.map(Length::Time));
        let values = &self.hyperparameters;
        Ok(TrainOptions {
            texts: options::parse_text_sources(&self.texts),
            encoding: self.encoding.clone(),
            lines: self.lines,
            parsing: self.items.to_parse_options(self.label.as_deref()),
            val_texts: options::parse_text_sources(&self.val_text),
            output: Some(self.output.clone()),
            reports: self.log.iter().chain(&self.plot).cloned().collect(),
            force: self.force,
            resume: self.resume,
            init_from,
            preset: self.preset,
            cell: values.cell,
            layers: values.layers,
            hidden: values.hidden,
            embed: values.embed,
            ngrams: values.ngrams,
            seq_len: values.seq_len,
            batch_size: values.batch_size,
            length,
            optimizer: values.optimizer,
            lr: values.lr,
            dropout: values.dropout,
            weight_decay: values.weight_decay,
            clip: values.clip,
            val_fraction: values.val_fraction,
            val_split: values.val_split,
            val_every: values.val_every,
            seed: values.seed,
            save_every: self.save_every,
            skip_previews: self.common.quiet,
            device: self.common.to_device_options(),
        })
    }
}

/// Displays and logs a run, and stops it on a signal.
struct RunObserver<'a> {
    common: &'a CommonArguments,
    options: &'a TrainOptions,
    model_path: &'a Path,
    reports: &'a mut ReportFiles,
    display: progress::ProgressDisplay,
    stop_flag: StopFlag,
    /// The error that stopped the run, if a signal did not.
    error: Option<anyhow::Error>,
}

impl RunObserver<'_> {
    fn handle_event(&mut self, event: Event) -> ControlFlow<()> {
        if self.error.is_none() {
            self.error = self.report_event(event).err();
        }
        if self.error.is_some() || self.stop_flag.is_set() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn report_event(&mut self, event: Event) -> anyhow::Result<()> {
        match event {
            Event::Planned(plan) => {
                // The model's directory exists by now, and the reports may be in it.
                self.reports.open(self.model_path)?;
                // Until now there was nothing to save, so a signal could simply end the process.
                self.stop_flag.install_signal_handlers()?;
                self.common.print_device(&plan.selected_device);
                for line in progress::format_plan(plan, self.options) {
                    self.common.print_notice(line);
                }
                progress::print_plan_hints(plan, self.common);
            }
            Event::Measured(progress, point) => self.reports.write_log_line(progress, point)?,
            _ => {}
        }
        self.display.show_event(event);
        Ok(())
    }
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let options = arguments.to_train_options()?;
    let common = &arguments.common;
    if arguments.dry_run {
        summary::print_plan(&charrnn::plan_training(&options)?, &options, common)?;
        return Ok(ExitCode::SUCCESS);
    }
    let model_path = options.model_path().expect("the output has a default");
    let mut reports = ReportFiles::new(arguments.log, arguments.plot, arguments.resume);
    let mut observer = RunObserver {
        common,
        options: &options,
        model_path: &model_path,
        reports: &mut reports,
        display: progress::ProgressDisplay::new(common.quiet),
        stop_flag: StopFlag::default(),
        error: None,
    };
    let trained = charrnn::train(&options, |event| observer.handle_event(event));
    let RunObserver { display, error, .. } = observer;
    drop(display);
    let trained = trained?;
    if let Some(error) = error {
        if trained.progress.step > trained.first_step {
            summary::print_hints(&trained, &model_path, common);
        }
        return Err(error);
    }

    // Each output is attempted even if another fails, and none hides how the run ended.
    let plot_result = reports.write_plot(&trained);
    let print_result = match summary::print_summary(&trained, &model_path, common) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    };
    summary::print_hints(&trained, &model_path, common);
    let output_result = plot_result.and(print_result.map_err(Into::into));
    if !trained.interrupted && trained.failure.is_none() {
        return output_result.map(|()| ExitCode::SUCCESS);
    }
    if let Err(error) = output_result {
        terminal::print_notice(format!("error: {error:#}"));
    }
    match trained.failure.filter(|_| !trained.interrupted) {
        Some(failure) => Err(anyhow::Error::msg(failure.format_with(format_flag))),
        None => Ok(INTERRUPTED_EXIT_CODE.into()),
    }
}
