//! Each cycle's learning rate: a linear warmup, a plateau, and a linear decay to zero.

use std::time::Duration;

use crate::train::options::Length;

/// This is long enough for the optimizer's moments to settle.
const WARMUP_STEPS: f64 = 25.0;
/// A short cycle ends its warmup early, at this fraction of its length.
const MAX_WARMUP_FRACTION: f64 = 0.2;
/// The learning rate decays over this last fraction of the cycle.
const DECAY_FRACTION: f64 = 0.7;
/// This is far more than any run takes, and far from overflow.
const MAX_STEPS: u64 = 1 << 56;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Limit {
    Steps(u64),
    Seconds(f64),
}

/// A warm-restart cycle. Most schedules have one.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
struct Cycle {
    steps_before: u64,
    seconds_before: f64,
    /// The cycle ends after this many steps or with the schedule, whichever comes first.
    steps: Option<u64>,
}

/// The progress toward a length. Each extension of a run has a new schedule.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Schedule {
    #[serde(rename = "span")]
    limit: Limit,
    pub steps_done: u64,
    pub seconds_done: f64,
    /// The number of weight snapshots in the cycle's running average.
    #[serde(default, rename = "averaged")]
    pub averaged_count: u32,
    #[serde(default, rename = "stage")]
    cycle: Cycle,
}

impl Schedule {
    pub fn new(length: Length, train_chars: usize, tokens_per_step: usize) -> Self {
        let limit = match length {
            Length::Epochs(epochs) => {
                Limit::Steps((epochs * train_chars as f64 / tokens_per_step as f64).ceil() as u64)
            }
            Length::Steps(steps) => Limit::Steps(steps),
            Length::Time(time) => Limit::Seconds(time.as_secs_f64()),
        };
        Self {
            limit,
            steps_done: 0,
            seconds_done: 0.0,
            averaged_count: 0,
            cycle: Cycle::default(),
        }
    }

    /// Returns whether a deserialized schedule is one that a run could have reached.
    pub fn is_valid(&self) -> bool {
        let is_valid_length = |steps| (1..MAX_STEPS).contains(&steps);
        (0.0..=self.seconds_done).contains(&self.cycle.seconds_before)
            && (self.cycle.steps_before..MAX_STEPS).contains(&self.steps_done)
            && self.cycle.steps.is_none_or(is_valid_length)
            && match self.limit {
                Limit::Steps(steps) => is_valid_length(steps),
                Limit::Seconds(seconds) => seconds > 0.0 && seconds < MAX_STEPS as f64,
            }
    }

    /// Returns the completed fraction of the schedule.
    pub fn get_progress(&self) -> f64 {
        self.compute_progress(Cycle::default())
    }

    pub fn get_cycle_progress(&self) -> f64 {
        self.compute_progress(self.cycle)
    }

    fn compute_progress(&self, cycle: Cycle) -> f64 {
        let steps_done = self.steps_done - cycle.steps_before;
        let to_fraction = |steps: u64| steps_done as f64 / steps.max(1) as f64;
        let toward_limit = match self.limit {
            Limit::Steps(steps) => to_fraction(steps.saturating_sub(cycle.steps_before)),
            Limit::Seconds(_) if steps_done == 0 => 0.0,
            Limit::Seconds(seconds) => {
                (self.seconds_done - cycle.seconds_before) / (seconds - cycle.seconds_before)
            }
        };
        toward_limit
            .max(cycle.steps.map_or(0.0, to_fraction))
            .min(1.0)
    }

    pub fn is_finished(&self) -> bool {
        self.get_progress() >= 1.0
    }

    /// Returns whether the cycle is over but the schedule is not.
    pub fn needs_restart(&self) -> bool {
        self.get_cycle_progress() >= 1.0 && !self.is_finished()
    }

    pub fn start_cycle(&mut self, steps: Option<u64>) {
        self.cycle = Cycle {
            steps_before: self.steps_done,
            seconds_before: self.seconds_done,
            steps,
        };
    }

    /// Ends the schedule at the current step.
    pub fn stop_early(&mut self) {
        self.limit = Limit::Steps(self.steps_done);
    }

    pub fn get_time_limit_seconds(&self) -> Option<f64> {
        match self.limit {
            Limit::Steps(_) => None,
            Limit::Seconds(seconds) => Some(seconds),
        }
    }

    pub fn get_remaining_length(&self) -> Length {
        match self.limit {
            Limit::Steps(steps) => Length::Steps(steps.saturating_sub(self.steps_done)),
            Limit::Seconds(seconds) => Length::Time(Duration::from_secs_f64(
                (seconds - self.seconds_done).max(0.0),
            )),
        }
    }

    /// Returns the steps left in the schedule. Under a time limit that takes `seconds_per_step`.
    pub fn estimate_steps_left(&self, seconds_per_step: Option<f64>) -> Option<f64> {
        match self.limit {
            Limit::Steps(steps) => Some(steps.saturating_sub(self.steps_done) as f64),
            Limit::Seconds(seconds) => Some((seconds - self.seconds_done) / seconds_per_step?),
        }
    }

    pub fn count_cycle_steps_done(&self) -> u64 {
        self.steps_done - self.cycle.steps_before
    }

    /// Returns `None` if the cycle lasts to the end of the schedule.
    pub fn count_cycle_steps_left(&self) -> Option<u64> {
        Some(
            self.cycle
                .steps?
                .saturating_sub(self.count_cycle_steps_done()),
        )
    }

    /// Returns the steps until the cycle or the schedule ends, whichever comes first.
    pub fn estimate_cycle_steps_left(&self, seconds_per_step: Option<f64>) -> Option<f64> {
        let in_cycle = self.count_cycle_steps_left().map(|steps| steps as f64);
        let in_schedule = self.estimate_steps_left(seconds_per_step);
        in_cycle.into_iter().chain(in_schedule).reduce(f64::min)
    }

    /// Returns the multiplier on the learning rate for the next step.
    pub fn get_lr_scale(&self) -> f32 {
        let next = Self {
            steps_done: self.steps_done + 1,
            ..*self
        };
        let warmup_by_steps = next.count_cycle_steps_done() as f64 / WARMUP_STEPS;
        let warmup = warmup_by_steps.max(MAX_WARMUP_FRACTION.recip() * next.get_cycle_progress());
        let decay = (1.0 - self.get_cycle_progress()) / DECAY_FRACTION;
        warmup.min(decay).min(1.0) as f32
    }
}
