//! The adapter limits that determine which shaders run, and with which tiling.

/// The largest workgroup that every device supports.
pub const DEFAULT_THREADS: usize = 256;
/// The workgroup memory that every device supports.
pub const MIN_WORKGROUP_BYTES: usize = 16 << 10;
/// The number of workgroups that every device supports in one grid dimension.
pub const MAX_GRID_DIMENSION: usize = 65_535;
/// The size of immediate data that every device supports.
pub const MAX_IMMEDIATE_BYTES: usize = 128;
/// The size of a `vec4f`.
pub const VEC4_BYTES: usize = 16;

/// Shaders compute indices in 32 bits.
const MAX_INDEXABLE_BYTES: usize = 1 << 31;
/// Splitting an f32 buffer at multiples of this gives aligned ranges, in its f16 copy too.
const BINDING_SIZE_MULTIPLE: usize = 1024;
/// A larger workgroup would leave each thread fewer than 128 of a compute unit's 65,536 registers.
const MAX_THREADS: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_binding_bytes: usize,
    pub max_bindings: usize,
    /// The largest workgroup size to use, a power of two.
    pub max_threads: usize,
    pub max_workgroup_bytes: usize,
    /// `None` if the adapter has no subgroup operations.
    pub min_subgroup_size: Option<usize>,
}

impl Limits {
    pub fn new(
        limits: &wgpu::Limits,
        backend: wgpu::Backend,
        min_subgroup_size: Option<usize>,
    ) -> Self {
        let binding_bytes =
            (limits.max_storage_buffer_binding_size as usize).min(MAX_INDEXABLE_BYTES);
        let thread_count = limits
            .max_compute_invocations_per_workgroup
            .min(limits.max_compute_workgroup_size_x) as usize;
        // On Metal, a pipeline that needs many registers has a lower limit than the device reports.
        let has_large_workgroups = thread_count >= MAX_THREADS && backend != wgpu::Backend::Metal;
        Self {
            max_binding_bytes: binding_bytes - binding_bytes % BINDING_SIZE_MULTIPLE,
            max_bindings: limits.max_storage_buffers_per_shader_stage as usize,
            max_threads: if has_large_workgroups {
                MAX_THREADS
            } else {
                DEFAULT_THREADS
            },
            max_workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            min_subgroup_size,
        }
    }

    pub fn from_adapter(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        let has_subgroups = adapter.features().contains(wgpu::Features::SUBGROUP);
        let min_subgroup_size = has_subgroups.then_some(info.subgroup_min_size.max(1) as usize);
        Self::new(&adapter.limits(), info.backend, min_subgroup_size)
    }
}
