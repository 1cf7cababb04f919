//! The values that change from one run of a prepared program to the next.

/// A flag on an input token: the sequence's state is zeroed before this token.
pub const RESET: u32 = 1 << 31;
/// A target that has no loss and no gradient.
pub const IGNORE: u32 = u32::MAX;

/// The parameters of one run. `kernels/common.cuh` and `shaders/common.wgsl` mirror this struct.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RuntimeParams {
    pub seed: u32,
    /// The index, in the whole batch or among all samples, of the device's first sequence. Random
    /// numbers depend on that index.
    pub first_row: u32,
    /// The number of tokens that each sequence has sampled before this run.
    pub position: u32,
    /// The factor that converts the stored gradient to that of the mean loss.
    pub gradient_scale: f32,
    /// The schedule's multiplier of the dense weights' learning rates.
    pub lr_scale: f32,
    /// Adam's bias corrections, as factors.
    pub first_moment_correction: f32,
    pub second_moment_correction: f32,
    /// The sampling temperature. Zero selects greedy decoding.
    pub temperature: f32,
    /// The number of most likely tokens to keep. Zero keeps all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// The multiplier of the n-gram table's learning rate.
    pub ngram_lr_scale: f32,
}

impl RuntimeParams {
    pub const WORDS: usize = size_of::<Self>() / 4;

    /// Parameters that sample from the model's unmodified distribution.
    pub const UNFILTERED: Self = Self {
        seed: 0,
        first_row: 0,
        position: 0,
        gradient_scale: 0.0,
        lr_scale: 0.0,
        first_moment_correction: 0.0,
        second_moment_correction: 0.0,
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        ngram_lr_scale: 0.0,
    };
}
