//! The plan of a run: its hyperparameters and schedule, as a pure function of the dataset's
//! statistics, the options, the device's capacity and the checkpoint. `docs/training.md` has a
//! worked example.

mod dataset_stats;
mod hyperparameters;
mod ngram_resets;
mod schedule;
mod short_list;
#[cfg(test)]
mod tests;
mod token_budget;
mod warm_restarts;

pub use self::dataset_stats::{DatasetStats, DomainShift, PretrainedStats};
pub use self::hyperparameters::{Hyperparameters, get_lr_ratio};
pub use self::ngram_resets::EpochProgress;
pub use self::schedule::Schedule;
pub use self::short_list::{SHORT_LIST_TEMPERATURE, is_short_list};
pub use self::token_budget::{choose_default_shape, count_macs_per_token};

use self::hyperparameters::{
    DEFAULT_CLIP, HyperparameterOverrides, REFERENCE_BATCH_SIZE, REFERENCE_SEQ_LEN,
};
use self::ngram_resets::NgramResetSchedule;
use self::token_budget::TokenBudget;
use super::options::{BatchSize, BatchSizeLimit, Length, MAX_BATCH_SIZE, TrainOptions};
use crate::model::Shape;
use crate::optim::{Optimizer, OptimizerConfig};

/// What the plan needs to know about the device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCapacity {
    /// Multiply-accumulates per second, as [`count_macs_per_token`] counts them. It converts a
    /// time limit into a token budget.
    pub throughput: f64,
    /// The micro-batch size that keeps the device busy, or zero before a device is selected.
    pub saturating_batch_size: usize,
    /// The largest batch size that fits in device memory.
    pub max_batch_size: usize,
}

impl DeviceCapacity {
    /// Returns the capacity to plan with before a device is selected.
    pub fn from_throughput(throughput: f64) -> Self {
        Self {
            throughput,
            saturating_batch_size: 0,
            max_batch_size: MAX_BATCH_SIZE,
        }
    }
}

/// A run's hyperparameters and its position in its schedule. Checkpoints store the serialized
/// fields under the keys that released versions wrote.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Plan {
    /// The values for the current warm-restart cycle.
    #[serde(rename = "settings")]
    pub hyperparameters: Hyperparameters,
    /// The values that the user set. A version 1 checkpoint lacks this and keeps every value.
    #[serde(rename = "named")]
    pub overrides: Option<HyperparameterOverrides>,
    /// Optimizer steps so far, over all schedules.
    pub step: u64,
    pub schedule: Schedule,
    /// The length of the first warm-restart cycle. Without validation text there are no cycles.
    #[serde(rename = "opening_epochs")]
    pub first_cycle_epochs: Option<f64>,
    #[serde(default, rename = "rounds")]
    pub ngram_resets: NgramResetSchedule,
    #[serde(default, rename = "strangeness")]
    pub domain_shift: DomainShift,
    /// The tokens that the run will have trained on when its schedule ends.
    #[serde(skip)]
    pub total_tokens: f64,
    /// The token budget that a new run's shape, batch and n-gram table are sized for. It is the
    /// default budget if the first cycle repeats the default run, and `total_tokens` otherwise.
    #[serde(skip)]
    pub sizing_tokens: f64,
    #[serde(skip)]
    pub batch_size_limit: BatchSizeLimit,
    /// The learning rate that the cycle would have without an override.
    #[serde(skip)]
    pub default_lr: Option<f32>,
}

