//! What the plan needs to know about the dataset and the pretrained model.

use crate::model::Shape;

#[derive(Clone, Copy, Debug, Default)]
pub struct DatasetStats {
    pub train_chars: usize,
    pub has_validation: bool,
    /// The distinct characters of the text.
    pub alphabet_size: usize,
    /// `alphabet_size`, plus the characters that only the pretrained model has.
    pub vocab_size: usize,
    /// Whether the text is long prose, whose spelling an n-gram table can learn.
    pub is_prose: bool,
    /// Whether the run gets the defaults of `short_list`.
    pub is_short_list: bool,
    /// The rows of the n-gram table, or zero without one. A new table is
    /// [`UNCOUNTED_NGRAM_ROWS`](Self::UNCOUNTED_NGRAM_ROWS) until its n-grams are counted.
    pub ngram_rows: usize,
    /// Present in a fine-tune.
    pub pretrained: Option<PretrainedStats>,
}

#[derive(Clone, Copy, Debug)]
pub struct PretrainedStats {
    pub shape: Shape,
    pub domain_shift: DomainShift,
}

impl DatasetStats {
    /// A placeholder. The defaults depend only on whether there is a table, not on its size.
    pub const UNCOUNTED_NGRAM_ROWS: usize = 1;

    /// Returns whether the n-gram table learns the spelling, which leaves less for the recurrent
    /// layers. A fine-tune's table is frozen until the last epoch, so it does not count.
    pub fn relies_on_ngrams(&self) -> bool {
        self.is_prose && self.pretrained.is_none()
    }

    pub fn get_domain_shift(&self) -> DomainShift {
        (self.pretrained).map_or(DomainShift::MAX, |model| model.domain_shift)
    }
}

/// How far a text is from a pretrained model's training data: 0 for a short text of the same kind,
/// and 1 for a text that the model must learn as a new model would.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct DomainShift(pub f64);

impl DomainShift {
    /// The shift of any text for a model that is trained from scratch.
    pub const MAX: Self = Self(1.0);

    /// Returns the multiplier on a default: `factor_at_zero` without a shift, 1 at the maximum,
    /// and geometric in between.
    pub fn interpolate_factor(self, factor_at_zero: f64) -> f64 {
        factor_at_zero.powf(1.0 - self.0)
    }
}
