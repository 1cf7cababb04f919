//! A forward pass on a device that computes the loss of each token.

use crate::backend::{Backend, ProgramId};
use crate::data::{Corpus, Segment};
use crate::error::{Error, Result};
use crate::message::{OptionName, message};
use crate::model::Pass;
use crate::ops::{IGNORE, RESET, RuntimeParams};
use crate::runtime::JobPlan;
use crate::runtime::batch::{self, Batch};

/// The advice for when a trained model does not fit at batch size 1.
pub const INFERENCE_OUT_OF_MEMORY_HINT: &str = "free some memory, or use another device";
/// The sequence length of one pass: long enough for large matmuls, and short enough for a few
/// short lines to fill.
pub const EVAL_SEQ_LEN: usize = 64;
/// A batch shares each weight load, which makes a token about this many times cheaper.
pub const BATCHING_SPEEDUP: usize = 4;

/// The summed loss of `chars` characters.
#[derive(Clone, Copy, Default)]
pub struct LossSum {
    pub nats: f64,
    pub chars: usize,
}

pub struct LossProgram {
    pub pass: Pass,
    program: ProgramId,
}

impl LossProgram {
    pub fn plan(backend: &dyn Backend, plan: &mut JobPlan, pass: Pass) -> Self {
        Self {
            program: plan.add_program(backend, pass.build_loss_ops()),
            pass,
        }
    }

    /// Returns the summed loss of each of `part_count` parts of a corpus. `get_segments` gives a
    /// part's segments, and those of all parts share batches.
    pub fn sum_losses<Segments: Iterator<Item = Segment>>(
        &self,
        backend: &mut dyn Backend,
        corpus: &Corpus,
        part_count: usize,
        get_segments: impl Fn(usize) -> Segments,
    ) -> Result<Vec<LossSum>> {
        // `[part]`: the index after its last segment.
        let mut ends = Vec::with_capacity(part_count);
        let mut end = 0;
        for part in 0..part_count {
            end += get_segments(part).count();
            ends.push(end);
        }
        let mut sums = vec![LossSum::default(); part_count];
        let add = |segment: usize, nats: f64, chars: usize| {
            let sum = &mut sums[ends.partition_point(|end| *end <= segment)];
            sum.nats += nats;
            sum.chars += chars;
        };
        let segments = (0..part_count).flat_map(&get_segments);
        batch::compute_losses(backend, &self.pass, self.program, corpus, segments, add)?;
        if sums.iter().any(|sum| !sum.nats.is_finite()) {
            return Err(Error::diverged(message![
                "the loss is not finite, because the model's weights are too large; try ",
                OptionName("precision"),
                " f32"
            ]));
        }
        Ok(sums)
    }

    /// Feeds `tokens` from a zero state, and leaves the final state on the device. The batch size
    /// must be 1.
    pub fn prefill(&self, backend: &mut dyn Backend, tokens: &[u32]) -> Result<()> {
        self.feed_tokens(backend, tokens, |_| Ok(()))
    }

    /// As [`prefill`](Self::prefill), and returns the loss of each token but the first.
    pub fn compute_token_losses(
        &self,
        backend: &mut dyn Backend,
        tokens: &[u32],
    ) -> Result<Vec<f32>> {
        let mut losses = Vec::new();
        self.feed_tokens(backend, tokens, |backend| {
            losses.extend(backend.read_floats(self.pass.losses)?);
            Ok(())
        })?;
        // The first positions are padding, and the last has no target.
        losses.drain(..losses.len() - tokens.len());
        losses.pop();
        Ok(losses)
    }

    /// Returns the logits that follow the last token fed. The batch size must be 1.
    pub fn read_next_logits(&self, backend: &mut dyn Backend) -> Result<Vec<f32>> {
        let layout = &self.pass.parameters.layout;
        // [seq_len][padded vocab]
        let logits = backend.read_floats(self.pass.logits.view)?;
        let bias = backend.read_floats(self.pass.parameters.head_bias())?;
        let last_logits = &logits[logits.len() - self.pass.logits.cols..][..layout.shape.vocab];
        Ok(last_logits
            .iter()
            .zip(bias)
            .map(|(logit, bias)| logit + bias)
            .collect())
    }

    fn feed_tokens(
        &self,
        backend: &mut dyn Backend,
        tokens: &[u32],
        mut after_pass: impl FnMut(&mut dyn Backend) -> Result<()>,
    ) -> Result<()> {
        let mut batch = Batch::new(&self.pass);
        let seq_len = self.pass.dims.seq_len;
        // Padding goes in front, so that the last pass ends on the last token.
        let padding = tokens.len().next_multiple_of(seq_len) - tokens.len();
        for position in 0..padding {
            batch.set(position, 0, 0, IGNORE);
        }
        for (index, token) in tokens.iter().enumerate() {
            let position = (padding + index) % seq_len;
            let input = if index == 0 { token | RESET } else { *token };
            let target = tokens.get(index + 1).copied().unwrap_or(IGNORE);
            batch.set(position, 0, input, target);
            if position == seq_len - 1 {
                batch.upload(backend, RuntimeParams::default())?;
                backend.run(self.program)?;
                after_pass(backend)?;
            }
        }
        Ok(())
    }
}
