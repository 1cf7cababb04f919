//! Function tables that are loaded from a shared library at run time.
//!
//! cudarc supplies the argument types, but its loader is not used. It searches by name, so a
//! toolkit's stub or another release can hide the right library; it panics on a missing symbol; and
//! it returns status codes as Rust enums, which is undefined behavior for a code newer than the enum.

/// Declares `Api`, a table of C functions that each return `$status`.
macro_rules! dynamic_api {
    ($status:ty; $($field:ident = $symbol:ident($($name:ident: $type:ty),*);)*) => {
        pub struct Api {
            $(pub $field: unsafe extern "C" fn($($name: $type),*) -> $status,)*
            _library: libloading::Library,
        }

        impl Api {
            /// Fails unless the library at `path` loads and exports every function.
            fn open(path: &std::path::Path) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: loading runs the initializers of NVIDIA's library, or of the file that
                // the user named instead. Each function has its signature from NVIDIA's header, and
                // the table keeps the library loaded.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    Ok(Self {
                        $($field: *library.get(stringify!($symbol))?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}
pub(super) use dynamic_api;

/// Declares the owner of a raw handle, which the table's function `$destroy` releases.
macro_rules! handle {
    ($name:ident, $raw:ty, $destroy:ident) => {
        pub struct $name(pub $raw);

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is owned and not used again. A failure here has no remedy.
                let _ = unsafe { (get_api().$destroy)(self.0) };
            }
        }
    };
}
pub(super) use handle;
