//! Moves a run's tensors between its device and its checkpoint.

use std::path::Path;

use super::state::TrainerState;
use crate::error::Result;
use crate::formats::safetensors::{
    ResumeFile, ResumeTensor, TensorGroup, TrieTensors, write_resume_file,
};
use crate::model::{Model, NgramTable, State, TensorRole, Weights};
use crate::ops::View;
use crate::train::trainer::Trainer;

/// Returns the device buffer of `group`, or `None` if the group is kept on the host.
fn get_device_buffer(trainer: &Trainer, group: TensorGroup) -> Option<View> {
    let handles = &trainer.handles;
    match group {
        TensorGroup::Current => Some(handles.pass.parameters.master),
        TensorGroup::FirstMoment => Some(handles.optimizer_state.first_moment),
        TensorGroup::SecondMoment => Some(handles.optimizer_state.second_moment),
        TensorGroup::Average | TensorGroup::Best => None,
    }
}

fn list_groups(state: &TrainerState) -> impl Iterator<Item = TensorGroup> {
    use TensorGroup::{Average, Best, Current, FirstMoment, SecondMoment};
    [Current, FirstMoment, SecondMoment]
        .into_iter()
        .chain((state.plan.schedule.averaged_count > 0).then_some(Average))
        .chain(state.best.map(|_| Best))
}

/// The tensors that Muon updates come last and have no second moment, so that buffer is shorter.
fn has_tensor(trainer: &Trainer, group: TensorGroup, role: TensorRole) -> bool {
    let second_moment_len = trainer.handles.optimizer_state.second_moment.len;
    group != TensorGroup::SecondMoment || trainer.get_layout().span(role).end <= second_moment_len
}

/// The table is most of the file, so the best table is stored only if it is not the current one.
fn has_best_table(state: &TrainerState) -> bool {
    state
        .get_best_step()
        .is_some_and(|step| step != state.plan.step)
}

fn get_table_values(model: &Model) -> &[i8] {
    let table = model.weights.ngrams.as_ref();
    &table.expect("the run has n-grams").values
}

fn list_tensors(trainer: &Trainer, state: &TrainerState) -> Vec<ResumeTensor> {
    use ResumeTensor::*;
    let values = &state.plan.hyperparameters;
    let mut tensors = vec![RecurrentState];
    for group in list_groups(state) {
        let roles = values
            .shape
            .roles()
            .filter(|role| has_tensor(trainer, group, *role));
        tensors.extend(roles.map(|role| Dense(group, role)));
    }
    if values.ngram_rows > 0 {
        tensors.extend([
            NgramContexts,
            TrieParents,
            TrieTokens,
            CurrentTable,
            TableSquaredGradients,
        ]);
        tensors.extend(has_best_table(state).then_some(BestTable));
    }
    tensors
}

/// Writes the run as it stands. `best_model` must be present if `state.best` is.
pub fn write_checkpoint(
    path: &Path,
    state: &TrainerState,
    trainer: &mut Trainer,
    best_model: Option<&Model>,
) -> Result<()> {
    let dims = state.plan.hyperparameters.get_resume_dims();
    let tensors = list_tensors(trainer, state);
    let recurrent_state = trainer.read_state()?;
    let trie = trainer.trie.as_deref().map(TrieTensors::from_trie);
    let get_best = || best_model.expect("the state has a best model");
    let get_trie = || trie.as_ref().expect("the run has n-grams");
    let ngram_optimizer = trainer.handles.ngram_optimizer;
    let get_views = || ngram_optimizer.expect("the run has n-grams");

    write_resume_file(path, state, dims, &tensors, |tensor, writer| match tensor {
        ResumeTensor::RecurrentState => writer.write_floats(&recurrent_state.values),
        ResumeTensor::Dense(group, role) => {
            match (get_device_buffer(trainer, group), &trainer.average) {
                (Some(buffer), _) => {
                    let layout = &trainer.handles.pass.parameters.layout;
                    writer.write_floats(&trainer.backend.read_tensor(layout, buffer, role)?)
                }
                (None, Some(average)) if group == TensorGroup::Average => {
                    writer.write_floats(&average[role])
                }
                (None, _) => writer.write_floats(&get_best().weights[role]),
            }
        }
        ResumeTensor::NgramContexts => writer.write_values(&recurrent_state.contexts),
        ResumeTensor::TrieParents => writer.write_values(&get_trie().parents),
        ResumeTensor::TrieTokens => writer.write_values(&get_trie().tokens),
        ResumeTensor::CurrentTable => {
            let (table, embed) = (get_views().table, dims.shape.embed);
            writer.write_values(&trainer.backend.read_table(table, embed, |value| value)?)
        }
        ResumeTensor::TableSquaredGradients => writer.write_floats(
            &trainer
                .backend
                .read_floats(get_views().squared_gradient_sums)?,
        ),
        ResumeTensor::BestTable => writer.write_values(get_table_values(get_best())),
    })
}

