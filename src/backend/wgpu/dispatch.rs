//! A shader with its constants, arguments and buffers, as plain data.
//!
//! All three are given by name, and their WGSL declarations are generated here, so a shader and its
//! caller cannot disagree on their order. Each value of a constant needs its own pipeline, so only
//! what fixes a workgroup's size, arrays or unrolled loops is a constant. The rest are arguments.

use super::binding::{Binding, ElementKind};
use super::limits::{
    DEFAULT_THREADS, Limits, MAX_GRID_DIMENSION, MAX_IMMEDIATE_BYTES, MIN_WORKGROUP_BYTES,
};
use super::shaders;
use crate::error::{Error, Result};
use crate::ops::{Dtype, View};

/// The multiply-accumulates (MACs) in one submission, and so at most in one dispatch. This takes
/// 0.1 s on a small GPU. Windows and macOS abort a submission that runs for seconds.
pub const MAX_SUBMISSION_MACS: usize = 20_000_000_000;

/// The number of workgroups in each dimension of a dispatch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub x: usize,
    pub y: usize,
    pub z: usize,
}

impl Grid {
    /// Returns a grid of at least `workgroup_count` workgroups, for `get_workgroup_index`.
    pub fn linear(workgroup_count: usize) -> Self {
        let y = workgroup_count.div_ceil(MAX_GRID_DIMENSION);
        Self {
            x: workgroup_count.div_ceil(y),
            y,
            z: 1,
        }
    }
}

/// The value of a constant or an argument.
#[derive(Clone, Copy)]
pub enum Scalar {
    /// [`Dispatch::validate`] checks that an argument fits in 32 bits.
    U32(usize),
    F32(f32),
}

impl Scalar {
    fn type_name(self) -> &'static str {
        match self {
            Self::U32(_) => "u32",
            Self::F32(_) => "f32",
        }
    }

    fn to_literal(self) -> String {
        match self {
            Self::U32(value) => format!("{value}u"),
            Self::F32(value) => format!("{value:e}f"),
        }
    }

    fn to_bits(self) -> u32 {
        match self {
            Self::U32(value) => value as u32,
            Self::F32(value) => value.to_bits(),
        }
    }
}

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::U32(value)
    }
}

impl From<u32> for Scalar {
    fn from(value: u32) -> Self {
        Self::U32(value as usize)
    }
}

/// Immediate data cannot hold a `bool`.
impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::U32(value.into())
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self::F32(value)
    }
}

/// Identifies a shader's source, and so a pipeline.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShaderKey {
    /// The names of the files in `shaders/`. The first names the shader.
    files: Vec<&'static str>,
    declarations: String,
}

impl ShaderKey {
    pub fn name(&self) -> &'static str {
        self.files[0]
    }

    pub fn build_source(&self) -> String {
        let files = self.files.iter().map(|file| shaders::get_source(file));
        self.declarations.clone() + &files.collect::<String>()
    }
}

#[derive(Clone)]
pub struct Dispatch {
    files: Vec<&'static str>,
    /// The constants and generated functions, as WGSL.
    header: String,
    arguments: Vec<(String, Scalar)>,
    pub bindings: Vec<Binding>,
    thread_count: usize,
    /// An upper bound on the shader's workgroup memory.
    pub workgroup_bytes: usize,
    pub grid: Grid,
    /// The shader is dispatched this many times, with `args.chunk` counting from zero.
    pub chunk_count: usize,
    pub macs_per_chunk: usize,
}

impl Dispatch {
    pub fn new(file: &'static str, thread_count: usize, grid: Grid) -> Self {
        let dispatch = Self {
            files: vec![file, "common"],
            header: String::new(),
            arguments: Vec::new(),
            bindings: Vec::new(),
            thread_count,
            workgroup_bytes: MIN_WORKGROUP_BYTES,
            grid,
            chunk_count: 1,
            macs_per_chunk: 0,
        };
        dispatch.constant("THREADS", thread_count)
    }

    /// Dispatches at least `total_threads` threads, for `get_global_index`.
    pub fn linear(file: &'static str, total_threads: usize) -> Self {
        let grid = Grid::linear(total_threads.div_ceil(DEFAULT_THREADS));
        Self::new(file, DEFAULT_THREADS, grid)
    }

    /// Dispatches one thread for each of the `args.vec4_count` vec4s in `len` values.
    pub fn elementwise(file: &'static str, len: usize) -> Self {
        Self::linear(file, len / 4).argument("vec4_count", len / 4)
    }

    /// Adds a file. The order of declarations does not matter in WGSL.
    pub fn include(mut self, file: &'static str) -> Self {
        self.files.push(file);
        self
    }

    pub fn constant(mut self, name: &str, value: impl Into<Scalar>) -> Self {
        self.header += &format!("const {name} = {};\n", value.into().to_literal());
        self
    }

    pub fn argument(mut self, name: &str, value: impl Into<Scalar>) -> Self {
        self.arguments.push((name.into(), value.into()));
        self
    }

    /// Adds a WGSL function whose body depends on which buffers are bound, or on their types.
    pub fn function(mut self, source: &str) -> Self {
        self.header += source;
        self.header += "\n";
        self
    }

    /// Adds `reduce.wgsl` over the first `reduced_threads` threads, a power of two. It uses
    /// subgroup operations if `min_subgroup_size` is given.
    pub fn with_reduction(self, reduced_threads: usize, min_subgroup_size: Option<usize>) -> Self {
        let thread_count = self.thread_count;
        let dispatch = self
            .include("reduce")
            .constant("REDUCED_THREADS", reduced_threads);
        match min_subgroup_size {
            Some(subgroup_size) => dispatch
                .include("reduce_subgroups")
                .constant("MAX_SUBGROUPS", thread_count.div_ceil(subgroup_size)),
            None => dispatch.include("reduce_tree"),
        }
    }

