//! Tracks one call's time and training loss, and detects divergence.

use std::time::{Duration, Instant};

use super::checkpoint::TrainerState;
use super::plan::Plan;
use super::report::Progress;
use super::trainer::LossReadback;
use super::validation::is_diverged;

/// The training loss is read back at most this often, because a readback waits for the device.
const READBACK_INTERVAL: Duration = Duration::from_millis(100);
/// A run has diverged after more consecutive steps than this with a diverged loss or gradient.
const MAX_DIVERGED_STEPS: u64 = 50;
/// The reported loss is smoothed over this many steps, or over a tenth of a shorter run.
const SMOOTHING_STEPS: f64 = 20.0;
/// Fewer steps give no useful timing: the first are slow, and a GPU has only queued them.
const MIN_TIMED_STEPS: u64 = 20;

pub struct Metrics {
    pub progress: Progress,
    /// The time spent on validation and saving.
    pub overhead: Duration,
    /// The run's step count before this call.
    pub first_step: u64,
    seconds_before: f64,
    start_time: Instant,
    readback_time: Instant,
    readback_step: u64,
    /// The sum of the steps' losses since the last curve point, and their number.
    point_loss: (f64, u64),
    diverged_steps: u64,
}

impl Metrics {
    pub fn start(state: &TrainerState) -> Self {
        let step = state.plan.step;
        Self {
            progress: Progress {
                step,
                train_loss: state.curve.iter().rev().find_map(|point| point.train_loss),
                val_loss: state.curve.iter().rev().find_map(|point| point.val_loss),
                ..Progress::default()
            },
            overhead: Duration::ZERO,
            first_step: step,
            seconds_before: state.seconds,
            start_time: Instant::now(),
            readback_time: Instant::now(),
            readback_step: step,
            point_loss: (0.0, 0),
            diverged_steps: 0,
        }
    }

    pub fn get_elapsed(&self) -> Duration {
        self.start_time.elapsed()
    }

    /// Returns the mean time of this call's steps up to `step`, without the overhead.
    pub fn get_seconds_per_step(&self, step: u64) -> f64 {
        (self.get_elapsed() - self.overhead).as_secs_f64() / (step - self.first_step) as f64
    }

    /// Returns the mean time of a step with the overhead, once enough steps have been timed.
    pub fn get_wall_seconds_per_step(&self, step: u64) -> Option<f64> {
        let step_count = step - self.first_step;
        (step_count >= MIN_TIMED_STEPS)
            .then(|| self.get_elapsed().as_secs_f64() / step_count as f64)
    }

    pub fn update_progress(&mut self, plan: &Plan, train_chars: usize) {
        self.progress.step = plan.step;
        self.progress.fraction = plan.schedule.get_progress();
        self.progress.epochs = plan.count_trained_tokens() / train_chars as f64;
        self.progress.seconds = self.get_elapsed().as_secs_f64();
        self.progress.total_seconds = self.seconds_before + self.progress.seconds;
    }

    pub fn is_readback_due(&self) -> bool {
        self.readback_time.elapsed() >= READBACK_INTERVAL
    }

    pub fn has_unread_steps(&self, plan: &Plan) -> bool {
        plan.step > self.readback_step
    }

    /// Records the loss of the steps since the previous readback.
    pub fn record_readback(&mut self, readback: LossReadback, plan: &Plan) {
        let step_count = plan.step - std::mem::replace(&mut self.readback_step, plan.step);
        let tokens_per_step = plan.hyperparameters.tokens_per_step() as f64;
        let loss = readback.loss_sum / tokens_per_step / step_count as f64;
        self.readback_time = Instant::now();
        self.progress.chars_per_second = tokens_per_step / self.get_seconds_per_step(plan.step);

        if loss.is_finite() {
            self.point_loss.0 += loss * step_count as f64;
            self.point_loss.1 += step_count;
            let window_steps = (plan.step as f64 / 10.0).clamp(1.0, SMOOTHING_STEPS);
            let weight = (step_count as f64 / window_steps).min(1.0);
            let smoothed = self.progress.train_loss.unwrap_or(loss);
            self.progress.train_loss = Some(smoothed + weight * (loss - smoothed));
        }

        // Skipping the very last update does no harm.
        let skipped_update = !readback.is_gradient_finite && !plan.schedule.is_finished();
        if skipped_update || is_diverged(loss, plan.hyperparameters.shape.vocab) {
            // The cap makes divergence take three readbacks, however many steps each covers.
            self.diverged_steps += step_count.min(MAX_DIVERGED_STEPS / 2);
        } else {
            self.diverged_steps = 0;
        }
    }

    /// Returns the mean training loss since the previous call.
    pub fn take_point_loss(&mut self) -> Option<f64> {
        let (loss_sum, step_count) = std::mem::take(&mut self.point_loss);
        (step_count > 0).then(|| loss_sum / step_count as f64)
    }

    /// Returns whether the last readback had a normal loss and a finite gradient.
    pub fn is_stable(&self) -> bool {
        self.diverged_steps == 0
    }

    pub fn has_diverged(&self, plan: &Plan) -> bool {
        self.diverged_steps > MAX_DIVERGED_STEPS
            || (!self.is_stable() && plan.schedule.is_finished())
    }
}
