//! Training: from options to a run on a device.
//!
//! `setup` loads the `dataset`, builds the `plan` and starts the `device_job`. `run` is the
//! training loop around `trainer`, which takes one optimizer step. `checkpoint` decides what is
//! saved, and `outcome` ends the run.

mod benchmark;
mod checkpoint;
mod dataset;
mod device_job;
mod loader;
mod metrics;
mod model_selection;
mod ngram_table;
pub mod options;
mod outcome;
mod plan;
mod pretrained;
mod preview;
mod programs;
pub mod report;
mod run;
mod scheduler;
mod setup;
mod trainer;
mod validation;

use std::ops::ControlFlow;

pub(super) use self::benchmark::{BenchmarkCounters, StepBenchmarkConfig, create_step_benchmark};
use self::options::TrainOptions;
use self::report::{Event, TrainPlan, Trained};
use self::setup::Setup;
use crate::error::Result;

/// Trains a model. `callback` receives each [`Event`]; if it returns `Break`, the run is saved and
/// stops. Weights that do not beat the unigram baseline never reach the model file: see
/// [`Trained::failure`].
///
/// ```
/// use std::ops::ControlFlow;
///
/// use charrnn::{Event, Length, Text, TrainOptions};
///
/// let options = TrainOptions {
///     texts: vec![Text::Memory("the quick brown fox jumps over the lazy dog\n".repeat(100))],
///     hidden: Some(32),
///     length: Some(Length::Steps(100)),
///     ..Default::default()
/// };
/// let trained = charrnn::train(&options, |event| {
///     if let Event::Sampled(progress, text) = event {
///         println!("step {}: {text}", progress.step);
///     }
///     ControlFlow::Continue(())
/// })?;
/// assert!(trained.loss < Some(2.0));
/// # Ok::<(), charrnn::Error>(())
/// ```
pub fn train(
    options: &TrainOptions,
    mut callback: impl FnMut(Event) -> ControlFlow<()>,
) -> Result<Trained> {
    options.validate()?;
    let run = Setup::new(options, true)?.start_run(&mut callback)?;
    outcome::complete_run(run)
}

/// Returns what [`train`] would do, without allocating device memory or writing anything.
pub fn plan_training(options: &TrainOptions) -> Result<TrainPlan> {
    options.validate()?;
    let options = TrainOptions {
        force: true,
        ..options.clone()
    };
    Setup::new(&options, false)?.describe_dry_run()
}