/// Replaces only the best model in the checkpoint at `path`. It does not use the device, which
/// may be lost.
pub fn update_best_model(
    path: &Path,
    latest_state: &TrainerState,
    trainer: &Trainer,
    best_model: &Model,
) -> Result<()> {
    let mut file = ResumeFile::open(path)?;
    let state = TrainerState {
        best: latest_state.best,
        best_logit_scale: latest_state.best_logit_scale,
        model_fingerprints: latest_state.model_fingerprints.clone(),
        ..file.parse_state()?
    };
    let dims = state.plan.hyperparameters.get_resume_dims();
    let tensors = list_tensors(trainer, &state);
    write_resume_file(
        path,
        &state,
        dims,
        &tensors,
        move |tensor, writer| match tensor {
            ResumeTensor::Dense(TensorGroup::Best, role) => {
                writer.write_floats(&best_model.weights[role])
            }
            ResumeTensor::BestTable => writer.write_values(get_table_values(best_model)),
            _ => writer.write_values(&file.read_values::<u8>(dims, tensor)?),
        },
    )
}

/// Uploads the checkpoint to the device, and returns its best weights if it has any.
pub fn restore_checkpoint(
    mut file: ResumeFile,
    state: &TrainerState,
    trainer: &mut Trainer,
) -> Result<Option<Weights>> {
    let dims = state.plan.hyperparameters.get_resume_dims();
    let mut recurrent_state = State::zero(dims.shape, dims.batch_size);
    recurrent_state.values = file.read_floats(dims, ResumeTensor::RecurrentState)?;
    let best_table = restore_ngrams(&mut file, state, trainer, &mut recurrent_state)?;
    trainer.write_state(&recurrent_state)?;

    let mut best_weights = None;
    for group in list_groups(state) {
        let mut weights = Weights::try_from_fn(dims.shape, |role| {
            if has_tensor(trainer, group, role) {
                file.read_floats(dims, ResumeTensor::Dense(group, role))
            } else {
                Ok(Vec::new())
            }
        })?;
        match (group, get_device_buffer(trainer, group)) {
            (TensorGroup::Current, _) => trainer.write_weights(&weights)?,
            (TensorGroup::Average, _) => trainer.average = Some(weights),
            (_, Some(buffer)) => {
                let layout = &trainer.handles.pass.parameters.layout;
                trainer.backend.write_tensors(layout, &[buffer], &weights)?;
            }
            (_, None) => {
                weights.ngrams = best_table.clone();
                best_weights = Some(weights);
            }
        }
    }
    Ok(best_weights)
}

/// Uploads the n-gram table, if the run has one, and fills in the contexts of `recurrent_state`.
/// Returns the table of the best weights.
fn restore_ngrams(
    file: &mut ResumeFile,
    state: &TrainerState,
    trainer: &mut Trainer,
    recurrent_state: &mut State,
) -> Result<Option<NgramTable>> {
    let Some(views) = trainer.handles.ngram_optimizer else {
        return Ok(None);
    };
    let dims = state.plan.hyperparameters.get_resume_dims();
    let trie = file.read_trie(dims)?;
    recurrent_state.contexts = file.read_values(dims, ResumeTensor::NgramContexts)?;
    if trie.rows() != dims.ngram_rows || !trie.contains_nodes(&recurrent_state.contexts) {
        return Err(file.to_error(format!(
            "invalid checkpoint: the trie's {} rows do not match settings.ngrams or \
             ngrams.contexts",
            trie.rows()
        )));
    }
    let table = file.read_values(dims, ResumeTensor::CurrentTable)?;
    let squared_gradient_sums = file.read_floats(dims, ResumeTensor::TableSquaredGradients)?;
    let backend = &mut *trainer.backend;
    backend.write_trie(views.trie, &trie)?;
    backend.write_table(views.table, dims.shape.embed, &table, |value| value)?;
    backend.write_floats(views.squared_gradient_sums, &squared_gradient_sums)?;
    trainer.trie = Some(trie.clone());

    let best_table = if has_best_table(state) {
        file.read_best_table(dims, trie)?
    } else {
        backend.read_ngrams(views.table, dims.shape.embed, &trie)?
    };
    Ok(Some(best_table))
}
