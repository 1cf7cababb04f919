//! Device enumeration, and the primary context of one device.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute as Attribute};

use super::attributes::{DeviceAttributes, MAX_CLUSTER_SIZE, TURING};
use super::driver_api::{get_api, load_driver};
use super::dynamic_api::handle;
use crate::backend::{MemoryInfo, PciBus, encode_pci_bus};
use crate::error::{Error, Result};
use crate::message::{OptionName, message};
use crate::ops::Dtype;

/// A device whose attributes can be queried without creating a context.
#[derive(Clone, Copy)]
pub struct Device(CUdevice);

/// Initializes the driver and returns every device, in the driver's order.
pub fn list_devices() -> Result<Vec<Device>> {
    load_driver()?;
    let mut count = 0;
    // SAFETY: the calls take no pointer but `count`.
    unsafe {
        (get_api().init)(0).check()?;
        (get_api().get_device_count)(&mut count).check()?;
    }
    let get_device = |index| {
        let mut raw = 0;
        // SAFETY: the call only writes `raw`.
        unsafe { (get_api().get_device)(&mut raw, index) }.check()?;
        Ok(Device(raw))
    };
    (0..count).map(get_device).collect()
}

impl Device {
    fn get_attribute(self, attribute: Attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the call only writes `value`.
        unsafe { (get_api().get_device_attribute)(&mut value, attribute, self.0) }.check()?;
        Ok(value as usize)
    }

    pub fn get_name(self) -> Result<String> {
        let mut buffer = [0_u8; 256];
        let capacity = buffer.len() as i32;
        // SAFETY: the call writes at most `capacity` bytes.
        unsafe { (get_api().get_device_name)(buffer.as_mut_ptr().cast(), capacity, self.0) }
            .check()?;
        let name = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
        Ok(name.to_string_lossy().into_owned())
    }

    pub fn get_pci_bus(self) -> Result<PciBus> {
        let domain = self.get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
        let number = self.get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
        Ok(encode_pci_bus(domain as u32, number as u32))
    }

    /// Returns whether the device's only memory is the host's.
    pub fn is_integrated(self) -> Result<bool> {
        Ok(self.get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0)
    }

    /// Returns the attributes, with no clusters counted yet.
    pub fn get_attributes(self, compute_dtype: Dtype, has_blas: bool) -> Result<DeviceAttributes> {
        let get = |attribute| self.get_attribute(attribute);
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let arch = 10 * major + minor;
        if arch < TURING {
            return Err(Error::device(message![
                format!("the card has compute capability {major}.{minor}, under 7.5; use "),
                OptionName("backend"),
                " wgpu",
            ]));
        }
        let multiprocessors = get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let mut max_active_clusters = [0; MAX_CLUSTER_SIZE + 1];
        max_active_clusters[1] = multiprocessors;
        Ok(DeviceAttributes {
            arch,
            multiprocessors,
            shared_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            multiprocessor_shared_bytes: get(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
            )?,
            supports_cooperative_launch: get(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)?
                != 0,
            compute_dtype,
            max_active_clusters,
            has_blas,
        })
    }
}

handle!(RetainedDevice, CUdevice, release_context);

/// A device's primary context. Every other handle needs it to be current on the calling thread.
pub struct Context {
    raw: CUcontext,
    _device: RetainedDevice,
}

// SAFETY: a context may be current on several threads at once, and its calls are thread-safe.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(device: Device) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the call only writes `raw`, and `RetainedDevice` releases the context.
        unsafe { (get_api().retain_context)(&mut raw, device.0) }.check()?;
        let context = Self {
            raw,
            _device: RetainedDevice(device.0),
        };
        context.make_current()?;
        Ok(context)
    }

    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { (get_api().set_current_context)(self.raw) }.check()
    }

    pub fn get_memory_info(&self) -> Result<MemoryInfo> {
        self.make_current()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call only writes the two sizes.
        unsafe { (get_api().get_memory_info)(&mut free, &mut total) }.check()?;
        Ok(MemoryInfo {
            free,
            total,
            source: "the CUDA driver",
        })
    }
}
