//! Everything before the first step: checks the output paths, loads the dataset, plans the run and
//! uploads its weights.

use std::ops::ControlFlow;
use std::sync::LazyLock;

use super::benchmark::measure_device_throughput;
use super::checkpoint::{
    BestValidation, ModelLoss, OutputPaths, Saver, TrainerState, restore_checkpoint,
};
use super::dataset::{Dataset, DatasetConfig};
use super::device_job::{FittedPlan, TrainingJob};
use super::loader::DataLoaderState;
use super::metrics::Metrics;
use super::ngram_table::{build_initial_table, is_prose};
use super::options::{Length, Ngrams, TrainOptions};
use super::plan::{
    DatasetStats, DeviceCapacity, Plan, PretrainedStats, build_training_plan, choose_default_shape,
};
use super::pretrained::PretrainedEvaluation;
use super::preview::PreviewSampler;
use super::programs::build_job_plan;
use super::report::{Event, TrainPlan};
use super::run::{EventSink, Measurements, Run};
use super::trainer::Trainer;
use crate::backend::{Backend, DeviceOptions, Precision};
use crate::conformance::run_startup_check;
use crate::data::{Mode, Text};
use crate::error::{Error, Result};
use crate::formats::safetensors::{OutputLock, ResumeFile};
use crate::message::{OptionName, message};
use crate::model::{Model, NgramTable, Weights};
use crate::random::generate_seed;
use crate::runtime::{
    KernelSelection, MemoryBudget, SelectedDevice, launch_job, preview_launch, require_host_memory,
};

pub struct Setup<'a> {
    options: &'a TrainOptions,
    device: DeviceOptions,
    dataset_config: DatasetConfig,
    dataset: Dataset,
    stats: DatasetStats,
    checkpoint: Option<(TrainerState, ResumeFile)>,
    saver: Option<Saver>,
}

impl<'a> Setup<'a> {
    /// Loads the inputs. If `saves`, it also locks the output.
    pub fn new(options: &'a TrainOptions, saves: bool) -> Result<Self> {
        let mut device = options.device.clone();
        let mut checkpoint = None;
        let mut saver = None;
        if let Some(paths) = OutputPaths::from_options(options) {
            let lock = saves
                .then(|| OutputLock::acquire(&paths.model))
                .transpose()?;
            paths.validate(options)?;
            if options.resume {
                let file = ResumeFile::open(&paths.checkpoint)?;
                let state = TrainerState::read(&file)?;
                state.require_matching_options(options)?;
                if state.precision == Precision::F32 {
                    device.precision = Precision::F32;
                }
                checkpoint = Some((state, file));
            }
            let state = checkpoint.as_ref().map(|(state, _)| state);
            saver = lock
                .map(|lock| Saver::new(paths, lock, state, options.force))
                .transpose()?;
        }
        if let Some(model) = &options.init_from {
            options.require_matching_shape(
                model.shape(),
                model.ngrams(),
                "the pretrained model",
            )?;
        }
        let mut dataset_config = match &checkpoint {
            Some((state, _)) => state.dataset_config.clone(),
            None => DatasetConfig::new(options, options.init_from.as_ref()),
        };
        let dataset = dataset_config.load_dataset(options)?;
        let mut setup = Self {
            options,
            device,
            stats: compute_stats(&dataset_config, &dataset, options),
            dataset_config,
            dataset,
            checkpoint,
            saver,
        };
        if let Some(model) = &options.init_from {
            setup = setup.evaluate_pretrained_model(model)?;
        }
        Ok(setup)
    }

