//! Times the code that `train` and `generate` run.

use std::time::{Duration, Instant};

use crate::backend::DeviceOptions;
use crate::data::{Corpus, Mode, Vocabulary};
use crate::error::Result;
use crate::model::{Model, Shape, Weights};
use crate::optim::Optimizer;
use crate::random;
use crate::runtime::{SelectedDevice, require_host_memory};
use crate::train::{BenchmarkCounters, StepBenchmarkConfig, create_step_benchmark};

/// The median of this many samples is not affected by two disturbed ones.
const SAMPLE_COUNT: u32 = 5;
/// This many steps warm the caches, and as many more estimate the time of one.
const WARM_UP_STEPS: usize = 2;
/// The random corpus is as long as a novel, so that reading it misses the cache as often.
const CORPUS_LEN: u32 = 1 << 20;
/// Sampling's dispatch count is reported for this many characters per sequence.
const DISPATCH_COUNT_CHARS: usize = 1000;

/// What to time.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[serde(tag = "task", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Workload {
    /// Whole training steps.
    Train {
        /// The sequences per optimizer step.
        batch_size: usize,
        /// The characters per sequence.
        seq_len: usize,
        /// The optimizer.
        optimizer: Optimizer,
        /// The dropout probability.
        dropout: f32,
    },
    /// Sampling.
    Sample {
        /// The sequences that are sampled at once.
        count: usize,
    },
}

/// The result of [`bench()`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The workload that ran. Its `count` is lower than requested if the device samples in batches.
    #[serde(flatten)]
    pub workload: Workload,
    /// The device that ran it.
    #[serde(flatten)]
    pub selected_device: SelectedDevice,
    /// The median of several samples, rounded to an integer.
    pub chars_per_second: f64,
    /// On wgpu, the dispatches of one training step, or of 1,000 characters of every sequence.
    pub dispatches: Option<u64>,
}

impl Timing {
    /// Takes [`SAMPLE_COUNT`] samples after a warm-up. `run_steps` waits for the device.
    fn measure(
        workload: Workload,
        selected_device: SelectedDevice,
        duration: Duration,
        mut run_steps: impl FnMut(usize) -> Result<BenchmarkCounters>,
    ) -> Result<Self> {
        run_steps(WARM_UP_STEPS)?;
        let start = Instant::now();
        let warm_up = run_steps(WARM_UP_STEPS)?;
        let step_duration = start.elapsed() / WARM_UP_STEPS as u32;
        let step_count =
            ((duration / SAMPLE_COUNT).div_duration_f64(step_duration) as usize).max(1);

        let mut rates = Vec::new();
        let mut chars = 0;
        let mut dispatches = None;
        for _ in 0..SAMPLE_COUNT {
            let start = Instant::now();
            let counters = run_steps(step_count)?;
            rates.push(counters.chars as f64 / start.elapsed().as_secs_f64());
            chars += counters.chars;
            dispatches = counters.dispatches;
        }
        rates.sort_by(f64::total_cmp);

        let reported_chars = match workload {
            Workload::Train {
                batch_size,
                seq_len,
                ..
            } => batch_size * seq_len,
            Workload::Sample { count } => count * DISPATCH_COUNT_CHARS,
        };
        let share = reported_chars as f64 / chars as f64;
        let scale_dispatches =
            |(before, after): (u64, u64)| ((after - before) as f64 * share).round() as u64;
        Ok(Self {
            workload,
            selected_device,
            chars_per_second: rates[rates.len() / 2].round(),
            dispatches: warm_up.dispatches.zip(dispatches).map(scale_dispatches),
        })
    }
}

fn create_random_model(shape: Shape) -> Model {
    // Unicode normalisation does not change private-use characters.
    let alphabet: Vec<char> = ('\u{f0000}'..).take(shape.vocab).collect();
    let uniform_frequencies = vec![1.0 / shape.vocab as f64; shape.vocab];
    Model {
        weights: Weights::initial(shape, 0, &uniform_frequencies, None),
        vocabulary: Vocabulary::default().extended(&alphabet),
        mode: Mode::Text,
        item_schema: Default::default(),
        start: alphabet[0].into(),
        training_metadata: None,
    }
}

fn create_random_corpus(vocabulary: &Vocabulary) -> Corpus {
    let vocab = vocabulary.chars().len() as u32;
    let tokens = (0..CORPUS_LEN).map(|index| (random::hash_index(0, index) % vocab) as u16);
    Corpus::from_tokens(vocabulary, &Vec::from_iter(tokens))
}

/// Times `workload` on a random model and text for about `duration`.
pub fn bench(
    shape: Shape,
    workload: Workload,
    duration: Duration,
    device: &DeviceOptions,
) -> Result<Timing> {
    shape.validate()?;
    require_host_memory(shape)?;
    let model = create_random_model(shape);
    match workload {
        Workload::Train {
            batch_size,
            seq_len,
            optimizer,
            dropout,
        } => {
            let corpus = create_random_corpus(&model.vocabulary);
            let config = StepBenchmarkConfig {
                batch_size,
                seq_len,
                optimizer,
                dropout,
            };
            let (run, selected_device) =
                create_step_benchmark(&model.weights, corpus, config, f64::INFINITY, device)?;
            Timing::measure(workload, selected_device, duration, run)
        }
        Workload::Sample { count } => {
            let mut generator = model.create_benchmark_generator(count, device)?;
            let workload = Workload::Sample {
                count: generator.batch_size(),
            };
            let selected_device = generator.selected_device().clone();
            Timing::measure(workload, selected_device, duration, |step_count| {
                let mut chars = 0;
                for _ in 0..step_count {
                    chars += generator.sample_and_discard()?;
                }
                let dispatches = generator.get_dispatch_count();
                Ok(BenchmarkCounters { chars, dispatches })
            })
        }
    }
}
