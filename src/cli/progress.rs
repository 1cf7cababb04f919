//! Displays a run's plan and progress: a progress bar on a terminal, and plain lines elsewhere.

use std::time::{Duration, Instant};

use charrnn::{BatchSizeLimit, Event, Interval, Optimizer, Progress, TrainOptions, TrainPlan};
use humantime::format_duration;
use indicatif::{ProgressBar, ProgressStyle};

use super::format_flag;
use super::options::CommonArguments;
use super::terminal::{self, format_bytes, format_count, format_count_with_noun};

const BAR_TICKS: u64 = 1000;
const BAR_UPDATE_INTERVAL: Duration = Duration::from_millis(50);
/// Without a terminal each status is a line of a log, so they are less frequent.
const STATUS_LINE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_PREVIEW_LINES: usize = 5;
/// A learning rate below the default by this factor learns little in the default token budget.
const LOW_LR_RATIO: f32 = 10.0;
/// A list of fewer items does not show its format well enough for new ones.
const MIN_LIST_ITEMS: usize = 30;

/// Prints what is likely to make the run useless.
pub fn print_plan_hints(plan: &TrainPlan, common: &CommonArguments) {
    if plan.looks_like_a_list {
        common
            .print_notice("This looks like a list. With --lines, each line is learned as an item.");
    }
    if let Some(count) = plan.train_items.filter(|count| *count < MIN_LIST_ITEMS) {
        let items = format_count_with_noun(count, "item", "items");
        common.print_notice(format!(
            "The list has only {items} to train on. With fewer than {MIN_LIST_ITEMS}, \
             expect malformed samples and copies."
        ));
    }
    if let Some(default_lr) = plan.default_lr.filter(|lr| *lr >= LOW_LR_RATIO * plan.lr) {
        let cause = match plan.optimizer {
            Optimizer::Muon => " Muon needs far higher learning rates than Adam.",
            _ => "",
        };
        terminal::print_notice(format!(
            "warning: --lr {} is {:.0} times lower than this run's default of {default_lr}, so the \
             model may learn little.{cause}",
            plan.lr,
            default_lr / plan.lr
        ));
    }
}

pub fn format_steps(step_count: u64) -> String {
    format_count_with_noun(step_count as usize, "step", "steps")
}

/// Describes the pretrained model's fit to the text, in a new run with `--init-from`.
fn format_pretrained_line(plan: &TrainPlan) -> Option<String> {
    let new_chars = format_count_with_noun(plan.new_chars?, "new character", "new characters");
    if plan.trains_from_scratch {
        return Some(format!(
            "start: from scratch, because the pretrained model may learn this text worse \
             ({new_chars}); set --lr to fine-tune it anyway"
        ));
    }
    Some(match plan.initial_val_loss.zip(plan.baseline_loss) {
        Some((loss, baseline)) => format!(
            "start: validation loss {loss:.3} (unigram baseline {baseline:.3}), {new_chars}"
        ),
        None => format!("start: {new_chars}"),
    })
}

fn format_model_line(plan: &TrainPlan) -> String {
    let mut line = format!(
        "model: {}, embedding {}, {} network parameters",
        plan.shape,
        plan.shape.embed,
        format_count(plan.network_parameters)
    );
    if plan.ngrams > 0 {
        let (rows, values) = (
            format_count(plan.ngrams),
            format_count(plan.ngram_parameters),
        );
        line += &format!(", and a table of {rows} n-grams with {values} values");
    }
    line
}

fn format_batch_line(plan: &TrainPlan) -> String {
    let limit = match plan.limited_by {
        BatchSizeLimit::Memory => "limited by memory",
        BatchSizeLimit::Learning => "limited by the token budget",
        BatchSizeLimit::Corpus => "limited by the text's length",
        _ => "as requested",
    };
    let mut line = format!(
        "batch: size {} ({limit}), sequence length {}",
        plan.batch_size, plan.seq_len
    );
    if plan.micro_batch_size < plan.batch_size {
        line += &format!(", micro-batch size {}", plan.micro_batch_size);
    }
    let (planned, free) = (
        format_bytes(plan.planned_bytes),
        format_bytes(plan.free_bytes),
    );
    format!("{line}, {planned} of {free} free")
}

/// States the units of the intervals, in which a bare number means steps or seconds.
fn format_intervals_line(options: &TrainOptions) -> Option<String> {
    let validation = options.val_every.map(|interval| match interval {
        Interval::Steps(steps) => format!("validation every {}", format_steps(steps)),
        Interval::Time(time) => format!("validation every {}", format_duration(time)),
        other => format!("validation every {other:?}"),
    });
    let saving = (options.save_every).map(|time| format!("saving every {}", format_duration(time)));
    let intervals = Vec::from_iter(validation.into_iter().chain(saving));
    (!intervals.is_empty()).then(|| format!("intervals: {}", intervals.join(", ")))
}

