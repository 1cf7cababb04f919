//! Advances the schedule after each step, and decides which periodic actions are due.

use super::options::Interval;
use super::plan::Schedule;
use crate::data::Segment;

const CURVE_POINTS_PER_CYCLE: f64 = 100.0;
/// Each count divides the one before it, so a change of speed keeps the validation points aligned.
const VALIDATIONS_PER_CYCLE: [f64; 3] = [20.0, 10.0, MIN_VALIDATIONS];
const MIN_VALIDATIONS: f64 = 5.0;
/// Validation may take about this fraction of a run's time.
const VALIDATION_TIME_FRACTION: f64 = 0.06;
/// A training step on a token takes about as long as this many forward passes.
const FORWARD_PASSES_PER_STEP: f64 = 3.0;
/// At most this fraction of a time limit is reserved for the last validation.
const MAX_RESERVED_FRACTION: f64 = 0.25;
/// The weight average takes a snapshot at each curve point after this fraction of the cycle.
const AVERAGING_START: f64 = 0.705;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValidationScope {
    Full,
    Subset,
}

/// What follows a step.
pub struct ScheduledActions {
    /// Whether the loss curves get a point. Every validation has one.
    pub adds_curve_point: bool,
    pub validation: Option<ValidationScope>,
    pub updates_average: bool,
}

/// How far one step advanced its cycle.
#[derive(Clone, Copy)]
pub struct ProgressInterval {
    start: f64,
    end: f64,
    /// The cycle's length. Under a time limit this is an estimate.
    cycle_steps: f64,
    elapsed_seconds: f64,
}

/// The timing of n-gram table resets, in a run that has them.
#[derive(Clone, Copy)]
pub struct ResetTiming {
    pub steps_per_reset: f64,
    pub is_reset_next: bool,
}

pub struct EventScheduler {
    /// A full validation takes about as long as this many steps.
    steps_per_validation: f64,
    /// The part of a time limit that earlier calls used.
    seconds_before: f64,
    pub val_every: Option<Interval>,
    last_validation_seconds: f64,
}

impl EventScheduler {
    pub fn new(
        schedule: &Schedule,
        validation: &[Segment],
        micro_batch_size: usize,
        tokens_per_step: usize,
    ) -> Self {
        let lengths = validation.iter().map(|segment| segment.len());
        // Sequences that run out of segments are padded until the longest is done.
        let max_len = lengths.clone().max().unwrap_or(0);
        let token_count = lengths.sum::<usize>().max(max_len * micro_batch_size);
        Self {
            steps_per_validation: token_count as f64
                / tokens_per_step as f64
                / FORWARD_PASSES_PER_STEP,
            seconds_before: schedule.seconds_done,
            val_every: None,
            last_validation_seconds: 0.0,
        }
    }

    /// Advances `schedule` by a step that ended `elapsed_seconds` into this call.
    pub fn advance_schedule(
        &self,
        schedule: &mut Schedule,
        elapsed_seconds: f64,
        seconds_per_step: f64,
    ) -> ProgressInterval {
        let start = schedule.get_cycle_progress();
        if let Some(limit) = schedule.get_time_limit_seconds() {
            // The last validation must fit too, and its time is reserved gradually.
            let validation_seconds = self.steps_per_validation * seconds_per_step;
            let reserved =
                validation_seconds.min(MAX_RESERVED_FRACTION * limit) * schedule.get_progress();
            let used_seconds = self.seconds_before + elapsed_seconds + reserved;
            schedule.seconds_done = schedule.seconds_done.max(used_seconds);
        }
        schedule.steps_done += 1;
        let steps_left = schedule.estimate_cycle_steps_left(Some(seconds_per_step));
        ProgressInterval {
            start,
            end: schedule.get_cycle_progress(),
            cycle_steps: schedule.count_cycle_steps_done() as f64 + steps_left.unwrap_or(0.0),
            elapsed_seconds,
        }
    }

