//! The model on a device, reused from one request to the next.

use charrnn::{DeviceOptions, Inspector, Model, Result, Session, Unit};

/// Each field opens its device job on first use.
pub struct Worker {
    pub session: Session<'static>,
    pub inspector: LazyInspector,
}

impl Worker {
    /// The number of copies of the model that a worker holds on the device.
    pub const DEVICE_JOB_COUNT: usize = 2;

    pub fn new(model: &'static Model, device: &DeviceOptions) -> Self {
        Self {
            session: model.session(device),
            inspector: LazyInspector {
                model,
                device: device.clone(),
                inspector: None,
            },
        }
    }
}

pub struct LazyInspector {
    model: &'static Model,
    device: DeviceOptions,
    inspector: Option<Inspector<'static>>,
}

impl LazyInspector {
    /// Returns the inspector in its initial state.
    pub fn restart(
        &mut self,
        unit: Option<Unit>,
        label: Option<&str>,
    ) -> Result<&mut Inspector<'static>> {
        let inspector = match &mut self.inspector {
            Some(inspector) => inspector,
            empty => empty.insert(self.model.inspector(None, &self.device)?),
        };
        inspector.restart(unit, label)?;
        Ok(inspector)
    }
}