pub fn format_plan(plan: &TrainPlan, options: &TrainOptions) -> Vec<String> {
    let steps = (plan.planned_steps).map_or(String::new(), |steps| format_steps(steps) + ", ");
    let mut lines = vec![
        format!(
            "text: {}, {} training characters, {} held out, vocabulary of {}",
            plan.text,
            format_count(plan.train_chars),
            format_count(plan.val_chars + plan.section_chars),
            format_count(plan.shape.vocab)
        ),
        format_model_line(plan),
        format_batch_line(plan),
        format!(
            "run: {steps}{:?}, learning rate {}, weight decay {}, dropout {}, seed {}",
            plan.optimizer, plan.lr, plan.weight_decay, plan.dropout, plan.seed
        ),
    ];
    if let Some(step) = plan.cycle_end_step {
        lines.push(format!(
            "warm restarts: this cycle ends at step {}, and the best model of any cycle is kept",
            format_count(step as usize)
        ));
    }
    lines.extend(format_intervals_line(options));
    lines.extend(format_pretrained_line(plan));
    lines
}

fn format_losses(progress: &Progress) -> String {
    let [train_loss, val_loss] = [progress.train_loss, progress.val_loss]
        .map(|loss| loss.map_or("-".to_owned(), |loss| format!("{loss:.3}")));
    format!("loss {train_loss}  val {val_loss}")
}

fn format_losses_and_speed(progress: &Progress) -> String {
    let speed = format_count(progress.chars_per_second as usize);
    format!("{}  {speed} chars/s", format_losses(progress))
}

pub struct ProgressDisplay {
    quiet: bool,
    bar: Option<ProgressBar>,
    last_update: Instant,
}

impl ProgressDisplay {
    pub fn new(quiet: bool) -> Self {
        Self {
            quiet,
            bar: None,
            last_update: Instant::now(),
        }
    }

    fn print_line(&self, line: &str) {
        match &self.bar {
            Some(bar) => bar.suspend(|| terminal::print_notice(line)),
            None => terminal::print_notice(line),
        }
    }

    fn print_status(&mut self, progress: &Progress) {
        // The bar shows the speed, and without it the line fits a narrow terminal.
        let metrics = match self.bar {
            Some(_) => format_losses(progress),
            None => format_losses_and_speed(progress),
        };
        let (step, percent) = (
            format_count(progress.step as usize),
            100.0 * progress.fraction,
        );
        self.print_line(&format!("step {step} ({percent:.0}%)  {metrics}"));
        self.last_update = Instant::now();
    }

    pub fn show_event(&mut self, event: Event) {
        let elapsed = self.last_update.elapsed();
        match (event, &self.bar) {
            (Event::SaveFailed(error), _) => {
                let error = error.to_message().format_with(format_flag);
                self.print_line(&format!(
                    "warning: cannot save {error}; retrying at the next save"
                ));
            }
            _ if self.quiet => {}
            (Event::Planned(_), _) => {
                // There are two lines so that both fit 40 columns.
                let style = ProgressStyle::with_template(
                    "{wide_bar:.cyan/dim} {percent:>3}% {eta:>3} left\n{wide_msg}",
                );
                let bar =
                    ProgressBar::new(BAR_TICKS).with_style(style.expect("the template is valid"));
                self.bar = Some(bar).filter(|bar| !bar.is_hidden());
            }
            (Event::Stepped(progress), Some(bar)) if elapsed > BAR_UPDATE_INTERVAL => {
                bar.set_position((progress.fraction * BAR_TICKS as f64) as u64);
                // The jump to a resumed run's position must not count toward its speed.
                if bar.message().is_empty() {
                    bar.reset_eta();
                }
                bar.set_message(format_losses_and_speed(progress));
                self.last_update = Instant::now();
            }
            (Event::Stepped(progress), None) if elapsed > STATUS_LINE_INTERVAL => {
                self.print_status(progress)
            }
            (Event::Measured(progress, point), _) if point.val_loss.is_some() => {
                self.print_status(progress)
            }
            (Event::Restarted(progress), _) => self.print_line(&format!(
                "warm restart after step {}: the learning rate rises again, and so will \
                 the loss for a while",
                format_count(progress.step as usize)
            )),
            (Event::Sampled(_, sample), _) => {
                let lines = sample.lines().filter(|line| !line.trim().is_empty());
                for line in lines.take(MAX_PREVIEW_LINES) {
                    self.print_line(&terminal::format_with_margin("  | ", line));
                }
            }
            _ => {}
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