/// Plans a new run, continues `checkpoint`, or extends it by `options.length`. If the checkpoint's
/// cycle is over, the result starts the next cycle.
pub fn build_training_plan(
    stats: &DatasetStats,
    options: &TrainOptions,
    device: DeviceCapacity,
    checkpoint: Option<&Plan>,
) -> Plan {
    let short_list_options = (stats.is_short_list && checkpoint.is_none())
        .then(|| short_list::fill_defaults(options, stats.train_chars));
    let has_short_list_batch =
        short_list_options.is_some() && options.batch_size.get_fixed().is_none();
    let options = short_list_options.as_ref().unwrap_or(options);
    let budget = TokenBudget::new(stats, options.preset, device.throughput);
    let (mut plan, repeats_default_run) = match checkpoint {
        Some(checkpoint) => (*checkpoint, false),
        None => size_new_run(stats, options, device, budget),
    };
    if has_short_list_batch && plan.batch_size_limit == BatchSizeLimit::User {
        plan.batch_size_limit = BatchSizeLimit::Learning;
    }
    let overrides = HyperparameterOverrides::from_options(options).or(plan.get_overrides());
    plan.overrides = Some(overrides);

    let tokens_per_step = plan.hyperparameters.tokens_per_step();
    let has_new_schedule = checkpoint.is_none() || options.length.is_some();
    let length = if has_new_schedule {
        let length = options.length.unwrap_or(budget.get_default_length());
        plan.schedule = Schedule::new(length, stats.train_chars, tokens_per_step);
        options.length
    } else {
        Some(plan.schedule.get_remaining_length())
    };
    let remaining_tokens = budget.count_tokens(length, plan.hyperparameters.shape, tokens_per_step);
    plan.total_tokens = plan.count_trained_tokens() + remaining_tokens;

    if has_new_schedule || plan.schedule.needs_restart() {
        // The throughput may be underestimated. If it is not, the clock shortens the cycle.
        let forces_cycle_boundary = repeats_default_run && options.get_time_limit().is_some();
        let available_tokens = if forces_cycle_boundary {
            f64::INFINITY
        } else {
            remaining_tokens
        };
        plan.start_cycle(stats.train_chars, available_tokens);
    }
    plan.hyperparameters = overrides.apply_to(plan.hyperparameters);
    let clip = &mut plan.hyperparameters.optimizer_config.clip;
    *clip = options.clip.unwrap_or(*clip);
    plan
}

/// Chooses what stays fixed for a whole run: the shape, the sequence length and the batch size.
/// Also returns whether the first cycle repeats the default run.
fn size_new_run(
    stats: &DatasetStats,
    options: &TrainOptions,
    device: DeviceCapacity,
    budget: TokenBudget,
) -> (Plan, bool) {
    let resolve_shape = |default_shape| Shape {
        vocab: stats.vocab_size,
        ..(stats.pretrained).map_or(options.override_shape(default_shape), |model| model.shape)
    };
    let mut shape = resolve_shape(choose_default_shape(stats, options.preset));
    // A length in steps needs a batch size before one can be chosen.
    let nominal_batch_size = (options.batch_size.get_fixed()).unwrap_or(REFERENCE_BATCH_SIZE);
    let nominal_step_tokens = nominal_batch_size * options.seq_len.unwrap_or(REFERENCE_SEQ_LEN);

    let requested_tokens = budget.count_tokens(options.length, shape, nominal_step_tokens);
    let first_cycle =
        warm_restarts::plan_first_cycle(stats, budget.default_tokens, requested_tokens);
    let repeats_default_run = first_cycle.is_some_and(|cycle| cycle.repeats_default_run);
    // `None` selects the default token budget, so that the run is sized as the default run is.
    let sizing_length = options.length.filter(|_| !repeats_default_run);
    if let Some(Length::Time(limit)) = sizing_length {
        let total_macs = limit.as_secs_f64() * device.throughput;
        shape = resolve_shape(token_budget::choose_shape_for_compute(stats, total_macs));
    }
    let count_tokens = |step_tokens| budget.count_tokens(sizing_length, shape, step_tokens);

    let has_ngrams = stats.ngram_rows > 0;
    let default_seq_len =
        hyperparameters::choose_seq_len(has_ngrams, count_tokens(nominal_step_tokens));
    let seq_len = options
        .seq_len
        .unwrap_or(default_seq_len)
        .min(stats.train_chars);
    let requested_batch_size = match options.batch_size {
        BatchSize::Auto => {
            let tokens = count_tokens(REFERENCE_BATCH_SIZE * seq_len);
            let batch_size = hyperparameters::choose_batch_size(
                has_ngrams,
                seq_len,
                tokens,
                device.saturating_batch_size,
            );
            (batch_size, BatchSizeLimit::Learning)
        }
        BatchSize::Max => (MAX_BATCH_SIZE, BatchSizeLimit::Memory),
        BatchSize::Fixed(batch_size) => (batch_size, BatchSizeLimit::User),
    };
    let limits = [
        requested_batch_size,
        (stats.train_chars / seq_len, BatchSizeLimit::Corpus),
        (device.max_batch_size, BatchSizeLimit::Memory),
    ];
    let smallest_limit = limits.into_iter().min_by_key(|(batch_size, _)| *batch_size);
    let (batch_size, batch_size_limit) = smallest_limit.expect("there are three limits");

    let optimizer = options.get_optimizer();
    let plan = Plan {
        overrides: Some(HyperparameterOverrides::default()),
        first_cycle_epochs: first_cycle.map(|cycle| cycle.epochs),
        domain_shift: stats.get_domain_shift(),
        sizing_tokens: count_tokens(batch_size * seq_len),
        batch_size_limit,
        ..Plan::new(shape, stats.ngram_rows, batch_size, seq_len, optimizer)
    };
    (plan, repeats_default_run)
}

