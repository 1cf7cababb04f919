//! The interface between the model and the backends: buffers, coarse operations over them, and
//! validated programs.
//!
//! Activations are time-major: row `time_step * batch_size + sequence` of a buffer belongs to one
//! token. That row index is the token's *position*.

mod buffer;
mod cell;
mod dependency_graph;
pub mod ngrams;
mod operations;
mod program;
mod runtime_params;
mod time_chunks;

pub use buffer::{ALIGN, Dtype, LayoutRules, Matrix, MemoryPlan, View};
pub use cell::{Cell, RnnDims};
pub use dependency_graph::DependencyGraph;
pub use ngrams::KEYS_PER_TOKEN;
pub use operations::*;
#[cfg(feature = "cuda")]
pub use program::Access;
pub use program::Program;
pub use runtime_params::{IGNORE, RESET, RuntimeParams};
