//! Training steps without a schedule, validation or saving, for timing.

use std::time::Duration;

use super::device_job::TrainingJob;
use super::loader::{DataLoader, DataLoaderState};
use super::options::{BatchSize, TrainOptions};
use super::plan::{Plan, count_macs_per_token};
use super::trainer::{StepParams, Trainer};
use crate::backend::DeviceOptions;
use crate::conformance::run_startup_check;
use crate::data::{Corpus, Split, ValSplit};
use crate::error::Result;
use crate::model::{Shape, Weights};
use crate::ops::Cell;
use crate::optim::Optimizer;
use crate::runtime::{SelectedDevice, launch_job, measure_throughput};

/// The multiply-accumulates per second of two CPU cores.
const TYPICAL_THROUGHPUT: f64 = 4e10;

/// The hyperparameters that a step's time depends on.
#[derive(Clone, Copy)]
pub struct StepBenchmarkConfig {
    pub batch_size: usize,
    pub seq_len: usize,
    pub optimizer: Optimizer,
    pub dropout: f32,
}

/// The counters after some timed work.
pub struct BenchmarkCounters {
    /// The characters that the work processed.
    pub chars: usize,
    /// The device's total dispatch count, if it has one.
    pub dispatches: Option<u64>,
}

/// Returns the multiply-accumulates per second of the device that a run of `time_limit` would get,
/// measured on a model in the middle of the range that a time limit chooses from.
pub fn measure_device_throughput(time_limit: Duration, device: &DeviceOptions) -> f64 {
    let shape = Shape {
        cell: Cell::Lstm,
        layers: 1,
        hidden: 256,
        embed: 64,
        vocab: 2,
    };
    let macs_per_token = count_macs_per_token(shape);
    let plan = Plan {
        total_tokens: time_limit.as_secs_f64() * TYPICAL_THROUGHPUT / macs_per_token,
        ..Plan::new(shape, 0, 32, 64, Optimizer::Muon)
    };
    // This model may not fit where the run's does. The run itself reports any other error.
    let tokens_per_second = measure_throughput(&TrainingJob::from_final_plan(plan), device);
    tokens_per_second.map_or(TYPICAL_THROUGHPUT, |tokens| tokens * macs_per_token)
}

/// Uploads `weights` to the device that a run of `total_tokens` would get. Returns a function that
/// takes a number of steps on `corpus` and waits for them, and the device.
pub fn create_step_benchmark(
    weights: &Weights,
    corpus: Corpus,
    config: StepBenchmarkConfig,
    total_tokens: f64,
    device: &DeviceOptions,
) -> Result<(
    impl FnMut(usize) -> Result<BenchmarkCounters> + use<>,
    SelectedDevice,
)> {
    let (batch_size, seq_len) = (config.batch_size, config.seq_len);
    let as_options = TrainOptions {
        batch_size: BatchSize::Fixed(batch_size),
        seq_len: Some(seq_len),
        dropout: Some(config.dropout),
        ..Default::default()
    };
    as_options.validate()?;
    let ngram_rows = weights.ngram_rows();
    let mut plan = Plan::new(
        weights.shape,
        ngram_rows,
        batch_size,
        seq_len,
        config.optimizer,
    );
    plan.hyperparameters.dropout = config.dropout;
    plan.total_tokens = total_tokens;
    let launched = launch_job(
        &TrainingJob::from_final_plan(plan),
        device,
        run_startup_check,
    )?;
    let mut trainer = Trainer::new(launched.backend, launched.handles, batch_size);
    trainer.write_weights(weights)?;

    let split = Split::build(&corpus, 0.0, ValSplit::default())?;
    let mut loader = DataLoader::new(0, seq_len);
    let mut loader_state = DataLoaderState::new(batch_size);
    let mut step_indices = 0..;
    let run_steps = move |step_count| {
        for index in step_indices.by_ref().take(step_count) {
            let step = StepParams {
                seed: 0,
                index,
                lr_scale: 1.0,
                ngram_lr_scale: 1.0,
            };
            trainer.run_step(step, |batch, indices| {
                loader.fill_micro_batch(&corpus, &split, &mut loader_state, batch, indices);
            })?;
        }
        trainer.take_loss()?;
        Ok(BenchmarkCounters {
            chars: step_count * batch_size * seq_len,
            dispatches: trainer.backend.get_dispatch_count(),
        })
    };
    Ok((run_steps, launched.selected_device))
}
