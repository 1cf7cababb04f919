//! Ends a run: the last save, then the result or an error that says how to continue.

use super::checkpoint::{ModelLoss, SaveRequest, Saver, WeightStatus};
use super::plan::get_lr_ratio;
use super::report::{Progress, Trained};
use super::run::Run;
use crate::error::{Error, Result};
use crate::message::{Message, OptionName, message};
use crate::model::Model;
use crate::optim::OptimizerConfig;

pub fn complete_run(mut run: Run) -> Result<Trained> {
    match run.train().and_then(|()| save_final_model(&mut run)) {
        Ok((model, failure)) => Ok(build_result(run, model, failure)),
        Err(error) => Err(save_best_after_error(&mut run, error)),
    }
}

/// Returns the run's model and, if it has failed to beat the baseline, the explanation.
fn save_final_model(run: &mut Run) -> Result<(Model, Option<Message>)> {
    let is_finished = run.state.plan.schedule.is_finished();
    let status = run.get_weight_status()?;
    let unvalidated_model = run.read_unvalidated_model(status)?;
    let mut model = run.best_model.clone().or(unvalidated_model);
    let misses_baseline = status != WeightStatus::BeatsBaseline || (is_finished && model.is_none());
    let has_failed = status == WeightStatus::Failed || (is_finished && misses_baseline);

    if let Some(model) = model.as_mut().filter(|_| is_finished && !has_failed) {
        model.training_metadata.get_or_insert_default().finished = Some(true);
        if run.state.plan.step > run.metrics.first_step {
            // The last preview is sampled while the files are written.
            run.emit_preview();
            run.previews.start(model.clone(), run.metrics.progress);
        }
    }
    if let Some(saver) = run.saver.as_mut().filter(|_| run.state.plan.step > 0) {
        let request = SaveRequest {
            status: if has_failed {
                WeightStatus::Failed
            } else {
                status
            },
            model: model.as_ref(),
            is_last: true,
        };
        saver.save(request, &mut run.state, &mut run.trainer)?;
    }
    run.emit_preview();

    // A run that is stopped in its first steps has not failed, unless a hyperparameter is extreme.
    let fix = suggest_hyperparameter_fix(&run.state.plan.hyperparameters.optimizer_config);
    let failure = (has_failed || (misses_baseline && fix.is_some()))
        .then(|| explain_baseline_failure(run, status, fix))
        .transpose()?;
    if let Some(model) = model {
        return Ok((model, failure));
    }
    let loss = run.compute_training_sample_loss()?;
    Ok((
        run.read_model(1.0, ModelLoss::TrainingSample(loss))?,
        failure,
    ))
}

fn explain_baseline_failure(
    run: &mut Run,
    status: WeightStatus,
    fix: Option<Message>,
) -> Result<Message> {
    let fits_training_text = status == WeightStatus::BeatsBaseline;
    let validation_losses = run
        .state
        .get_last_val_loss()
        .zip(run.description.baseline_loss);
    let ((loss, baseline), text) = match validation_losses.filter(|_| fits_training_text) {
        Some(losses) => (losses, "the held-out text"),
        None => {
            let baseline = run.dataset.eval_sets.training_sample.baseline_loss;
            (
                (run.compute_training_sample_loss()?, baseline),
                "its training text",
            )
        }
    };
    let default_fix = if fits_training_text && run.metrics.progress.epochs > 1.0 {
        let condition = "more text or, if the held-out text is unlike the rest, ";
        message![condition, OptionName("val_fraction"), " 0"]
    } else {
        "a longer run".into()
    };
    let cause = format!(
        "at step {} the model is no better than the unigram baseline (a loss of {loss:.3} against \
         {baseline:.3} on {text})",
        run.state.plan.step
    );
    Ok(format_retry_hint(
        run,
        cause.into(),
        fix.unwrap_or(default_fix),
    ))
}

