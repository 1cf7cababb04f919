//! The CPU reference, the error measure and the tolerances.

use crate::backend::{Backend, BackendKind, DeviceOptions, Precision};
use crate::error::Result;
use crate::ops::Dtype;

/// Added to the reference's norm, so that two tensors of zeros have error zero.
const NORM_EPSILON: f64 = 1e-30;

/// The relative error allowed with 8-bit matmuls. The suite's largest is 3.0e-2.
pub const INT8_TOLERANCE: f64 = 5e-2;

/// Opens the CPU in f32.
pub fn open_reference_backend() -> Result<Box<dyn Backend>> {
    let options = DeviceOptions {
        precision: Precision::F32,
        ..DeviceOptions::default()
    };
    BackendKind::Cpu.enumerate_devices()?[0].open(&options)
}

/// Returns the relative error allowed when matmuls read `compute_dtype`.
pub fn get_tolerance(compute_dtype: Dtype) -> f64 {
    match compute_dtype {
        Dtype::F32 => 5e-5,
        Dtype::F16 => 5e-3,
        Dtype::Bf16 => 2e-2,
        _ => unreachable!("the compute dtype is a float"),
    }
}

/// Returns the L2 norm of the difference over that of `expected`, or infinity for any NaN.
pub fn compute_relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let mut squared_difference = 0.0;
    let mut squared_norm = 0.0;
    for (actual, expected) in actual.iter().zip(expected) {
        squared_difference += f64::from(actual - expected).powi(2);
        squared_norm += f64::from(*expected).powi(2);
    }
    let error = squared_difference.sqrt() / (squared_norm.sqrt() + NORM_EPSILON);
    if error.is_nan() { f64::INFINITY } else { error }
}

/// Returns `count` evenly spaced indices in `0..len`. The last is `len - 1` and, unless `count` is
/// one, the first is zero. Comparing only these reaches every region of a large tensor cheaply.
pub fn spread_indices(count: usize, len: usize) -> Vec<usize> {
    match count {
        1 => vec![len - 1],
        _ => Vec::from_iter((0..count).map(|index| index * (len - 1) / (count - 1))),
    }
}

/// Returns the rows of a batch that are compared with the CPU. Rows are independent, and a prime
/// number of them falls at varied offsets within tiles.
pub fn list_compared_rows(batch_size: usize) -> Vec<usize> {
    const MAX_COMPARED_ROWS: usize = 37;
    spread_indices(batch_size.min(MAX_COMPARED_ROWS), batch_size)
}

pub fn gather<T: Copy>(values: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|index| values[*index]).collect()
}
