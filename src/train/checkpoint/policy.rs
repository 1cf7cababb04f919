//! Decides when a run's two files are replaced, and writes them. No other training code does.
//! [`choose_actions`] is the whole policy.

use std::path::Path;

use super::output_paths::OutputPaths;
use super::state::TrainerState;
use super::tensors::{update_best_model, write_checkpoint};
use crate::error::{Error, Result};
use crate::formats::safetensors::OutputLock;
use crate::message::{Message, OptionName, message};
use crate::model::{Model, TrainingMetadata};
use crate::train::trainer::Trainer;

/// How the latest weights compare with the unigram baseline.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WeightStatus {
    BeatsBaseline,
    /// They do not beat it, but the run is unfinished and they still may.
    Undertrained,
    /// They have diverged or finished without beating it, or the device is lost.
    Failed,
}

pub struct SaveRequest<'a> {
    pub status: WeightStatus,
    /// The best validated model or, before any validation, the latest if it beats the baseline.
    pub model: Option<&'a Model>,
    /// Whether no later save will follow.
    pub is_last: bool,
}

/// Whose model the model file holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    ThisRun,
    /// Another run's, which `force` allows replacing.
    Replaceable,
    /// Another run's, without `force`.
    Protected,
}

#[derive(Clone)]
struct ModelFile {
    owner: Owner,
    /// This is `None` if the file does not load as a model.
    fingerprint: Option<u64>,
    metadata: TrainingMetadata,
}

impl ModelFile {
    fn new(model: Option<&Model>, owner: Owner) -> Self {
        let metadata = model.and_then(|model| model.training_metadata.clone());
        Self {
            owner,
            fingerprint: model.map(Model::compute_fingerprint),
            metadata: metadata.unwrap_or_default(),
        }
    }

    /// Reads the file at `path`, if there is one, as another run's model.
    fn read(path: &Path, force: bool) -> Option<Self> {
        let owner = if force {
            Owner::Replaceable
        } else {
            Owner::Protected
        };
        path.exists()
            .then(|| Self::new(Model::load(path).ok().as_ref(), owner))
    }

