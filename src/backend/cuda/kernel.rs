//! Kernels and their launches, as plain data.

use super::arguments::Arguments;
use super::attributes::{AMPERE, DeviceAttributes, WARP_SIZE};
use super::gemm::Gemm;
use super::source::{Defines, Source, Target};
use crate::ops::{Cell, Dtype};

/// Threads per block, for kernels that are insensitive to it.
pub const DEFAULT_BLOCK_THREADS: usize = 256;

#[derive(Clone, Debug)]
pub struct Kernel {
    pub file: &'static str,
    pub entry: &'static str,
    pub target: Target,
    pub defines: Defines,
    /// This and `shared_bytes` are what a launch requests. The module's compile-time limits, which
    /// are in `defines`, may differ.
    pub threads: usize,
    pub shared_bytes: usize,
    /// Blocks per cluster.
    pub cluster: usize,
    /// Whether all blocks must be co-resident.
    pub cooperative: bool,
    /// Whether the kernel is on the critical path, so that its blocks are scheduled first.
    pub high_priority: bool,
}

impl Kernel {
    /// Creates a kernel with no shared memory and no cluster.
    pub fn new(
        attributes: &DeviceAttributes,
        file: &'static str,
        entry: &'static str,
        threads: usize,
    ) -> Self {
        let kernel = Self {
            file,
            entry,
            target: Target::TURING,
            defines: Defines::new(),
            threads,
            shared_bytes: 0,
            cluster: 1,
            cooperative: false,
            high_priority: true,
        };
        kernel
            .define("HALF", attributes.compute_dtype == Dtype::F16)
            .define("THREADS", threads)
            .with_shared_bytes(0)
    }

    pub fn define(mut self, name: &str, value: impl Into<usize>) -> Self {
        self.defines.insert(name.into(), value.into());
        self
    }

    /// Sets the dynamic shared memory. The kernel asserts at compile time that its layout fits.
    pub fn with_shared_bytes(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes;
        self.define("SHARED_BYTES", bytes)
    }

    /// Adds the shared memory for a block-wide `reduce`: one float per warp.
    pub fn with_block_reduction(self) -> Self {
        let warps = self.threads / WARP_SIZE;
        self.with_shared_bytes(warps * size_of::<f32>())
    }

    /// Marks a file that does not use the compute dtype, so that one module serves both precisions.
    pub fn without_compute_dtype(self) -> Self {
        self.define("HALF", false)
    }

    /// Targets the wider mma and asynchronous copies, if the device has them.
    pub fn with_mma_target(mut self, attributes: &DeviceAttributes) -> Self {
        if attributes.arch >= AMPERE {
            self.target = Target::AMPERE;
        }
        self
    }

    pub fn with_cluster_size(mut self, blocks: usize) -> Self {
        self.cluster = blocks;
        self.target = Target::HOPPER;
        self
    }

    /// Chooses the cell's section of `cell.cuh`.
    pub fn for_cell(self, cell: Cell) -> Self {
        self.define(&format!("CELL_{}", cell.name().to_uppercase()), true)
            .define("SLOTS", cell.slots())
            .define("GATES", cell.gates())
    }

    /// Returns another entry point of the same module, which needs no shared memory or cooperation.
    pub fn create_helper(&self, entry: &'static str) -> Self {
        Self {
            entry,
            shared_bytes: 0,
            cooperative: false,
            ..self.clone()
        }
    }

    /// Returns a one-dimensional grid with at least `threads` threads in total.
    pub fn create_grid(&self, threads: usize) -> Grid {
        Grid::linear(threads.div_ceil(self.threads))
    }

    /// Returns the kernel's module, checked against the arguments `A`.
    pub fn source<A: Arguments>(&self) -> Source {
        Source {
            file: self.file,
            target: self.target,
            defines: self.defines.clone(),
            checks: A::checks(),
        }
    }

    pub fn launch<A: Arguments>(&self, grid: Grid, arguments: &A) -> Launch {
        Launch {
            kernel: self.clone(),
            grid,
            source: self.source::<A>(),
            arguments: arguments.to_bytes(),
        }
    }
}

/// The grid dimensions of a launch, in blocks.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub x: usize,
    pub y: usize,
}

impl Grid {
    pub fn linear(blocks: usize) -> Self {
        Self { x: blocks, y: 1 }
    }
}

/// Only [`Kernel::launch`] creates one, so its module always checks the struct that it passes.
#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: Grid,
    source: Source,
    arguments: Vec<u8>,
}

impl Launch {
    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn arguments(&self) -> &[u8] {
        &self.arguments
    }
}

/// An operation is lowered to a list of tasks, which run in order.
#[derive(Clone, Debug)]
pub enum Task {
    Launches(Vec<Launch>),
    /// A matmul for cuBLASLt, and the launches that replace it if cuBLASLt cannot run it.
    Library {
        gemm: Gemm,
        fallback: Vec<Launch>,
    },
}

impl Task {
    /// Returns the launches that the task makes, which excludes a library task's fallback.
    pub fn launches(&self) -> &[Launch] {
        match self {
            Self::Launches(launches) => launches,
            Self::Library { .. } => &[],
        }
    }
}

impl From<Launch> for Task {
    fn from(launch: Launch) -> Self {
        Self::Launches(vec![launch])
    }
}
