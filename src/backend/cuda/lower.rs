//! Lowers operations to tasks.

use super::kernel::Task;
use super::lowering::Lowering;
use super::matmul::MatmulPlan;
use super::preconditions::assert_launchable;
use super::recurrent::Layer;
use super::{generate, ngrams, rows, sample_token, update};
use crate::ops::Op;

/// Returns the scratch memory that `op` needs.
pub fn get_scratch_bytes(lowering: &Lowering, op: &Op) -> usize {
    match op {
        Op::Matmul(op) => MatmulPlan::matmul(lowering, op).scratch_bytes(),
        Op::SumRows(op) => MatmulPlan::sum_rows(lowering, op).scratch_bytes(),
        Op::RecurrentForward(op) => Layer::forward(lowering, op).scratch_bytes(),
        Op::RecurrentBackward(op) => Layer::backward(lowering, op).scratch_bytes(),
        Op::Generate(op) => generate::scratch_bytes(lowering.attributes, op),
        Op::SquaredNorm(_) => update::NORM_SCRATCH_BYTES,
        Op::UpdateNgrams(op) => ngrams::get_update_scratch_bytes(op),
        Op::FindNgrams(_)
        | Op::RecordNgramGradients(_)
        | Op::AddNgrams(_)
        | Op::Gather(_)
        | Op::Dropout(_)
        | Op::CrossEntropy(_)
        | Op::Update(_)
        | Op::SampleToken(_) => 0,
    }
}

/// Returns the tasks that compute `op`, in order.
pub fn lower_op(lowering: &Lowering, op: &Op) -> Vec<Task> {
    let tasks = create_tasks(lowering, op);
    for launch in tasks.iter().flat_map(Task::launches) {
        assert_launchable(lowering.attributes, launch);
    }
    tasks
}

fn create_tasks(lowering: &Lowering, op: &Op) -> Vec<Task> {
    match op {
        Op::Matmul(op) => vec![MatmulPlan::matmul(lowering, op).to_task()],
        Op::SumRows(op) => vec![MatmulPlan::sum_rows(lowering, op).to_task()],
        Op::RecurrentForward(op) => Layer::forward(lowering, op).create_tasks(),
        Op::RecurrentBackward(op) => Layer::backward(lowering, op).create_tasks(),
        Op::FindNgrams(op) => vec![ngrams::find(lowering, op).into()],
        Op::AddNgrams(op) => vec![ngrams::add(lowering, op).into()],
        Op::RecordNgramGradients(op) => vec![ngrams::record_gradients(lowering, op).into()],
        Op::UpdateNgrams(op) => vec![ngrams::update(lowering, op)],
        Op::Gather(op) => vec![rows::gather(lowering, op).into()],
        Op::Dropout(op) => vec![rows::dropout(lowering, op).into()],
        Op::CrossEntropy(op) => vec![rows::cross_entropy(lowering, op).into()],
        Op::SquaredNorm(op) => vec![update::squared_norm(lowering, op)],
        Op::Update(op) => vec![update::update(lowering, op).into()],
        Op::SampleToken(op) => vec![sample_token::create_launch(lowering, op).into()],
        Op::Generate(op) => generate::generate(lowering, op),
    }
}
