//! Prints the modules that the CUDA backend needs, as JSON, for `kernels/ptx/build.py`.

fn main() -> serde_json::Result<()> {
    serde_json::to_writer(
        std::io::stdout().lock(),
        &charrnn::list_cuda_modules().recipes,
    )
}
