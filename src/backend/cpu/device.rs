//! The processor as a [`Backend`].

use super::arena::Arena;
use super::context::Context;
use super::gemm::kernel_set::GemmKernelSet;
use super::math::{Bf16, LANES};
use super::operations::{execute, generate, get_scratch_size};
use super::scheduler;
use super::tasks::{Scratch, ScratchSize};
use crate::backend::factory::BackendFactory;
use crate::backend::host::{get_host_memory, get_processor_name};
use crate::backend::{
    Backend, BackendKind, DeviceHandle, DeviceOptions, DeviceProperties, MaxBatchSizes, MemoryInfo,
    ProgramId, Variant,
};
use crate::error::Result;
use crate::ops::{
    DependencyGraph, Dtype, Generate, LayoutRules, MemoryPlan, Op, Program, RnnDims, View,
};

/// From about these batch sizes per thread on, the cost of streaming the weights is amortized.
const BATCH_SIZES_PER_THREAD: MaxBatchSizes = MaxBatchSizes {
    training: 16,
    evaluation: 24,
    sampling: 48,
};
/// About the most operations that a training step has ready at once.
const MAX_CONCURRENT_OPS: usize = 4;
/// For the program's own code, stacks and small allocations.
const RESERVE_BYTES: usize = 32 << 20;
/// Few enough that text appears as it is sampled.
const MAX_FUSED_STEPS: usize = 64;
/// The training throughput of one recent core, in parameters times characters per second.
const THROUGHPUT_PER_THREAD: f64 = 2.2e10;
/// Throughput grows with the thread count to this power, since parts of a step are serial.
const THREAD_SCALING_EXPONENT: f64 = 0.8;

pub const FACTORY: BackendFactory = BackendFactory {
    enumerate_devices: || Ok(vec![create_handle()]),
    may_have_device: || true,
    is_expected: || true,
};

fn create_handle() -> DeviceHandle {
    DeviceHandle {
        kind: BackendKind::Cpu,
        index: 0,
        name: get_processor_name(),
        is_software: false,
        bus: None,
        opener: Box::new(|options| Ok(Box::new(Cpu::new(options)?))),
    }
}

struct Prepared {
    program: Program,
    variant: Option<Variant>,
    graph: DependencyGraph,
    get_scratch_size: ScratchSize,
}

struct Cpu {
    properties: DeviceProperties,
    /// One per variant, in order of preference.
    kernel_sets: Vec<GemmKernelSet>,
    pool: rayon::ThreadPool,
    arena: Arena,
    programs: Vec<Prepared>,
    /// Runs are deferred until the next read or write, so that the threads wake once for all of
    /// them.
    queued: Vec<ProgramId>,
    /// Identifies, by its head, the model whose packed weights are still in the scratch.
    packed_for_sampling: Option<View>,
}

fn build_properties(threads: usize, compute_dtype: Dtype) -> DeviceProperties {
    let plural = if threads == 1 { "" } else { "s" };
    DeviceProperties {
        index: 0,
        name: format!("{}, {threads} thread{plural}", get_processor_name()),
        fingerprint: env!("CARGO_PKG_VERSION").into(),
        layout_rules: LayoutRules {
            compute_dtype,
            width_multiple: LANES,
            max_concurrent_ops: threads.min(MAX_CONCURRENT_OPS),
        },
        max_buffer_bytes: usize::MAX,
        max_binding_bytes: usize::MAX,
        max_batch_sizes: MaxBatchSizes {
            training: threads * BATCH_SIZES_PER_THREAD.training,
            evaluation: threads * BATCH_SIZES_PER_THREAD.evaluation,
            sampling: threads * BATCH_SIZES_PER_THREAD.sampling,
        },
        is_host: true,
        reserve_bytes: RESERVE_BYTES,
        max_fused_steps: MAX_FUSED_STEPS,
        estimated_throughput: THROUGHPUT_PER_THREAD
            * (threads as f64).powf(THREAD_SCALING_EXPONENT),
    }
}

impl Cpu {
    fn new(options: &DeviceOptions) -> Result<Self> {
        let pool = options.build_thread_pool()?;
        let threads = pool.current_num_threads();
        let kernel_sets = GemmKernelSet::list(options.precision)?;
        let compute_dtype = if kernel_sets[0].is_f32() {
            Dtype::F32
        } else {
            Dtype::Bf16
        };
        Ok(Self {
            properties: build_properties(threads, compute_dtype),
            kernel_sets,
            pool,
            arena: Arena::default(),
            programs: Vec::new(),
            queued: Vec::new(),
            packed_for_sampling: None,
        })
    }

