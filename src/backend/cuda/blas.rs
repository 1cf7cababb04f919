//! Large matmuls through cuBLASLt, which is loaded on first use and is never required.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use cudarc::cublaslt::sys;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t as OperationAttribute;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute;
use cudarc::cublaslt::sys::cudaDataType::{CUDA_R_16F, CUDA_R_32F};

use super::arguments::Address;
use super::blas_api::{self, Status, get_api};
use super::driver::Stream;
use super::dynamic_api::handle;
use super::gemm::{Addend, DeviceMatrix, Gemm};
use super::kernel::Task;
use super::libraries;
use crate::error::{Error, Result};
use crate::ops::Dtype;

/// `CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE`: only partial sums in f32, added in a fixed order.
const REDUCE_IN_F32: u32 = 2;
/// A matrix may start at any multiple of 32 units.
const MATRIX_ALIGNMENT_BYTES: u32 = 64;

handle!(Handle, sys::cublasLtHandle_t, destroy);
handle!(Operation, sys::cublasLtMatmulDesc_t, destroy_operation);
handle!(Layout, sys::cublasLtMatrixLayout_t, destroy_layout);
handle!(
    Preference,
    sys::cublasLtMatmulPreference_t,
    destroy_preference
);

impl Handle {
    fn open(path: &Path) -> Option<Self> {
        let api = blas_api::load(path)?;
        let mut raw = null_mut();
        // SAFETY: the call only writes the handle.
        unsafe { (api.create)(&mut raw) }.check().ok()?;
        Some(Self(raw))
    }
}

impl Operation {
    fn new(gemm: &Gemm) -> Result<Self, Status> {
        // This compute type never uses TF32.
        let compute_type = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let mut raw = null_mut();
        // SAFETY: the call only writes the handle.
        unsafe { (get_api().create_operation)(&mut raw, compute_type, CUDA_R_32F) }.check()?;
        let operation = Self(raw);
        let set_transposed = |attribute, matrix: DeviceMatrix| {
            let value = i32::from(matrix.transposed);
            let pointer = (&raw const value).cast();
            // SAFETY: the descriptor is alive, and the size is that of the value.
            unsafe { (get_api().set_operation)(raw, attribute, pointer, size_of_val(&value)) }
                .check()
        };
        set_transposed(OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSA, gemm.rhs)?;
        set_transposed(OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSB, gemm.lhs)?;
        Ok(operation)
    }
}

impl Layout {
    /// Describes a matrix that the matmul reads or writes as `rows` by `cols`.
    fn new(matrix: DeviceMatrix, rows: usize, cols: usize) -> Result<Self, Status> {
        let dtype = if matrix.dtype == Dtype::F32 {
            CUDA_R_32F
        } else {
            CUDA_R_16F
        };
        // cuBLASLt is column-major: its rows are the contiguous dimension.
        let inner = if matrix.transposed { rows } else { cols };
        let outer = if matrix.transposed { cols } else { rows };
        let stride = matrix.stride as i64;
        let mut raw = null_mut();
        // SAFETY: the call only writes the handle.
        unsafe { (get_api().create_layout)(&mut raw, dtype, inner as u64, outer as u64, stride) }
            .check()?;
        Ok(Self(raw))
    }
}

impl Preference {
    fn new(workspace_bytes: usize) -> Result<Self, Status> {
        let mut raw = null_mut();
        // SAFETY: the call only writes the handle.
        unsafe { (get_api().create_preference)(&mut raw) }.check()?;
        let preference = Self(raw);
        preference.set(
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            workspace_bytes as u64,
        )?;
        preference.set(
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            REDUCE_IN_F32,
        )?;
        for attribute in [
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            preference.set(attribute, MATRIX_ALIGNMENT_BYTES)?;
        }
        Ok(preference)
    }

    fn set<T: bytemuck::Pod>(
        &self,
        attribute: PreferenceAttribute,
        value: T,
    ) -> Result<(), Status> {
        let pointer = (&raw const value).cast();
        // SAFETY: the preference is alive, and the size is that of the value.
        unsafe { (get_api().set_preference)(self.0, attribute, pointer, size_of::<T>()) }.check()
    }
}

/// What the choice of algorithm depends on.
#[derive(PartialEq, Eq, Hash)]
struct Signature {
    /// Their addresses are null.
    matrices: [DeviceMatrix; 3],
    sizes: [usize; 3],
}

impl Signature {
    fn from_gemm(gemm: &Gemm) -> Self {
        let clear_address = |matrix| DeviceMatrix {
            address: Address::NULL,
            ..matrix
        };
        Self {
            matrices: [gemm.lhs, gemm.rhs, gemm.result].map(clear_address),
            sizes: [gemm.rows, gemm.cols, gemm.k],
        }
    }
}

