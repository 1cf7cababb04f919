//! Softmax cross-entropy, with its gradient in place.

use crate::backend::cpu::context::Context;
use crate::backend::cpu::math::{self, Element, vectorized};
use crate::backend::cpu::tasks::{Scratch, ScratchSize};
use crate::ops::{CrossEntropy, IGNORE};

/// The fewest logits that are worth a task.
const TASK_LOGITS: usize = 1 << 12;

pub fn get_scratch_size(op: &CrossEntropy) -> ScratchSize {
    ScratchSize {
        shared: 0,
        per_thread: op.logits.cols,
    }
}

/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn cross_entropy<E: Element>(context: Context, op: &CrossEntropy, scratch: Scratch) {
    let arena = context.arena;
    let logits = arena.get_matrix::<E>(op.logits); // [token][token]
    let losses = arena.rows::<f32>(op.losses, 1); // [token]
    // SAFETY: the operation only reads it.
    let bias = unsafe { arena.slice::<f32>(op.bias) }; // [token]
    // SAFETY: the operation only reads them.
    let targets = unsafe { arena.slice::<u32>(op.targets) }; // [token]

    let threads = get_scratch_size(op).truncate(scratch).threads;
    let chunk_len = TASK_LOGITS.div_ceil(op.logits.cols);
    threads.split(op.logits.rows, chunk_len, |token_indices, words| {
        let probs: &mut [f32] = bytemuck::cast_slice_mut(words); // [token]
        vectorized!(for token_index in token_indices {
            // SAFETY: the token is this task's own.
            let loss = unsafe { &mut losses.row_mut(token_index)[0] };
            // SAFETY: likewise, and the slice is gone before the gradient is written.
            math::add_bias(unsafe { logits.row(token_index) }, bias, probs);
            let gradient = op.gradient_scale.map(|scale| Gradient {
                scale,
                // SAFETY: likewise, and with a scale the logits are the operation's to write.
                values: unsafe { logits.row_mut(token_index) },
            });
            if gradient.is_none() {
                *loss = 0.0;
            }
            *loss += compute_token_loss(probs, op.vocab, targets[token_index], gradient);
        });
    });
}

struct Gradient<'a, E> {
    scale: f32,
    /// `[token]`
    values: &'a mut [E],
}

/// Returns the loss of one token. `probs` holds its logits on entry, and is overwritten.
#[inline(always)]
fn compute_token_loss<E: Element>(
    probs: &mut [f32],
    vocab: usize,
    target: u32,
    gradient: Option<Gradient<E>>,
) -> f32 {
    if target == IGNORE {
        if let Some(gradient) = gradient {
            gradient.values.fill(E::zeroed());
        }
        return 0.0;
    }
    let target = target as usize;
    probs[vocab..].fill(f32::NEG_INFINITY);
    let max = math::max_by(probs, |logit| logit);
    let target_logit = probs[target] - max;
    for logit in probs.iter_mut() {
        *logit = math::exp(*logit - max);
    }
    probs[vocab..].fill(0.0);
    let total = math::sum_by(probs, |probs| probs);
    if let Some(gradient) = gradient {
        // The probabilities, minus one at the target.
        probs[target] -= total;
        math::write_scaled(probs, gradient.scale / total, gradient.values);
    }
    total.ln() - target_logit
}
