//! The training loop.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::checkpoint::{
    BestValidation, ModelLoss, SaveRequest, Saver, TrainerState, WeightStatus,
};
use super::dataset::Dataset;
use super::loader::DataLoader;
use super::metrics::Metrics;
use super::model_selection::select_weights_and_scale;
use super::options::TrainOptions;
use super::plan::{DatasetStats, DeviceCapacity, EpochProgress, build_training_plan};
use super::preview::PreviewSampler;
use super::report::{Event, LossPoint, TrainPlan};
use super::scheduler::{EventScheduler, ResetTiming, ScheduledActions, ValidationScope};
use super::trainer::{StepParams, Trainer};
use super::validation::{EvalSet, MIN_RELIABLE_CHARS, is_diverged};
use crate::error::{Error, Result};
use crate::model::Model;

const DEFAULT_SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// The multiplier on the n-gram learning rate of a fine-tune without domain shift.
const FINE_TUNE_NGRAM_LR_FACTOR: f64 = 0.5;

/// The caller's callback, and whether it has asked the run to stop.
pub struct EventSink<'a> {
    pub callback: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
    pub is_stop_requested: bool,
}

impl EventSink<'_> {
    fn emit_event(&mut self, event: Event) {
        self.is_stop_requested |= (self.callback)(event).is_break();
    }
}

/// What has been measured of the weights since the last step.
#[derive(Default)]
pub struct Measurements {
    passed_validation: bool,
    training_sample_loss: Option<f64>,
}

pub struct Run<'a> {
    pub options: &'a TrainOptions,
    pub trainer: Trainer,
    pub dataset: Dataset,
    pub stats: DatasetStats,
    pub state: TrainerState,
    pub description: TrainPlan,
    pub metrics: Metrics,
    pub measurements: Measurements,
    /// This is present whenever `state.best` is.
    pub best_model: Option<Model>,
    pub saver: Option<Saver>,
    pub previews: PreviewSampler,
    pub events: EventSink<'a>,
    /// Whether the run ended before its time limit because a cycle did not improve.
    pub early_stopped: bool,
}