    pub fn with_chunks(self, chunk_count: usize, macs_per_chunk: usize) -> Self {
        Self {
            chunk_count,
            macs_per_chunk,
            ..self
        }
    }

    /// Required if the shader may use more than [`MIN_WORKGROUP_BYTES`].
    pub fn with_workgroup_bytes(self, workgroup_bytes: usize) -> Self {
        Self {
            workgroup_bytes,
            ..self
        }
    }

    fn bind(mut self, name: &'static str, view: View, kind: ElementKind, is_written: bool) -> Self {
        self.bindings.push(Binding {
            name,
            element_kind: kind,
            view,
            is_written,
            has_offset_argument: false,
        });
        self
    }

    pub fn read(self, name: &'static str, view: View, kind: ElementKind) -> Self {
        self.bind(name, view, kind, false)
    }

    pub fn write(self, name: &'static str, view: View, kind: ElementKind) -> Self {
        self.bind(name, view, kind, true)
    }

    pub fn read_vec4s(self, name: &'static str, view: View) -> Self {
        self.read(name, view, ElementKind::Vec4)
    }

    pub fn write_vec4s(self, name: &'static str, view: View) -> Self {
        self.write(name, view, ElementKind::Vec4)
    }

    pub fn read_scalars(self, name: &'static str, view: View) -> Self {
        self.read(name, view, ElementKind::Scalar)
    }

    pub fn write_scalars(self, name: &'static str, view: View) -> Self {
        self.write(name, view, ElementKind::Scalar)
    }

    pub fn write_atomics(self, name: &'static str, view: View) -> Self {
        self.write(name, view, ElementKind::Atomic)
    }

    pub fn read_params(self, view: View) -> Self {
        self.read("params", view, ElementKind::RuntimeParams)
    }

    /// Adds `args.{name}_offset` for the last buffer bound, whose view may then be unaligned.
    pub fn with_offset_argument(mut self) -> Self {
        let binding = self.bindings.last_mut().expect("a buffer was bound");
        binding.has_offset_argument = true;
        let (name, offset) = (format!("{}_offset", binding.name), binding.element_offset());
        self.argument(&name, offset)
    }

    /// wgpu tracks usage per buffer, so every binding of a written buffer must be writable.
    pub fn is_writable(&self, binding: &Binding) -> bool {
        self.bindings
            .iter()
            .any(|other| other.is_written && other.view.buffer == binding.view.buffer)
    }

    /// Returns the contents of `args` for chunk 0. The chunk index is the first word.
    pub fn encode_arguments(&self) -> Vec<u32> {
        let values = self.arguments.iter().map(|(_, value)| value.to_bits());
        std::iter::once(0).chain(values).collect()
    }

    pub fn build_shader_key(&self) -> ShaderKey {
        let mut declarations = String::new();
        let is_f16 = |binding: &Binding| binding.view.dtype == Dtype::F16;
        if self.bindings.iter().any(is_f16) {
            declarations += "enable f16;\n";
        }
        declarations += &self.header;
        declarations += "struct Arguments {\n    chunk: u32,\n";
        for (name, value) in &self.arguments {
            declarations += &format!("    {name}: {},\n", value.type_name());
        }
        declarations += "}\nvar<immediate> args: Arguments;\n";
        for (index, binding) in self.bindings.iter().enumerate() {
            declarations += &binding.format_declaration(index, self.is_writable(binding));
        }
        ShaderKey {
            files: self.files.clone(),
            declarations,
        }
    }

    /// Checks the preconditions for running this dispatch on a device with `limits`.
    pub fn validate(&self, limits: Limits) -> Result<()> {
        let shader = self.files[0];
        let require = |quantity: &str, value: usize, min: usize, max: usize| {
            if (min..=max).contains(&value) {
                return Ok(());
            }
            Err(Error::device(format!(
                "wgpu: shader {shader}: {quantity} is {value}, but must be from {min} to {max}"
            )))
        };
        require("workgroup size", self.thread_count, 1, limits.max_threads)?;
        let max_bytes = limits.max_workgroup_bytes;
        require("workgroup memory", self.workgroup_bytes, 0, max_bytes)?;
        for workgroup_count in [self.grid.x, self.grid.y, self.grid.z] {
            require("a grid dimension", workgroup_count, 1, MAX_GRID_DIMENSION)?;
        }
        let immediate_bytes = size_of_val(self.encode_arguments().as_slice());
        require("immediate size", immediate_bytes, 0, MAX_IMMEDIATE_BYTES)?;
        for (name, value) in &self.arguments {
            if let Scalar::U32(value) = *value {
                require(name, value, 0, u32::MAX as usize)?;
            }
        }
        require("binding count", self.bindings.len(), 1, limits.max_bindings)?;
        for binding in &self.bindings {
            let name = binding.name;
            let bytes = binding.byte_range().len();
            let quantity = format!("the size of buffer `{name}`");
            require(&quantity, bytes, 1, limits.max_binding_bytes)?;
            if !binding.is_aligned() {
                return Err(Error::device(format!(
                    "wgpu: shader {shader}: buffer `{name}` starts at unaligned byte {}",
                    binding.view.byte_offset()
                )));
            }
        }
        Ok(())
    }
}