    /// Sets up a fine-tune of `model` or, if a new model would do better, a run without it.
    fn evaluate_pretrained_model(mut self, model: &Model) -> Result<Self> {
        let options = self.options;
        let evaluation = PretrainedEvaluation::measure(model, &self.dataset, options)?;
        let default_shape = choose_default_shape(&self.stats, options.preset);
        let mut scratch_config = DatasetConfig::new(options, None);
        let inherits_mode = scratch_config.mode != self.dataset_config.mode;
        let is_reloadable = |text: &Text| match text {
            Text::Path(path) => path.is_file() || path.is_dir(),
            other => *other != Text::Stdin,
        };
        let can_discard = !inherits_mode
            || options
                .texts
                .iter()
                .chain(&options.val_texts)
                .all(is_reloadable);
        if !can_discard || !evaluation.should_discard(model, default_shape, options) {
            self.stats.ngram_rows = model.ngrams();
            self.stats.pretrained = Some(PretrainedStats {
                shape: model.shape(),
                domain_shift: evaluation.get_domain_shift(),
            });
            return Ok(self);
        }
        // The list mode came from the model, so only a text that looks like a list keeps it.
        let running_text = inherits_mode
            .then(|| scratch_config.load_dataset(options))
            .transpose()?;
        if let Some(dataset) = running_text.filter(|dataset| !dataset.looks_like_list) {
            (self.dataset_config, self.dataset) = (scratch_config, dataset);
        } else {
            let corpus = self.dataset.corpus.without_base_vocabulary();
            self.dataset_config.vocabulary = corpus.vocabulary().clone();
            self.dataset = Dataset::new(corpus, self.dataset.split);
        }
        self.stats = compute_stats(&self.dataset_config, &self.dataset, options);
        Ok(self)
    }

