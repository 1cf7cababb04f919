//! The CPU backend: packed matmuls on the widest instruction set found at run time, on a thread
//! pool.
//!
//! `device` implements [`Backend`](super::Backend). `scheduler` starts each of the `operations`
//! when its dependencies have completed, with a `context` and scratch memory. `gemm` has the matmul
//! microkernels and their packed formats.

mod arena;
mod context;
mod device;
mod gemm;
mod math;
mod operations;
mod prefetch;
mod scheduler;
mod tasks;
mod vectors;

pub use device::FACTORY;
