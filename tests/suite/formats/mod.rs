//! Tests of `src/formats`.

mod model_files;
mod onnx;
mod pytorch;
