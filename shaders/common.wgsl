// Included in every shader.
//
// `dispatch.rs` generates the declarations of a shader's constants, arguments and buffers. The
// header of each file lists those that it uses.
//
// - Constants are in upper case, and each value needs its own pipeline. THREADS is the workgroup
//   size.
// - Arguments are the fields of `args`, which is immediate data. `args.chunk` is the index of the
//   dispatch when a shader is dispatched several times in a row.
// - A buffer `name` has the element type `name_t`. Its elements are vec4s unless its shape is
//   marked "scalar" or "atomic". Shapes and strides count scalars, and indices count elements.
// - A buffer that may start at an unaligned address has the index of its first element in
//   `args.name_offset`.

// Flag in an input token: the sequence starts from a zero state at this time step.
const RESET = 0x80000000u;
// Target value of a position that has no loss and no gradient.
const IGNORE = 0xffffffffu;
// Replaces negative infinity, which WGSL does not guarantee.
const LOWEST = -3e38f;
const COMPONENT_INDICES = vec4u(0u, 1u, 2u, 3u);

const F32_MANTISSA_BITS = 23u;
const F32_EXPONENT_MASK = 0xffu << F32_MANTISSA_BITS;
const F32_EXPONENT_BIAS = 127u;

// Mirrors `RuntimeParams` in src/ops, which documents the fields.
struct RuntimeParams {
    seed: u32,
    first_row: u32,
    position: u32,
    gradient_scale: f32,
    lr_scale: f32,
    first_moment_correction: f32,
    second_moment_correction: f32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    ngram_lr_scale: f32,
}

// Uniformity analysis treats this whole struct as non-uniform, because it contains `thread`. A
// shader that branches on its workgroup before a barrier must take the built-ins separately.
struct Invocation {
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
}

// A grid dimension is limited to 65,535 workgroups, so a longer range uses two dimensions.
fn get_workgroup_index(workgroup: vec3u, grid: vec3u) -> u32 {
    return workgroup.y * grid.x + workgroup.x;
}

fn get_global_index(invocation: Invocation) -> u32 {
    return get_workgroup_index(invocation.workgroup, invocation.grid) * THREADS + invocation.thread;
}

// Counter-based random number generator. Mirrors `hash_index` in src/random.rs.
fn hash_index(key: u32, index: u32) -> u32 {
    var x = key ^ ((index + 1u) * 0x9e3779b9u);
    x = (x ^ (x >> 16u)) * 0x7feb352du;
    x = (x ^ (x >> 15u)) * 0x846ca68bu;
    return x ^ (x >> 16u);
}

// Tests the exponent bits, because Metal's fast math assumes that no float is NaN.
fn is_finite(value: f32) -> bool {
    return (bitcast<u32>(value) & F32_EXPONENT_MASK) != F32_EXPONENT_MASK;
}

fn sum_components(values: vec4f) -> f32 {
    return (values.x + values.y) + (values.z + values.w);
}

fn max_component(values: vec4f) -> f32 {
    return max(max(values.x, values.y), max(values.z, values.w));
}

fn has_reset_flag(token: u32) -> bool {
    return (token & RESET) != 0u;
}

// Returns an index below `row_count`. Shaders run without bounds checks, so every token or stored
// node id must pass through this function before it is used as an index.
fn clamp_index(token: u32, row_count: u32) -> u32 {
    return min(token & ~RESET, row_count - 1u);
}
