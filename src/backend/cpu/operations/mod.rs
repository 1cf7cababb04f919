//! The operations, one file per kind, and their dispatch.

mod cblas_matmul;
mod cell;
pub mod generate;
mod loss;
mod matmul;
mod ngrams;
mod pack_rhs;
mod recurrent;
mod rows;
mod sample_token;
mod update;

use crate::backend::cpu::context::Context;
use crate::backend::cpu::math::Element;
use crate::backend::cpu::tasks::{Scratch, ScratchSize};
use crate::ops::{Op, View};

pub fn get_scratch_size(context: Context, op: &Op) -> ScratchSize {
    match op {
        Op::Matmul(op) if context.kernels.cblas.is_some() => cblas_matmul::get_scratch_size(op),
        Op::Matmul(op) => matmul::get_scratch_size(context, op),
        Op::SumRows(op) => rows::get_sum_scratch_size(op),
        Op::RecurrentForward(op) | Op::RecurrentBackward(op) => {
            recurrent::get_scratch_size(context, op.dims)
        }
        Op::CrossEntropy(op) => loss::get_scratch_size(op),
        Op::SampleToken(op) => sample_token::get_scratch_size(op),
        Op::Generate(op) => generate::get_scratch_size(context, op),

        Op::UpdateNgrams(op) => ngrams::get_scratch_size(op.table),
        Op::FindNgrams(_)
        | Op::AddNgrams(_)
        | Op::RecordNgramGradients(_)
        | Op::Gather(_)
        | Op::Dropout(_)
        | Op::SquaredNorm(_)
        | Op::Update(_) => ScratchSize::default(),
    }
}

/// Runs one operation, with the compute dtype `E`.
///
/// # Safety
/// The contract of operations: see [`Context`].
pub unsafe fn execute<E: Element>(
    context: Context,
    op: &Op,
    scratch: Scratch,
    packed_for_sampling: Option<View>,
) {
    // SAFETY: each of these functions has this one's contract.
    unsafe {
        match op {
            Op::Gather(op) => rows::gather::<E>(context, op),
            Op::FindNgrams(op) => ngrams::find(context, op),
            Op::AddNgrams(op) => ngrams::add::<E>(context, op),
            Op::RecordNgramGradients(op) => ngrams::record_gradients::<E>(context, op),
            Op::UpdateNgrams(op) => ngrams::update(context, op, scratch),
            Op::SumRows(op) => rows::sum::<E>(context, op, scratch),
            Op::Dropout(op) => rows::dropout::<E>(context, op),
            Op::Matmul(op) => match context.kernels.cblas {
                Some(cblas) => cblas_matmul::run::<E>(context, cblas, op, scratch),
                None => matmul::run::<E>(context, op, scratch),
            },
            Op::RecurrentForward(op) => recurrent::forward::<E>(context, op, scratch),
            Op::RecurrentBackward(op) => recurrent::backward::<E>(context, op, scratch),
            Op::CrossEntropy(op) => loss::cross_entropy::<E>(context, op, scratch),
            Op::SquaredNorm(op) => update::squared_norm(context, op),
            Op::Update(op) => update::run::<E>(context, op),
            Op::SampleToken(op) => sample_token::run::<E>(context, op, scratch),
            Op::Generate(op) => {
                if packed_for_sampling != Some(op.head.view) {
                    generate::pack_weights::<E>(context, op, scratch.shared);
                }
                generate::run::<E>(context, op, scratch);
            }
        }
    }
}