    pub fn get_due_actions(
        &mut self,
        interval: ProgressInterval,
        step: u64,
        resets: Option<ResetTiming>,
    ) -> ScheduledActions {
        let seconds_since_validation = interval.elapsed_seconds - self.last_validation_seconds;
        let validation = match self.val_every {
            _ if interval.end >= 1.0 => Some(ValidationScope::Full),
            Some(Interval::Steps(steps)) => {
                step.is_multiple_of(steps).then_some(ValidationScope::Full)
            }
            Some(Interval::Time(time)) => {
                (seconds_since_validation >= time.as_secs_f64()).then_some(ValidationScope::Full)
            }
            None => self.get_default_validation(interval, resets),
        };
        if validation.is_some() {
            self.last_validation_seconds = interval.elapsed_seconds;
        }
        let is_regular_point =
            crosses_multiple(interval.start, interval.end, CURVE_POINTS_PER_CYCLE);
        ScheduledActions {
            adds_curve_point: is_regular_point || validation.is_some(),
            validation,
            updates_average: is_regular_point && interval.end > AVERAGING_START,
        }
    }

    /// Schedules as many full validations as the cycle affords or, if those are too few, subsets.
    fn get_default_validation(
        &self,
        interval: ProgressInterval,
        resets: Option<ResetTiming>,
    ) -> Option<ValidationScope> {
        let ProgressInterval { start, end, .. } = interval;
        // Reading the weights back after a validation costs about one more step.
        let max_full_validations =
            VALIDATION_TIME_FRACTION * interval.cycle_steps / (self.steps_per_validation + 1.0);
        let (count, scope) = match VALIDATIONS_PER_CYCLE
            .into_iter()
            .find(|count| *count <= max_full_validations)
        {
            Some(count) => (count, ValidationScope::Full),
            None => (MIN_VALIDATIONS, ValidationScope::Subset),
        };
        let is_due = match resets {
            // A table is best just before a reset, so with many resets validation waits for one.
            Some(resets) if resets.steps_per_reset * MIN_VALIDATIONS <= interval.cycle_steps => {
                let reset_fraction = resets.steps_per_reset / interval.cycle_steps;
                resets.is_reset_next && crosses_multiple(end - reset_fraction, end, count)
            }
            _ => crosses_multiple(start, end, count),
        };
        is_due.then_some(scope)
    }
}

/// Returns whether a multiple of `1 / count` lies in `(start, end]`.
fn crosses_multiple(start: f64, end: f64, count: f64) -> bool {
    /// A progress of exactly `k / count` can be computed just below it, and must still count.
    const EPSILON: f64 = 1e-9;
    (start * count + EPSILON).floor() < (end * count + EPSILON).floor()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::train::options::Length;

    /// Returns each step's learning rate scale under a limit of 100 s, on a simulated clock.
    fn simulate_lr_scales(seconds_per_step: f64, validation: &[Segment]) -> Vec<f32> {
        let mut schedule = Schedule::new(Length::Time(Duration::from_secs(100)), 1, 1);
        let mut scheduler = EventScheduler::new(&schedule, validation, 1, 1);
        let mut scales = Vec::new();
        while !schedule.is_finished() {
            scales.push(schedule.get_lr_scale());
            let seconds = scales.len() as f64 * seconds_per_step;
            let interval = scheduler.advance_schedule(&mut schedule, seconds, seconds_per_step);
            let actions = scheduler.get_due_actions(interval, schedule.steps_done, None);
            assert!(actions.validation == Some(ValidationScope::Full) || !schedule.is_finished());
        }
        scales
    }

    #[test]
    fn time_limit_fits_the_whole_schedule_to_any_speed() {
        for (seconds_per_step, step_count) in [(0.5, 200), (0.125, 800)] {
            let scales = simulate_lr_scales(seconds_per_step, &[]);
            assert_eq!(scales.len(), step_count);
            assert!(scales[0] < 0.05);
            assert_eq!(scales[step_count / 4], 1.0);
            assert!((scales[step_count * 65 / 100] - 0.5).abs() < 0.01);
            assert!(scales[step_count - 1] < 0.01);
        }
    }

    #[test]
    fn time_limit_reserves_time_for_the_last_validation() {
        // This takes as long as 20 steps, which is 10 s.
        let validation = [Segment::from(0..60)];
        assert!((180..=181).contains(&simulate_lr_scales(0.5, &validation).len()));
    }
}
