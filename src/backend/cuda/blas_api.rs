//! cuBLASLt's functions, loaded from the file that `libraries` found.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use cudarc::cublaslt::sys::{
    cublasComputeType_t as ComputeType, cublasLtHandle_t as Handle,
    cublasLtMatmulAlgo_t as Algorithm, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulDescAttributes_t as OperationAttribute, cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute, cublasLtMatrixLayout_t as Layout,
    cudaDataType, cudaStream_t as Stream,
};

use super::dynamic_api::dynamic_api;

/// A `cublasStatus_t`, including the codes of releases that are newer than this build.
#[derive(Clone, Copy)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub c_int);

impl Status {
    pub const NOT_SUPPORTED: Self = Self(15);

    pub fn check(self) -> Result<(), Self> {
        if self.0 == 0 { Ok(()) } else { Err(self) }
    }
}

/// A `cublasLtMatmulHeuristicResult_t`, with its status as a [`Status`].
#[repr(C)]
pub struct HeuristicResult {
    pub algorithm: Algorithm,
    _workspace_bytes: usize,
    pub status: Status,
    _wave_count: f32,
    _reserved: [c_int; 4],
}

const _: () = assert!(
    size_of::<HeuristicResult>()
        == size_of::<cudarc::cublaslt::sys::cublasLtMatmulHeuristicResult_t>()
);

dynamic_api! {
    Status;
    create = cublasLtCreate(handle: *mut Handle);
    destroy = cublasLtDestroy(handle: Handle);
    create_operation = cublasLtMatmulDescCreate(
        operation: *mut Operation, compute_type: ComputeType, scale_type: cudaDataType
    );
    set_operation = cublasLtMatmulDescSetAttribute(
        operation: Operation, attribute: OperationAttribute, value: *const c_void, bytes: usize
    );
    destroy_operation = cublasLtMatmulDescDestroy(operation: Operation);
    create_layout = cublasLtMatrixLayoutCreate(
        layout: *mut Layout, dtype: cudaDataType, rows: u64, cols: u64, stride: i64
    );
    destroy_layout = cublasLtMatrixLayoutDestroy(layout: Layout);
    create_preference = cublasLtMatmulPreferenceCreate(preference: *mut Preference);
    set_preference = cublasLtMatmulPreferenceSetAttribute(
        preference: Preference, attribute: PreferenceAttribute, value: *const c_void, bytes: usize
    );
    destroy_preference = cublasLtMatmulPreferenceDestroy(preference: Preference);
    find_algorithms = cublasLtMatmulAlgoGetHeuristic(
        handle: Handle, operation: Operation, a: Layout, b: Layout, c: Layout, d: Layout,
        preference: Preference, capacity: c_int, results: *mut HeuristicResult, count: *mut c_int
    );
    matmul = cublasLtMatmul(
        handle: Handle, operation: Operation, alpha: *const c_void,
        a: *const c_void, a_layout: Layout, b: *const c_void, b_layout: Layout,
        beta: *const c_void, c: *const c_void, c_layout: Layout, d: *mut c_void, d_layout: Layout,
        algorithm: *const Algorithm, workspace: *mut c_void, workspace_bytes: usize, stream: Stream
    );
}

static API: OnceLock<Option<Api>> = OnceLock::new();

/// Loads the library, once per process.
pub fn load(path: &Path) -> Option<&'static Api> {
    API.get_or_init(|| Api::open(path).ok()).as_ref()
}

/// Returns the library's functions. [`load`] must have succeeded.
pub fn get_api() -> &'static Api {
    let loaded = API.get().and_then(Option::as_ref);
    loaded.expect("every call goes through an open handle")
}
