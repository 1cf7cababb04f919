//! What `charrnn train` prints at its end.

use std::io;
use std::path::Path;

use charrnn::{Mode, TrainOptions, TrainPlan, Trained, ValSplit};
use serde_json::{Value, json};

use super::options::{CommonArguments, DEFAULT_MODEL};
use super::progress::{self, format_steps};
use super::terminal::{self, Stdout, format_bytes, format_count};
use super::{format_flag, plot};

/// A smaller difference between two losses does not show in three decimals.
const MIN_LOSS_DIFFERENCE: f64 = 0.001;
/// A last validation loss above this multiple of the best is not noise.
const REGRESSION_RATIO: f64 = 1.02;
/// A run of fewer epochs has enough unread text to gain from an extension.
const MAX_PARTIAL_EPOCHS: f64 = 0.9;
/// The suggested extension is this multiple of the run, which gives a clear gain.
const EXTENSION_RATIO: u64 = 2;

pub fn print_plan(
    plan: &TrainPlan,
    options: &TrainOptions,
    common: &CommonArguments,
) -> io::Result<()> {
    let mut stdout = Stdout::new();
    common.print_device(&plan.selected_device);
    common.print_notice(format!("chosen because {}", plan.selected_device.reason));
    progress::print_plan_hints(plan, common);
    if common.json {
        stdout.write_json(plan)?;
    } else {
        for line in progress::format_plan(plan, options) {
            stdout.write_wrapped(line)?;
        }
        let rows = (plan.breakdown.iter())
            .map(|(purpose, bytes)| [purpose.to_string(), format_bytes(*bytes).to_string()]);
        stdout.write_table(["memory", "size"], rows)?;
    }
    stdout.flush()
}

pub fn print_summary(trained: &Trained, path: &Path, common: &CommonArguments) -> io::Result<()> {
    let mut stdout = Stdout::new();
    if common.json {
        stdout.write_json(&build_summary_json(trained, path))?;
    } else {
        for line in format_summary(trained, path) {
            stdout.write_wrapped(line)?;
        }
    }
    stdout.flush()
}

fn build_summary_json(trained: &Trained, path: &Path) -> Value {
    let progress = &trained.progress;
    let failure = trained.failure.as_ref();
    let mut summary = json!(trained.plan);
    summary["steps"] = progress.step.into();
    summary["first_step"] = trained.first_step.into();
    summary["seconds"] = progress.seconds.into();
    summary["total_seconds"] = progress.total_seconds.into();
    summary["chars_per_second"] = progress.chars_per_second.into();
    summary["epochs"] = progress.epochs.into();
    summary["train_loss"] = trained.train_loss.into();
    summary["val_loss"] = trained.val_loss.into();
    summary["section_loss"] = trained.section_loss.into();
    summary["replaced_loss"] = trained.replaced_loss.into();
    summary["best_step"] = trained.best_step.into();
    summary["overfits"] = trained.overfits.into();
    summary["interrupted"] = trained.interrupted.into();
    summary["exhausted"] = trained.early_stopped.into();
    summary["replay"] = format_replay_options(trained).into();
    summary["failure"] = failure.map(|text| text.format_with(format_flag)).into();
    summary["output"] = trained.saved.then(|| path.display().to_string()).into();
    summary
}

fn format_loss(loss: f64) -> String {
    let bits = loss / std::f64::consts::LN_2;
    format!("{loss:.4} ({bits:.3} bits per character)")
}

/// Says which text the validation loss is of.
fn describe_validation_text(plan: &TrainPlan) -> String {
    let mut count = format_count(plan.val_chars).to_string();
    if plan.val_scored_chars < plan.val_chars {
        count = format!("{} of {count}", format_count(plan.val_scored_chars));
    }
    let origin = match (plan.mode, plan.val_split) {
        _ if plan.has_val_texts => "of the validation text",
        (Mode::Lines, _) => "of held-out items",
        (_, ValSplit::End) => "held out from the end of the text",
        _ => "held out in blocks between training text, which is easier than new text",
    };
    format!("{count} characters {origin}")
}

fn format_summary(trained: &Trained, path: &Path) -> Vec<String> {
    let Trained { plan, progress, .. } = trained;
    let mut line = format!(
        "trained: {}, {:.1} s, {} characters per second",
        format_steps(progress.step - trained.first_step),
        progress.seconds,
        format_count(progress.chars_per_second as usize)
    );
    if trained.first_step > 0 {
        line += &format!(
            "; {} and {:.1} s in total",
            format_steps(progress.step),
            progress.total_seconds
        );
    }
    let mut lines = vec![line];
    // The losses are those of the model that is kept.
    let point_count = (trained.curve).partition_point(|point| point.step <= trained.best_step);
    let sparkline = plot::render_sparkline(&trained.curve[..point_count]);
    if let Some((sparkline, loss)) = sparkline.zip(trained.train_loss) {
        lines.push(format!("training loss: {sparkline} {loss:.3}"));
    }
    if let Some((loss, baseline)) = trained.val_loss.zip(plan.baseline_loss) {
        let (loss, text) = (format_loss(loss), describe_validation_text(plan));
        lines.push(format!("validation loss: {loss}, on {text}"));
        if let Some(loss) = trained.section_loss {
            let (loss, count) = (format_loss(loss), format_count(plan.section_chars));
            lines.push(format!(
                "section loss: {loss}, on {count} contiguous held-out characters"
            ));
        }
        lines.push(format!("unigram baseline: {}", format_loss(baseline)));
        if plan.may_have_seen_validation {
            lines.push(
                "note: the pretrained model may have been trained on the held-out text, so do not \
                 compare these losses with another model's"
                    .to_owned(),
            );
        }
    }
    if trained.saved && trained.failure.is_none() {
        let step = format_count(trained.best_step as usize);
        lines.push(format!("saved: {}, from step {step}", path.display()));
    }
    lines
}

