//! Checks the n-gram table's update against the formulas of [`crate::ops::ngrams`] in f64.
//!
//! The node ids and their gradients are synthetic, with values that every number format represents
//! exactly. So no pass runs, and the compute dtype does not affect the error.

use crate::backend::Backend;
use crate::conformance::comparison::compute_relative_error;
use crate::error::Result;
use crate::model::ngram_trie::FIRST_KEY;
use crate::model::{Backward, Parameters, Pass, Shape};
use crate::ops::ngrams::{NULL_NODE, RecordNgramGradients, TABLE_SCALE, UpdateNgrams};
use crate::ops::{Cell, Dtype, KEYS_PER_TOKEN, MemoryPlan, Op, RuntimeParams};
use crate::optim::NgramOptimizer;
use crate::random;
use crate::runtime::JobPlan;

/// One key in this many matches no n-gram.
const MISS_PERIOD: u32 = 4;
/// The squared gradient norm of each step. The second step must change nothing.
const SQUARED_NORMS: [f32; 3] = [1.0, f32::INFINITY, 1.0];
/// This is large enough for some table values to saturate.
const LEARNING_RATE: f32 = 0.5;
/// This is not one, so that a kernel that ignores it fails.
const LR_SCALE: f32 = 0.5;
/// In f32, each of the two applied updates may round differently by one.
const MAX_ROUNDING_DIFFERENCE: f32 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NgramUpdateCheck {
    pub embed: usize,
    pub batch_size: usize,
    pub micro_batch_size: usize,
    pub seq_len: usize,
    /// Each key of a token selects among this many table rows of its own.
    pub rows_per_key: usize,
}

impl NgramUpdateCheck {
    /// Returns the largest relative error of the table's change and of any row's squared gradient
    /// sum, or infinity if a linked list is left nonempty.
    pub fn compute_error(self, backend: &mut dyn Backend) -> Result<f64> {
        // Only `embed` affects the update.
        let shape = Shape {
            cell: Cell::ALL[0],
            layers: 1,
            hidden: 1,
            embed: self.embed,
            vocab: 1,
        };
        let table_rows = FIRST_KEY + KEYS_PER_TOKEN * self.rows_per_key;
        let rules = backend.get_properties().layout_rules;
        let mut memory = MemoryPlan::default();
        let parameters =
            Parameters::new(&mut memory, shape, rules, true).with_ngrams(&mut memory, table_rows);
        let pass = Pass::new(
            &mut memory,
            &parameters,
            self.micro_batch_size,
            self.seq_len,
            true,
        );
        let backward = Backward::new(&mut memory, &pass);
        let optimizer = NgramOptimizer::new(&mut memory, &pass, self.batch_size)
            .expect("the model has n-grams");
        let squared_norm = memory.add("optimizer", Dtype::F32, 1);
        let record_op = optimizer.build_record_op(&pass, &backward);
        let update_op = optimizer.build_update_op(&pass, squared_norm, LEARNING_RATE);
        let mut plan = JobPlan::new(backend, memory, &parameters.layout, None);
        let record_program = plan.add_program(backend, vec![record_op.clone()]);
        let update_program = plan.add_program(backend, vec![update_op.clone()]);
        plan.load(backend)?;
        let (Op::RecordNgramGradients(record), Op::UpdateNgrams(update)) = (record_op, update_op)
        else {
            unreachable!("each builder returns the operation that it is named for");
        };

        let mut expected = ReferenceTable::new(table_rows, self.embed);
        let initial_table = expected.values.clone();
        backend.write_table(optimizer.table, self.embed, &initial_table, |value| value)?;
        for (step, step_squared_norm) in SQUARED_NORMS.into_iter().enumerate() {
            for first_row in (0..self.batch_size).step_by(self.micro_batch_size) {
                let micro_batch = self.create_micro_batch(&record, step, first_row);
                let params = RuntimeParams {
                    first_row: first_row as u32,
                    ngram_lr_scale: LR_SCALE,
                    ..RuntimeParams::default()
                };
                backend.write(pass.params, bytemuck::bytes_of(&params))?;
                backend.write_words(record.node_ids, &micro_batch.node_ids)?;
                backend.write_floats(record.gradient.view, &micro_batch.gradient)?;
                backend.run(record_program)?;
                if step_squared_norm.is_finite() {
                    expected.accumulate(&record, &micro_batch, self.batch_size - first_row);
                }
            }
            backend.write_floats(squared_norm, &[step_squared_norm])?;
            backend.run(update_program)?;
            expected.apply_update(&update);
        }

        let list_heads = backend.read_words(update.sparse_gradients.list_heads)?;
        if list_heads.iter().any(|head| *head != 0) {
            return Ok(f64::INFINITY);
        }
        let table = backend.read_table(optimizer.table, self.embed, |value| value)?;
        let mut max_error = compute_change_error(&initial_table, &table, &expected.values);
        let squared_sums = backend.read_floats(optimizer.squared_gradient_sums)?;
        for (actual, expected) in squared_sums.into_iter().zip(expected.squared_gradient_sums) {
            max_error = max_error.max(compute_relative_error(&[actual], &[expected as f32]));
        }
        Ok(max_error)
    }

