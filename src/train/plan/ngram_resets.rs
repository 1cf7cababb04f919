//! When the n-gram table is reset to zero, which keeps it from memorizing the text.
//!
//! In a second epoch, a row already encodes the next character at each position that trained it,
//! and the recurrent layers overfit to that row. So the table is reset once per epoch,
//! counted back from the end of the cycle. The layers then only see rows that were trained on other
//! positions, as they will on new text, and the last epoch fills the table that is saved.
//!
//! A fine-tune keeps its pretrained table, and freezes it until the last epoch instead.

/// A table that has trained for fewer epochs than this is not worth resetting.
const MIN_EPOCHS_SINCE_RESET: f64 = 0.1;
/// A table is reset only if this many epochs are left to fill it again.
const MIN_REFILL_EPOCHS: f64 = 0.9;

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct NgramResetSchedule {
    #[serde(rename = "began")]
    last_reset_step: u64,
    /// The epochs left at the previous step, rounded up. It is `None` at the start of a cycle.
    #[serde(rename = "left")]
    epochs_left: Option<u64>,
}

/// A run's position before a step.
#[derive(Clone, Copy)]
pub struct EpochProgress {
    pub step: u64,
    /// The steps left in the cycle. Under a time limit this is an estimate.
    pub steps_left: f64,
    pub steps_per_epoch: f64,
}

impl NgramResetSchedule {
    pub fn restart_countdown(&mut self) {
        self.epochs_left = None;
    }

    /// Advances to `progress`, and returns whether the table is reset before the next step.
    pub fn advance(&mut self, progress: EpochProgress) -> bool {
        // One step is subtracted because a whole number of epochs was rounded up to steps.
        let epochs_left = ((progress.steps_left - 1.0) / progress.steps_per_epoch).ceil() as u64;
        let previous = self.epochs_left.replace(epochs_left);
        let is_due = previous.is_none_or(|previous| epochs_left < previous)
            && self.count_epochs_since_reset(progress) >= MIN_EPOCHS_SINCE_RESET
            && progress.steps_left >= MIN_REFILL_EPOCHS * progress.steps_per_epoch;
        if is_due {
            self.last_reset_step = progress.step;
        }
        is_due
    }

    /// Returns what [`advance`](Self::advance) would, without advancing.
    pub fn is_due(mut self, progress: EpochProgress) -> bool {
        self.advance(progress)
    }

    pub fn is_last_epoch(self) -> bool {
        self.epochs_left.is_some_and(|epochs| epochs <= 1)
    }

    /// Returns whether most of the remaining steps repeat text that the table has trained on,
    /// because they are too few to refill it after a reset.
    pub fn would_repeat_text(self, progress: EpochProgress) -> bool {
        let epochs_left = progress.steps_left / progress.steps_per_epoch;
        let unseen_epochs = 1.0 - self.count_epochs_since_reset(progress);
        epochs_left < MIN_REFILL_EPOCHS && unseen_epochs < epochs_left / 2.0
    }

    fn count_epochs_since_reset(self, progress: EpochProgress) -> f64 {
        progress.step.saturating_sub(self.last_reset_step) as f64 / progress.steps_per_epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the reset steps of a cycle over `steps`, at 100.5 steps per epoch.
    fn list_resets(mut schedule: NgramResetSchedule, steps: std::ops::Range<u64>) -> Vec<u64> {
        let end_step = steps.end;
        let get_progress = |step| EpochProgress {
            step,
            steps_left: (end_step - step) as f64,
            steps_per_epoch: 100.5,
        };
        steps
            .filter(|step| schedule.advance(get_progress(*step)))
            .collect()
    }

    #[test]
    fn resets_leave_a_whole_epoch_to_refill_the_table() {
        let schedule = NgramResetSchedule::default();
        assert_eq!(list_resets(schedule, 0..101), [0; 0]);
        assert_eq!(list_resets(schedule, 0..105), [0; 0]);
        assert_eq!(list_resets(schedule, 0..250), [48, 149]);
        assert_eq!(list_resets(schedule, 101..150), [0; 0]);
        assert_eq!(list_resets(schedule, 101..251), [101, 150]);
    }
}