    fn context(&self, variant: Option<Variant>) -> Context<'_> {
        let is_requested = |kernels: &&GemmKernelSet| match variant {
            Some(variant) => kernels.name() == variant,
            None => kernels.cblas.is_none(),
        };
        let requested = self.kernel_sets.iter().find(is_requested);
        Context {
            arena: &self.arena,
            kernels: *requested.unwrap_or(&self.kernel_sets[0]),
            threads: self.pool.current_num_threads(),
        }
    }

    fn get_scratch_size(&self, ops: &[Op], variant: Option<Variant>) -> ScratchSize {
        let sizes = ops
            .iter()
            .map(|op| get_scratch_size(self.context(variant), op));
        sizes.fold(ScratchSize::default(), ScratchSize::max)
    }

    /// Returns how many operations may run at once, each with its own slot of the scratch.
    fn count_slots(&self, ops: &[Op]) -> usize {
        self.properties
            .layout_rules
            .max_concurrent_ops
            .min(ops.len())
            .max(1)
    }

    fn run_queued(&mut self) {
        let queued = std::mem::take(&mut self.queued);
        let mut packed = self.packed_for_sampling;
        // Waking a worker would cost more than sampling a token does.
        let needs_workers = queued
            .iter()
            .any(|id| self.needs_workers(&self.programs[id.0]));
        let mut run_all = || {
            for id in &queued {
                // SAFETY: programs run one at a time, and `&mut self` excludes other users of the
                // arena.
                unsafe { self.run_now(&self.programs[id.0], &mut packed) };
            }
        };
        if needs_workers {
            self.pool.install(run_all);
        } else {
            run_all();
        }
        self.packed_for_sampling = packed;
    }

    fn needs_workers(&self, prepared: &Prepared) -> bool {
        let [Op::Generate(op)] = prepared.program.ops() else {
            return true;
        };
        let is_packed = self.packed_for_sampling == Some(op.head.view);
        !(is_packed && generate::uses_one_thread(self.context(prepared.variant), op))
    }

    /// # Safety
    /// Nothing else may use the arena meanwhile.
    unsafe fn run_now(&self, prepared: &Prepared, packed_for_sampling: &mut Option<View>) {
        let ops = prepared.program.ops();
        let context = self.context(prepared.variant);
        // SAFETY: this is the only place that takes the scratch.
        let words = unsafe { self.arena.scratch() };
        let (mut slots, pool) =
            prepared
                .get_scratch_size
                .partition(words, self.count_slots(ops), context.threads);
        let sampled_head = match ops {
            [Op::Generate(op)] => Some(op.head.view),
            _ => None,
        };
        let was_packed =
            std::mem::replace(packed_for_sampling, sampled_head).filter(|_| sampled_head.is_some());
        let execute = match self.properties.layout_rules.compute_dtype {
            Dtype::F32 => execute::<f32>,
            _ => execute::<Bf16>,
        };
        // SAFETY: the program is checked, and its dependency graph serializes conflicting
        // operations.
        let run = |op: usize, slot: &mut &mut [u32]| unsafe {
            execute(context, &ops[op], Scratch::new(slot, &pool), was_packed);
        };
        if slots.len() == 1 {
            (0..ops.len()).for_each(|op| run(op, &mut slots[0]));
        } else {
            scheduler::run(&prepared.graph, slots, run);
        }
    }
}

impl Backend for Cpu {
    fn get_properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn get_memory_info(&self) -> Result<MemoryInfo> {
        Ok(get_host_memory())
    }

    fn list_variants(&self, _: RnnDims) -> Vec<Variant> {
        self.kernel_sets
            .iter()
            .map(|kernels| kernels.name())
            .collect()
    }

    fn uses_int8_matmul(&self, variant: Variant) -> bool {
        self.context(Some(variant)).kernels.uses_int8()
    }

    fn supports_fused_generate(&self, _: &Generate) -> bool {
        true
    }

    fn get_scratch_bytes(&self, ops: &[Op], variant: Option<Variant>) -> usize {
        self.get_scratch_size(ops, variant)
            .bytes(self.count_slots(ops), self.pool.current_num_threads())
    }

    fn allocate(&mut self, plan: &MemoryPlan) -> Result<usize> {
        self.queued.clear();
        self.programs.clear();
        self.packed_for_sampling = None;
        // The old memory goes first, so that the two are never held at once.
        self.arena = Arena::default();
        self.arena = Arena::new(plan)?;
        Ok(self.arena.bytes())
    }

    fn prepare(&mut self, program: &Program, variant: Option<Variant>) -> Result<()> {
        // The time chunks need no more scratch than the whole operations do.
        let get_scratch_size = self.get_scratch_size(program.ops(), variant);
        let program = scheduler::split_into_wavefront(program, self.pool.current_num_threads());
        self.programs.push(Prepared {
            graph: DependencyGraph::from_program(&program),
            program,
            variant,
            get_scratch_size,
        });
        Ok(())
    }

    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        self.run_queued();
        self.packed_for_sampling
            .take_if(|head| head.buffer == view.buffer);
        self.arena.host_bytes(view).copy_from_slice(bytes);
        Ok(())
    }

    fn run(&mut self, program: ProgramId) -> Result<()> {
        self.queued.push(program);
        Ok(())
    }

    fn read(&mut self, view: View, bytes: &mut [u8]) -> Result<()> {
        self.run_queued();
        bytes.copy_from_slice(self.arena.host_bytes(view));
        Ok(())
    }
}