/// The cuBLASLt descriptors and algorithm for one signature. cuBLASLt is column-major, so it
/// computes the transposed result, `rhs` times `lhs`.
struct CachedAlgorithm {
    operation: Operation,
    rhs: Layout,
    lhs: Layout,
    result: Layout,
    algorithm: sys::cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
}

impl CachedAlgorithm {
    fn new(handle: &Handle, gemm: &Gemm, workspace_bytes: usize) -> Result<Self, Status> {
        let operation = Operation::new(gemm)?;
        let preference = Preference::new(workspace_bytes)?;
        let rhs = Layout::new(gemm.rhs, gemm.k, gemm.cols)?;
        let lhs = Layout::new(gemm.lhs, gemm.rows, gemm.k)?;
        let result = Layout::new(gemm.result, gemm.rows, gemm.cols)?;
        let mut heuristic = MaybeUninit::uninit();
        let mut count = 0;
        // SAFETY: this is a query with space for one result, and all handles are alive.
        unsafe {
            (get_api().find_algorithms)(
                handle.0,
                operation.0,
                rhs.0,
                lhs.0,
                result.0,
                result.0,
                preference.0,
                1,
                heuristic.as_mut_ptr(),
                &mut count,
            )
        }
        .check()?;
        if count == 0 {
            return Err(Status::NOT_SUPPORTED);
        }
        // SAFETY: cuBLASLt has initialized `count` results.
        let heuristic = unsafe { heuristic.assume_init() };
        heuristic.status.check()?;
        Ok(Self {
            operation,
            rhs,
            lhs,
            result,
            algorithm: heuristic.algorithm,
            workspace_bytes,
        })
    }
}

pub struct Blas {
    path: Option<PathBuf>,
    /// An entry is `None` if cuBLASLt has no algorithm for the signature, or did not load.
    algorithms: HashMap<Signature, Option<CachedAlgorithm>>,
    handle: OnceCell<Option<Handle>>,
}

impl Blas {
    pub fn new(driver_version: usize) -> Self {
        Self {
            path: libraries::find_cublas_lt(driver_version),
            algorithms: HashMap::new(),
            handle: OnceCell::new(),
        }
    }

    pub fn is_installed(&self) -> bool {
        self.path.is_some()
    }

    /// Selects the algorithm for a library task, or replaces the task with its fallback launches.
    pub fn resolve(&mut self, task: Task, workspace_bytes: usize) -> Task {
        let Task::Library { gemm, fallback } = task else {
            return task;
        };
        let handle = self
            .handle
            .get_or_init(|| Handle::open(self.path.as_ref()?));
        let cached = self
            .algorithms
            .entry(Signature::from_gemm(&gemm))
            .or_insert_with(|| CachedAlgorithm::new(handle.as_ref()?, &gemm, workspace_bytes).ok());
        match cached {
            Some(_) => Task::Library { gemm, fallback },
            None => Task::Launches(fallback),
        }
    }

    /// # Safety
    /// Whenever the matmul runs, its addresses must point to as much device memory as its sizes
    /// imply, and its workspace to the bytes that were given to [`Self::resolve`].
    pub unsafe fn enqueue(&self, gemm: &Gemm, stream: &Stream) -> Result<()> {
        const RESOLVED: &str = "library tasks are resolved before they are enqueued";
        let handle = self.handle.get().and_then(Option::as_ref).expect(RESOLVED);
        let cached = self.algorithms[&Signature::from_gemm(gemm)]
            .as_ref()
            .expect(RESOLVED);
        let addend = gemm.addend.unwrap_or(Addend {
            factor: 0.0,
            address: gemm.result.address,
        });
        // SAFETY: the handles are alive and describe `gemm`, the two scalars are read before the
        // call returns, and the caller guarantees the addresses.
        let enqueued = unsafe {
            (get_api().matmul)(
                handle.0,
                cached.operation.0,
                (&raw const gemm.scale).cast(),
                gemm.rhs.address.0 as _,
                cached.rhs.0,
                gemm.lhs.address.0 as _,
                cached.lhs.0,
                (&raw const addend.factor).cast(),
                addend.address.0 as _,
                cached.result.0,
                gemm.result.address.0 as _,
                cached.result.0,
                &cached.algorithm,
                gemm.workspace.0 as _,
                cached.workspace_bytes,
                stream.0.cast(),
            )
        };
        enqueued.check().map_err(|error| {
            Error::device(format!(
                "cuBLASLt failed with status {}; set CHARRNN_CUBLASLT=none to disable it",
                error.0
            ))
        })
    }
}