/// Returns the options that come closest to repeating a new `--time` run, in place of `--time`.
fn format_replay_options(trained: &Trained) -> Option<String> {
    let plan = &trained.plan;
    if plan.planned_steps.is_some() || trained.first_step > 0 || trained.interrupted {
        return None;
    }
    let mut options = format!(
        "--steps {} --seed {} --seq-len {} --batch-size {}",
        trained.progress.step, plan.seed, plan.seq_len, plan.batch_size
    );
    // With --init-from, setting the shape or --lr would change which model the run starts from.
    if plan.new_chars.is_none() {
        let shape = plan.shape;
        options += &format!(
            " --layers {} --hidden {} --embed {} --ngrams {}",
            shape.layers, shape.hidden, shape.embed, plan.ngrams
        );
    }
    // With several cycles, each has its own values, which follow from --steps.
    let has_one_cycle = (plan.cycle_end_step).is_none_or(|end| trained.progress.step <= end);
    if has_one_cycle && !plan.trains_from_scratch {
        options += &format!(
            " --lr {} --dropout {} --weight-decay {}",
            plan.lr, plan.dropout, plan.weight_decay
        );
    }
    Some(options)
}

/// Describes the effect of the steps after the best model, if there were any.
fn describe_steps_after_best(trained: &Trained) -> Option<String> {
    let (best_loss, last_loss) = trained.val_loss.zip(trained.progress.val_loss)?;
    let step = format_count(trained.best_step as usize);
    let effect = if last_loss > REGRESSION_RATIO * best_loss {
        format!("made it worse (a validation loss of {last_loss:.3})")
    } else {
        "did not improve it".to_owned()
    };
    let mut description = if trained.best_step <= trained.first_step {
        format!("Resuming {effect}, so the model is still the one from step {step}.")
    } else {
        format!("Training after step {step} {effect}, so the model is from that step.")
    };
    if trained.early_stopped {
        description += " That is why the run ended before its time limit.";
    }
    (trained.best_step < trained.progress.step).then_some(description)
}

/// Returns what would give a better model, if that is known.
fn suggest_improvement(trained: &Trained, resume_command: &str) -> Option<String> {
    let progress = &trained.progress;
    if trained.overfits {
        return Some(
            "The model overfits its training text. More text would help more than more training."
                .to_owned(),
        );
    }
    let was_improving = trained.val_loss.is_some() && trained.best_step == progress.step;
    (was_improving && progress.epochs < MAX_PARTIAL_EPOCHS).then(|| {
        format!(
            "The run saw {:.1}% of the training text. Extend it with: {resume_command} --steps {}",
            100.0 * progress.epochs,
            EXTENSION_RATIO * progress.step
        )
    })
}

/// Prints what is wrong with the result, even under `--quiet`, and then what to do next.
pub fn print_hints(trained: &Trained, path: &Path, common: &CommonArguments) {
    warn_if_worse(trained);
    let format_path_flag = |flag| {
        if path == Path::new(DEFAULT_MODEL) {
            String::new()
        } else {
            format!(" {flag} {}", path.display())
        }
    };
    let resume_command = format!("charrnn train --resume{}", format_path_flag("-o"));
    let saved_files = trained.saved_files.as_deref().unwrap_or_default();
    if let Some(failure) = &trained.failure {
        // A finished run's failure is the command's error.
        if trained.interrupted {
            let failure = failure.format_with(format_flag);
            terminal::print_notice(format!("Stopped early, and {failure}"));
        }
        return;
    }
    if trained.interrupted {
        common.print_notice(format!("Stopped early: {saved_files}."));
        if trained.resumable {
            common.print_notice(format!("Continue with: {resume_command}"));
        }
        return;
    }
    if !trained.saved {
        terminal::print_notice(format!(
            "warning: resuming raised the training loss, so {saved_files}. Replace the model \
             anyway with: {resume_command} --force"
        ));
    } else if trained.progress.step == trained.first_step {
        common.print_notice(format!(
            "This run had already finished. Extend it with: {resume_command} --epochs 1"
        ));
    } else {
        let hints = [
            describe_steps_after_best(trained),
            suggest_improvement(trained, &resume_command),
            format_replay_options(trained).map(|options| {
                format!("To repeat this run as closely as possible, replace --time with: {options}")
            }),
        ];
        for hint in hints.into_iter().flatten() {
            common.print_notice(hint);
        }
    }
    let flags = format_path_flag("-m");
    common.print_notice(format!("Generate with: charrnn generate{flags}"));
}

fn warn_if_worse(trained: &Trained) {
    let Some(loss) = trained.loss.filter(|_| trained.saved) else {
        return;
    };
    let other_models = [
        (trained.start_loss, "the one that it started from"),
        (trained.replaced_loss, "the one that it replaced"),
    ];
    for (other_loss, other_model) in other_models {
        if let Some(other_loss) = other_loss.filter(|other| loss > other + MIN_LOSS_DIFFERENCE) {
            terminal::print_notice(format!(
                "warning: this model is worse than {other_model}: a loss of {loss:.3} against \
                 {other_loss:.3}"
            ));
        }
    }
}
