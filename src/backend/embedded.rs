//! Source files of kernels and shaders, embedded in the binary.

pub struct File {
    pub name: &'static str,
    pub text: &'static str,
}

/// Embeds the [`File`]s with these names, each followed by `suffix`, from a directory of the package.
macro_rules! files {
    (directory: $directory:literal, suffix: $suffix:literal, $($name:literal,)*) => {
        &[$($crate::backend::embedded::File {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $directory, "/", $name, $suffix)),
        }),*]
    };
}
pub(super) use files;
