//! The cases of the conformance suite, as data.

use super::checks::ngram_update::NgramUpdateCheck;
use super::random_model::RandomModel;
use crate::error::{Error, Result};
use crate::model::Shape;
use crate::ops::Cell;
use crate::optim::Optimizer;

pub struct Case {
    pub name: &'static str,
    pub kind: TestKind,
}

#[derive(Clone, Copy)]
pub enum TestKind {
    /// Compares the losses and the gradient with burn's.
    Gradient(GradientTest),
    /// Compares a few optimizer steps with burn's.
    Optimizer(Optimizer, ModelSize),
    /// Compares a few updates of the n-gram table with f64 arithmetic.
    NgramUpdate(NgramUpdateCheck),
    /// Compares the sampling loop with single time steps on the CPU.
    Replay { size: ModelSize, batch_size: usize },
    /// Compares each token's sampled frequency with its probability.
    Frequencies {
        size: ModelSize,
        batch_size: usize,
        token_count: usize,
    },
}

#[derive(Clone, Copy)]
pub struct GradientTest {
    pub size: ModelSize,
    pub batch_size: usize,
    pub seq_len: usize,
    pub variation: TestVariation,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TestVariation {
    None,
    /// Some gates are saturated.
    Saturated,
    /// Dropout is on. The reference is the CPU, since burn generates other masks.
    Dropout,
    /// The gradient is accumulated over two micro-batches.
    Accumulated,
}

/// A model's shape without its cell.
#[derive(Clone, Copy)]
pub struct ModelSize {
    layers: usize,
    hidden: usize,
    embed: usize,
    vocab: usize,
    ngrams: bool,
}

impl ModelSize {
    pub fn with_cell(self, cell: Cell) -> RandomModel {
        let shape = Shape {
            cell,
            layers: self.layers,
            hidden: self.hidden,
            embed: self.embed,
            vocab: self.vocab,
        };
        RandomModel {
            shape,
            has_ngrams: self.ngrams,
        }
    }
}

/// Returns the cases in `names`. With no names it returns the quick cases and, if `full`, the large.
pub fn select_cases(names: &[String], full: bool) -> Result<Vec<&'static Case>> {
    if names.is_empty() && !full {
        return Ok(QUICK.iter().collect());
    }
    let mut cases: Vec<&Case> = QUICK.iter().chain(LARGE).collect();
    let known: Vec<&str> = cases.iter().map(|case| case.name).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(Error::usage(format!(
            "there is no case {unknown:?}; the cases are {}",
            known.join(", ")
        )));
    }
    if !names.is_empty() {
        cases.retain(|case| names.iter().any(|name| name == case.name));
    }
    Ok(cases)
}

/// No width is a multiple of any padding, and the recurrent matrices have two shapes.
const OPTIMIZER_MODEL: ModelSize = ModelSize {
    layers: 2,
    hidden: 21,
    embed: 9,
    vocab: 13,
    ngrams: false,
};

/// The second micro-batch has a padding row. Some table rows are matched often, and some never.
const fn create_ngram_update(embed: usize, seq_len: usize) -> TestKind {
    TestKind::NgramUpdate(NgramUpdateCheck {
        embed,
        batch_size: 5,
        micro_batch_size: 3,
        seq_len,
        rows_per_key: 16,
    })
}

#[rustfmt::skip]
const QUICK: &[Case] = &[
    Case { name: "odd-sizes", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 37, embed: 5, vocab: 11, ngrams: false },
        batch_size: 3, seq_len: 7, variation: TestVariation::None,
    }) },
    Case { name: "two-characters", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 20, embed: 3, vocab: 2, ngrams: false },
        batch_size: 3, seq_len: 4, variation: TestVariation::None,
    }) },
    Case { name: "one-step", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 3, hidden: 37, embed: 17, vocab: 40, ngrams: false },
        batch_size: 5, seq_len: 1, variation: TestVariation::None,
    }) },
    Case { name: "saturated", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 32, embed: 16, vocab: 20, ngrams: false },
        batch_size: 4, seq_len: 6, variation: TestVariation::Saturated,
    }) },
    Case { name: "many-rows", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 96, embed: 8, vocab: 30, ngrams: false },
        batch_size: 41, seq_len: 4, variation: TestVariation::None,
    }) },
    Case { name: "dropout", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 24, embed: 8, vocab: 20, ngrams: false },
        batch_size: 5, seq_len: 4, variation: TestVariation::Dropout,
    }) },
    Case { name: "accumulation", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 24, embed: 8, vocab: 20, ngrams: false },
        batch_size: 5, seq_len: 4, variation: TestVariation::Accumulated,
    }) },
    Case { name: "adamw", kind: TestKind::Optimizer(Optimizer::AdamW, OPTIMIZER_MODEL) },
    Case { name: "muon", kind: TestKind::Optimizer(Optimizer::Muon, OPTIMIZER_MODEL) },
    Case { name: "sampling", kind: TestKind::Replay {
        size: ModelSize { layers: 2, hidden: 37, embed: 9, vocab: 23, ngrams: false },
        batch_size: 2,
    } },
    Case { name: "frequencies", kind: TestKind::Frequencies {
        size: ModelSize { layers: 1, hidden: 4, embed: 4, vocab: 12, ngrams: false },
        batch_size: 2, token_count: 640,
    } },
    Case { name: "ngrams", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 37, embed: 5, vocab: 11, ngrams: true },
        batch_size: 5, seq_len: 9, variation: TestVariation::None,
    }) },
    Case { name: "ngram-sampling", kind: TestKind::Replay {
        size: ModelSize { layers: 2, hidden: 37, embed: 9, vocab: 6, ngrams: true },
        batch_size: 3,
    } },
    Case { name: "ngram-update", kind: create_ngram_update(19, 7) },
    // As in most runs, the table has more rows than a batch has entries.
    Case { name: "ngram-few-entries", kind: create_ngram_update(19, 2) },
];