/// Returns `cause`, what the files hold, and how to retry with `fix`.
fn format_retry_hint(run: &Run, cause: Message, fix: Message) -> Message {
    let Some(saver) = &run.saver else {
        return message![cause, ". Try ", fix];
    };
    let saved_files = saver.describe_saved_files();
    let mut hint = message![cause, "; ", saved_files, ". Repeat the command with "];
    let has_written = saver.checkpoint_step.is_some() || saver.get_model_step().is_some();
    if has_written && !run.options.resume && !run.options.force {
        hint = message![hint, OptionName("force"), " and "];
    }
    message![hint, fix]
}

fn suggest_lower_lr(config: &OptimizerConfig) -> Message {
    /// This is a quarter of the usual learning rate, and trains any text.
    const SAFE_LR: f32 = 0.0125;
    let lr = (config.lr / 4.0).min(SAFE_LR);
    message!["a lower ", OptionName("lr"), format!(", such as {lr:.2e}")]
}

/// Returns the change to make, if the learning rate or the weight decay is high enough to blame.
fn suggest_hyperparameter_fix(config: &OptimizerConfig) -> Option<Message> {
    /// This is above any default learning rate for Muon.
    const HIGH_LR: f64 = 0.25;
    /// This is about three times the largest default.
    const HIGH_WEIGHT_DECAY: f32 = 1.0;
    /// If a step removes this fraction of each weight, nothing learned lasts.
    const HIGH_DECAY_PER_STEP: f32 = 0.1;

    let is_lr_high = f64::from(config.lr) > HIGH_LR * get_lr_ratio(config.optimizer);
    let is_decay_high = config.weight_decay > HIGH_WEIGHT_DECAY
        && config.lr * config.weight_decay > HIGH_DECAY_PER_STEP;
    let lower_decay = message!["a lower ", OptionName("weight_decay"), ", such as 0.1"];
    match (is_lr_high, is_decay_high) {
        (true, true) => Some(message![suggest_lower_lr(config), ", and ", lower_decay]),
        (true, false) => Some(suggest_lower_lr(config)),
        (false, true) => Some(lower_decay),
        (false, false) => None,
    }
}

/// Saves the best model, and returns `error` with what the files hold and how to continue.
fn save_best_after_error(run: &mut Run, error: Error) -> Error {
    if let (Some(saver), Some(model)) = (&mut run.saver, &run.best_model) {
        let request = SaveRequest {
            status: WeightStatus::Failed,
            model: Some(model),
            is_last: true,
        };
        // The message says what the files hold, whether or not this succeeds.
        saver.save(request, &mut run.state, &mut run.trainer).ok();
    }
    let append_hint = |cause: Message, saver: &Saver| {
        let hint = saver.format_resume_hint(&run.state);
        message![cause, "; ", saver.describe_saved_files(), "; ", hint]
    };
    match (error, &run.saver) {
        (Error::Diverged(cause), _) => {
            let config = &run.state.plan.hyperparameters.optimizer_config;
            let fix = suggest_hyperparameter_fix(config).unwrap_or(suggest_lower_lr(config));
            let cause = message!["training diverged: ", cause];
            Error::diverged(format_retry_hint(run, cause, fix))
        }
        (Error::Device(cause) | Error::OutOfMemory(cause), Some(saver)) => {
            Error::device(append_hint(cause, saver))
        }
        (Error::Io { path, cause }, Some(saver)) => Error::file(
            &path,
            append_hint(format!("cannot save: {cause}").into(), saver),
        ),
        (Error::File { path, problem }, Some(saver)) => Error::file(
            &path,
            append_hint(message!["cannot save: ", problem], saver),
        ),
        (error, _) => error,
    }
}

/// Scores `model` on the contiguous section. This overwrites the weights on the device.
fn compute_section_loss(run: &mut Run, model: &Model, model_step: u64) -> Option<f64> {
    let section = run.dataset.eval_sets.section.as_ref()?;
    let mut weights = model.weights.clone();
    // The device already holds the last step's n-gram table.
    weights
        .ngrams
        .take_if(|_| model_step == run.state.plan.step);
    // The run is saved, so losing the device now only costs this figure.
    run.trainer.write_weights(&weights).ok()?;
    let corpus = &run.dataset.corpus;
    run.trainer
        .compute_loss(corpus, &section.segments, 1.0)
        .ok()
}

