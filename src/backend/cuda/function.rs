//! Loaded kernels, and the driver calls that launch them.

use std::ffi::CString;
use std::ptr::null_mut;

use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
};
use cudarc::driver::sys::{self, CUlaunchAttributeID};

use super::driver::Stream;
use super::driver_api::{Status, get_api};
use super::dynamic_api::handle;
use super::kernel::Launch;
use super::ptx;
use super::source::Source;
use crate::error::Result;

/// A larger cluster needs an opt-in function attribute.
const MAX_PORTABLE_CLUSTER_SIZE: usize = 8;

handle!(LoadedModule, sys::CUmodule, unload_module);

// SAFETY: a module belongs to its context, and to no thread.
unsafe impl Send for LoadedModule {}

pub struct Module {
    loaded: LoadedModule,
    source: Source,
}

impl Module {
    pub fn new(source: &Source) -> Result<Self> {
        let text = ptx::text(source)?;
        let mut raw = null_mut();
        // SAFETY: `text` is null-terminated and outlives the call.
        unsafe { (get_api().load_module)(&mut raw, text.as_ptr().cast()) }.check()?;
        Ok(Self {
            loaded: LoadedModule(raw),
            source: source.clone(),
        })
    }

    /// Returns the launch's entry point, with its shared memory and cluster size enabled.
    fn get_function(&self, launch: &Launch) -> Result<sys::CUfunction> {
        assert_eq!(&self.source, launch.source());
        let kernel = &launch.kernel;
        let entry = CString::new(kernel.entry).unwrap_or_default();
        let mut function = null_mut();
        // SAFETY: the module is loaded for as long as `self` lives, and `entry` is null-terminated.
        unsafe { (get_api().get_function)(&mut function, self.loaded.0, entry.as_ptr()) }
            .check()?;
        let set = |attribute, value: usize| {
            // SAFETY: the function is this module's, and the driver validates the value.
            unsafe { (get_api().set_function_attribute)(function, attribute, value as i32) }.check()
        };
        set(
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            kernel.shared_bytes,
        )?;
        if kernel.cluster > MAX_PORTABLE_CLUSTER_SIZE {
            set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
        }
        Ok(function)
    }

    /// # Safety
    /// The addresses in the arguments must point to as much device memory as the sizes there imply,
    /// whenever the launch runs.
    pub unsafe fn launch(&self, launch: &Launch, stream: &Stream) -> Result<()> {
        let function = self.get_function(launch)?;
        let mut parameters = [launch.arguments().as_ptr().cast_mut().cast()];
        with_config(launch, stream.0, |config| {
            // SAFETY: the driver copies one parameter of the size of the kernel's struct, which the
            // PTX build checked against these bytes. The caller guarantees the addresses.
            unsafe {
                (get_api().launch_kernel)(config, function, parameters.as_mut_ptr(), null_mut())
            }
        })
    }

    pub fn count_active_clusters(&self, launch: &Launch) -> Result<usize> {
        let function = self.get_function(launch)?;
        let mut count = 0;
        with_config(launch, null_mut(), |config| {
            // SAFETY: only a query, with pointers that outlive it.
            unsafe { (get_api().count_active_clusters)(&mut count, function, config) }
        })?;
        Ok(count as usize)
    }
}

/// Calls `call` with the launch's `CUlaunchConfig`, which points into this function's frame.
fn with_config(
    launch: &Launch,
    stream: sys::CUstream,
    call: impl FnOnce(&sys::CUlaunchConfig) -> Status,
) -> Result<()> {
    let kernel = &launch.kernel;
    // SAFETY: plain C data, for which zero is valid.
    let mut attributes: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
    let [priority, block_group] = &mut attributes;
    priority.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY;
    // A lower number is a higher priority.
    priority.value.priority = if kernel.high_priority { -1 } else { 0 };
    if kernel.cooperative {
        block_group.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        block_group.value.cooperative = 1;
    } else {
        block_group.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        block_group.value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 {
            x: kernel.cluster as u32,
            y: 1,
            z: 1,
        };
    }
    // A device without clusters rejects the cluster attribute.
    let has_group_attribute = kernel.cooperative || kernel.cluster > 1;
    let config = sys::CUlaunchConfig {
        gridDimX: launch.grid.x as u32,
        gridDimY: launch.grid.y as u32,
        gridDimZ: 1,
        blockDimX: kernel.threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: kernel.shared_bytes as u32,
        hStream: stream,
        attrs: attributes.as_mut_ptr(),
        numAttrs: if has_group_attribute { 2 } else { 1 },
    };
    call(&config).check()
}
