//! The context in which one operation is lowered.

use super::arguments::Address;
use super::attributes::DeviceAttributes;
use super::gemm::DeviceMatrix;
use crate::backend::Variant;
use crate::ops::{Matrix, View};

/// Scratch partitions start at multiples of this, as the driver's own allocations do.
pub const SCRATCH_ALIGNMENT: usize = 256;

pub struct Lowering<'a> {
    pub attributes: &'a DeviceAttributes,
    pub variant: Option<Variant>,
    /// The address of each buffer of the plan.
    pub buffers: Option<&'a [Address]>,
    /// The start of the operation's scratch partition.
    pub scratch: Address,
}

impl<'a> Lowering<'a> {
    /// Creates a context whose addresses are null, which is enough for planning and compiling.
    pub fn without_memory(attributes: &'a DeviceAttributes, variant: Option<Variant>) -> Self {
        Self {
            attributes,
            variant,
            buffers: None,
            scratch: Address::NULL,
        }
    }

    pub fn address(&self, view: View) -> Address {
        match self.buffers {
            Some(buffers) => buffers[view.buffer].add_bytes(view.byte_offset()),
            None => Address::NULL,
        }
    }

    pub fn address_or_null(&self, view: Option<View>) -> Address {
        view.map_or(Address::NULL, |view| self.address(view))
    }

    pub fn to_device_matrix(&self, matrix: Matrix) -> DeviceMatrix {
        DeviceMatrix {
            address: self.address(matrix.view),
            stride: matrix.stride,
            transposed: matrix.transposed,
            dtype: matrix.view.dtype,
        }
    }
}
