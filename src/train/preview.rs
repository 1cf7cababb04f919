//! Samples from the model during training. They run on a CPU thread, so the training device needs
//! no sampling kernels and never waits for a sample.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::report::Progress;
use crate::backend::{BackendChoice, BackendKind, DeviceOptions};
use crate::data::Mode;
use crate::error::Result;
use crate::generate::GenerateOptions;
use crate::model::Model;

/// Each preview copies the weights from the device, which bounds how often one is worth taking.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const PREVIEW_CHARS: usize = 160;
const PREVIEW_ITEM_COUNT: usize = 5;

/// Runs at most one preview at a time.
pub struct PreviewSampler {
    is_enabled: bool,
    pending: Option<(Progress, JoinHandle<Result<String>>)>,
    last_start: Instant,
}

impl PreviewSampler {
    pub fn new(is_enabled: bool) -> Self {
        Self {
            is_enabled,
            pending: None,
            last_start: Instant::now(),
        }
    }

    /// Returns whether no preview is running and [`MIN_INTERVAL`] has passed since the last began.
    pub fn is_ready(&self) -> bool {
        self.is_enabled && self.pending.is_none() && self.last_start.elapsed() >= MIN_INTERVAL
    }

    /// Starts sampling from `model`, whose weights are those at `progress`.
    pub fn start(&mut self, model: Model, progress: Progress) {
        if !self.is_enabled {
            return;
        }
        let thread = std::thread::Builder::new().spawn(move || sample_text(&model, progress.step));
        self.pending = thread.ok().map(|thread| (progress, thread));
        self.last_start = Instant::now();
    }

    /// Returns whether [`wait_for_preview`](Self::wait_for_preview) would not block.
    pub fn is_finished(&self) -> bool {
        let pending = self.pending.as_ref();
        pending.is_none_or(|(_, thread)| thread.is_finished())
    }

    /// Returns the pending preview. One that fails, for lack of host memory for example, is
    /// dropped, because it must not end the run.
    pub fn wait_for_preview(&mut self) -> Option<(Progress, String)> {
        let (progress, thread) = self.pending.take()?;
        Some((progress, thread.join().ok()?.ok()?))
    }
}

fn sample_text(model: &Model, seed: u64) -> Result<String> {
    let is_list = model.mode() == Mode::Lines;
    let (length, count) = if is_list {
        (GenerateOptions::NATURAL_LENGTH, PREVIEW_ITEM_COUNT)
    } else {
        (PREVIEW_CHARS, 1)
    };
    let options = GenerateOptions {
        length,
        count,
        seed: Some(seed),
        allow_loops: true,
        device: DeviceOptions {
            backend: BackendChoice::Only(BackendKind::Cpu),
            threads: Some(1),
            ..DeviceOptions::default()
        },
        ..GenerateOptions::default()
    };
    let mut text = String::new();
    for chunk in model.generate(&options)? {
        text += &chunk?.text;
        if is_list {
            text.push('\n');
        }
    }
    Ok(text)
}
