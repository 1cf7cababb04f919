//! The optimizers, as operations over planned buffers: AdamW and Muon for the network's weights,
//! and row-wise Adagrad for the n-gram table.

mod dense;
mod ngram;

pub use dense::{Optimizer, OptimizerConfig, OptimizerState};
pub use ngram::NgramOptimizer;
