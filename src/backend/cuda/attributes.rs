//! The device attributes that kernel selection depends on.

use crate::ops::Dtype;

pub const WARP_SIZE: usize = 32;
/// The widest load of one thread.
pub const CHUNK_BYTES: usize = 16;
pub const MAX_CLUSTER_SIZE: usize = 16;

/// Compute capability 7.5, the first with `ldmatrix` and an approximate tanh.
pub const TURING: usize = 75;
/// Compute capability 8.0, the first with asynchronous copies.
pub const AMPERE: usize = 80;
/// Compute capability 9.0, the first with thread block clusters.
pub const HOPPER: usize = 90;

#[derive(Clone, Debug)]
pub struct DeviceAttributes {
    /// 90 for compute capability 9.0.
    pub arch: usize,
    pub multiprocessors: usize,
    /// The maximum shared memory per block.
    pub shared_bytes: usize,
    /// The shared memory of one multiprocessor.
    pub multiprocessor_shared_bytes: usize,
    /// Whether the device can guarantee that all blocks of a launch are co-resident.
    pub supports_cooperative_launch: bool,
    pub compute_dtype: Dtype,
    /// Indexed by cluster size: how many clusters run concurrently with one block per
    /// multiprocessor.
    pub max_active_clusters: [usize; MAX_CLUSTER_SIZE + 1],
    pub has_blas: bool,
}

impl DeviceAttributes {
    /// Returns the cuBLASLt workspace that NVIDIA recommends for the architecture.
    pub fn get_blas_workspace_bytes(&self) -> usize {
        if self.arch >= HOPPER {
            32 << 20
        } else {
            4 << 20
        }
    }

    /// Returns how many blocks that each use `shared_bytes` fit on one multiprocessor.
    pub fn count_resident_blocks(&self, shared_bytes: usize) -> usize {
        /// The driver reserves this much per block.
        const RESERVED_BYTES: usize = 1024;

        self.multiprocessor_shared_bytes / (shared_bytes + RESERVED_BYTES)
    }
}
