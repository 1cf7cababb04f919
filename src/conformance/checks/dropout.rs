//! Checks the dropout kernel alone. Every backend generates the same masks.

use super::pass::DROPOUT_PARAMS;
use crate::backend::Backend;
use crate::conformance::comparison::{compute_relative_error, open_reference_backend};
use crate::error::Result;
use crate::model::{Layout, Shape};
use crate::ops::{Dropout, Dtype, MemoryPlan, Op, RuntimeParams};
use crate::runtime::JobPlan;

pub const PROBABILITY: f32 = 0.3;

/// Returns the relative error against the CPU, on the output of a layer of `shape`.
pub fn compute_error(
    backend: &mut dyn Backend,
    shape: Shape,
    batch_size: usize,
    seq_len: usize,
) -> Result<f64> {
    let layout = Layout::new(shape, backend.get_properties().layout_rules.width_multiple);
    let actual = apply_to_ones(backend, &layout, batch_size, seq_len)?;
    let expected = apply_to_ones(
        &mut *open_reference_backend()?,
        &layout,
        batch_size,
        seq_len,
    )?;
    Ok(compute_relative_error(&actual, &expected))
}

/// Returns `[seq_len][batch_size][padded hidden]`.
fn apply_to_ones(
    backend: &mut dyn Backend,
    layout: &Layout,
    batch_size: usize,
    seq_len: usize,
) -> Result<Vec<f32>> {
    let dtype = backend.get_properties().layout_rules.compute_dtype;
    let mut memory = MemoryPlan::default();
    let values = memory.add_matrix(
        "activations",
        dtype,
        seq_len * batch_size,
        layout.padded.hidden,
    );
    let params = memory.add("batch", Dtype::U32, RuntimeParams::WORDS);
    let dropout = Op::Dropout(Dropout {
        values,
        batch_size,
        probability: PROBABILITY,
        salt: 1,
        params,
    });
    let mut plan = JobPlan::new(backend, memory, layout, None);
    let program = plan.add_program(backend, vec![dropout]);
    plan.load(backend)?;

    backend.write_floats(values.view, &vec![1.0; values.view.len])?;
    backend.write(params, bytemuck::bytes_of(&DROPOUT_PARAMS))?;
    backend.run(program)?;
    backend.read_floats(values.view)
}
