//! The results of an evaluation.

use std::ops::AddAssign;

use super::UNKNOWN_CHAR_LOSS;
use super::loss::LossSum;

/// The loss on some text.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The summed loss of the scored characters, in nats.
    pub total: f64,
    /// The number of scored characters. A [`Part`] may have none, and then its means are NaN.
    pub chars: usize,
    /// How many of `chars` are not in the model's vocabulary. Each costs [`UNKNOWN_CHAR_LOSS`].
    pub unknown: usize,
}

impl Score {
    pub(super) fn new(known: LossSum, unknown: usize) -> Self {
        Self {
            total: known.nats + unknown as f64 * UNKNOWN_CHAR_LOSS,
            chars: known.chars + unknown,
            unknown,
        }
    }

    /// Returns the mean loss in nats.
    pub fn loss(&self) -> f64 {
        self.total / self.chars as f64
    }

    /// Returns the mean loss in bits.
    pub fn bits_per_char(&self) -> f64 {
        self.loss() / std::f64::consts::LN_2
    }

    /// Returns the exponential of the mean loss.
    pub fn perplexity(&self) -> f64 {
        self.loss().exp()
    }

    /// Returns the natural logarithm of the joint probability of the scored characters.
    pub fn log_prob(&self) -> f64 {
        -self.total
    }

    /// Returns the number of scored characters that are in the model's vocabulary.
    pub fn known_chars(&self) -> usize {
        self.chars - self.unknown
    }

    /// Returns the mean loss of the characters that are in the model's vocabulary, in nats.
    pub fn known_loss(&self) -> f64 {
        (self.total - self.unknown as f64 * UNKNOWN_CHAR_LOSS) / self.known_chars() as f64
    }
}

impl AddAssign for Score {
    fn add_assign(&mut self, other: Self) {
        self.total += other.total;
        self.chars += other.chars;
        self.unknown += other.unknown;
    }
}

/// The most probable class of a row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The name of the class.
    pub label: String,
    /// Its posterior probability, with the classes' training frequencies as the prior.
    pub probability: f64,
    /// Whether it is the class in the row's label column, if the row has one.
    pub is_correct: Option<bool>,
}

/// One model's result for a file or, with [`per_line`](super::evaluator::EvalOptions::per_line), for a
/// line, an item or a table's row.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Part {
    /// The file's name, or the row's text.
    pub name: String,
    /// Its score, which has no characters if the row is blank.
    pub score: Score,
    /// The line on which the row starts, from 1.
    pub line: Option<u64>,
    /// The name of the row's file, if there are several files.
    pub file: Option<String>,
    /// The row's cells in the [`keep`](super::evaluator::EvalOptions::keep) columns.
    pub kept_cells: Vec<String>,
    /// The row's distinct unknown characters, in order of occurrence.
    pub unknown_chars: String,
    /// The row's most probable class, if the model has labels.
    pub prediction: Option<Prediction>,
}
