//! Reads and writes model files and resume files. The caller decides what to write, and when.

mod checksum;
mod header;
mod model_file;
mod ngram_tensors;
mod output_lock;
mod resume_file;
mod tensor_reader;
mod tensor_writer;

pub use ngram_tensors::TrieTensors;
pub use output_lock::OutputLock;
pub use resume_file::{ResumeDims, ResumeFile, ResumeTensor, TensorGroup, write_resume_file};
