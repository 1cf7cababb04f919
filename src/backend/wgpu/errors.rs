//! Converts the errors that wgpu reports through callbacks. Without handlers, wgpu panics.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::error::{Error, Result};

pub fn wrap_error(cause: impl std::fmt::Display) -> Error {
    Error::device(format!("wgpu: {cause}"))
}

fn create_out_of_memory_error() -> Error {
    Error::out_of_memory("the device is out of memory")
}

#[derive(Clone, Default)]
pub struct ErrorMonitor {
    /// The first error since the last check.
    first_error: Arc<Mutex<Option<Error>>>,
    /// Why the device was lost. wgpu reports that only once, but every later check must fail.
    loss_reason: Arc<OnceLock<String>>,
}

impl ErrorMonitor {
    pub fn attach(device: &wgpu::Device) -> Self {
        let monitor = Self::default();
        let error_monitor = monitor.clone();
        device.on_uncaptured_error(Arc::new(move |error| {
            error_monitor.lock_first_error().get_or_insert(match error {
                wgpu::Error::OutOfMemory { .. } => create_out_of_memory_error(),
                other => wrap_error(other),
            });
        }));
        let loss_monitor = monitor.clone();
        device.set_device_lost_callback(move |_, reason| loss_monitor.mark_lost(reason));
        monitor
    }

    /// Fails if the device is lost, or has reported an error since the last check.
    pub fn check(&self) -> Result<()> {
        let first_error = self.lock_first_error().take();
        match self.loss_reason.get() {
            // The text is all that distinguishes this cause of a loss from the others.
            Some(reason) if *reason == wgpu::hal::DeviceError::OutOfMemory.to_string() => {
                Err(create_out_of_memory_error())
            }
            Some(reason) => Err(wrap_error(format!("the device was lost: {reason}"))),
            None => first_error.map_or(Ok(()), Err),
        }
    }

    /// Makes every later check fail.
    pub fn mark_lost(&self, reason: String) {
        self.loss_reason.get_or_init(|| reason);
    }

    fn lock_first_error(&self) -> MutexGuard<'_, Option<Error>> {
        self.first_error
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
