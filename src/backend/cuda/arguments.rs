//! A kernel's arguments: one Rust struct, against which `kernels/arguments.cuh` checks the C++
//! struct whenever the PTX is built.

/// A device memory address. It corresponds to any pointer type in C++.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn add_bytes(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// Converts a size to the kernels' `int`.
pub fn to_i32(size: usize) -> i32 {
    i32::try_from(size).expect("the plan's limits keep sizes small")
}

/// A type that an argument may have.
pub trait FieldType: bytemuck::Pod {
    fn format_cpp_type() -> String;
}

macro_rules! field_types {
    ($($rust:ty => $cpp:literal,)*) => {
        $(impl FieldType for $rust {
            fn format_cpp_type() -> String {
                $cpp.into()
            }
        })*
    };
}

field_types! {
    Address => "Address",
    i32 => "int",
    u32 => "u32",
    u64 => "u64",
    f32 => "float",
}

impl<T: FieldType, const LEN: usize> FieldType for [T; LEN]
where
    Self: bytemuck::Pod,
{
    fn format_cpp_type() -> String {
        format!("{}[{LEN}]", T::format_cpp_type())
    }
}

/// Implemented by [`arguments!`] alone, so that the checks and the bytes cannot disagree.
pub trait Arguments {
    /// Returns C++ that compiles only after a struct `Arguments` with exactly these fields.
    fn checks() -> String;

    /// Returns the struct's bytes as the kernel reads them, with zeroed padding.
    fn to_bytes(&self) -> Vec<u8>;
}

/// Declares the host side of a kernel's `Arguments`. The C++ struct documents the shapes.
macro_rules! arguments {
    ($(#[$meta:meta])* struct $name:ident { $($field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[repr(C)]
        struct $name {
            $($field: $type,)*
        }

        impl super::arguments::Arguments for $name {
            fn checks() -> String {
                let mut checks = format!("CHECK_SIZE(Arguments, {})\n", size_of::<Self>());
                // Stringified one by one: compilers space a longer token list differently, and the
                // text is hashed.
                let names = [$(stringify!($field)),*];
                checks += &format!("CHECK_NAMES({})\n", names.join(", "));
                $(checks += &format!(
                    "CHECK_FIELD({}, {}, {})\n",
                    stringify!($field),
                    <$type as super::arguments::FieldType>::format_cpp_type(),
                    std::mem::offset_of!(Self, $field),
                );)*
                checks
            }

            fn to_bytes(&self) -> Vec<u8> {
                let mut bytes = vec![0; size_of::<Self>()];
                $(bytes[std::mem::offset_of!(Self, $field)..][..size_of::<$type>()]
                    .copy_from_slice(bytemuck::bytes_of(&self.$field));)*
                bytes
            }
        }
    };
}
pub(super) use arguments;
