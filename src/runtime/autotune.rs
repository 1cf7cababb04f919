//! The only source of measured speed: it times a job's own step, after compilation, and caches the
//! result.

use std::time::{Duration, Instant};

use super::job::{JobSpec, WorkloadKind};
use super::job_plan::JobPlan;
use crate::backend::{Backend, Cache, DeviceProperties, ProgramId};
use crate::error::Result;
use crate::model::Shape;
use crate::ops::{Dtype, MemoryPlan, Op, View};

/// The share of a job's estimated time that selecting its device and kernels may take.
pub const SELECTION_TIME_SHARE: f64 = 0.1;
/// On an idle machine, two short timings of the same step differ by up to this factor.
const NOISE_FACTOR: f64 = 1.15;
/// A timing lasts at least this long, and takes at least `MIN_SAMPLE_COUNT` samples.
const MIN_TIMING_DURATION: Duration = Duration::from_millis(30);
const MIN_SAMPLE_COUNT: usize = 3;
/// A sample repeats the step until it lasts this long, which hides the final synchronisation.
const MIN_SAMPLE_DURATION: Duration = Duration::from_millis(3);
/// Every plan has this word, and reading it waits for the device.
const FIRST_WORD: View = View {
    buffer: 0,
    offset: 0,
    len: 1,
    dtype: Dtype::U32,
};

#[derive(Clone, Copy, Debug)]
pub struct Throughput {
    pub tokens_per_second: f64,
    /// Whether the samples disagreed, because other processes used the device. The true throughput
    /// may be higher.
    pub is_disturbed: bool,
}

/// The programs of a plan that its job repeats: an optimizer step, an evaluation batch or a sampling
/// run.
pub struct StepBenchmark<'a> {
    plan: &'a JobPlan,
    programs: Vec<ProgramId>,
    token_count: usize,
    cache: Cache,
}

impl<'a> StepBenchmark<'a> {
    pub fn new(device: &DeviceProperties, kind: WorkloadKind, plan: &'a JobPlan) -> Self {
        let marks_step = |op: &Op| match kind {
            WorkloadKind::Training => matches!(op, Op::RecurrentBackward(_) | Op::Update(_)),
            WorkloadKind::Scoring => matches!(op, Op::CrossEntropy(_)),
            WorkloadKind::Sampling => matches!(op, Op::Generate(_) | Op::SampleToken(_)),
        };
        let mut programs = Vec::new();
        let (mut op_count, mut token_count) = (0, 0);
        for (index, program) in plan.programs().iter().enumerate() {
            if program.ops().iter().any(marks_step) {
                programs.push(ProgramId(index));
                op_count += program.ops().len();
                token_count += program.ops().iter().map(count_tokens).sum::<usize>();
            }
        }
        // Texts with similar vocabularies share a timing.
        let shape = Shape {
            vocab: plan.shape.vocab.next_power_of_two(),
            ..plan.shape
        };
        let (variant, dims) = (plan.variant, plan.get_recurrent_dims());
        let key = format!("{kind:?} {shape:?} {variant:?} {dims:?} {op_count} {token_count}");
        Self {
            plan,
            programs,
            token_count,
            cache: Cache::for_device("timed", device, &key),
        }
    }

    /// Returns whether the throughput is cached, or the job has enough steps to amortise a timing.
    pub fn is_affordable(&self, job: &JobSpec) -> bool {
        let timed_tokens = (1 + MIN_SAMPLE_COUNT) * self.token_count;
        timed_tokens as f64 <= SELECTION_TIME_SHARE * job.total_tokens
            || self.cache.read::<f64>().is_some()
    }

    /// Returns the cached throughput, or times the step on zeroed buffers and frees them again.
    pub fn measure_throughput(&self, backend: &mut dyn Backend) -> Result<Throughput> {
        if let Some(tokens_per_second) = self.cache.read() {
            return Ok(Throughput {
                tokens_per_second,
                is_disturbed: false,
            });
        }
        self.plan.load(backend)?;
        let step_seconds = sample_step_seconds(|step_count| {
            for _ in 0..step_count {
                for program in &self.programs {
                    backend.run(*program)?;
                }
            }
            backend.read_words(FIRST_WORD).map(drop)
        })?;
        backend.allocate(&MemoryPlan::default())?;

        let throughput = summarize_samples(step_seconds, self.token_count);
        // A disturbed timing is written as `null`, which reads as a miss.
        let is_cacheable = !throughput.is_disturbed;
        self.cache
            .write(&is_cacheable.then_some(throughput.tokens_per_second));
        Ok(throughput)
    }
}

fn count_tokens(op: &Op) -> usize {
    match op {
        Op::CrossEntropy(op) => op.logits.rows,
        Op::SampleToken(op) => op.logits.rows,
        Op::Generate(op) => op.dims.token_count(),
        _ => 0,
    }
}

/// Returns the seconds per step of each sample. `run_steps` waits for the device.
fn sample_step_seconds(mut run_steps: impl FnMut(usize) -> Result<()>) -> Result<Vec<f64>> {
    // The first step is not timed: it faults pages in, and some drivers compile at first use.
    run_steps(1)?;
    let start = Instant::now();
    let mut samples = Vec::new();
    let mut step_count = 1;
    while start.elapsed() < MIN_TIMING_DURATION || samples.len() < MIN_SAMPLE_COUNT {
        let sample_start = Instant::now();
        run_steps(step_count)?;
        let duration = sample_start.elapsed();
        if duration < MIN_SAMPLE_DURATION {
            step_count *= 2;
        } else {
            samples.push(duration.as_secs_f64() / step_count as f64);
        }
    }
    Ok(samples)
}

/// Other processes only add time, so the fastest sample counts, if the median confirms it.
fn summarize_samples(mut step_seconds: Vec<f64>, token_count: usize) -> Throughput {
    step_seconds.sort_by(f64::total_cmp);
    let median = step_seconds[(step_seconds.len() - 1) / 2];
    Throughput {
        tokens_per_second: token_count as f64 / step_seconds[0],
        is_disturbed: median > step_seconds[0] * NOISE_FACTOR,
    }
}

/// Returns the index of the fastest of `seconds`, which are in order of preference: an entry beats
/// an earlier one only by more than the timing noise.
pub fn find_fastest(seconds: impl IntoIterator<Item = f64>) -> Option<usize> {
    let fastest = seconds.into_iter().enumerate().reduce(|best, next| {
        let is_faster = next.1 * NOISE_FACTOR < best.1;
        if is_faster { next } else { best }
    });
    fastest.map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_entry_wins_unless_later_one_exceeds_noise() {
        let find = |seconds: &[f64]| find_fastest(seconds.iter().copied());
        assert_eq!(find(&[1.0, 0.9, 2.0]), Some(0));
        assert_eq!(find(&[1.0, 0.8, 0.75]), Some(1));
        assert_eq!(find(&[1.0, 0.8, 0.5]), Some(2));
        assert_eq!(find(&[f64::INFINITY, f64::INFINITY]), Some(0));
        assert_eq!(find(&[]), None);
    }

    #[test]
    fn timing_is_disturbed_unless_median_confirms_fastest_sample() {
        let steady = summarize_samples(vec![0.55, 9.0, 0.5], 100);
        assert!(steady.tokens_per_second == 200.0 && !steady.is_disturbed);
        assert!(summarize_samples(vec![0.5, 0.5, 0.9, 1.0, 2.0], 100).is_disturbed);
    }
}
