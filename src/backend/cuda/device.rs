//! An open CUDA device: its buffers, loaded modules and prepared programs.

use std::collections::{BTreeSet, HashMap};

use rayon::prelude::*;

use super::arguments::Address;
use super::attributes::{DeviceAttributes, MAX_CLUSTER_SIZE};
use super::blas::Blas;
use super::context::{Context, Device};
use super::driver::{Allocation, Graph, Stream};
use super::driver_api::load_driver;
use super::function::Module;
use super::graph::{self, Node};
use super::kernel::{Launch, Task};
use super::lowering::{Lowering, SCRATCH_ALIGNMENT};
use super::source::{Source, Target};
use super::upload::Uploader;
use super::{generate, lower, ptx, recurrent, rows};
use crate::backend::{
    Backend, DeviceOptions, DeviceProperties, MaxBatchSizes, MemoryInfo, PciBus, Precision,
    ProgramId, Variant, get_host_memory, nvml,
};
use crate::error::Result;
use crate::ops::{Dtype, Generate, LayoutRules, MemoryPlan, Op, Program, RnnDims, View};

/// How many operations that need scratch memory may run concurrently.
const SCRATCH_PARTITIONS: usize = 4;
/// The persistent kernels divide the hidden units into shards of this size.
const WIDTH_MULTIPLE: usize = 32;
/// Kernels index tokens with an `int`, and a token has at least 256 bytes of gate slots.
const MAX_BINDING_BYTES: usize = 1 << 38;
/// For the kernels' code, the graphs, cuBLASLt and the driver's rounding.
const RESERVE_BYTES: usize = 128 << 20;

/// Fields drop in order: the graphs before the resources that they refer to, and the context last.
pub struct Cuda {
    properties: DeviceProperties,
    attributes: DeviceAttributes,
    is_integrated: bool,
    bus: PciBus,
    graphs: Vec<Graph>,
    /// The plan's buffers, then the scratch.
    buffers: Vec<Allocation>,
    modules: HashMap<Source, Module>,
    blas: Blas,
    uploader: Uploader,
    stream: Stream,
    context: Context,
}

// SAFETY: the driver's and cuBLASLt's handles may be used from any thread, and each method that
// uses one first makes the context current on its own thread.
unsafe impl Send for Cuda {}

fn build_properties(
    index: usize,
    name: String,
    fingerprint: String,
    attributes: &DeviceAttributes,
) -> DeviceProperties {
    DeviceProperties {
        index,
        name,
        fingerprint,
        layout_rules: LayoutRules {
            compute_dtype: attributes.compute_dtype,
            width_multiple: WIDTH_MULTIPLE,
            max_concurrent_ops: SCRATCH_PARTITIONS,
        },
        max_buffer_bytes: usize::MAX,
        max_binding_bytes: MAX_BINDING_BYTES,
        max_batch_sizes: MaxBatchSizes {
            training: usize::MAX,
            evaluation: 512,
            sampling: 4096,
        },
        is_host: false,
        reserve_bytes: RESERVE_BYTES,
        max_fused_steps: 1024,
        estimated_throughput: 3e12,
    }
}

impl Cuda {
    pub fn new(index: usize, device: Device, options: &DeviceOptions) -> Result<Self> {
        let driver_version = load_driver()?;
        let context = Context::new(device)?;
        let blas = Blas::new(driver_version);
        let compute_dtype = match options.precision {
            Precision::F32 => Dtype::F32,
            _ => Dtype::F16,
        };
        let attributes = device.get_attributes(compute_dtype, blas.is_installed())?;
        let may_use_clusters = Target::HOPPER.is_supported(attributes.arch, driver_version)
            && std::env::var_os("CHARRNN_CLUSTERS").is_none_or(|value| value != "none");
        let kernels = ptx::fingerprint();
        let fingerprint = format!("{attributes:?} {may_use_clusters} {driver_version} {kernels}");
        let mut cuda = Self {
            properties: build_properties(index, device.get_name()?, fingerprint, &attributes),
            attributes,
            is_integrated: device.is_integrated()?,
            bus: device.get_pci_bus()?,
            graphs: Vec::new(),
            buffers: Vec::new(),
            modules: HashMap::new(),
            blas,
            uploader: Uploader::new()?,
            stream: Stream::new()?,
            context,
        };
        // Even on a device without clusters, this shows early whether the driver can compile PTX.
        cuda.load([&rows::create_cluster_probe(&cuda.attributes, 1)])?;
        if may_use_clusters {
            cuda.count_clusters();
        }
        Ok(cuda)
    }

    /// Queries the driver, since the count depends on how the multiprocessors are grouped into
    /// GPCs.
    fn count_clusters(&mut self) {
        for size in 2..=MAX_CLUSTER_SIZE {
            let probe = rows::create_cluster_probe(&self.attributes, size);
            let count = self.modules[probe.source()].count_active_clusters(&probe);
            // The driver returns an error for an unsupported cluster size.
            self.attributes.max_active_clusters[size] = count.unwrap_or(0);
        }
    }

