//! The buffers and operations of an optimizer step on the dense weights: clipping, AdamW and Muon.

use crate::model::Parameters;
use crate::ops::{
    Addend, Cell, Dtype, Matmul, Matrix, MemoryPlan, Op, OptimizerOp, SquaredNorm, Update,
    UpdateTarget, View,
};

/// Under Muon, the AdamW tensors use this fraction of the learning rate, because AdamW's steps are
/// larger.
const ADAM_LR_RATIO: f32 = 0.4;

/// The optimizer of the dense weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Orthogonalized momentum for the recurrent matrices, and AdamW for the other tensors.
    Muon,
    /// AdamW for all tensors.
    AdamW,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct OptimizerConfig {
    pub optimizer: Optimizer,
    pub lr: f32,
    pub weight_decay: f32,
    /// The maximum gradient norm. Zero disables clipping.
    pub clip: f32,
}

impl OptimizerConfig {
    pub const MUON_MOMENTUM: f32 = 0.9;
    /// The coefficients `[a, b, c]` of each iteration, which maps a singular value `s` to `a s + b
    /// s³ + c s⁵`. Each is the minimax fit to 1 over the image of `[0.01, 1]` under the earlier
    /// iterations. The results are within 30% of 1, which trains as well as the usual five
    /// iterations.
    pub const NEWTON_SCHULZ: [[f32; 3]; 3] = [
        [7.2374, -19.6196, 13.7868],
        [3.8761, -3.2429, 0.7124],
        [2.6741, -1.924, 0.4205],
    ];

    /// Returns the learning rate of the tensors that AdamW updates.
    pub fn adam_lr(&self) -> f32 {
        match self.optimizer {
            Optimizer::AdamW => self.lr,
            Optimizer::Muon => ADAM_LR_RATIO * self.lr,
        }
    }

    /// Returns the factor that gives each gate's block of an update a spectral norm of about 1.
    pub fn muon_gain(cell: Cell) -> f32 {
        (cell.gates() as f32).sqrt()
    }
}

/// The buffers for orthogonalizing one matrix at a time.
#[derive(Clone, Debug)]
struct MuonWorkspace {
    iterates: [View; 2],
    gram: View,
    polynomial: View,
    squared_norm: View,
}

/// The optimizer's state on the device.
#[derive(Clone, Debug)]
pub struct OptimizerState {
    pub first_moment: View,
    /// Covers only the tensors that AdamW updates, which precede Muon's matrices.
    pub second_moment: View,
    /// The squared norm of the last gradient, before scaling and clipping.
    pub squared_norm: View,
    workspaces: Vec<MuonWorkspace>,
}

impl OptimizerState {
    pub fn new(
        plan: &mut MemoryPlan,
        parameters: &Parameters,
        optimizer: Optimizer,
        max_concurrent_ops: usize,
    ) -> Self {
        let layout = &parameters.layout;
        let adam_len = match optimizer {
            Optimizer::AdamW => layout.len,
            Optimizer::Muon => layout.first_matrix,
        };
        let workspace_count = match optimizer {
            Optimizer::AdamW => 0,
            Optimizer::Muon => max_concurrent_ops.min(layout.shape.recurrent_matrices().count()),
        };
        Self {
            workspaces: (0..workspace_count)
                .map(|_| MuonWorkspace::new(plan, parameters))
                .collect(),
            first_moment: plan.add("optimizer", Dtype::F32, layout.len),
            second_moment: plan.add("optimizer", Dtype::F32, adam_len),
            squared_norm: plan.add("optimizer", Dtype::F32, 1),
        }
    }

