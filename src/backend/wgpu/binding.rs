//! Buffer views as shader bindings.

use std::ops::Range;

use crate::ops::{Dtype, View};

/// The largest `min_storage_buffer_offset_alignment` that a device may have.
const BINDING_ALIGNMENT: usize = 256;
/// The value of `View::buffer` that refers to the scratch buffer.
pub const SCRATCH_BUFFER: usize = usize::MAX;

/// A bump allocator over the scratch buffer, for the dispatches of one operation.
#[derive(Default)]
pub struct ScratchAllocator {
    used_bytes: usize,
}

impl ScratchAllocator {
    pub fn allocate(&mut self, dtype: Dtype, len: usize) -> View {
        let byte_offset = self.used_bytes.next_multiple_of(BINDING_ALIGNMENT);
        self.used_bytes = byte_offset + len * dtype.bytes();
        View {
            buffer: SCRATCH_BUFFER,
            offset: byte_offset / dtype.bytes(),
            len,
            dtype,
        }
    }
}

/// The element type through which a shader accesses a buffer.
#[derive(Clone, Copy, Debug)]
pub enum ElementKind {
    Scalar,
    Vec4,
    /// Like `Vec4`, but four f16 values are packed in two u32.
    PackedVec4,
    Atomic,
    /// The buffer is one `RuntimeParams` struct, not an array.
    RuntimeParams,
}

#[derive(Clone)]
pub struct Binding {
    pub name: &'static str,
    pub element_kind: ElementKind,
    pub view: View,
    pub is_written: bool,
    /// Whether the shader receives [`Self::element_offset`], so that `view` may be unaligned.
    pub has_offset_argument: bool,
}

impl Binding {
    /// Returns the number of bytes bound before the view, to align the start of the binding.
    fn padding_bytes(&self) -> usize {
        self.view.byte_offset() % BINDING_ALIGNMENT
    }

    fn element_bytes(&self) -> usize {
        match self.element_kind {
            ElementKind::Vec4 | ElementKind::PackedVec4 => 4 * self.view.dtype.bytes(),
            _ => self.view.dtype.bytes(),
        }
    }

    /// Returns the index, in the shader's array, of the view's first element.
    pub fn element_offset(&self) -> usize {
        self.padding_bytes() / self.element_bytes()
    }

    /// Returns whether the shader can address the start of the view.
    pub fn is_aligned(&self) -> bool {
        if self.has_offset_argument {
            self.padding_bytes().is_multiple_of(self.element_bytes())
        } else {
            self.padding_bytes() == 0
        }
    }

    /// Returns the range of the view's buffer to bind.
    pub fn byte_range(&self) -> Range<usize> {
        let start = self.view.byte_offset();
        start - self.padding_bytes()..start + self.view.bytes()
    }

    fn element_type(&self) -> &'static str {
        use ElementKind::{Atomic, PackedVec4, RuntimeParams, Scalar, Vec4};
        match (self.element_kind, self.view.dtype) {
            (Scalar, Dtype::U32) => "u32",
            (Scalar, Dtype::F32) => "f32",
            (Scalar, Dtype::F16) => "f16",
            (Vec4, Dtype::U32) => "vec4<u32>",
            (Vec4 | PackedVec4, Dtype::F32) => "vec4<f32>",
            (Vec4, Dtype::F16) => "vec4<f16>",
            // WGSL has no i16; see `fixed_point.wgsl`.
            (Vec4, Dtype::I16) | (PackedVec4, Dtype::F16) => "vec2<u32>",
            (Atomic, Dtype::U32) => "atomic<u32>",
            (RuntimeParams, _) => "RuntimeParams",
            (kind, dtype) => unreachable!("no shader binds {dtype:?} as {kind:?}"),
        }
    }

    /// Returns the WGSL declarations of the buffer `name` and of its element type `name_t`.
    pub fn format_declaration(&self, binding_index: usize, is_writable: bool) -> String {
        let name = self.name;
        let element_type = self.element_type();
        let buffer_type = match self.element_kind {
            ElementKind::RuntimeParams => format!("{name}_t"),
            _ => format!("array<{name}_t>"),
        };
        let access = if is_writable { "read_write" } else { "read" };
        format!(
            "alias {name}_t = {element_type};\n\
             @group(0) @binding({binding_index}) var<storage, {access}> {name}: {buffer_type};\n"
        )
    }
}
