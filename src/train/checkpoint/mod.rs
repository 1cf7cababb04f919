//! A run's two files: the checkpoint (`FILE.resume`) and the model.

mod output_paths;
mod policy;
mod state;
mod tensors;

pub use self::output_paths::OutputPaths;
pub use self::policy::{SaveRequest, Saver, WeightStatus};
pub use self::state::{BestValidation, ModelLoss, TrainerState};
pub use self::tensors::restore_checkpoint;