impl Run<'_> {
    /// Trains until the schedule ends or the callback stops the run.
    pub fn train(&mut self) -> Result<()> {
        self.events.emit_event(Event::Planned(&self.description));
        let values = self.state.plan.hyperparameters;
        let validation = self.dataset.eval_sets.validation.as_ref();
        let mut scheduler = EventScheduler::new(
            &self.state.plan.schedule,
            validation.map_or(&[], |set| &set.segments),
            self.description.micro_batch_size,
            values.tokens_per_step(),
        );
        scheduler.val_every = self.options.val_every;
        let mut loader = DataLoader::new(self.state.seed, values.seq_len);
        let save_interval = self.options.save_every.unwrap_or(DEFAULT_SAVE_INTERVAL);
        let mut last_save = Instant::now();
        self.metrics.overhead = self.metrics.get_elapsed();

        while self.should_continue() {
            if self.state.plan.schedule.needs_restart() {
                self.start_next_cycle()?;
            }
            self.reset_ngram_table_if_due()?;
            let actions = self.run_step(&mut loader, &mut scheduler)?;
            if actions.adds_curve_point || self.metrics.is_readback_due() {
                self.read_training_loss()?;
            }
            self.metrics
                .update_progress(&self.state.plan, self.stats.train_chars);
            self.state.seconds = self.metrics.progress.total_seconds;
            self.events
                .emit_event(Event::Stepped(&self.metrics.progress));

            let overhead_start = Instant::now();
            if actions.updates_average && self.state.plan.hyperparameters.averages_weights {
                let count = &mut self.state.plan.schedule.averaged_count;
                self.trainer.update_average(*count)?;
                *count = count.saturating_add(1);
            }
            if self.previews.is_finished() {
                self.emit_preview();
            }
            if actions.adds_curve_point {
                self.add_curve_point(actions.validation)?;
            }
            if self.should_stop_early() {
                self.state.plan.schedule.stop_early();
                self.early_stopped = true;
            }
            if self.should_continue() && actions.validation.is_some() && self.previews.is_ready() {
                let model = self.read_model(1.0, ModelLoss::Unmeasured)?;
                self.previews.start(model, self.metrics.progress);
            }
            if self.should_continue() && last_save.elapsed() >= save_interval {
                self.save_periodically()?;
                last_save = Instant::now();
            }
            self.metrics.overhead += overhead_start.elapsed();
        }
        self.read_training_loss()
    }

    fn should_continue(&self) -> bool {
        !self.events.is_stop_requested && !self.state.plan.schedule.is_finished()
    }

    /// Returns whether a whole cycle under a time limit has not improved on the best model.
    fn should_stop_early(&self) -> bool {
        let plan = &self.state.plan;
        let cycle_start = plan
            .step
            .saturating_sub(plan.schedule.count_cycle_steps_done());
        plan.schedule.get_time_limit_seconds().is_some()
            && plan.schedule.needs_restart()
            && self
                .state
                .get_best_step()
                .is_some_and(|step| step <= cycle_start)
    }

    fn start_next_cycle(&mut self) -> Result<()> {
        let device = DeviceCapacity::from_throughput(self.state.get_mean_throughput());
        let no_changes = TrainOptions::default();
        self.state.plan =
            build_training_plan(&self.stats, &no_changes, device, Some(&self.state.plan));
        self.events
            .emit_event(Event::Restarted(&self.metrics.progress));
        let Trainer {
            handles, backend, ..
        } = &mut self.trainer;
        handles.rebuild_step_programs(&mut **backend, &self.state.plan.hyperparameters)
    }

    /// Returns `None` without an n-gram table, or until a time limit can be converted to steps.
    fn get_ngram_progress(&self) -> Option<EpochProgress> {
        let plan = &self.state.plan;
        let seconds_per_step = self.metrics.get_wall_seconds_per_step(plan.step);
        let steps_left = plan.schedule.estimate_cycle_steps_left(seconds_per_step)?;
        let progress = plan.get_epoch_progress(self.stats.train_chars, steps_left);
        (plan.hyperparameters.ngram_rows > 0).then_some(progress)
    }

    fn reset_ngram_table_if_due(&mut self) -> Result<()> {
        if let Some(progress) = self.get_ngram_progress()
            && self.state.plan.ngram_resets.advance(progress)
        {
            self.state.loader.start_next_epoch();
            if !self.state.is_fine_tune() {
                self.trainer.reset_ngram_table()?;
            }
        }
        Ok(())
    }

    fn run_step(
        &mut self,
        loader: &mut DataLoader,
        scheduler: &mut EventScheduler,
    ) -> Result<ScheduledActions> {
        let state = &mut self.state;
        let is_table_frozen = state.is_fine_tune() && !state.plan.ngram_resets.is_last_epoch();
        // The n-gram learning rate does not decay, because Adagrad's steps shrink anyway.
        let ngram_lr_scale = state
            .plan
            .domain_shift
            .interpolate_factor(FINE_TUNE_NGRAM_LR_FACTOR) as f32;
        let params = StepParams {
            seed: state.seed,
            index: state.plan.step,
            lr_scale: state.plan.schedule.get_lr_scale(),
            ngram_lr_scale: if is_table_frozen { 0.0 } else { ngram_lr_scale },
        };
        let Dataset { corpus, split, .. } = &self.dataset;
        self.trainer.run_step(params, |batch, indices| {
            loader.fill_micro_batch(corpus, split, &mut state.loader, batch, indices);
        })?;
        self.measurements = Measurements::default();

        state.plan.step += 1;
        let step = state.plan.step;
        let elapsed_seconds = self.metrics.get_elapsed().as_secs_f64();
        let seconds_per_step = self.metrics.get_seconds_per_step(step);
        let interval =
            scheduler.advance_schedule(&mut state.plan.schedule, elapsed_seconds, seconds_per_step);
        let progress = self
            .get_ngram_progress()
            .filter(|_| !self.state.is_fine_tune());
        let resets = progress.map(|progress| ResetTiming {
            steps_per_reset: progress.steps_per_epoch,
            is_reset_next: self.state.plan.ngram_resets.is_due(progress),
        });
        Ok(scheduler.get_due_actions(interval, step, resets))
    }

    fn read_training_loss(&mut self) -> Result<()> {
        let plan = &self.state.plan;
        if self.metrics.has_unread_steps(plan) {
            self.metrics
                .record_readback(self.trainer.take_loss()?, plan);
        }
        if self.metrics.has_diverged(plan) {
            let problem = format!(
                "the loss or the gradient had exploded by step {}",
                plan.step
            );
            return Err(Error::diverged(problem));
        }
        Ok(())
    }

    fn add_curve_point(&mut self, scope: Option<ValidationScope>) -> Result<()> {
        let mut point = LossPoint {
            step: self.state.plan.step,
            train_loss: self.metrics.take_point_loss(),
            ..LossPoint::default()
        };
        let Dataset {
            corpus, eval_sets, ..
        } = &self.dataset;
        let val_loss = match (scope, &eval_sets.validation_subset) {
            (None, _) => None,
            (Some(ValidationScope::Subset), Some(subset)) => {
                point.val_partial = true;
                Some(self.trainer.compute_loss(corpus, &subset.segments, 1.0)?)
            }
            _ if self.state.plan.schedule.get_cycle_progress() >= 1.0 => self.finish_cycle()?,
            _ => self.validate(1.0)?,
        };
        if let Some(loss) = val_loss {
            point.val_loss = loss.is_finite().then_some(loss);
            self.metrics.progress.val_loss = point.val_loss;
        }
        self.state.push_curve_point(point);
        self.events
            .emit_event(Event::Measured(&self.metrics.progress, point));
        Ok(())
    }

    /// Validates the cycle's final model. Without validation text, that is the weight average.
    fn finish_cycle(&mut self) -> Result<Option<f64>> {
        self.state.plan.schedule.averaged_count = 0;
        let Dataset {
            corpus, eval_sets, ..
        } = &self.dataset;
        let Some(set) = (eval_sets.validation_subset.as_ref()).or(eval_sets.validation.as_ref())
        else {
            if let Some(average) = self.trainer.average.take() {
                self.trainer.write_weights(&average)?;
            }
            return Ok(None);
        };
        let last_weights = self.trainer.read_dense_weights()?;
        let logit_scale =
            select_weights_and_scale(&mut self.trainer, &last_weights, corpus, &set.segments)?;
        let val_loss = self.validate(logit_scale)?;
        // Training continues from the last weights, so that it never depends on validation text.
        self.trainer.write_weights(&last_weights)?;
        self.measurements.training_sample_loss = None;
        Ok(val_loss)
    }

    /// Scores the validation text, if there is any, and keeps the model if it is the best so far.
    fn validate(&mut self, logit_scale: f32) -> Result<Option<f64>> {
        let Dataset {
            corpus, eval_sets, ..
        } = &self.dataset;
        let Some(set) = &eval_sets.validation else {
            return Ok(None);
        };
        let loss = self
            .trainer
            .compute_loss(corpus, &set.segments, logit_scale)?;
        let is_too_small = set.scored_chars < MIN_RELIABLE_CHARS;
        let has_passed = set.beats_baseline(loss)
            || (is_too_small && loss.is_finite() && self.beats_training_baseline()?);
        self.measurements.passed_validation = has_passed;

        let is_best = (self.state.best).is_none_or(|BestValidation(_, best_loss)| loss < best_loss);
        if has_passed && is_best && self.metrics.is_stable() {
            // The old model is dropped first, so that there is never more than one copy.
            self.best_model = None;
            self.state.best = None;
            self.best_model = Some(self.read_model(logit_scale, ModelLoss::Validation(loss))?);
            self.state.best = Some(BestValidation(self.state.plan.step, loss));
            self.state.best_logit_scale = Some(logit_scale);
        }
        Ok(Some(loss))
    }

    /// Waits for the pending preview, if there is one, and passes it to the callback.
    pub fn emit_preview(&mut self) {
        if let Some((progress, text)) = self.previews.wait_for_preview() {
            self.events.emit_event(Event::Sampled(&progress, &text));
        }
    }

    pub fn compute_training_sample_loss(&mut self) -> Result<f64> {
        if let Some(loss) = self.measurements.training_sample_loss {
            return Ok(loss);
        }
        self.read_training_loss()?;
        let EvalSet { segments, .. } = &self.dataset.eval_sets.training_sample;
        let loss = self
            .trainer
            .compute_loss(&self.dataset.corpus, segments, 1.0)?;
        Ok(*self.measurements.training_sample_loss.insert(loss))
    }

    fn beats_training_baseline(&mut self) -> Result<bool> {
        let loss = self.compute_training_sample_loss()?;
        Ok(self.dataset.eval_sets.training_sample.beats_baseline(loss))
    }

    /// Returns the weights on the device as a model.
    pub fn read_model(&mut self, logit_scale: f32, loss: ModelLoss) -> Result<Model> {
        let step = self.state.plan.step;
        let weights = self.trainer.read_weights(logit_scale)?;
        if !weights.is_finite() {
            return Err(Error::diverged(format!(
                "the weights are not finite at step {step}"
            )));
        }
        Ok(self
            .state
            .build_model(&self.dataset, weights, step, Some(logit_scale), loss))
    }

    pub fn get_weight_status(&mut self) -> Result<WeightStatus> {
        if self.measurements.passed_validation || self.beats_training_baseline()? {
            return Ok(WeightStatus::BeatsBaseline);
        }
        let loss = self.compute_training_sample_loss()?;
        if self.state.plan.schedule.is_finished() || is_diverged(loss, self.stats.vocab_size) {
            return Ok(WeightStatus::Failed);
        }
        Ok(WeightStatus::Undertrained)
    }

    /// Returns the latest model if it beats the baseline and the run has had no full validation.
    pub fn read_unvalidated_model(&mut self, status: WeightStatus) -> Result<Option<Model>> {
        let has_validated = self.state.get_last_val_loss().is_some() || self.best_model.is_some();
        if status != WeightStatus::BeatsBaseline || has_validated {
            return Ok(None);
        }
        let loss = self.compute_training_sample_loss()?;
        self.read_model(1.0, ModelLoss::TrainingSample(loss))
            .map(Some)
    }

    /// Saves the run. A file error does not end it, because the next save may succeed.
    fn save_periodically(&mut self) -> Result<()> {
        if self.saver.is_none() {
            return Ok(());
        }
        let status = self.get_weight_status()?;
        let unvalidated_model = self.read_unvalidated_model(status)?;
        let request = SaveRequest {
            status,
            model: self.best_model.as_ref().or(unvalidated_model.as_ref()),
            is_last: false,
        };
        let saver = self.saver.as_mut().expect("the run has an output");
        match saver.save(request, &mut self.state, &mut self.trainer) {
            Err(error @ (Error::Io { .. } | Error::File { .. })) => {
                self.events.emit_event(Event::SaveFailed(&error));
                Ok(())
            }
            result => result,
        }
    }
}
