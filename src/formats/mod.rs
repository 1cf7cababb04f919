//! File formats: model and resume files in safetensors, and ONNX export.

pub mod atomic_file;
mod onnx;
pub mod safetensors;