fn build_result(mut run: Run, model: Model, failure: Option<Message>) -> Trained {
    run.metrics
        .update_progress(&run.state.plan, run.stats.train_chars);
    let progress = run.metrics.progress;
    let metadata = model.training_metadata.clone().unwrap_or_default();
    let interrupted = !run.state.plan.schedule.is_finished();
    let section_loss = (!interrupted && failure.is_none())
        .then(|| compute_section_loss(&mut run, &model, metadata.steps))
        .flatten();

    let saver = run.saver.as_ref();
    let saved = saver.is_some_and(|saver| saver.get_model_step() == Some(metadata.steps));
    let replaced = saver.and_then(|saver| saver.previous_metadata.as_ref());
    let is_start_loss_comparable = match run.dataset.eval_sets.validation {
        Some(_) => metadata.val_loss.is_some() && !metadata.may_have_seen_validation,
        None => true,
    };
    let best_point = (run.state.curve.iter()).find(|point| point.step == metadata.steps);
    Trained {
        model,
        val_loss: metadata.val_loss.or(run.state.get_last_val_loss()),
        section_loss,
        loss: metadata.get_loss(),
        start_loss: run
            .state
            .pretrained_loss
            .filter(|_| is_start_loss_comparable),
        replaced_loss: replaced
            .filter(|old| saved && old.is_loss_comparable(&metadata))
            .and_then(|old| old.get_loss()),
        best_step: metadata.steps,
        train_loss: if metadata.steps == progress.step {
            progress.train_loss
        } else {
            best_point.and_then(|point| point.train_loss)
        },
        first_step: run.metrics.first_step,
        early_stopped: run.early_stopped,
        saved,
        saved_files: saver.map(Saver::describe_saved_files),
        resumable: saver.is_some_and(|saver| saver.checkpoint_step.is_some()),
        interrupted,
        failure,
        overfits: !interrupted
            && metadata
                .val_loss
                .is_some_and(|best| is_overfitted(best, &progress)),
        plan: run.description,
        progress,
        curve: run.state.curve,
    }
}

fn is_overfitted(best_val_loss: f64, progress: &Progress) -> bool {
    /// A last validation loss above this multiple of the best is not noise.
    const RISE_RATIO: f64 = 1.02;
    /// A validation loss above this multiple of the training loss, plus the margin, is a large gap.
    const GAP_RATIO: f64 = 1.4;
    const GAP_MARGIN: f64 = 0.05;
    /// In fewer epochs nothing is memorized, so a gap means that the held-out text differs.
    const MIN_EPOCHS: f64 = 2.0;

    let has_risen = progress.val_loss > Some(RISE_RATIO * best_val_loss);
    progress.train_loss.is_some_and(|train_loss| {
        let has_gap = best_val_loss > GAP_RATIO * train_loss + GAP_MARGIN;
        (has_risen && train_loss < best_val_loss) || (has_gap && progress.epochs > MIN_EPOCHS)
    })
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use super::*;
    use crate::train::setup::Setup;
    use crate::{Event, Length, Text, TrainOptions, train};

    #[test]
    fn best_model_saved_after_a_device_error_stays_resumable() {
        let directory = tempfile::tempdir().unwrap();
        let mut options = TrainOptions {
            texts: vec![Text::Memory(String::from_iter(
                (0..400).map(|n| format!("{n} foxes\n")),
            ))],
            output: Some(directory.path().join("model")),
            hidden: Some(16),
            length: Some(Length::Steps(10)),
            seed: Some(1),
            ..Default::default()
        };
        let mut callback = |_: Event| ControlFlow::Continue(());
        train(&options, callback).unwrap();

        options.resume = true;
        let setup = Setup::new(&options, true).unwrap();
        let mut run = setup.start_run(&mut callback).unwrap();
        run.train().unwrap();
        let error = save_best_after_error(&mut run, Error::device("lost")).to_string();
        assert!(error.contains("from step 20, and") && error.contains("at step 10"));
        drop(run);

        options.length = Some(Length::Steps(1));
        let trained = train(&options, callback).unwrap();
        assert!(trained.saved && trained.progress.step == 11 && trained.best_step == 20);
    }
}
