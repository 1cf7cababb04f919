//! `charrnn bench`

use std::time::Duration;

use charrnn::{Cell, Optimizer, Shape, Timing, Workload};

use super::options::{self, CommonArguments};
use super::terminal::{Stdout, format_count};

const EXAMPLES: &str = "\
Training options time training, --count times sampling, and neither times both.

Examples:
  charrnn bench
  charrnn bench --layers 3 --hidden 512 --batch-size 128";
const DEFAULT_BATCH_SIZE: usize = 64;
const DEFAULT_SEQ_LEN: usize = 128;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Arguments {
    /// The kind of recurrent layer
    #[arg(long, default_value = "lstm", value_parser = options::create_cell_parser())]
    cell: Cell,
    /// Recurrent layers
    #[arg(long, value_name = "N", default_value_t = 2)]
    layers: usize,
    /// Hidden units per layer
    #[arg(long, value_name = "N", default_value_t = 256)]
    hidden: usize,
    /// Width of the embedding
    #[arg(long, value_name = "N", default_value_t = 128)]
    embed: usize,
    /// Vocabulary size
    #[arg(long, value_name = "N", default_value_t = 65)]
    vocab: usize,
    /// Sequences per optimizer step [default: 64]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Characters per sequence [default: 128]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// The optimizer [default: adamw]
    #[arg(long, value_parser = options::create_optimizer_parser())]
    optimizer: Option<Optimizer>,
    /// Dropout probability [default: 0]
    #[arg(long, value_name = "X")]
    dropout: Option<f32>,
    /// Sequences sampled at once [default: 1]
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    /// How long to time each workload
    #[arg(long, default_value = "2s", value_parser = options::parse_duration)]
    time: Duration,
    #[command(flatten)]
    common: CommonArguments,
}

#[derive(serde::Serialize)]
struct JsonRow {
    #[serde(flatten)]
    shape: Shape,
    #[serde(flatten)]
    timing: Timing,
}

impl Arguments {
    fn to_shape(&self) -> Shape {
        Shape {
            cell: self.cell,
            layers: self.layers,
            hidden: self.hidden,
            embed: self.embed,
            vocab: self.vocab,
        }
    }

    fn list_workloads(&self) -> Vec<Workload> {
        let has_training_option = self.batch_size.is_some()
            || self.seq_len.is_some()
            || self.optimizer.is_some()
            || self.dropout.is_some();
        let has_sampling_option = self.count.is_some();
        let mut workloads = Vec::new();
        if has_training_option || !has_sampling_option {
            workloads.push(Workload::Train {
                batch_size: self.batch_size.unwrap_or(DEFAULT_BATCH_SIZE),
                seq_len: self.seq_len.unwrap_or(DEFAULT_SEQ_LEN),
                optimizer: self.optimizer.unwrap_or(Optimizer::AdamW),
                dropout: self.dropout.unwrap_or(0.0),
            });
        }
        if has_sampling_option || !has_training_option {
            let count = self.count.unwrap_or(1);
            workloads.push(Workload::Sample { count });
        }
        workloads
    }
}

fn format_timing(shape: Shape, timing: &Timing) -> String {
    let workload = match timing.workload {
        Workload::Train {
            batch_size,
            seq_len,
            optimizer,
            ..
        } => format!("train {shape}, batch {batch_size} × {seq_len}, {optimizer:?}"),
        Workload::Sample { count } => format!("sample {shape}, batch {count}"),
        other => format!("{other:?} {shape}"),
    };
    let rate = format_count(timing.chars_per_second as usize);
    format!("{workload}: {rate} characters per second")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let common = &arguments.common;
    let shape = arguments.to_shape();
    let mut stdout = Stdout::new();
    let mut rows = Vec::new();
    for workload in arguments.list_workloads() {
        let timing = charrnn::bench(shape, workload, arguments.time, &common.to_device_options())?;
        if rows.is_empty() {
            common.print_device(&timing.selected_device);
        }
        if let Workload::Sample { count: batch_size } = timing.workload
            && let Some(requested) = arguments.count.filter(|requested| batch_size < *requested)
        {
            common.print_notice(format!(
                "this device samples {requested} sequences in batches of {batch_size}"
            ));
        }
        if !common.json {
            stdout.write_wrapped(format_timing(shape, &timing))?;
            stdout.flush()?;
        }
        rows.push(JsonRow { shape, timing });
    }
    if common.json {
        stdout.write_json(&rows)?;
    }
    Ok(stdout.flush()?)
}
