//! Divides an operation's work and its scratch memory among threads. It needs no `unsafe`: the
//! parts of the scratch are disjoint borrows.

use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;

/// Parts start this many words apart or a multiple of it, so that no two share a cache line.
const CACHE_LINE_WORDS: usize = 16;

/// Divides `0..len` into ranges of `chunk_len` and runs `task` on each, on the pool's threads.
pub fn split(len: usize, chunk_len: usize, task: impl Fn(Range<usize>) + Sync) {
    if len <= chunk_len {
        return task(0..len);
    }
    let count = len.div_ceil(chunk_len);
    let run_chunk = |index| task(index * chunk_len..len.min((index + 1) * chunk_len));
    (0..count)
        .into_par_iter()
        .with_max_len(1)
        .for_each(run_chunk);
}

/// Working memory, in 32-bit words.
#[derive(Clone, Copy, Default)]
pub struct ScratchSize {
    /// Per operation, shared by all of its tasks.
    pub shared: usize,
    pub per_thread: usize,
}

impl ScratchSize {
    /// Returns enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            per_thread: self.per_thread.max(other.per_thread),
        }
    }

    fn slot_words(self) -> usize {
        self.shared.max(1).next_multiple_of(CACHE_LINE_WORDS)
    }

    fn thread_words(self) -> usize {
        self.per_thread.max(1).next_multiple_of(CACHE_LINE_WORDS)
    }

    /// Returns the bytes for `slots` concurrent operations.
    pub fn bytes(self, slots: usize, threads: usize) -> usize {
        (slots * self.slot_words() + threads * self.thread_words()) * size_of::<u32>()
    }

    /// Divides `words` into each slot's shared part and each thread's buffer.
    pub fn partition(
        self,
        words: &mut [u32],
        slots: usize,
        threads: usize,
    ) -> (Vec<&mut [u32]>, ScratchPool<'_>) {
        let (shared, rest) = words.split_at_mut(slots * self.slot_words());
        let pool = rest[..threads * self.thread_words()].chunks_exact_mut(self.thread_words());
        let slots = shared.chunks_exact_mut(self.slot_words()).collect();
        (slots, ScratchPool(pool.map(Mutex::new).collect()))
    }

    /// Truncates each part of `scratch` to this size.
    pub fn truncate<'a, 'r>(self, scratch: Scratch<'a, 'r>) -> Scratch<'a, 'r> {
        Scratch {
            shared: &mut scratch.shared[..self.shared],
            threads: ThreadScratch {
                len: self.per_thread,
                ..scratch.threads
            },
        }
    }
}

/// One buffer per thread. A thread runs one task at a time, so all operations share them.
pub struct ScratchPool<'r>(Vec<Mutex<&'r mut [u32]>>);

pub struct Scratch<'a, 'r> {
    pub shared: &'a mut [u32],
    pub threads: ThreadScratch<'a, 'r>,
}

impl<'a, 'r> Scratch<'a, 'r> {
    /// An operation takes what it needs through [`ScratchSize::truncate`].
    pub fn new(shared: &'a mut [u32], pool: &'a ScratchPool<'r>) -> Self {
        let threads = ThreadScratch { pool, len: 0 };
        Self { shared, threads }
    }
}

#[derive(Clone, Copy)]
pub struct ThreadScratch<'a, 'r> {
    pool: &'a ScratchPool<'r>,
    len: usize,
}

impl ThreadScratch<'_, '_> {
    /// As [`split`], and lends each task its thread's part.
    ///
    /// # Panics
    /// If a task starts parallel work, and its thread takes up another such task while waiting.
    pub fn split(
        self,
        len: usize,
        chunk_len: usize,
        task: impl Fn(Range<usize>, &mut [u32]) + Sync,
    ) {
        split(len, chunk_len, |range| {
            // Outside the pool there is only one thread, whichever pool that may belong to.
            let thread = rayon::current_thread_index().unwrap_or(0) % self.pool.0.len();
            let mut buffer = self.pool.0[thread]
                .try_lock()
                .expect("a thread runs one task at a time");
            task(range, &mut buffer[..self.len]);
        });
    }
}
