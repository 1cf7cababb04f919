//! Verifies that a device computes the right results.
//!
//! Each module of `checks` runs some kernels and returns their error against a reference. `suite`
//! runs them on fixed `cases` for `charrnn check`, against burn wherever burn has the operation.
//! `startup_check` runs them at a job's own dimensions, against the much faster CPU backend.
//! `report` adds repeatability and speed, for `charrnn check --report`.

mod burn_reference;
mod cases;
mod checks;
mod comparison;
#[cfg(feature = "cuda")]
pub mod cuda_modules;
mod random_model;
pub mod report;
mod startup_check;
pub mod suite;
mod training_step;
#[cfg(feature = "wgpu")]
pub mod wgsl;

pub use startup_check::run_startup_check;
