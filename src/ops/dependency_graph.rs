//! The dependencies between a program's operations. Independent operations may run concurrently.

use super::program::{Access, Program};

#[derive(Clone, Debug)]
pub struct DependencyGraph {
    /// For each operation, its direct dependencies in the transitive reduction, latest first.
    pub dependencies: Vec<Vec<usize>>,
    /// For each operation, the operations that depend on it directly.
    pub dependents: Vec<Vec<usize>>,
}

impl DependencyGraph {
    /// Builds the graph of `op_count` operations. `depends_on` takes the index of an operation and
    /// that of an earlier one.
    pub fn new(op_count: usize, depends_on: impl Fn(usize, usize) -> bool) -> Self {
        let mut graph = Self {
            dependencies: vec![Vec::new(); op_count],
            dependents: vec![Vec::new(); op_count],
        };
        // `[operation][earlier operation]`: whether there is a direct or indirect dependency.
        let mut ancestors: Vec<Vec<bool>> = Vec::new();
        for op in 0..op_count {
            let mut is_ancestor = vec![false; op];
            for earlier in (0..op).rev() {
                if is_ancestor[earlier] || !depends_on(op, earlier) {
                    continue;
                }
                graph.dependencies[op].push(earlier);
                graph.dependents[earlier].push(op);
                is_ancestor[earlier] = true;
                for (is_ancestor, is_indirect_ancestor) in
                    is_ancestor.iter_mut().zip(&ancestors[earlier])
                {
                    *is_ancestor |= is_indirect_ancestor;
                }
            }
            ancestors.push(is_ancestor);
        }
        graph
    }

    /// Builds the graph from the views that the operations read and write.
    pub fn from_program(program: &Program) -> Self {
        let accesses = Vec::from_iter(program.ops().iter().map(|op| op.accesses()));
        Self::new(accesses.len(), |op, earlier| {
            Access::any_conflict(&accesses[op], &accesses[earlier])
        })
    }
}