    fn create_micro_batch(
        self,
        op: &RecordNgramGradients,
        step: usize,
        first_row: usize,
    ) -> MicroBatch {
        let seed = random::hash_index(step as u32, first_row as u32);
        let node_key = random::hash_index(seed, 0);
        let gradient_key = random::hash_index(seed, 1);

        let mut node_ids = vec![NULL_NODE; op.node_ids.len];
        for (entry, node_id) in node_ids.iter_mut().enumerate() {
            let key = entry % KEYS_PER_TOKEN;
            let hash = random::hash_index(node_key, entry as u32);
            if key == 0 {
                // Every position matches this row.
                *node_id = FIRST_KEY as u32;
            } else if !hash.is_multiple_of(MISS_PERIOD) {
                let offset = (hash / MISS_PERIOD) as usize % self.rows_per_key;
                *node_id = (FIRST_KEY + key * self.rows_per_key + offset) as u32;
            }
        }

        let mut gradient = vec![0.0; op.gradient.view.len];
        for (index, value) in gradient.iter_mut().enumerate() {
            if index % op.gradient.cols < self.embed {
                // Once scaled, this is an odd number of quarters, so that rounding has no ties.
                let quarters = (random::hash_index(gradient_key, index as u32) as i8) | 1;
                *value = f32::from(quarters) / 4.0 / op.scale;
            }
        }
        if first_row == 0 {
            // This is twice the fixed-point range, so it must saturate.
            gradient[0] = 65_536.0 / op.scale;
        }
        MicroBatch { node_ids, gradient }
    }
}

fn compute_change_error(before: &[i16], actual: &[i16], expected: &[i16]) -> f64 {
    let [mut actual, expected] = [actual, expected].map(|after| {
        let pairs = after.iter().zip(before);
        Vec::from_iter(pairs.map(|(after, before)| f32::from(*after) - f32::from(*before)))
    });
    for (actual, expected) in actual.iter_mut().zip(&expected) {
        if (*actual - expected).abs() <= MAX_ROUNDING_DIFFERENCE {
            *actual = *expected;
        }
    }
    compute_relative_error(&actual, &expected)
}

/// The outputs of one backward pass. Rows past the batch's end have values too, which must be ignored.
struct MicroBatch {
    /// `[seq_len][micro_batch_size][key]`
    node_ids: Vec<u32>,
    /// `[seq_len][micro_batch_size][padded embed]`
    gradient: Vec<f32>,
}

struct ReferenceTable {
    embed: usize,
    /// `[table row][embed]`
    values: Vec<i16>,
    /// `[table row]`
    squared_gradient_sums: Vec<f64>,
    /// `[table row][embed]`: the gradient of the current step so far.
    gradient: Vec<f64>,
}

impl ReferenceTable {
    const MAX_VALUE: f64 = i16::MAX as f64;

    fn new(row_count: usize, embed: usize) -> Self {
        let mut values = vec![0; row_count * embed];
        for (index, value) in values.iter_mut().enumerate().skip(FIRST_KEY * embed) {
            *value = random::hash_index(1, index as u32) as i16;
        }
        Self {
            embed,
            values,
            squared_gradient_sums: vec![0.0; row_count],
            gradient: vec![0.0; row_count * embed],
        }
    }

    /// Adds the first `valid_row_count` rows of `micro_batch` to the gradient.
    fn accumulate(
        &mut self,
        op: &RecordNgramGradients,
        micro_batch: &MicroBatch,
        valid_row_count: usize,
    ) {
        for (entry, &node_id) in micro_batch.node_ids.iter().enumerate() {
            let position = entry / KEYS_PER_TOKEN;
            if position % op.batch_size >= valid_row_count || node_id == NULL_NODE {
                continue;
            }
            let sums = &mut self.gradient[node_id as usize * self.embed..][..self.embed];
            let gradient = &micro_batch.gradient[position * op.gradient.cols..];
            for (sum, value) in sums.iter_mut().zip(gradient) {
                *sum += f64::from(value * op.scale)
                    .round()
                    .clamp(-Self::MAX_VALUE, Self::MAX_VALUE);
            }
        }
    }

    fn apply_update(&mut self, op: &UpdateNgrams) {
        let learning_rate = f64::from(TABLE_SCALE * op.learning_rate * LR_SCALE);
        for (row, gradient) in self.gradient.chunks(self.embed).enumerate() {
            // The mean includes the padding's zeros.
            let squared_norm: f64 = gradient.iter().map(|value| value * value).sum();
            self.squared_gradient_sums[row] += squared_norm / op.table.cols as f64;
            let factor =
                learning_rate / (self.squared_gradient_sums[row] + f64::from(op.epsilon)).sqrt();
            for (value, gradient) in self.values[row * self.embed..].iter_mut().zip(gradient) {
                // The update saturates, and so does the cast.
                let update = (factor * gradient)
                    .round()
                    .clamp(-Self::MAX_VALUE, Self::MAX_VALUE);
                *value = (f64::from(*value) - update) as i16;
            }
        }
        self.gradient.fill(0.0);
    }
}
