//! Matrix multiplication. `pack` quantizes the inputs into a `packed` format, and a `microkernel`
//! from the `kernel_set` multiplies them, one `tile` at a time.

pub mod cblas;
mod instruction_sets;
pub mod kernel_set;
pub mod microkernel;
pub mod pack;
pub mod packed;
mod quantize;
mod quantize_grouped;
mod quantize_i8;
pub mod tile;
