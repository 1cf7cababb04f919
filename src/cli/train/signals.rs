//! Turns termination signals into a request to save and stop.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// The shell's exit code for a command that Ctrl-C has stopped.
pub const INTERRUPTED_EXIT_CODE: u8 = 130;
/// `timeout` and some shells deliver one signal twice, to the process and to its group. A second
/// Ctrl-C is deliberate only after this delay.
const MIN_SECOND_INTERRUPT_DELAY: Duration = Duration::from_millis(300);

/// Holds the time of the first signal.
#[derive(Clone, Default)]
pub struct StopFlag(Arc<OnceLock<Instant>>);

impl StopFlag {
    pub fn is_set(&self) -> bool {
        self.0.get().is_some()
    }

    /// Sets the flag, or exits without saving on a deliberate second Ctrl-C.
    fn handle_signal(&self, is_ctrl_c: bool) {
        let first_signal_time = self.0.get_or_init(Instant::now);
        if is_ctrl_c && first_signal_time.elapsed() >= MIN_SECOND_INTERRUPT_DELAY {
            std::process::exit(INTERRUPTED_EXIT_CODE.into());
        }
    }

    #[cfg(unix)]
    pub fn install_signal_handlers(&self) -> io::Result<()> {
        use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        // `nohup` sets SIGHUP to be ignored, and a handler would undo that. No safe call reads a
        // signal's disposition, but a child process inherits it.
        let child = std::process::Command::new("/bin/sh")
            .args(["-c", "kill -HUP $$"])
            .output();
        if !child.is_ok_and(|child| child.status.success()) {
            signals.add_signal(SIGHUP)?;
        }
        let flag = self.clone();
        std::thread::Builder::new().spawn(move || {
            for signal in signals.forever() {
                flag.handle_signal(signal == SIGINT);
            }
        })?;
        Ok(())
    }

    /// Windows ends the process as soon as the handler of a close event returns. Tokio's handler
    /// never returns, which leaves the run some seconds to save.
    #[cfg(windows)]
    pub fn install_signal_handlers(&self) -> io::Result<()> {
        use std::task::Poll;

        use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let context = runtime.enter();
        let (mut interrupts, mut closes, mut breaks) = (ctrl_c()?, ctrl_close()?, ctrl_break()?);
        drop(context);
        let flag = self.clone();
        std::thread::Builder::new().spawn(move || {
            runtime.block_on(std::future::poll_fn(|task| {
                while let Poll::Ready(Some(())) = interrupts.poll_recv(task) {
                    flag.handle_signal(true);
                }
                if closes.poll_recv(task).is_ready() || breaks.poll_recv(task).is_ready() {
                    flag.handle_signal(false);
                }
                Poll::<()>::Pending
            }));
        })?;
        Ok(())
    }
}
