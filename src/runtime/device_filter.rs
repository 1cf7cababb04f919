//! Filters the backends and devices by the options and by the machine's access restrictions.

use crate::backend::{
    BackendChoice, BackendKind, DeviceHandle, DeviceOptions, find_access_restriction,
};
use crate::error::{Error, Result};

/// Returns the backends that `options` allow, in order of preference.
pub fn list_allowed_backends(options: &DeviceOptions) -> Vec<BackendKind> {
    match options.backend {
        BackendChoice::Only(kind) => vec![kind],
        BackendChoice::Auto => BackendKind::ALL.to_vec(),
    }
}

/// Returns the devices of `kind` that `options` allow, in order of preference.
pub fn list_allowed_devices(
    kind: BackendKind,
    options: &DeviceOptions,
) -> Result<Vec<DeviceHandle>> {
    let is_explicit = options.backend != BackendChoice::Auto;
    if !is_explicit && !(kind.get_factory().may_have_device)() {
        return Err(Error::device("this machine has no GPU"));
    }
    let mut devices = kind.enumerate_devices()?;
    if let Some(index) = options.device {
        // Under `auto`, a later backend may have a device with this index.
        let is_last_backend = is_explicit || kind == BackendKind::Cpu;
        if index >= devices.len() && is_last_backend {
            return Err(Error::device(format!(
                "there is no usable {kind} device {index}; `charrnn devices` lists them"
            )));
        }
        devices.retain(|device| device.index == index);
    } else if devices.is_empty() {
        return Err(Error::device(format!("there is no {kind} device")));
    }
    devices.retain(|device| is_explicit || !device.is_software);
    remove_restricted(devices)
}

/// Fails if no hardware device remains, so that a job does not fall back to a software driver.
fn remove_restricted(mut devices: Vec<DeviceHandle>) -> Result<Vec<DeviceHandle>> {
    let mut first_refusal = None;
    devices.retain(|device| {
        let Some(cause) = find_access_restriction(device) else {
            return true;
        };
        first_refusal.get_or_insert(format!("{device} must not be used: {cause}"));
        false
    });
    match first_refusal {
        Some(refusal) if devices.iter().all(|device| device.is_software) => {
            Err(Error::device(refusal))
        }
        _ => Ok(devices),
    }
}
