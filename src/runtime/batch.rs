//! Packs segments of a corpus into the rows of a batch, for training, validation and evaluation.

use std::cell::Cell;
use std::ops::Range;

use crate::backend::{Backend, ProgramId};
use crate::data::{Corpus, Segment};
use crate::error::Result;
use crate::model::Pass;
use crate::ops::{IGNORE, RESET, RuntimeParams, View};

/// The host's copy of a pass's input buffer.
pub struct Batch {
    words: Vec<u32>,
    input_buffer: View,
    /// The offsets in `words` of the inputs and of the targets. Each is `[seq_len][batch_size]`.
    inputs_offset: usize,
    targets_offset: usize,
    batch_size: usize,
    seq_len: usize,
    vocab: u32,
}

impl Batch {
    pub fn new(pass: &Pass) -> Self {
        Self {
            words: vec![0; pass.input_buffer.len],
            input_buffer: pass.input_buffer,
            inputs_offset: pass.inputs.offset,
            targets_offset: pass.targets.offset,
            batch_size: pass.dims.batch_size,
            seq_len: pass.dims.seq_len,
            vocab: pass.parameters.layout.shape.vocab as u32,
        }
    }

    /// Sets one position. Every token reaches a device through here, and is bounds-checked because
    /// kernels use it as an index.
    #[inline]
    pub fn set(&mut self, time_step: usize, row: usize, input: u32, target: u32) {
        assert!(input & !RESET < self.vocab && (target < self.vocab || target == IGNORE));
        self.words[self.inputs_offset + time_step * self.batch_size + row] = input;
        self.words[self.targets_offset + time_step * self.batch_size + row] = target;
    }

    /// Continues `segment` in `row`, then calls `next_segment` until the row is full. `on_targets`
    /// receives the time steps at which the current segment has targets. A row that runs out of
    /// segments is padded.
    pub fn fill_row(
        &mut self,
        row: usize,
        corpus: &Corpus,
        segment: &mut Segment,
        mut next_segment: impl FnMut() -> Option<Segment>,
        mut on_targets: impl FnMut(Range<usize>),
    ) {
        let mut time_step = 0;
        while time_step < self.seq_len {
            let mut flag = 0;
            if segment.len() == 0 {
                let Some(next) = next_segment() else { break };
                *segment = next;
                flag = RESET;
            }
            let end = self.seq_len.min(time_step + segment.len());
            let warm_up_len = segment.scored.saturating_sub(segment.next) as usize;
            on_targets(end.min(time_step + warm_up_len)..end);
            for time_step in time_step..end {
                let target = if segment.next < segment.scored {
                    IGNORE
                } else {
                    corpus.token(segment.next + 1)
                };
                let input = corpus.token(segment.next) | std::mem::take(&mut flag);
                self.set(time_step, row, input, target);
                segment.next += 1;
            }
            time_step = end;
        }
        (time_step..self.seq_len).for_each(|time_step| self.set(time_step, row, RESET, IGNORE));
    }

    pub fn upload(&mut self, backend: &mut dyn Backend, params: RuntimeParams) -> Result<()> {
        self.words[..RuntimeParams::WORDS].copy_from_slice(bytemuck::cast_slice(&[params]));
        backend.write_words(self.input_buffer, &self.words)
    }
}

/// A segment that a row is reading.
#[derive(Clone, Default)]
struct RowCursor {
    /// The segment's index. It is a `Cell` because both callbacks of a row use it.
    index: Cell<usize>,
    remainder: Segment,
}

/// The time steps of one run at which a row has targets from one segment.
struct TargetSpan {
    segment: usize,
    row: usize,
    time_steps: Range<usize>,
}

/// Runs `program`, which computes the losses of `pass`, over all `segments`. `report` receives a
/// segment's index, a partial sum of its losses, and the number of tokens in that sum.
pub fn compute_losses(
    backend: &mut dyn Backend,
    pass: &Pass,
    program: ProgramId,
    corpus: &Corpus,
    segments: impl Iterator<Item = Segment>,
    mut report: impl FnMut(usize, f64, usize),
) -> Result<()> {
    let batch_size = pass.dims.batch_size;
    let mut batch = Batch::new(pass);
    let mut segments = segments.enumerate().peekable();
    let mut cursors = vec![RowCursor::default(); batch_size];
    while segments.peek().is_some() || cursors.iter().any(|row| row.remainder.len() > 0) {
        let mut spans = Vec::new();
        for (row, RowCursor { index, remainder }) in cursors.iter_mut().enumerate() {
            let next_segment = || {
                let (next_index, next) = segments.next()?;
                index.set(next_index);
                Some(next)
            };
            let on_targets = |time_steps| {
                let segment = index.get();
                spans.push(TargetSpan {
                    segment,
                    row,
                    time_steps,
                });
            };
            batch.fill_row(row, corpus, remainder, next_segment, on_targets);
        }
        batch.upload(backend, RuntimeParams::default())?;
        backend.run(program)?;
        let losses = backend.read_floats(pass.losses)?; // [seq_len][batch_size]
        for span in spans {
            let get_loss = |time_step| f64::from(losses[time_step * batch_size + span.row]);
            let sum = span.time_steps.clone().map(get_loss).sum();
            report(span.segment, sum, span.time_steps.len());
        }
    }
    Ok(())
}