    /// Returns the operations that update every dense weight by `gradient`, clipped by its global
    /// norm.
    pub fn build_update_ops(
        &self,
        parameters: &Parameters,
        gradient: View,
        params: View,
        config: &OptimizerConfig,
    ) -> Vec<Op> {
        let layout = &parameters.layout;
        let clip = if config.clip > 0.0 {
            config.clip
        } else {
            f32::MAX
        };
        let update = |gradient, squared_norm, optimizer_op| {
            Op::Update(Update {
                optimizer_op,
                gradient,
                squared_norm,
                params,
            })
        };
        let squared_norm = |source, result| Op::SquaredNorm(SquaredNorm { source, result });
        // Returns the weights at the offsets of `part` of the gradient.
        let target = |part: View, learning_rate| {
            let compute_copy = parameters.compute_copy.slice(part.offset, part.len);
            let master = parameters.master.slice(part.offset, part.len);
            UpdateTarget {
                master,
                compute_copy: (compute_copy != master).then_some(compute_copy),
                learning_rate,
                weight_decay: config.weight_decay,
            }
        };

        let mut ops = vec![squared_norm(gradient, self.squared_norm)];

        // Muon: the update is the momentum, normalized and orthogonalized. AdamW has no workspaces,
        // so it skips this loop.
        let workspaces = self.workspaces.iter().cycle();
        for (role, workspace) in layout.shape.recurrent_matrices().zip(workspaces) {
            let matrix = layout.matrix(gradient, role);
            let part = matrix.view;
            let momentum = OptimizerOp::Momentum {
                mean: layout.part(self.first_moment, role),
                beta: OptimizerConfig::MUON_MOMENTUM,
                clip,
            };
            ops.push(update(part, self.squared_norm, momentum));

            let iterates = workspace
                .iterates
                .map(|view| view.matrix(matrix.rows, matrix.cols));
            let normalize = OptimizerOp::Normalize {
                result: iterates[0].view,
            };
            ops.push(squared_norm(part, workspace.squared_norm));
            ops.push(update(part, workspace.squared_norm, normalize));

            let direction = workspace.orthogonalize(iterates, &mut ops);
            let apply_update = OptimizerOp::ApplyUpdate {
                weights: target(part, config.lr),
                gain: OptimizerConfig::muon_gain(layout.shape.cell),
            };
            ops.push(update(direction.view, self.squared_norm, apply_update));
        }

        // AdamW updates every tensor that has a second moment.
        let part = gradient.slice(0, self.second_moment.len);
        let adam = OptimizerOp::AdamW {
            weights: target(part, config.adam_lr()),
            mean: self.first_moment.slice(0, part.len),
            variance: self.second_moment,
            clip,
        };
        ops.push(update(part, self.squared_norm, adam));
        ops
    }
}

impl MuonWorkspace {
    fn new(plan: &mut MemoryPlan, parameters: &Parameters) -> Self {
        let compute_dtype = parameters.compute_copy.dtype;
        let padded = parameters.layout.padded;
        let rows = padded.cell.gates() * padded.hidden;
        let max_cols = padded.hidden.max(padded.embed);
        let gram_size = rows.min(max_cols);
        Self {
            iterates: [(); 2].map(|()| plan.add("optimizer", compute_dtype, rows * max_cols)),
            gram: plan.add("optimizer", compute_dtype, gram_size * gram_size),
            polynomial: plan.add("optimizer", compute_dtype, gram_size * gram_size),
            squared_norm: plan.add("optimizer", Dtype::F32, 1),
        }
    }

    /// Appends Newton-Schulz iterations on `iterates[0]` to `ops`, and returns the iterate that
    /// holds the result.
    ///
    /// An iteration is `X ← a X + X (b G + c G²)` with `G = XᵀX`. A wide matrix uses `G = X Xᵀ` on
    /// the left instead, so the size of `G` is always the smaller dimension of `X`.
    fn orthogonalize(&self, iterates: [Matrix; 2], ops: &mut Vec<Op>) -> Matrix {
        let [mut current, mut next] = iterates;
        let is_wide = current.cols > current.rows;
        let gram_size = current.rows.min(current.cols);
        let gram = self.gram.matrix(gram_size, gram_size);
        let polynomial = self.polynomial.matrix(gram_size, gram_size);
        for [a, b, c] in OptimizerConfig::NEWTON_SCHULZ {
            let tall = if is_wide { current.t() } else { current };
            ops.push(Op::matmul(tall.t(), tall, gram));
            // These matrices are diagonally dominant, so int8 would round most other values to
            // zero.
            ops.push(Op::Matmul(Matmul {
                scale: c,
                addend: Some(Addend {
                    factor: b,
                    view: gram.view,
                }),
                requires_16_bit_inputs: true,
                ..Matmul::new(gram, gram, polynomial)
            }));
            let [lhs, rhs] = if is_wide {
                [polynomial, current]
            } else {
                [current, polynomial]
            };
            ops.push(Op::Matmul(Matmul {
                addend: Some(Addend {
                    factor: a,
                    view: current.view,
                }),
                requires_16_bit_inputs: true,
                ..Matmul::new(lhs, rhs, next)
            }));
            std::mem::swap(&mut current, &mut next);
        }
        current
    }
}
