//! Builds shaders for an adapter that is not present, for tests and for other platforms' compilers.

use std::collections::BTreeMap;

use super::dispatch::ShaderKey;
use super::limits::Limits;
use super::lower::Lowering;
use super::{checksum, device, generate, variants};
use crate::backend::Variant;
use crate::error::Result;
use crate::ops::{Generate, LayoutRules, Op, RnnDims};

/// The limits and features of an adapter, as wgpu would report them.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct WgslTarget {
    pub backend: wgpu::Backend,
    pub limits: wgpu::Limits,
    pub min_subgroup_size: Option<usize>,
    pub has_f16: bool,
}

/// One specialization of a shader, which needs one pipeline.
#[doc(hidden)]
pub struct WgslShader {
    key: ShaderKey,
    /// The upper bound on its workgroup memory that was checked against the target's limit.
    pub workgroup_bytes: usize,
}

impl WgslShader {
    pub fn name(&self) -> &'static str {
        self.key.name()
    }

    pub fn build_source(&self) -> String {
        self.key.build_source()
    }
}

impl WgslTarget {
    fn get_limits(&self) -> Limits {
        Limits::new(&self.limits, self.backend, self.min_subgroup_size)
    }

    pub(crate) fn get_layout_rules(&self) -> LayoutRules {
        device::get_layout_rules(self.has_f16)
    }

    pub(crate) fn list_variants(&self, dims: RnnDims) -> Vec<Variant> {
        let compute_dtype = self.get_layout_rules().compute_dtype;
        let kernels = variants::list_kernels(dims, compute_dtype, self.get_limits());
        kernels.iter().map(|kernel| kernel.variant).collect()
    }

    pub(crate) fn supports_fused_generate(&self, op: &Generate) -> bool {
        generate::lower_generate(op, self.get_limits()).is_some()
    }

    /// Returns the distinct shaders of `ops` under each of `variants`, or an error if a dispatch
    /// exceeds this target's limits.
    pub(crate) fn list_shaders(&self, ops: &[Op], variants: &[Variant]) -> Result<Vec<WgslShader>> {
        let mut dispatches = vec![checksum::create_dispatch()];
        for &variant in variants {
            let lowering = Lowering {
                limits: self.get_limits(),
                variant: Some(variant),
            };
            dispatches.extend(lowering.lower_and_validate(ops)?);
        }
        let workgroup_bytes_by_key: BTreeMap<ShaderKey, usize> = dispatches
            .iter()
            .map(|dispatch| (dispatch.build_shader_key(), dispatch.workgroup_bytes))
            .collect();
        let create_shader = |(key, workgroup_bytes)| WgslShader {
            key,
            workgroup_bytes,
        };
        Ok(workgroup_bytes_by_key
            .into_iter()
            .map(create_shader)
            .collect())
    }
}
