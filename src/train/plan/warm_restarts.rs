//! Divides a long run into warm-restart cycles, so that overfitting late does not cost the model.
//!
//! No rule predicts after how many epochs a text overfits. A run that is too long has its lowest
//! validation loss while its learning rate is still high, which is worse than a shorter run that
//! has annealed. So each cycle has a complete learning rate schedule and the hyperparameters of a
//! run that ends with it, and the best validated weights of any cycle are kept. On a
//! data-limited text the first cycle is the default run. On any other it is [`FIRST_CYCLE_EPOCHS`].

use super::dataset_stats::DatasetStats;

/// If the default run trains for at least this many epochs, the dataset is data-limited: more
/// epochs or a larger `hidden` gain little.
const DATA_LIMITED_EPOCHS: f64 = 8.0;
/// A dataset with fewer training characters per distinct character than this is data-limited too.
const MIN_MEAN_OCCURRENCES: usize = 200;
/// The length of the first cycle on a dataset that is not data-limited.
const FIRST_CYCLE_EPOCHS: f64 = 12.0;
/// A data-limited run with at least this fraction of the default token budget is sized as the
/// default run. It is under 1 because the budget of a time limit is only an estimate.
const MIN_DEFAULT_BUDGET_FRACTION: f64 = 0.75;
/// A later cycle ends at this multiple of the tokens before it.
const CYCLE_END_RATIO: f64 = 3.0;
/// A cycle takes the whole remaining budget unless that is at least this multiple of its length.
const MIN_REMAINING_RATIO: f64 = 1.75;

#[derive(Clone, Copy)]
pub struct FirstCycle {
    pub epochs: f64,
    /// Whether the cycle is the default run bit for bit. The whole run then has the default run's
    /// shape, n-gram table and batch size.
    pub repeats_default_run: bool,
}

/// Returns `None` without validation text, which is needed to choose among cycles.
pub fn plan_first_cycle(
    stats: &DatasetStats,
    default_tokens: f64,
    requested_tokens: f64,
) -> Option<FirstCycle> {
    let default_epochs = default_tokens / stats.train_chars as f64;
    let is_data_limited = default_epochs >= DATA_LIMITED_EPOCHS
        || stats.train_chars < MIN_MEAN_OCCURRENCES * stats.alphabet_size;
    let reaches_default = requested_tokens >= MIN_DEFAULT_BUDGET_FRACTION * default_tokens;
    stats.has_validation.then_some(FirstCycle {
        epochs: if is_data_limited {
            default_epochs
        } else {
            FIRST_CYCLE_EPOCHS
        },
        repeats_default_run: is_data_limited && reaches_default,
    })
}

/// Returns the total tokens at the end of the next cycle, or `None` if it is the last.
pub fn find_cycle_end(
    trained_tokens: f64,
    first_cycle_tokens: f64,
    available_tokens: f64,
) -> Option<f64> {
    let end_tokens = first_cycle_tokens.max(CYCLE_END_RATIO * trained_tokens);
    let cycle_tokens = end_tokens - trained_tokens;
    let leaves_another_cycle = available_tokens >= MIN_REMAINING_RATIO * cycle_tokens;
    (cycle_tokens > 0.0 && leaves_another_cycle).then_some(end_tokens)
}
