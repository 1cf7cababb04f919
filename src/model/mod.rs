//! The network, independent of the backend: its shape, its weights, and the operations of each pass
//! over planned buffers.

mod backward;
mod forward;
mod layout;
pub mod ngram_counting;
pub mod ngram_trie;
mod parameters;
pub mod reference;
mod sampler;
mod shape;
mod state;
mod tensors;
mod trained;
mod training_metadata;
mod weights;

pub use backward::{Backward, LOSS_SCALE};
pub use forward::Pass;
pub use layout::Layout;
pub use ngram_trie::{NgramTable, NgramTrie};
pub use parameters::Parameters;
pub use sampler::{Sampler, softmax};
pub use shape::{Shape, Size, TensorRole};
pub use state::State;
pub use tensors::NamedTensor;
pub use trained::Model;
pub use training_metadata::TrainingMetadata;
pub use weights::Weights;
