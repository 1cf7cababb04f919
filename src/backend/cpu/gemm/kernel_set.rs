//! The CPU's variants: which microkernel computes which matmuls.

use super::cblas::{self, Cblas};
use super::instruction_sets::list_microkernels;
use super::microkernel::Microkernel;
use super::packed::Format;
use crate::backend::cpu::math::ENGINE_VARIABLE;
use crate::backend::{CBLAS_VARIANT, Precision, Variant};
use crate::error::{Error, Result};

/// With a smaller `k`, a matmul is dominated by writing its result, and gains nothing from int8.
const MIN_INT8_K: usize = 64;

#[derive(Clone, Copy)]
pub struct GemmKernelSet {
    /// For matmuls that tolerate any format. The kernel set is named after it.
    fastest: Microkernel,
    /// For matmuls that need 16 bits or more.
    pub high_precision: Microkernel,
    /// For matmuls with so few rows that reading the weights bounds them. It is int8 if possible.
    pub int8_weights: Microkernel,
    /// If present, computes every matmul outside the recurrence and the sampling loop.
    pub cblas: Option<Cblas>,
}

impl GemmKernelSet {
    /// Returns the kernel sets that this processor supports and `precision` allows, in order of
    /// preference.
    pub fn list(precision: Precision) -> Result<Vec<Self>> {
        let mut microkernels = list_microkernels();
        let requested = std::env::var(ENGINE_VARIABLE).ok();
        let requests_cblas = requested.as_deref() == Some(CBLAS_VARIANT);
        let requested = requested.filter(|_| !requests_cblas);
        if let Some(name) = &requested {
            let Some(first) = microkernels
                .iter()
                .position(|microkernel| microkernel.name() == name)
            else {
                let names = Vec::from_iter(microkernels.iter().map(Microkernel::name)).join(", ");
                return Err(Error::usage(format!(
                    "{ENGINE_VARIABLE} must be one of {names}"
                )));
            };
            microkernels.drain(..first);
            let set = get_instruction_set(name);
            microkernels.retain(|microkernel| get_instruction_set(microkernel.name()) == set);
        }
        let is_f32 = |microkernel: &Microkernel| microkernel.format() == Format::F32;
        if precision == Precision::F32 {
            microkernels.retain(is_f32);
        }
        // Each microkernel is complemented by those that follow it.
        let mut kernel_sets =
            Vec::from_iter((0..microkernels.len()).map(|first| Self::new(&microkernels[first..])));
        if !is_f32(&microkernels[0]) {
            // The best f32 microkernel stays, as the last fallback.
            kernel_sets.truncate(
                1 + microkernels
                    .iter()
                    .take_while(|microkernel| !is_f32(microkernel))
                    .count(),
            );
        }
        if requested.is_some() {
            kernel_sets.truncate(1);
        } else if requests_cblas || std::env::var_os(cblas::PATH_VARIABLE).is_some() {
            let cblas = Cblas::load().ok_or_else(|| {
                let variable = cblas::PATH_VARIABLE;
                Error::usage(format!(
                    "{variable} must name a library that has cblas_sgemm"
                ))
            })?;
            kernel_sets.insert(
                0,
                Self {
                    cblas: Some(cblas),
                    ..kernel_sets[0]
                },
            );
        }
        Ok(kernel_sets)
    }

    fn new(microkernels: &[Microkernel]) -> Self {
        let fastest = microkernels[0];
        let high_precision = microkernels
            .iter()
            .find(|microkernel| !microkernel.format().is_int8());
        let int8 = microkernels
            .iter()
            .find(|microkernel| microkernel.format().is_int8());
        Self {
            cblas: None,
            fastest,
            high_precision: *high_precision.expect("the last is in f32"),
            int8_weights: *int8.unwrap_or(&fastest),
        }
    }

    pub fn name(self) -> Variant {
        self.cblas.map_or(self.fastest.name(), |_| CBLAS_VARIANT)
    }

    pub fn is_f32(self) -> bool {
        self.fastest.format() == Format::F32
    }

    pub fn uses_int8(self) -> bool {
        self.fastest.format().is_int8()
    }

    /// Returns the microkernel for a matmul of this `k` that tolerates any format.
    pub fn select_fastest(self, k: usize) -> Microkernel {
        if k < MIN_INT8_K {
            self.high_precision
        } else {
            self.fastest
        }
    }
}

/// Returns the instruction set, which is the prefix of a microkernel's name.
fn get_instruction_set(name: &str) -> &str {
    name.split_once('-').map_or(name, |(set, _)| set)
}
