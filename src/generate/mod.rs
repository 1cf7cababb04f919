//! Generates text with a model.
//!
//! A `DecodeRequest` translates the options into tokens, and a `Decoder` holds the model on a
//! device. The `Generator` samples one `DecodeBatch` after another on the device or, for a pattern
//! or a beam, runs a `BeamSearch` on the host. The `ItemFilter` rejects items of a list.

mod batch;
mod beam_search;
mod chunk;
mod constraints;
mod decoder;
mod generator;
mod item_filter;
mod logits_processor;
mod options;
mod prompt;
mod request;
mod sequence;
mod session;
mod stepper;

pub use chunk::{FinishReason, SampleSummary, TextChunk};
pub use constraints::repetition::RepetitionStats;
pub use generator::Generator;
pub use item_filter::RejectionCounts;
pub(super) use logits_processor::log_sum_exp;
pub use options::GenerateOptions;
pub use prompt::Prompt;
pub use session::Session;
pub use stepper::{LayerState, Stepper};
