//! A job's buffers and programs before they are on a device.

use crate::backend::{Backend, ProgramId, Variant};
use crate::error::Result;
use crate::model::{Layout, Shape};
use crate::ops::{MemoryPlan, Op, Program, RnnDims};

/// No device can create an empty buffer.
const MIN_SCRATCH_BYTES: usize = 256;

/// Which of a backend's kernels a job runs.
#[derive(Clone, Copy, Debug)]
pub struct KernelSelection {
    /// With `None`, the backend takes its default for each operation.
    pub variant: Option<Variant>,
    /// Whether the sampling loop is one operation, where the backend supports that.
    pub fused_sampling: bool,
}

impl KernelSelection {
    pub const DEFAULT: Self = Self {
        variant: None,
        fused_sampling: true,
    };
}

/// Everything that a job needs on its device. Sizing searches over plans, and loading allocates
/// exactly what one lists, so nothing allocates during a step.
pub struct JobPlan {
    pub shape: Shape,
    pub variant: Option<Variant>,
    memory: MemoryPlan,
    programs: Vec<Program>,
    /// The size of the host's copies of the weights. Zero unless the device shares host memory.
    host_bytes: usize,
}

/// A plan, and the views and programs through which its job drives the device.
pub struct Planned<Handles> {
    pub plan: JobPlan,
    pub handles: Handles,
}

impl JobPlan {
    /// Creates a plan with the buffers of `memory` and no programs.
    pub fn new(
        backend: &dyn Backend,
        mut memory: MemoryPlan,
        layout: &Layout,
        variant: Option<Variant>,
    ) -> Self {
        memory.scratch_bytes = MIN_SCRATCH_BYTES;
        let host_bytes = if backend.shares_host_memory() {
            layout.host_bytes() + memory.host_bytes
        } else {
            0
        };
        Self {
            shape: layout.shape,
            variant,
            memory,
            programs: Vec::new(),
            host_bytes,
        }
    }

    /// Validates `ops` against the buffers. The returned id is valid once the plan is loaded.
    pub fn add_program(&mut self, backend: &dyn Backend, ops: Vec<Op>) -> ProgramId {
        let scratch_bytes = backend.get_scratch_bytes(&ops, self.variant);
        self.memory.scratch_bytes = self.memory.scratch_bytes.max(scratch_bytes);
        self.programs.push(Program::new(ops, &self.memory));
        ProgramId(self.programs.len() - 1)
    }

    /// Returns the programs, indexed by [`ProgramId`].
    pub fn programs(&self) -> &[Program] {
        &self.programs
    }

    pub fn iter_ops(&self) -> impl Iterator<Item = &Op> {
        self.programs.iter().flat_map(Program::ops)
    }

    /// Returns the dimensions that select the variant: those of the first pass that computes a loss,
    /// or else those of the sampling loop.
    pub(super) fn get_recurrent_dims(&self) -> RnnDims {
        let computes_loss = |program: &&Program| {
            let mut ops = program.ops().iter();
            ops.any(|op| matches!(op, Op::CrossEntropy(_)))
        };
        let loss_ops = self
            .programs
            .iter()
            .filter(computes_loss)
            .flat_map(Program::ops);
        let dims = loss_ops.chain(self.iter_ops()).find_map(|op| match op {
            Op::RecurrentForward(op) => Some(op.dims),
            Op::Generate(op) => Some(op.dims),
            _ => None,
        });
        dims.expect("every job runs a recurrent layer")
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes() + self.host_bytes
    }

    pub fn get_bytes_by_purpose(&self) -> Vec<(&'static str, usize)> {
        let mut totals = self.memory.get_bytes_by_purpose();
        if self.host_bytes > 0 {
            totals.push(("saving and loading", self.host_bytes));
        }
        totals
    }

    /// Returns whether every buffer and every view is within the device's size limits.
    pub(super) fn is_within_limits(&self, backend: &dyn Backend) -> bool {
        let limits = backend.get_properties();
        let largest_view_bytes = self
            .iter_ops()
            // Backends split element-wise operations at their binding limit themselves.
            .filter(|op| !matches!(op, Op::Update(_) | Op::SquaredNorm(_)))
            .flat_map(Op::accesses)
            .map(|access| access.view.bytes())
            .fold(self.memory.scratch_bytes, usize::max);
        let mut buffers = self.memory.buffers.iter();
        largest_view_bytes <= limits.max_binding_bytes
            && buffers.all(|buffer| buffer.bytes <= limits.max_buffer_bytes)
    }

    /// Frees the device's buffers and allocates the plan's.
    pub fn allocate(&self, backend: &mut dyn Backend) -> Result<()> {
        assert_eq!(
            backend.allocate(&self.memory)?,
            self.memory.bytes(),
            "the backend must allocate exactly the planned bytes"
        );
        Ok(())
    }

    /// Allocates the buffers and compiles the programs.
    pub fn load(&self, backend: &mut dyn Backend) -> Result<()> {
        self.allocate(backend)?;
        for program in &self.programs {
            backend.prepare(program, self.variant)?;
        }
        Ok(())
    }
}
