//! Lowers operations to dispatches.

use super::binding::SCRATCH_BUFFER;
use super::dispatch::Dispatch;
use super::limits::Limits;
use super::sequence::SequenceKernel;
use super::{generate, matmul, ngrams, optimizer, rowwise, step, variants};
use crate::backend::Variant;
use crate::error::Result;
use crate::ops::{Op, Recurrence};

pub struct Lowering {
    pub limits: Limits,
    /// With `None`, each layer uses the variant that is likely fastest.
    pub variant: Option<Variant>,
}

impl Lowering {
    /// Returns the dispatches of `ops`, or an error if one exceeds the device's limits.
    pub fn lower_and_validate(&self, ops: &[Op]) -> Result<Vec<Dispatch>> {
        let dispatches = ops.iter().flat_map(|op| self.lower_op(op));
        dispatches
            .map(|dispatch| dispatch.validate(self.limits).map(|()| dispatch))
            .collect()
    }

    /// Returns the size of the scratch buffer that `ops` need.
    pub fn compute_scratch_bytes(&self, ops: &[Op]) -> usize {
        ops.iter()
            .flat_map(|op| self.lower_op(op))
            .flat_map(|dispatch| dispatch.bindings)
            .filter(|binding| binding.view.buffer == SCRATCH_BUFFER)
            .map(|binding| binding.byte_range().end)
            .max()
            .unwrap_or(0)
    }

    fn lower_op(&self, op: &Op) -> Vec<Dispatch> {
        match op {
            Op::Gather(op) => vec![rowwise::lower_gather(op)],
            Op::FindNgrams(op) => vec![ngrams::lower_find(op)],
            Op::AddNgrams(op) => vec![ngrams::lower_add(op)],
            Op::RecordNgramGradients(op) => vec![ngrams::lower_record(op)],
            Op::UpdateNgrams(op) => ngrams::lower_update(op),
            Op::SumRows(op) => matmul::lower_sum_rows(op),
            Op::Matmul(op) => matmul::lower_matmul(op),
            Op::RecurrentForward(op) => match self.select_sequence_kernel(op) {
                Some(kernel) => kernel.lower_forward(op),
                None => step::lower_forward(op),
            },
            Op::RecurrentBackward(op) => match self.select_sequence_kernel(op) {
                Some(kernel) => kernel.lower_backward(op),
                None => step::lower_backward(op),
            },
            Op::Dropout(op) => vec![rowwise::lower_dropout(op)],
            Op::CrossEntropy(op) => vec![rowwise::lower_cross_entropy(op)],
            Op::SquaredNorm(op) => optimizer::lower_squared_norm(op, self.limits),
            Op::Update(op) => optimizer::lower_update(op, self.limits),
            Op::SampleToken(op) => vec![rowwise::lower_sample_token(op, self.limits)],
            Op::Generate(op) => generate::lower_generate(op, self.limits)
                .expect("`supports_fused_generate` accepted this operation"),
        }
    }

    /// Returns `None` if the variant is `step`, or does not support this layer.
    fn select_sequence_kernel(&self, op: &Recurrence) -> Option<SequenceKernel> {
        let kernels = variants::list_kernels(op.dims, op.weights.dtype, self.limits);
        let variant = self.variant.unwrap_or(kernels[0].variant);
        let selected = kernels.iter().find(|kernel| kernel.variant == variant)?;
        selected.sequence_kernel
    }
}
