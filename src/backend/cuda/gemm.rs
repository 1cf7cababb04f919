//! A matmul in device memory, described for both the tiled kernel and cuBLASLt.

use super::arguments::Address;
use crate::ops::Dtype;

/// A row-major matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceMatrix {
    pub address: Address,
    pub stride: usize,
    pub transposed: bool,
    pub dtype: Dtype,
}

#[derive(Clone, Copy, Debug)]
pub struct Addend {
    pub factor: f32,
    /// The address of a matrix that is laid out like the result.
    pub address: Address,
}

/// `result = scale * lhs * rhs + addend`
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// `[rows][k]`
    pub lhs: DeviceMatrix,
    /// `[k][cols]`
    pub rhs: DeviceMatrix,
    /// `[rows][cols]`
    pub result: DeviceMatrix,
    pub rows: usize,
    pub cols: usize,
    pub k: usize,
    pub scale: f32,
    pub addend: Option<Addend>,
    pub workspace: Address,
}