/// These are too slow to run by default.
#[rustfmt::skip]
const LARGE: &[Case] = &[
    Case { name: "large-vocabulary", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 37, embed: 24, vocab: 6000, ngrams: false },
        batch_size: 3, seq_len: 5, variation: TestVariation::None,
    }) },
    // Unscaled gradients of this size underflow f16.
    Case { name: "narrow-long", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 16, embed: 8, vocab: 65, ngrams: false },
        batch_size: 64, seq_len: 128, variation: TestVariation::None,
    }) },
    // The token count exceeds the loop iterations that Mesa's software driver allows a thread.
    Case { name: "loop-cap", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 8, embed: 4, vocab: 10, ngrams: false },
        batch_size: 4200, seq_len: 16, variation: TestVariation::None,
    }) },
    Case { name: "width-128", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 128, embed: 32, vocab: 65, ngrams: false },
        batch_size: 50, seq_len: 6, variation: TestVariation::None,
    }) },
    Case { name: "width-160", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 160, embed: 64, vocab: 65, ngrams: false },
        batch_size: 32, seq_len: 5, variation: TestVariation::None,
    }) },
    Case { name: "width-256", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 2, hidden: 256, embed: 64, vocab: 65, ngrams: false },
        batch_size: 150, seq_len: 6, variation: TestVariation::None,
    }) },
    Case { name: "width-300", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 300, embed: 20, vocab: 65, ngrams: false },
        batch_size: 9, seq_len: 5, variation: TestVariation::None,
    }) },
    Case { name: "width-512", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 512, embed: 16, vocab: 65, ngrams: false },
        batch_size: 130, seq_len: 5, variation: TestVariation::None,
    }) },
    Case { name: "width-1030", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 1030, embed: 16, vocab: 65, ngrams: false },
        batch_size: 260, seq_len: 3, variation: TestVariation::None,
    }) },
    Case { name: "sampling-256", kind: TestKind::Replay {
        size: ModelSize { layers: 2, hidden: 256, embed: 16, vocab: 65, ngrams: false },
        batch_size: 1,
    } },
    Case { name: "sampling-wide", kind: TestKind::Replay {
        size: ModelSize { layers: 3, hidden: 512, embed: 16, vocab: 600, ngrams: false },
        batch_size: 9,
    } },
    Case { name: "many-draws", kind: TestKind::Frequencies {
        size: ModelSize { layers: 1, hidden: 4, embed: 4, vocab: 601, ngrams: false },
        batch_size: 6, token_count: 10_000,
    } },
    // The trie root has thousands of children.
    Case { name: "ngram-vocabulary", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 20, embed: 5, vocab: 6000, ngrams: true },
        batch_size: 7, seq_len: 9, variation: TestVariation::None,
    }) },
    Case { name: "ngram-128", kind: TestKind::Gradient(GradientTest {
        size: ModelSize { layers: 1, hidden: 128, embed: 32, vocab: 65, ngrams: true },
        batch_size: 32, seq_len: 8, variation: TestVariation::Accumulated,
    }) },
    Case { name: "ngram-sampling-128", kind: TestKind::Replay {
        size: ModelSize { layers: 1, hidden: 128, embed: 32, vocab: 65, ngrams: true },
        batch_size: 9,
    } },
    Case { name: "ngram-sampling-300", kind: TestKind::Replay {
        size: ModelSize { layers: 1, hidden: 300, embed: 64, vocab: 65, ngrams: true },
        batch_size: 1,
    } },
    // One row of the table is matched 2,500 times in each batch.
    Case { name: "ngram-hot-row", kind: create_ngram_update(32, 500) },
];
