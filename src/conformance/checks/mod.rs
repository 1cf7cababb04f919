//! One module for each group of kernels. Each replaces the device's buffers with its own, runs the
//! kernels on seeded random inputs, and returns an error against a reference.

pub mod dropout;
pub mod ngram_update;
pub mod optimizer;
pub mod pass;
pub mod sampling_loop;
pub mod token_sampling;

/// The CUDA kernels alternate between two buffers, each guarded by an mbarrier with two phases. This
/// many time steps reuse every phase of both, even with one exchange per step.
pub const PHASE_CYCLE_LEN: usize = 6;
