//! Training as a job for the runtime: fits the batch and its micro-batches into device memory.

use super::options::{BatchSize, MAX_BATCH_SIZE};
use super::plan::{DeviceCapacity, Plan};
use super::programs::{Handles, build_job_plan};
use crate::backend::Backend;
use crate::error::Result;
use crate::message::{OptionName, message};
use crate::runtime::{DeviceJob, JobSpec, KernelSelection, MemoryBudget, Planned, WorkloadKind};

/// A plan that fits a device.
pub struct FittedPlan {
    pub plan: Plan,
    pub micro_batch_size: usize,
}

pub struct TrainingJob<'a> {
    /// The plan before a device is selected.
    pub preliminary_plan: Plan,
    /// Builds the plan for a device. Without it, `preliminary_plan` is final.
    pub replan: Option<&'a (dyn Fn(DeviceCapacity) -> Plan + Sync)>,
    pub batch_size: BatchSize,
    pub throughput: f64,
    /// The kernel variant that a resumed run has used so far.
    pub pinned_variant: Option<&'a str>,
}

impl TrainingJob<'_> {
    /// Returns a job whose batch size cannot change.
    pub fn from_final_plan(plan: Plan) -> Self {
        Self {
            preliminary_plan: plan,
            replan: None,
            batch_size: BatchSize::Fixed(plan.hyperparameters.batch_size),
            throughput: 0.0,
            pinned_variant: None,
        }
    }
}