    /// Returns whether the run of `state` wrote this file, or was told to replace it.
    fn is_known_to(&self, state: &TrainerState) -> bool {
        match (&state.model_fingerprints, self.fingerprint) {
            (Some(known), Some(fingerprint)) => known.contains(&fingerprint),
            (Some(known), None) => state.replaces_model && known.is_empty(),
            // A version 1 checkpoint has no fingerprints.
            (None, _) => {
                let is_same_run = self.metadata.seed == state.seed
                    && self.metadata.text_chars == state.dataset_config.count_chars()
                    && self.metadata.steps == state.get_best_step().unwrap_or(state.plan.step);
                state.replaces_model || is_same_run
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckpointAction {
    Write,
    /// Replace the best model in the checkpoint, and keep its older training state.
    UpdateBestModel,
    Keep,
}

/// Returns whether `candidate` replaces the model file, and what happens to the checkpoint.
fn choose_actions(
    saver: &Saver,
    status: WeightStatus,
    step: u64,
    candidate: Option<&ModelFile>,
) -> (bool, CheckpointAction) {
    let writes_model = match (&saver.model_file, candidate) {
        (_, None) => false,
        (None, Some(_)) => true,
        (Some(file), Some(candidate)) => {
            let (old, new) = (&file.metadata, &candidate.metadata);
            match file.owner {
                Owner::Protected => false,
                Owner::Replaceable => new.is_finished(),
                // The weights are the same, so only the metadata can need an update.
                Owner::ThisRun if file.fingerprint == candidate.fingerprint => {
                    new.is_finished() && (!old.is_finished() || old.steps != new.steps)
                }
                // A validated candidate is the best model so far.
                Owner::ThisRun if new.val_loss.is_some() => true,
                Owner::ThisRun if new.is_finished() && (!old.is_finished() || saver.force) => true,
                // Without validation, later weights can be worse than earlier ones.
                Owner::ThisRun => old.sample_loss.is_none() || new.sample_loss < old.sample_loss,
            }
        }
    };
    let checkpoint_action = match (status, saver.checkpoint_step) {
        (WeightStatus::BeatsBaseline, saved) if saved != Some(step) || writes_model => {
            CheckpointAction::Write
        }
        (WeightStatus::Undertrained, _) if !saver.paths.checkpoint.exists() => {
            CheckpointAction::Write
        }
        (_, Some(_)) if writes_model => CheckpointAction::UpdateBestModel,
        _ => CheckpointAction::Keep,
    };
    (writes_model, checkpoint_action)
}

pub struct Saver {
    paths: OutputPaths,
    _lock: OutputLock,
    force: bool,
    model_file: Option<ModelFile>,
    /// The metadata of the model that was in the file when this call began.
    pub previous_metadata: Option<TrainingMetadata>,
    /// The step that the checkpoint holds, if it is this run's.
    pub checkpoint_step: Option<u64>,
    /// Whether this call has written a model that the checkpoint does not list.
    is_model_orphaned: bool,
}

impl Saver {
    /// Refuses to continue a `resumed` run whose model file holds another model, unless `force`.
    pub fn new(
        paths: OutputPaths,
        lock: OutputLock,
        resumed: Option<&TrainerState>,
        force: bool,
    ) -> Result<Self> {
        let mut model_file = ModelFile::read(&paths.model, force);
        if let (Some(file), Some(state)) = (&mut model_file, resumed) {
            if file.is_known_to(state) {
                file.owner = if state.replaces_model {
                    Owner::Replaceable
                } else {
                    Owner::ThisRun
                };
            } else if !force {
                let problem = message![
                    "it is not the model of the run being resumed; move it away, replace it with ",
                    format_resume_with_force(),
                    ", or start from it with ",
                    OptionName("init_from"),
                ];
                return Err(Error::file(&paths.model, problem));
            }
        }
        Ok(Self {
            paths,
            _lock: lock,
            force,
            previous_metadata: model_file.as_ref().map(|file| file.metadata.clone()),
            model_file,
            checkpoint_step: resumed.map(|state| state.plan.step),
            is_model_orphaned: false,
        })
    }

    fn get_owner(&self) -> Option<Owner> {
        self.model_file.as_ref().map(|file| file.owner)
    }

    /// Returns the step of the model file's weights, if they are this run's.
    pub fn get_model_step(&self) -> Option<u64> {
        let file = self.model_file.as_ref()?;
        (file.owner == Owner::ThisRun).then_some(file.metadata.steps)
    }

    /// Writes the checkpoint first, so that it lists the model. If that fails in the last save,
    /// the model is still written, because it would otherwise be lost.
    pub fn save(
        &mut self,
        request: SaveRequest,
        state: &mut TrainerState,
        trainer: &mut Trainer,
    ) -> Result<()> {
        // Another process may have replaced or removed the model file since the last save.
        let current_file = ModelFile::read(&self.paths.model, self.force);
        let get_fingerprint = |file: &Option<ModelFile>| file.as_ref().map(|file| file.fingerprint);
        if get_fingerprint(&current_file) != get_fingerprint(&self.model_file) {
            self.model_file = current_file;
        }

        let candidate = request
            .model
            .map(|model| ModelFile::new(Some(model), Owner::ThisRun));
        let (writes_model, checkpoint_action) =
            choose_actions(self, request.status, state.plan.step, candidate.as_ref());
        let candidate = candidate.filter(|_| writes_model);
        // Another run's model is unlisted once it is replaced, so it is safe if it is copied back.
        state.replaces_model = self.get_owner() == Some(Owner::Replaceable) && !writes_model;
        let lists_old_model = state.replaces_model || self.get_owner() == Some(Owner::ThisRun);
        let listed_files = (self.model_file.iter().filter(|_| lists_old_model)).chain(&candidate);
        state.model_fingerprints = Some(listed_files.filter_map(|file| file.fingerprint).collect());

        let path = &self.paths.checkpoint;
        let checkpoint_result = match (checkpoint_action, request.model) {
            (CheckpointAction::Write, model) => write_checkpoint(path, state, trainer, model)
                .inspect(|()| self.checkpoint_step = Some(state.plan.step)),
            (CheckpointAction::UpdateBestModel, Some(model)) => {
                update_best_model(path, state, trainer, model)
            }
            _ => Ok(()),
        };
        let model_result = match request.model {
            Some(model) if writes_model && (checkpoint_result.is_ok() || request.is_last) => {
                model.save(&self.paths.model).inspect(|()| {
                    self.model_file = candidate;
                    self.is_model_orphaned =
                        checkpoint_result.is_err() || self.checkpoint_step.is_none();
                })
            }
            Some(_) if self.get_owner() == Some(Owner::Protected) => Err(Error::file(
                &self.paths.model,
                "another file was put there during the run",
            )),
            _ => Ok(()),
        };
        checkpoint_result.and(model_result)
    }

    /// Returns a clause that says what each file holds.
    pub fn describe_saved_files(&self) -> String {
        let model = self.paths.model.display();
        let checkpoint = self.paths.checkpoint.display();
        let model_clause = match self.get_model_step() {
            Some(step) => format!("{model} holds the model from step {step}"),
            None if self.model_file.is_some() => format!("{model} was not replaced"),
            None => "no model was saved".to_owned(),
        };
        match self.checkpoint_step {
            Some(step) => format!("{model_clause}, and {checkpoint} holds the run at step {step}"),
            None => model_clause,
        }
    }

    /// Returns how to continue after an error that the hyperparameters did not cause.
    pub fn format_resume_hint(&self, state: &TrainerState) -> Message {
        const CONTINUES: &str = " continues the run from its last save";
        let has_other_model = self.model_file.is_some() && self.get_model_step().is_none();
        if self.is_model_orphaned {
            let model = self.paths.model.display();
            message![
                OptionName("init_from"),
                format!(" {model} continues from the model")
            ]
        } else if self.checkpoint_step.is_none() {
            "the run has to start again".into()
        } else if has_other_model && !state.replaces_model {
            message![
                format_resume_with_force(),
                CONTINUES,
                " and replaces that file"
            ]
        } else {
            message![OptionName("resume"), CONTINUES]
        }
    }
}

fn format_resume_with_force() -> Message {
    message![OptionName("resume"), " ", OptionName("force")]
}
