//! Runs jobs on worker threads, so that long jobs never delay short ones.
//!
//! New jobs start in the order of their estimated cost. A job that outlasts `TIME_SLICE` becomes
//! one of up to `MAX_LONG_JOBS` long jobs. If those are taken, it runs only until a cheaper job is
//! waiting, and is then preempted and queued as a long job. It later starts again from the
//! beginning: jobs are deterministic, so the parts that it has already sent are skipped.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use charrnn::{DeviceOptions, GenerateOptions, Model, SelectedDevice};
use tokio::sync::mpsc;

use super::api_error::ApiError;
use super::limits::{MAX_LONG_JOBS, MAX_SHORT_PREFILL_MACS, TIME_SLICE, WORKER_COUNT};
use super::worker::Worker;

/// The JSON of a whole response, or of one event of a stream.
pub type ResponsePart = Result<String, ApiError>;

/// The estimated size of a job, in forward steps of one sequence.
#[derive(Clone, Copy)]
pub struct JobCost {
    /// The steps of the longest stretch that cannot be interrupted.
    pub prefill_steps: usize,
    pub total_steps: usize,
}

/// Sends the same parts on every call, and returns early if [`JobContext::check`] fails.
type JobFunction = dyn FnMut(&mut Worker, &JobContext) -> Result<(), ApiError> + Send;

/// Short jobs precede long ones, and equal priorities keep their order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Short { total_steps: usize },
    Long,
}

struct Job {
    function: Box<JobFunction>,
    priority: Priority,
    /// Unbounded, because a response's size is limited and a slow client must not hold a worker.
    sender: mpsc::UnboundedSender<ResponsePart>,
    /// The number of parts sent before the job was preempted.
    sent_count: usize,
}

#[derive(Default)]
struct SchedulerState {
    /// Sorted by priority.
    queue: Vec<Job>,
    /// A stack, so that sequential requests reuse one worker.
    idle_workers: Vec<Worker>,
    long_job_count: usize,
}

pub struct Scheduler {
    model: &'static Model,
    device: DeviceOptions,
    state: Mutex<SchedulerState>,
    job_queued: Condvar,
}

/// A running job's connection to its client and to the scheduler.
pub struct JobContext<'a> {
    scheduler: &'a Scheduler,
    sender: &'a mpsc::UnboundedSender<ResponsePart>,
    priority: Priority,
    skipped_count: usize,
    part_count: Cell<usize>,
    start_time: Instant,
    is_long: Cell<bool>,
    is_preempted: Cell<bool>,
}

impl Scheduler {
    /// Starts the threads and sets up one worker, so that an unusable device fails immediately.
    pub fn start(
        model: &'static Model,
        mut device: DeviceOptions,
    ) -> anyhow::Result<(&'static Self, SelectedDevice)> {
        let device_job_count = (WORKER_COUNT * Worker::DEVICE_JOB_COUNT) as u64;
        device.max_memory = device.max_memory.map(|bytes| bytes / device_job_count);
        let mut worker = Worker::new(model, &device);
        let generator = worker.session.generate(&GenerateOptions::default())?;
        let selected_device = generator.selected_device().clone();
        let scheduler: &Self = Box::leak(Box::new(Self {
            model,
            device,
            state: Mutex::default(),
            job_queued: Condvar::new(),
        }));
        scheduler.lock_state().idle_workers.push(worker);
        for _ in 0..WORKER_COUNT {
            std::thread::Builder::new().spawn(|| scheduler.run_jobs())?;
        }
        Ok((scheduler, selected_device))
    }

    /// Queues a job. Dropping the receiver cancels it.
    pub fn submit(
        &self,
        cost: JobCost,
        function: impl FnMut(&mut Worker, &JobContext) -> Result<(), ApiError> + Send + 'static,
    ) -> mpsc::UnboundedReceiver<ResponsePart> {
        let prefill_macs = (cost.prefill_steps).saturating_mul(self.model.shape().parameters());
        let total_steps = cost.total_steps;
        let (sender, receiver) = mpsc::unbounded_channel();
        self.enqueue(Job {
            function: Box::new(function),
            priority: match prefill_macs > MAX_SHORT_PREFILL_MACS {
                true => Priority::Long,
                false => Priority::Short { total_steps },
            },
            sender,
            sent_count: 0,
        });
        receiver
    }

