//! The CUDA driver's functions and status codes.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::LazyLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUfunction_attribute, CUgraph, CUgraphExec, CUlaunchConfig, CUmodule, CUresult, CUstream,
    CUstreamCaptureMode,
};

use super::dynamic_api::dynamic_api;
use crate::error::{Error, Result};

/// The name that the driver installs. The unversioned `libcuda.so` may be a toolkit's stub.
const LIBRARY_NAME: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};
/// CUDA 12.0, the first release with every function in [`Api`].
const MIN_DRIVER_VERSION: c_int = 12_000;
const INSTALL_HINT: &str =
    "install NVIDIA driver 525 or later (on Ubuntu: `sudo ubuntu-drivers install`)";

/// After one of these errors, every later call in the process fails in the same way.
const STICKY_ERRORS: &[CUresult] = &[
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
    CUresult::CUDA_ERROR_CONTAINED,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
    CUresult::CUDA_ERROR_TENSOR_MEMORY_LEAK,
    CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED,
    CUresult::CUDA_ERROR_EXTERNAL_DEVICE,
];

const REMEDIES: &[(CUresult, &str)] = &[
    (
        CUresult::CUDA_ERROR_NO_DEVICE,
        "check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
    ),
    (
        CUresult::CUDA_ERROR_STUB_LIBRARY,
        "remove the toolkit's `stubs` directory from LD_LIBRARY_PATH",
    ),
    (
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
        "the driver was updated, so reboot",
    ),
    (
        CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
        "the driver's PTX compiler is missing, so reinstall the driver",
    ),
    (
        CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED,
        "unset CUDA_DISABLE_PTX_JIT",
    ),
];

/// A `CUresult`, including the codes of drivers that are newer than this build.
#[derive(Clone, Copy)]
#[repr(transparent)]
#[must_use]
pub struct Status(c_uint);

dynamic_api! {
    Status;
    init = cuInit(flags: c_uint);
    get_version = cuDriverGetVersion(version: *mut c_int);
    get_error_string = cuGetErrorString(status: Status, text: *mut *const c_char);
    get_device_count = cuDeviceGetCount(count: *mut c_int);
    get_device = cuDeviceGet(device: *mut CUdevice, index: c_int);
    get_device_name = cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
    get_device_attribute = cuDeviceGetAttribute(
        value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice
    );
    retain_context = cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    release_context = cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    set_current_context = cuCtxSetCurrent(context: CUcontext);

    get_memory_info = cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    allocate = cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    free = cuMemFree_v2(address: CUdeviceptr);
    allocate_pinned = cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint);
    free_pinned = cuMemFreeHost(pointer: *mut c_void);
    fill = cuMemsetD8Async(address: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    upload = cuMemcpyHtoDAsync_v2(
        target: CUdeviceptr, source: *const c_void, bytes: usize, stream: CUstream
    );
    download = cuMemcpyDtoHAsync_v2(
        target: *mut c_void, source: CUdeviceptr, bytes: usize, stream: CUstream
    );

    create_stream = cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    destroy_stream = cuStreamDestroy_v2(stream: CUstream);
    synchronize_stream = cuStreamSynchronize(stream: CUstream);
    wait_for_event = cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    create_event = cuEventCreate(event: *mut CUevent, flags: c_uint);
    destroy_event = cuEventDestroy_v2(event: CUevent);
    record_event = cuEventRecord(event: CUevent, stream: CUstream);
    synchronize_event = cuEventSynchronize(event: CUevent);

    begin_capture = cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    end_capture = cuStreamEndCapture(stream: CUstream, template: *mut CUgraph);
    destroy_graph_template = cuGraphDestroy(template: CUgraph);
    instantiate_graph = cuGraphInstantiateWithFlags(
        graph: *mut CUgraphExec, template: CUgraph, flags: u64
    );
    destroy_graph = cuGraphExecDestroy(graph: CUgraphExec);
    upload_graph = cuGraphUpload(graph: CUgraphExec, stream: CUstream);
    launch_graph = cuGraphLaunch(graph: CUgraphExec, stream: CUstream);

    load_module = cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    unload_module = cuModuleUnload(module: CUmodule);
    get_function = cuModuleGetFunction(
        function: *mut CUfunction, module: CUmodule, name: *const c_char
    );
    set_function_attribute = cuFuncSetAttribute(
        function: CUfunction, attribute: CUfunction_attribute, value: c_int
    );
    launch_kernel = cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );
    count_active_clusters = cuOccupancyMaxActiveClusters(
        count: *mut c_int, function: CUfunction, config: *const CUlaunchConfig
    );
}

static API: LazyLock<Result<Api, libloading::Error>> =
    LazyLock::new(|| Api::open(Path::new(LIBRARY_NAME)));

/// Loads the driver, once per process, and returns its CUDA version: 12040 for 12.4.
pub fn load_driver() -> Result<usize> {
    let api = API.as_ref().map_err(|error| {
        let problem = match error {
            libloading::Error::DlSym { .. } | libloading::Error::GetProcAddress { .. } => {
                "the NVIDIA driver is older than CUDA 12.0"
            }
            _ => "no NVIDIA driver was found",
        };
        Error::device(format!("{problem}; {INSTALL_HINT}"))
    })?;
    let mut version = 0;
    // SAFETY: the call only writes `version`.
    unsafe { (api.get_version)(&mut version) }.check()?;
    if version < MIN_DRIVER_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::device(format!(
            "the NVIDIA driver only supports CUDA {major}.{minor}; {INSTALL_HINT}"
        )));
    }
    Ok(version as usize)
}

/// Returns the driver's functions. [`load_driver`] must have succeeded.
pub fn get_api() -> &'static Api {
    API.as_ref()
        .expect("devices are enumerated only after the driver has loaded")
}

impl Status {
    /// Converts a failure to an error that names the code and the remedy.
    pub fn check(self) -> Result<()> {
        let is = |code: CUresult| self.0 == code as c_uint;
        if is(CUresult::CUDA_SUCCESS) {
            return Ok(());
        }
        if is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
            return Err(Error::out_of_memory("the card is out of memory"));
        }
        let remedy = match REMEDIES.iter().find(|(code, _)| is(*code)) {
            Some((_, remedy)) => remedy,
            None if STICKY_ERRORS.iter().copied().any(is) => {
                "this process can no longer use the card"
            }
            None => "check the card with `nvidia-smi`",
        };
        let (description, code) = (self.get_description(), self.0);
        Err(Error::device(format!(
            "CUDA: {description} (error {code}); {remedy}"
        )))
    }

    fn get_description(self) -> String {
        let mut text = std::ptr::null();
        // SAFETY: the call only writes `text`, which stays null for an unknown code.
        let _ = unsafe { (get_api().get_error_string)(self, &mut text) };
        if text.is_null() {
            return "unknown error".into();
        }
        // SAFETY: the driver returns a static, null-terminated string.
        unsafe { CStr::from_ptr(text) }
            .to_string_lossy()
            .into_owned()
    }
}