impl Plan {
    /// Returns a one-step plan with these dimensions. The learning rate, weight decay and dropout
    /// are placeholders that keep the weights finite.
    pub fn new(
        shape: Shape,
        ngram_rows: usize,
        batch_size: usize,
        seq_len: usize,
        optimizer: Optimizer,
    ) -> Self {
        Self {
            hyperparameters: Hyperparameters {
                shape,
                seq_len,
                batch_size,
                dropout: 0.0,
                optimizer_config: OptimizerConfig {
                    optimizer,
                    lr: 1e-3,
                    weight_decay: 0.01,
                    clip: DEFAULT_CLIP,
                },
                averages_weights: false,
                ngram_rows,
            },
            overrides: None,
            step: 0,
            schedule: Schedule::new(Length::Steps(1), 1, 1),
            first_cycle_epochs: None,
            ngram_resets: NgramResetSchedule::default(),
            domain_shift: DomainShift::MAX,
            total_tokens: 0.0,
            sizing_tokens: 0.0,
            batch_size_limit: BatchSizeLimit::User,
            default_lr: None,
        }
    }

    /// Starts a cycle with the default hyperparameters of a run that ends where the cycle ends.
    fn start_cycle(&mut self, train_chars: usize, available_tokens: f64) {
        let trained_tokens = self.count_trained_tokens();
        let cycle_end_tokens = self.first_cycle_epochs.and_then(|epochs| {
            let first_cycle_tokens = epochs * train_chars as f64;
            warm_restarts::find_cycle_end(trained_tokens, first_cycle_tokens, available_tokens)
        });
        let tokens_per_step = self.hyperparameters.tokens_per_step() as f64;
        let end_step = cycle_end_tokens.map(|tokens| (tokens / tokens_per_step).ceil() as u64);
        let cycle_steps = end_step.map(|end_step| end_step.saturating_sub(self.step));
        self.schedule.start_cycle(cycle_steps);
        self.ngram_resets.restart_countdown();

        let tokens = cycle_end_tokens.unwrap_or(self.total_tokens);
        self.hyperparameters
            .set_defaults(train_chars, tokens, self.domain_shift);
        self.default_lr = Some(self.hyperparameters.optimizer_config.lr);
    }

    pub fn get_overrides(&self) -> HyperparameterOverrides {
        let keep_all = HyperparameterOverrides::from_hyperparameters(&self.hyperparameters);
        self.overrides.unwrap_or(keep_all)
    }

    pub fn count_trained_tokens(&self) -> f64 {
        self.step as f64 * self.hyperparameters.tokens_per_step() as f64
    }

    /// Returns the position before the next step, with `steps_left` steps left in the cycle.
    pub fn get_epoch_progress(&self, train_chars: usize, steps_left: f64) -> EpochProgress {
        EpochProgress {
            step: self.step,
            steps_left,
            steps_per_epoch: train_chars as f64 / self.hyperparameters.tokens_per_step() as f64,
        }
    }
}
