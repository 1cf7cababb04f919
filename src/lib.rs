//! Train and sample character-level LSTMs and GRUs on CUDA, wgpu or the CPU.
//!
//! [`train()`] produces a [`Model`], and [`Model::load`] reads one. A model can
//! [`generate`](Model::generate), [`evaluate`](Model::evaluate), be run by a
//! [`stepper`](Model::stepper) one character at a time, and go [`to_burn`](Model::to_burn). Each
//! job picks one device through [`DeviceOptions`] and sizes itself to the memory that is free
//! there.
#![deny(unsafe_code, missing_docs)]
#![warn(clippy::undocumented_unsafe_blocks)]

mod backend;
mod bench;
mod conformance;
mod data;
mod error;
mod eval;
mod formats;
mod generate;
mod host_memory;
mod message;
mod model;
mod ops;
mod optim;
mod random;
mod runtime;
mod train;

pub use burn;

pub use backend::{
    BackendChoice, BackendKind, DeviceOptions, GpuProcess, Precision, prepare_process,
};
#[cfg(feature = "wgpu")]
pub use backend::{WgslShader, WgslTarget};
pub use bench::{Timing, Workload, bench};
#[cfg(feature = "cuda")]
pub use conformance::cuda_modules::list_cuda_modules;
pub use conformance::report::{ReportRow, run_device_report};
pub use conformance::suite::{CheckOptions, CheckRow, check};
#[cfg(feature = "wgpu")]
pub use conformance::wgsl::WgslJob;
pub use data::OutputFileKind;
pub use data::{Format, Label, Mode, ParseOptions, Text, ValSplit, quote, quote_char, unescape};
pub use error::{Error, Result};
pub use eval::UNKNOWN_CHAR_LOSS;
pub use eval::evaluator::{EvalOptions, Evaluation, Evaluator};
pub use eval::inspect::{Inspector, TokenInspection, TokenProbability, Unit};
pub use eval::novelty::Novelty;
pub use eval::score::{Part, Prediction, Score};
pub use generate::{
    FinishReason, GenerateOptions, Generator, LayerState, Prompt, RejectionCounts, SampleSummary,
    Session, Stepper, TextChunk,
};
pub use message::{Message, OptionName};
pub use model::reference::BurnModel;
pub use model::{Model, NamedTensor, Shape, TrainingMetadata};
pub use ops::Cell;
pub use optim::Optimizer;
pub use runtime::SelectedDevice;
pub use runtime::device_list::{DeviceInfo, Devices, devices};
pub use runtime::startup_progress::set_startup_listener;
pub use train::options::{
    BatchSize, BatchSizeLimit, Interval, Length, Ngrams, Preset, TrainOptions,
};
pub use train::report::{Event, LossPoint, Progress, TrainPlan, Trained};
pub use train::{plan_training, train};
