//! Captures a program as a CUDA graph whose only edges are data dependencies, so that independent
//! operations overlap.

use super::driver::{Event, Graph, Stream};
use super::kernel::Task;
use crate::error::Result;
use crate::ops::{Access, DependencyGraph};

/// The tasks of one operation, and what they access.
pub struct Node {
    pub accesses: Vec<Access>,
    /// The scratch partition that the tasks use.
    pub partition: Option<usize>,
    pub tasks: Vec<Task>,
}

impl Node {
    fn must_follow(&self, earlier: &Self) -> bool {
        let shares_scratch = self.partition.is_some() && self.partition == earlier.partition;
        shares_scratch || Access::any_conflict(&self.accesses, &earlier.accesses)
    }
}

/// A chain of nodes that is captured on one stream.
struct Branch {
    stream: Stream,
    last_node: usize,
}

/// The driver derives a graph's edges from the streams and events of a capture.
pub fn capture(
    nodes: &[Node],
    origin: &Stream,
    enqueue: impl Fn(&Task, &Stream) -> Result<()>,
) -> Result<Graph> {
    let graph = DependencyGraph::new(nodes.len(), |node, earlier| {
        nodes[node].must_follow(&nodes[earlier])
    });
    let start = Event::new()?;
    let done: Vec<Event> = nodes.iter().map(|_| Event::new()).collect::<Result<_>>()?;
    let mut branches: Vec<Branch> = Vec::new();
    origin.capture(|| {
        origin.record(&start)?;
        for (node, dependencies) in graph.dependencies.into_iter().enumerate() {
            // A node extends a branch only after one of its dependencies, so no false edge arises.
            let continued = branches
                .iter()
                .position(|branch| dependencies.contains(&branch.last_node));
            let branch_index = continued.unwrap_or(branches.len());
            if continued.is_none() {
                branches.push(Branch {
                    stream: Stream::new()?,
                    last_node: node,
                });
            }
            let branch = &mut branches[branch_index];
            if dependencies.is_empty() {
                branch.stream.wait(&start)?;
            }
            for dependency in dependencies {
                if dependency != branch.last_node {
                    branch.stream.wait(&done[dependency])?;
                }
            }
            for task in &nodes[node].tasks {
                enqueue(task, &branch.stream)?;
            }
            branch.stream.record(&done[node])?;
            branch.last_node = node;
        }
        for branch in &branches {
            origin.wait(&done[branch.last_node])?;
        }
        Ok(())
    })
}
