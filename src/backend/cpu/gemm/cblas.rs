//! `cblas_sgemm` from a library that is loaded at run time. On Apple's chips that is Accelerate, the
//! only interface to their matrix unit.

use std::ffi::{OsString, c_int};
use std::sync::LazyLock;

/// Names the library's file.
pub const PATH_VARIABLE: &str = "CHARRNN_CBLAS";
const ACCELERATE: &str = "/System/Library/Frameworks/Accelerate.framework/Accelerate";
const ROW_MAJOR: c_int = 101;
const AS_STORED: c_int = 111;
const TRANSPOSED: c_int = 112;

/// `cblas_sgemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)`
type Sgemm = unsafe extern "C" fn(
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    f32,
    *const f32,
    c_int,
    *const f32,
    c_int,
    f32,
    *mut f32,
    c_int,
);

#[derive(Clone, Copy)]
pub struct Cblas(Sgemm);

impl Cblas {
    pub fn load() -> Option<Self> {
        static LOADED: LazyLock<Option<Cblas>> = LazyLock::new(|| {
            let default_path = cfg!(target_vendor = "apple").then(|| OsString::from(ACCELERATE));
            let path = std::env::var_os(PATH_VARIABLE).or(default_path)?;
            // SAFETY: it is the system's library, or one that the user has named as a CBLAS. It is
            // never unloaded, so the function stays valid.
            unsafe {
                let cblas = Box::leak(Box::new(libloading::Library::new(path).ok()?));
                Some(Cblas(*cblas.get::<Sgemm>(b"cblas_sgemm\0").ok()?))
            }
        });
        *LOADED
    }

    /// Writes `lhs * rhs` to `result`, which is contiguous.
    pub fn multiply(self, lhs: DenseMatrix, rhs: DenseMatrix, result: &mut [f32]) {
        assert!(lhs.cols == rhs.rows && result.len() == lhs.rows * rhs.cols);
        let to_int = |size: usize| c_int::try_from(size).expect("widths are far smaller");
        let get_transpose_flag = |matrix: DenseMatrix| {
            if matrix.transposed {
                TRANSPOSED
            } else {
                AS_STORED
            }
        };
        // SAFETY: each input holds all its values, and the assertion bounds the result.
        unsafe {
            self.0(
                ROW_MAJOR,
                get_transpose_flag(lhs),
                get_transpose_flag(rhs),
                to_int(lhs.rows),
                to_int(rhs.cols),
                to_int(lhs.cols),
                1.0,
                lhs.values.as_ptr(),
                to_int(lhs.stride()),
                rhs.values.as_ptr(),
                to_int(rhs.stride()),
                0.0,
                result.as_mut_ptr(),
                to_int(rhs.cols),
            );
        }
    }
}

/// A contiguous f32 matrix.
#[derive(Clone, Copy)]
pub struct DenseMatrix<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    pub cols: usize,
    pub transposed: bool,
}

impl DenseMatrix<'_> {
    fn stride(self) -> usize {
        if self.transposed {
            self.rows
        } else {
            self.cols
        }
    }
}
