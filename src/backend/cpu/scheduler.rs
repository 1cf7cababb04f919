//! Runs a program's operations concurrently, as far as their dependencies allow.

use std::collections::BTreeSet;
use std::sync::Mutex;

use rayon::Scope;

use crate::ops::{DependencyGraph, Op, Program};

/// Enough tokens to amortize packing a layer's weights again.
const TIME_CHUNK_TOKENS: usize = 512;

/// Returns `program`, with its layers pipelined over time chunks if the batch is too small for
/// `threads`.
pub fn split_into_wavefront(program: &Program, threads: usize) -> Program {
    let mut layers = program.ops().iter().filter_map(|op| match op {
        Op::RecurrentForward(op) => Some(op.dims),
        _ => None,
    });
    match layers.nth(1) {
        Some(dims)
            if 2 * dims.batch_size <= threads && dims.token_count() >= 2 * TIME_CHUNK_TOKENS =>
        {
            program.split_into_time_chunks(dims, TIME_CHUNK_TOKENS.div_ceil(dims.batch_size))
        }
        _ => program.clone(),
    }
}

/// Calls `execute` with each operation's index and a slot that no other operation holds meanwhile.
/// The earliest ready operation starts first. It must be called in the thread pool.
pub fn run<Slot: Send>(
    graph: &DependencyGraph,
    free_slots: Vec<Slot>,
    execute: impl Fn(usize, &mut Slot) + Sync,
) {
    let pending_counts: Vec<usize> = graph.dependencies.iter().map(Vec::len).collect();
    let ready = (0..pending_counts.len())
        .filter(|op| pending_counts[*op] == 0)
        .collect();
    let scheduler = Scheduler {
        graph,
        execute,
        state: Mutex::new(QueueState {
            pending_counts,
            ready,
            free_slots,
        }),
    };
    rayon::scope(|scope| scheduler.work(scope, scheduler.next(scope, None)));
}

struct QueueState<Slot> {
    /// For each operation, how many of its dependencies have not completed.
    pending_counts: Vec<usize>,
    ready: BTreeSet<usize>,
    /// The slots that no operation holds.
    free_slots: Vec<Slot>,
}

/// An operation, with the slot that it runs in.
struct Assignment<Slot> {
    op: usize,
    slot: Slot,
}

impl<Slot> QueueState<Slot> {
    fn take_assignment(&mut self) -> Option<Assignment<Slot>> {
        self.free_slots.last()?;
        Some(Assignment {
            op: self.ready.pop_first()?,
            slot: self.free_slots.pop()?,
        })
    }
}

struct Scheduler<'a, Slot, Execute> {
    graph: &'a DependencyGraph,
    execute: Execute,
    state: Mutex<QueueState<Slot>>,
}

impl<Slot: Send, Execute: Fn(usize, &mut Slot) + Sync> Scheduler<'_, Slot, Execute> {
    fn work<'s>(&'s self, scope: &Scope<'s>, mut assignment: Option<Assignment<Slot>>) {
        while let Some(mut current) = assignment {
            (self.execute)(current.op, &mut current.slot);
            assignment = self.next(scope, Some(current));
        }
    }

    /// Returns this thread's next assignment, and spawns any others that are ready.
    fn next<'s>(
        &'s self,
        scope: &Scope<'s>,
        completed: Option<Assignment<Slot>>,
    ) -> Option<Assignment<Slot>> {
        let mut state = self.state.lock().expect("nothing panics under this lock");
        if let Some(Assignment { op, slot }) = completed {
            state.free_slots.push(slot);
            for &dependent in &self.graph.dependents[op] {
                state.pending_counts[dependent] -= 1;
                if state.pending_counts[dependent] == 0 {
                    state.ready.insert(dependent);
                }
            }
        }
        let own = state.take_assignment();
        while let Some(other) = state.take_assignment() {
            scope.spawn(move |scope| self.work(scope, Some(other)));
        }
        own
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random;

    #[test]
    fn runs_each_operation_once_after_its_dependencies() {
        const OPS: usize = 60;
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(8)
            .build()
            .unwrap();
        for seed in 0..50 {
            let must_follow = |later, earlier| {
                random::hash_index(seed, (later * OPS + earlier) as u32).is_multiple_of(9)
            };
            let graph = DependencyGraph::new(OPS, must_follow);
            let completed = Mutex::new(Vec::new());
            let execute = |op: usize, _: &mut ()| {
                std::thread::yield_now();
                let mut completed = completed.lock().unwrap();
                assert!(
                    (0..op)
                        .all(|earlier| !must_follow(op, earlier) || completed.contains(&earlier))
                );
                completed.push(op);
            };
            pool.install(|| run(&graph, vec![(); 1 + seed as usize % 4], execute));
            let mut completed = completed.into_inner().unwrap();
            completed.sort_unstable();
            assert_eq!(completed, Vec::from_iter(0..OPS));
        }
    }
}
