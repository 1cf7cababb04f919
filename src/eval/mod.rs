//! Evaluates a model on text: the loss, per-token inspection, and the novelty of samples.

pub mod evaluator;
pub mod inspect;
pub mod loss;
pub mod novelty;
mod plan;
mod row_stream;
pub mod score;
mod scorer;
mod suffix_automaton;

/// The loss of a character that is not in a model's vocabulary, in nats: ln 1,112,064, the cost of
/// a uniform choice among all Unicode scalar values.
pub const UNKNOWN_CHAR_LOSS: f64 = 13.921_728_306_093_334;