    fn lock_state(&self) -> MutexGuard<'_, SchedulerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enqueue(&self, job: Job) {
        let queue = &mut self.lock_state().queue;
        queue.retain(|queued| !queued.sender.is_closed());
        let index = queue.partition_point(|queued| queued.priority <= job.priority);
        queue.insert(index, job);
        self.job_queued.notify_all();
    }

    /// Blocks until a job can start, and returns it with an idle worker if there is one.
    fn dequeue(&self) -> (Job, Option<Worker>) {
        let is_blocked = |state: &mut SchedulerState| {
            let is_full = state.long_job_count == MAX_LONG_JOBS;
            (state.queue.first()).is_none_or(|job| job.priority == Priority::Long && is_full)
        };
        let state = self.job_queued.wait_while(self.lock_state(), is_blocked);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let job = state.queue.remove(0);
        state.long_job_count += usize::from(job.priority == Priority::Long);
        (job, state.idle_workers.pop())
    }

    fn run_jobs(&self) {
        loop {
            let (job, worker) = self.dequeue();
            let worker = worker.unwrap_or_else(|| Worker::new(self.model, &self.device));
            self.run_job(job, worker);
        }
    }

    fn run_job(&self, mut job: Job, mut worker: Worker) {
        let context = JobContext {
            scheduler: self,
            sender: &job.sender,
            priority: job.priority,
            skipped_count: job.sent_count,
            part_count: Cell::new(0),
            start_time: Instant::now(),
            is_long: Cell::new(job.priority == Priority::Long),
            is_preempted: Cell::new(false),
        };
        let run = || {
            context
                .check()
                .and_then(|()| (job.function)(&mut worker, &context))
        };
        let result = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| {
            let status = StatusCode::INTERNAL_SERVER_ERROR;
            Err(ApiError::new(status, "the worker panicked"))
        });
        // After a server error the device may be lost, so the worker is not reused.
        let is_usable = !(result.as_ref()).is_err_and(|error| error.status.is_server_error());
        let mut state = self.lock_state();
        state.long_job_count -= usize::from(context.is_long.get());
        if is_usable {
            state.idle_workers.push(worker);
        }
        drop(state);
        self.job_queued.notify_all();

        if context.is_preempted.get() {
            job.sent_count = context.part_count.get();
            job.priority = Priority::Long;
            self.enqueue(job);
        } else if let Err(error) = result {
            job.sender.send(Err(error)).ok();
        }
    }
}

impl JobContext<'_> {
    /// Returns false once the client has disconnected or the job is preempted.
    pub fn should_continue(&self) -> bool {
        let is_short = !self.is_long.get() && !self.is_preempted.get();
        if is_short && self.start_time.elapsed() > TIME_SLICE {
            let mut state = self.scheduler.lock_state();
            let has_capacity = state.long_job_count < MAX_LONG_JOBS;
            state.long_job_count += usize::from(has_capacity);
            self.is_long.set(has_capacity);
            let is_cheaper = |job: &Job| job.priority < self.priority;
            (self.is_preempted).set(!has_capacity && state.queue.first().is_some_and(is_cheaper));
        }
        !self.is_preempted.get() && !self.sender.is_closed()
    }

    /// Fails unless the job [`should_continue`](Self::should_continue). No client sees the error.
    pub fn check(&self) -> Result<(), ApiError> {
        match self.should_continue() {
            true => Ok(()),
            false => Err(ApiError::new(StatusCode::GONE, "the job was interrupted")),
        }
    }

    pub fn send(&self, part: String) {
        let index = self.part_count.replace(self.part_count.get() + 1);
        if index >= self.skipped_count {
            self.sender.send(Ok(part)).ok();
        }
    }

    pub fn send_json(&self, value: &impl serde::Serialize) {
        self.send(serde_json::to_string(value).expect("every key is a string"));
    }
}