    /// Loads the modules of `launches` that are not loaded yet. The driver compiles a module's PTX
    /// on first use and caches the result.
    fn load<'a>(&mut self, launches: impl IntoIterator<Item = &'a Launch>) -> Result<()> {
        let mut missing: BTreeSet<&Source> = launches.into_iter().map(Launch::source).collect();
        missing.retain(|source| !self.modules.contains_key(source));
        let context = &self.context;
        let loaded: Vec<(Source, Module)> = missing
            .into_par_iter()
            .map(|source| {
                context.make_current()?;
                Ok((source.clone(), Module::new(source)?))
            })
            .collect::<Result<_>>()?;
        self.modules.extend(loaded);
        Ok(())
    }

    fn get_op_scratch_bytes(&self, op: &Op, variant: Option<Variant>) -> usize {
        lower::get_scratch_bytes(&Lowering::without_memory(&self.attributes, variant), op)
    }

    /// Returns one node per operation. Those that need scratch use its partitions round-robin.
    fn lower(&mut self, program: &Program, variant: Option<Variant>) -> Vec<Node> {
        let buffers: Vec<Address> = self.buffers.iter().map(Allocation::address).collect();
        let scratch = self.buffers.last().expect("allocated before use");
        assert!(self.get_scratch_bytes(program.ops(), variant) <= scratch.bytes());
        let mut partitions = (0..SCRATCH_PARTITIONS).cycle();
        let mut nodes = Vec::new();
        for op in program.ops() {
            let needs_scratch = self.get_op_scratch_bytes(op, variant) > 0;
            let partition = if needs_scratch {
                partitions.next()
            } else {
                None
            };
            let partition_start = partition.unwrap_or(0) * scratch.bytes() / SCRATCH_PARTITIONS;
            let lowering = Lowering {
                attributes: &self.attributes,
                variant,
                buffers: Some(&buffers),
                scratch: scratch.address().add_bytes(partition_start),
            };
            let tasks = lower::lower_op(&lowering, op).into_iter();
            nodes.push(Node {
                accesses: op.accesses(),
                partition,
                tasks: tasks
                    .map(|task| {
                        self.blas
                            .resolve(task, self.attributes.get_blas_workspace_bytes())
                    })
                    .collect(),
            });
        }
        nodes
    }

    /// # Safety
    /// `task` must be lowered from a checked program over the present buffers, and these must
    /// outlive whatever runs it.
    unsafe fn enqueue(&self, task: &Task, stream: &Stream) -> Result<()> {
        if let Task::Library { gemm, .. } = task {
            // SAFETY: by this function's contract.
            return unsafe { self.blas.enqueue(gemm, stream) };
        }
        for launch in task.launches() {
            // SAFETY: by this function's contract.
            unsafe { self.modules[launch.source()].launch(launch, stream) }?;
        }
        Ok(())
    }

    /// Returns the address of `view`. Panics unless it has `bytes` bytes, all inside its buffer.
    fn checked_address(&self, view: View, bytes: usize) -> Address {
        let buffer = &self.buffers[view.buffer];
        assert_eq!(bytes, view.bytes());
        assert!(view.byte_offset() + bytes <= buffer.bytes());
        buffer.address().add_bytes(view.byte_offset())
    }
}

impl Backend for Cuda {
    fn get_properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn get_memory_info(&self) -> Result<MemoryInfo> {
        if self.is_integrated {
            // The driver would count the host's page cache as used.
            return Ok(get_host_memory());
        }
        Ok(nvml::subtract_other_processes(
            self.context.get_memory_info()?,
            self.bus,
        ))
    }

    fn shares_host_memory(&self) -> bool {
        self.is_integrated
    }

    fn list_variants(&self, dims: RnnDims) -> Vec<Variant> {
        recurrent::list_variants(&self.attributes, dims)
    }

    fn supports_fused_generate(&self, op: &Generate) -> bool {
        generate::supports_fused_generate(&self.attributes, op)
    }

    fn get_scratch_bytes(&self, ops: &[Op], variant: Option<Variant>) -> usize {
        let bytes_per_op = ops.iter().map(|op| self.get_op_scratch_bytes(op, variant));
        let partition_bytes = bytes_per_op.max().unwrap_or(0);
        SCRATCH_PARTITIONS * partition_bytes.next_multiple_of(SCRATCH_ALIGNMENT)
    }

    fn allocate(&mut self, plan: &MemoryPlan) -> Result<usize> {
        self.context.make_current()?;
        // This also returns the sticky error if a kernel has corrupted the context.
        self.stream.synchronize()?;
        self.graphs.clear();
        self.buffers.clear();
        // Collected separately, so that a failure frees the buffers already allocated.
        let mut buffers = Vec::new();
        for buffer in &plan.buffers {
            buffers.push(Allocation::zeroed(buffer.bytes, &self.stream)?);
        }
        buffers.push(Allocation::zeroed(plan.scratch_bytes, &self.stream)?);
        self.buffers = buffers;
        Ok(self.buffers.iter().map(Allocation::bytes).sum())
    }

    fn prepare(&mut self, program: &Program, variant: Option<Variant>) -> Result<()> {
        self.context.make_current()?;
        let nodes = self.lower(program, variant);
        let tasks = nodes.iter().flat_map(|node| &node.tasks);
        self.load(tasks.flat_map(Task::launches))?;
        let graph = graph::capture(&nodes, &self.stream, |task, stream| {
            // SAFETY: the program was checked against the plan of these buffers, and both
            // `allocate` and `drop` synchronize and destroy the graph before they free them.
            unsafe { self.enqueue(task, stream) }
        })?;
        self.graphs.push(graph);
        Ok(())
    }

    fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        self.context.make_current()?;
        let address = self.checked_address(view, bytes.len());
        // SAFETY: that many bytes from the address lie in one buffer, as was just checked.
        unsafe { self.uploader.upload(address, bytes, &self.stream) }
    }

    fn run(&mut self, program: ProgramId) -> Result<()> {
        self.context.make_current()?;
        self.graphs[program.0].launch(&self.stream)
    }

    fn read(&mut self, view: View, bytes: &mut [u8]) -> Result<()> {
        self.context.make_current()?;
        let address = self.checked_address(view, bytes.len());
        // SAFETY: that many bytes from the address lie in one buffer, as was just checked.
        unsafe { self.stream.download(address, bytes) }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Nothing can be done about a lost device here.
        if self.context.make_current().is_ok() {
            self.stream.synchronize().ok();
        }
    }
}