    fn get_pretrained_model(&self) -> Option<&'a Model> {
        self.stats.pretrained.and(self.options.init_from.as_ref())
    }

    /// Calls `launch` with the run's job. Returns its result and a new run's n-gram table.
    fn launch_with<T>(
        &self,
        launch: impl FnOnce(&TrainingJob) -> Result<T>,
    ) -> Result<(T, Option<NgramTable>)> {
        let Self {
            options,
            dataset,
            stats,
            ..
        } = self;
        let state = self.checkpoint.as_ref().map(|(state, _)| state);
        let throughput = match options.get_time_limit() {
            Some(limit) => measure_device_throughput(limit, &self.device),
            None => state.map_or(0.0, TrainerState::get_mean_throughput),
        };
        let capacity = DeviceCapacity::from_throughput(throughput);
        let preliminary_plan =
            build_training_plan(stats, options, capacity, state.map(|state| &state.plan));
        if let Some(state) = state {
            self.require_safe_extension(state, &preliminary_plan)?;
            let job = TrainingJob {
                pinned_variant: state.variant.as_deref(),
                ..TrainingJob::from_final_plan(preliminary_plan)
            };
            return Ok((launch(&job)?, None));
        }
        preliminary_plan.hyperparameters.shape.validate()?;
        require_host_memory(preliminary_plan.hyperparameters.shape)?;

        let pretrained_table = self
            .get_pretrained_model()
            .and_then(|model| model.weights.ngrams.as_ref());
        let adds_ngrams =
            pretrained_table.is_none() || (stats.is_prose && options.ngrams == Ngrams::Auto);
        let table = LazyLock::new(|| match stats.ngram_rows > 0 && adds_ngrams {
            true => build_initial_table(options, dataset, &preliminary_plan, pretrained_table),
            false => Ok(pretrained_table.cloned()),
        });
        let replan = |capacity| {
            let table = table.as_ref().ok().and_then(Option::as_ref);
            let ngram_rows = table.map_or(0, |table| table.trie.rows());
            let stats = DatasetStats {
                ngram_rows,
                ..*stats
            };
            build_training_plan(&stats, options, capacity, None)
        };
        let job = TrainingJob {
            preliminary_plan,
            replan: Some(&replan),
            batch_size: options.batch_size,
            throughput,
            pinned_variant: None,
        };
        // The n-grams are counted while the device opens.
        let launched = std::thread::scope(|scope| {
            let count_ngrams = || LazyLock::force(&table);
            std::thread::Builder::new()
                .spawn_scoped(scope, count_ngrams)
                .ok();
            launch(&job)
        });
        let mut table = table;
        let table = std::mem::replace(LazyLock::force_mut(&mut table), Ok(None))?;
        Ok((launched?, table))
    }

    /// Rejects an extension that would make an n-gram model worse where no loss could show it.
    fn require_safe_extension(&self, state: &TrainerState, plan: &Plan) -> Result<()> {
        let tokens_per_step = plan.hyperparameters.tokens_per_step() as f64;
        let steps_left = (plan.total_tokens - plan.count_trained_tokens()) / tokens_per_step;
        let progress = plan.get_epoch_progress(self.stats.train_chars, steps_left);
        let resets_table = plan.hyperparameters.ngram_rows > 0 && !state.is_fine_tune();
        let option = match self.options.length {
            None => return Ok(()),
            Some(Length::Epochs(_)) => "epochs",
            Some(Length::Steps(_)) => "steps",
            Some(Length::Time(_)) => "time",
        };
        if self.stats.has_validation
            || !resets_table
            || !plan.ngram_resets.would_repeat_text(progress)
        {
            return Ok(());
        }
        Err(Error::usage(message![
            OptionName(option),
            " is too short to refill the n-gram table, so it would overfit the model, and the run \
             has no validation text to keep the better one by; extend it by at least ",
            OptionName("epochs"),
            format!(" 1 ({} steps)", progress.steps_per_epoch.ceil()),
        ]))
    }

    /// Returns the run's state before its next step.
    fn build_state(&self, plan: Plan, selected_device: &SelectedDevice) -> TrainerState {
        let dataset_config = self.dataset_config.clone();
        let precision = self.device.precision;
        let variant = selected_device.variant.map(String::from);
        if let Some((state, _)) = &self.checkpoint {
            return TrainerState {
                dataset_config,
                plan,
                precision,
                variant,
                ..state.clone()
            };
        }
        let metadata = self
            .get_pretrained_model()
            .and_then(|model| model.training_metadata.as_ref());
        TrainerState {
            pretrained_held_out_validation: metadata
                .is_some_and(|metadata| dataset_config.was_held_out_by(metadata)),
            dataset_config,
            plan,
            precision,
            variant,
            seed: self.options.seed.unwrap_or_else(generate_seed),
            seconds: 0.0,
            loader: DataLoaderState::new(plan.hyperparameters.batch_size),
            best: None,
            best_logit_scale: None,
            curve: Vec::new(),
            pretrained_loss: None,
            replaces_model: false,
            model_fingerprints: None,
        }
    }

    fn describe_run(
        &self,
        backend: &dyn Backend,
        mut selected_device: SelectedDevice,
        budget: MemoryBudget,
        fitted: &FittedPlan,
        state: &TrainerState,
    ) -> TrainPlan {
        let FittedPlan {
            plan,
            micro_batch_size,
        } = *fitted;
        let Dataset {
            corpus,
            split,
            eval_sets,
            ..
        } = &self.dataset;
        let values = &plan.hyperparameters;
        let job_plan =
            build_job_plan(backend, values, micro_batch_size, KernelSelection::DEFAULT).plan;
        let validation = eval_sets.validation.as_ref();
        let ngram_parameters = values.ngram_rows * values.shape.embed;
        let steps_left = plan.schedule.estimate_steps_left(None);
        let is_fine_tune = state.is_fine_tune() || self.stats.pretrained.is_some();
        let count_new_chars = |model: &Model| {
            let is_new = |char: &&char| model.vocabulary.token(**char).is_none();
            corpus.vocabulary().chars().iter().filter(is_new).count()
        };
        let notices = corpus.notices().iter().chain(&split.notices);
        selected_device.notices.extend(notices.cloned());
        TrainPlan {
            selected_device,
            shape: values.shape,
            ngrams: values.ngram_rows,
            parameters: values.shape.parameters() + ngram_parameters,
            network_parameters: values.shape.parameters(),
            ngram_parameters,
            text: corpus.name(),
            mode: split.mode,
            train_items: (split.mode == Mode::Lines).then_some(split.train.len()),
            has_val_texts: !self.dataset_config.val_texts.is_empty(),
            looks_like_a_list: self.dataset.looks_like_list,
            train_chars: self.stats.train_chars,
            val_chars: split.validation_chars(),
            val_split: self.dataset_config.val_split,
            val_scored_chars: validation.map_or(0, |set| set.scored_chars),
            section_chars: split.section_chars(),
            baseline_loss: validation.map(|set| set.baseline_loss),
            initial_val_loss: validation.and(state.pretrained_loss),
            may_have_seen_validation: is_fine_tune && !state.pretrained_held_out_validation,
            new_chars: self.options.init_from.as_ref().map(count_new_chars),
            trains_from_scratch: self.options.init_from.is_some() && !is_fine_tune,
            batch_size: values.batch_size,
            micro_batch_size,
            seq_len: values.seq_len,
            limited_by: plan.batch_size_limit,
            planned_bytes: job_plan.bytes(),
            breakdown: job_plan.get_bytes_by_purpose(),
            free_bytes: budget.free_bytes,
            planned_steps: steps_left.map(|steps| plan.step + steps as u64),
            cycle_end_step: (plan.schedule.count_cycle_steps_left()).map(|steps| plan.step + steps),
            optimizer: values.optimizer_config.optimizer,
            lr: values.optimizer_config.lr,
            default_lr: plan.default_lr,
            dropout: values.dropout,
            weight_decay: values.optimizer_config.weight_decay,
            averages: values.averages_weights,
            seed: state.seed,
        }
    }

    pub fn describe_dry_run(self) -> Result<TrainPlan> {
        let (description, _) = self.launch_with(|job| {
            let preview = preview_launch(job, &self.device)?;
            let (device, fitted) = (preview.selected_device, preview.size);
            let state = self.build_state(fitted.plan, &device);
            Ok(self.describe_run(&*preview.backend, device, preview.budget, &fitted, &state))
        })?;
        Ok(description)
    }

    pub fn start_run(
        self,
        callback: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Run<'a>> {
        self.dataset.prefetch_repetition();
        let ((backend, handles, device, budget, fitted), table) = self.launch_with(|job| {
            let job = launch_job(job, &self.device, run_startup_check)?;
            Ok((
                job.backend,
                job.handles,
                job.selected_device,
                job.budget,
                job.size,
            ))
        })?;
        let values = fitted.plan.hyperparameters;
        let mut state = self.build_state(fitted.plan, &device);
        let mut trainer = Trainer::new(backend, handles, values.batch_size);
        let Dataset {
            corpus,
            frequencies,
            eval_sets,
            ..
        } = &self.dataset;
        if self.checkpoint.is_none() {
            let trie = table.as_ref().map(|table| table.trie.clone());
            let mut weights = Weights::initial(values.shape, state.seed, frequencies, trie);
            if let Some(model) = self.get_pretrained_model() {
                weights = weights.with_pretrained(&model.weights);
            }
            weights.ngrams = table;
            trainer.write_weights(&weights)?;
        }
        if self.stats.pretrained.is_some() {
            let set = eval_sets
                .validation
                .as_ref()
                .unwrap_or(&eval_sets.training_sample);
            state.pretrained_loss = Some(trainer.compute_loss(corpus, &set.segments, 1.0)?);
        }
        let description = self.describe_run(&*trainer.backend, device, budget, &fitted, &state);

        let mut best_model = None;
        if let Some((_, file)) = self.checkpoint {
            let best_weights = restore_checkpoint(file, &state, &mut trainer)?;
            best_model =
                best_weights
                    .zip(state.best)
                    .map(|(weights, BestValidation(step, loss))| {
                        let loss = ModelLoss::Validation(loss);
                        state.build_model(
                            &self.dataset,
                            weights,
                            step,
                            state.best_logit_scale,
                            loss,
                        )
                    });
        }
        Ok(Run {
            options: self.options,
            trainer,
            dataset: self.dataset,
            stats: self.stats,
            metrics: Metrics::start(&state),
            measurements: Measurements::default(),
            state,
            description,
            best_model,
            saver: self.saver,
            previews: PreviewSampler::new(!self.options.skip_previews),
            events: EventSink {
                callback,
                is_stop_requested: false,
            },
            early_stopped: false,
        })
    }
}

/// Returns the statistics for a run without a pretrained model, before its n-grams are counted.
fn compute_stats(
    config: &DatasetConfig,
    dataset: &Dataset,
    options: &TrainOptions,
) -> DatasetStats {
    let is_prose = !options.resume && options.ngrams != Ngrams::Rows(0) && is_prose(dataset);
    let has_table = is_prose || matches!(options.ngrams, Ngrams::Rows(1..));
    DatasetStats {
        train_chars: dataset.split.train_chars(),
        has_validation: dataset.eval_sets.validation.is_some(),
        alphabet_size: dataset.corpus.alphabet().len(),
        vocab_size: dataset.corpus.vocabulary().chars().len(),
        is_prose,
        is_short_list: config.is_short_list,
        ngram_rows: if has_table {
            DatasetStats::UNCOUNTED_NGRAM_ROWS
        } else {
            0
        },
        pretrained: None,
    }
}
