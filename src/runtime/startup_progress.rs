//! Reports what a slow GPU start is doing. A driver's compiler blocks its caller for seconds, so the
//! reports come from another thread.

use std::cell::OnceCell;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::BackendKind;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

static LISTENER: OnceLock<fn(&str)> = OnceLock::new();

/// Has `listener` called with a line of text, on another thread, once a second while a job is
/// starting on a GPU. Only the first listener of a process is kept.
pub fn set_startup_listener(listener: fn(&str)) {
    LISTENER.get_or_init(|| listener);
}

/// Reports from the first activity on a GPU until it is dropped.
#[derive(Default)]
pub struct StartupProgress {
    activities: OnceCell<Sender<String>>,
}

impl StartupProgress {
    pub fn set_activity(&self, kind: BackendKind, activity: String) {
        let is_needed = kind != BackendKind::Cpu || self.activities.get().is_some();
        let Some(&listener) = LISTENER.get().filter(|_| is_needed) else {
            return;
        };
        let sender = self.activities.get_or_init(|| {
            let (sender, receiver) = mpsc::channel();
            // If the thread cannot be spawned, the job starts without reports.
            let report = move || report_activities(&receiver, listener);
            thread::Builder::new().spawn(report).ok();
            sender
        });
        sender.send(activity).ok();
    }
}

fn report_activities(activities: &Receiver<String>, listener: fn(&str)) {
    let start = Instant::now();
    let mut next_report = REPORT_INTERVAL;
    let mut activity = String::new();
    loop {
        match activities.recv_timeout(next_report.saturating_sub(start.elapsed())) {
            Ok(next_activity) => activity = next_activity,
            Err(RecvTimeoutError::Timeout) => {
                listener(&format!("{activity} ({} s)", start.elapsed().as_secs()));
                next_report = start.elapsed() + REPORT_INTERVAL;
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