impl DeviceJob for TrainingJob<'_> {
    type Size = FittedPlan;
    type Handles = Handles;

    fn get_spec(&self) -> JobSpec<'_> {
        let shape = self.preliminary_plan.hyperparameters.shape;
        JobSpec {
            kind: WorkloadKind::Training,
            shape,
            total_tokens: self.preliminary_plan.total_tokens,
            total_macs: shape.parameters() as f64 * self.preliminary_plan.total_tokens,
            pinned_variant: self.pinned_variant,
        }
    }

    /// A fixed batch that does not fit gets smaller micro-batches. Any other batch shrinks.
    fn fit_to_budget(&self, backend: &dyn Backend, budget: MemoryBudget) -> Result<FittedPlan> {
        let saturating_batch_size = backend.get_properties().max_batch_sizes.training;
        let build_plan = |max_batch_size| {
            let capacity = DeviceCapacity {
                throughput: self.throughput,
                saturating_batch_size,
                max_batch_size,
            };
            self.replan
                .map_or(self.preliminary_plan, |replan| replan(capacity))
        };
        let plan_memory = |plan: Plan, micro_batch_size| {
            let kernels = KernelSelection::DEFAULT;
            build_job_plan(backend, &plan.hyperparameters, micro_batch_size, kernels).plan
        };
        let mut plan = build_plan(MAX_BATCH_SIZE);
        let batch_size = plan.hyperparameters.batch_size;
        // This is the smallest size that needs no more micro-batches than `max_size` does.
        let balance = |max_size: usize| batch_size.div_ceil(batch_size.div_ceil(max_size));
        let mut micro_batch_size = match self.batch_size {
            BatchSize::Max => batch_size,
            _ => balance(saturating_batch_size),
        };

        if !budget.fits(backend, &plan_memory(plan, micro_batch_size)) {
            let [seq_len, hidden, layers, ngrams] =
                ["seq_len", "hidden", "layers", "ngrams"].map(OptionName);
            let hint = match plan.hyperparameters.ngram_rows {
                0 => message!["lower ", seq_len, ", ", hidden, " or ", layers],
                _ => message![
                    "lower ", seq_len, ", ", hidden, ", ", layers, " or ", ngrams
                ],
            };
            if let BatchSize::Fixed(_) = self.batch_size {
                let plan_size = |size| plan_memory(plan, size);
                micro_batch_size =
                    budget.find_max_batch_size(backend, micro_batch_size, hint, plan_size)?;
                // A smaller micro-batch can need more scratch memory.
                if budget.fits(backend, &plan_size(balance(micro_batch_size))) {
                    micro_batch_size = balance(micro_batch_size);
                }
            } else {
                let plan_size = |size| plan_memory(build_plan(size), size);
                micro_batch_size =
                    budget.find_max_batch_size(backend, batch_size, hint, plan_size)?;
                plan = build_plan(micro_batch_size);
            }
        }
        Ok(FittedPlan {
            plan,
            micro_batch_size,
        })
    }

    fn build_plan(
        &self,
        backend: &dyn Backend,
        fitted: &FittedPlan,
        kernels: KernelSelection,
    ) -> Planned<Handles> {
        build_job_plan(
            backend,
            &fitted.plan.hyperparameters,
            fitted.micro_batch_size,
            kernels,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{BackendKind, DeviceOptions};
    use crate::ops::Cell;
    use crate::optim::Optimizer;
    use crate::random;
    use crate::train::options::{BatchSizeLimit, TrainOptions};
    use crate::train::plan::{DatasetStats, build_training_plan};

    /// `JobPlan::allocate` asserts that the backend takes exactly the planned bytes.
    #[test]
    fn plans_fit_their_budget_and_a_larger_batch_would_not() {
        let mut counter = 0..;
        let mut draw = |min: usize, max: usize| {
            min + random::hash_index(9, counter.next().unwrap()) as usize % (max - min + 1)
        };
        let devices = [BackendKind::Cpu, BackendKind::Wgpu].map(|kind| {
            kind.enumerate_devices()
                .unwrap_or_default()
                .into_iter()
                .next()
        });
        for device in devices.into_iter().flatten() {
            let mut backend = device.open(&DeviceOptions::default()).unwrap();
            let mut memory_limited_count = 0;
            for _ in 0..60 {
                let max_bytes = draw(1 << 20, 24 << 20);
                let mut options = TrainOptions {
                    cell: Some([Cell::Lstm, Cell::Gru][draw(0, 1)]),
                    layers: Some(draw(1, 4)),
                    hidden: Some(draw(1, 150)),
                    embed: Some(draw(1, 70)),
                    seq_len: Some(draw(1, 200)),
                    optimizer: Some([Optimizer::Muon, Optimizer::AdamW][draw(0, 1)]),
                    batch_size: [
                        BatchSize::Auto,
                        BatchSize::Max,
                        BatchSize::Fixed(draw(1, 300)),
                    ][draw(0, 2)],
                    ..TrainOptions::default()
                };
                options.device.max_memory = Some(max_bytes as u64);
                let stats = DatasetStats {
                    train_chars: 1_000_000,
                    alphabet_size: 50,
                    vocab_size: draw(1, 900),
                    ngram_rows: 500 * draw(0, 1),
                    ..DatasetStats::default()
                };
                let replan = |capacity| build_training_plan(&stats, &options, capacity, None);
                let job = TrainingJob {
                    replan: Some(&replan),
                    batch_size: options.batch_size,
                    ..TrainingJob::from_final_plan(replan(DeviceCapacity::from_throughput(0.0)))
                };
                let plan_memory = |size| {
                    let mut values = job.preliminary_plan.hyperparameters;
                    values.batch_size = options.batch_size.get_fixed().unwrap_or(size);
                    build_job_plan(&*backend, &values, size, KernelSelection::DEFAULT).plan
                };
                let budget = MemoryBudget::query(&*backend, &options.device).unwrap();
                let Ok(fitted) = job.fit_to_budget(&*backend, budget) else {
                    assert!(plan_memory(1).bytes() > max_bytes);
                    continue;
                };
                let batch_size = fitted.plan.hyperparameters.batch_size;
                let job_plan = job
                    .build_plan(&*backend, &fitted, KernelSelection::DEFAULT)
                    .plan;
                assert!(job_plan.bytes() <= max_bytes && fitted.micro_batch_size <= batch_size);
                assert_eq!(
                    options.batch_size.get_fixed().unwrap_or(batch_size),
                    batch_size
                );
                if fitted.plan.batch_size_limit == BatchSizeLimit::Memory {
                    memory_limited_count += 1;
                    assert!(plan_memory(batch_size + 1).bytes() > max_bytes);
                }
                job_plan.allocate(&mut *backend).unwrap();
            }
            assert!(memory_limited_count > 10);
        }
    }
}
