//! Reads rows on a background thread, so that they are scored while the input is still open and in
//! bounded memory.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::data::{LoadOptions, Mode, ParseOptions, RowEvent, RowOptions, Text, TextReader};
use crate::error::{Error, Result};

/// A group of this many rows, or of this many bytes, fills the batches of any device.
const MAX_GROUP_ROWS: usize = 1 << 16;
const MAX_GROUP_BYTES: usize = 1 << 22;
/// After a pipe has delivered a row, its group waits this long for more.
const GROUP_TIMEOUT: Duration = Duration::from_millis(20);

pub struct OwnedRow {
    /// The index of its document among all that were read.
    pub document_index: usize,
    pub line: u64,
    pub text: String,
    pub label: Option<String>,
    pub kept_cells: Vec<String>,
}

/// What was read since the previous group.
#[derive(Default)]
pub struct RowGroup {
    pub rows: Vec<OwnedRow>,
    /// The size of the rows' cells.
    pub byte_count: usize,
    /// The names of the documents that have begun.
    pub document_names: Vec<String>,
    pub notices: Vec<String>,
    /// In the first group, the number of documents and the stored size of those that are not pipes.
    pub input_size: Option<(usize, u64)>,
    /// In the last group, the result of reading.
    pub end: Option<Result<()>>,
}

impl RowGroup {
    fn is_full(&self) -> bool {
        self.rows.len() >= MAX_GROUP_ROWS || self.byte_count >= MAX_GROUP_BYTES
    }
}

#[derive(Default)]
struct Shared {
    /// Is `None` once the stream has been dropped.
    group: Mutex<Option<RowGroup>>,
    changed: Condvar,
}

impl Shared {
    fn wait_while(
        &self,
        condition: impl Fn(&RowGroup) -> bool,
    ) -> MutexGuard<'_, Option<RowGroup>> {
        let guard = self.group.lock().unwrap_or_else(PoisonError::into_inner);
        let result =
            (self.changed).wait_while(guard, |group| group.as_ref().is_some_and(&condition));
        result.unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds `event` to the open group, after waiting for the consumer if the group is full.
    fn push_event(&self, event: RowEvent, document_count: &mut usize) -> Result<()> {
        let mut guard = self.wait_while(RowGroup::is_full);
        let group = guard
            .as_mut()
            .ok_or_else(|| Error::text("the evaluation was cancelled"))?;
        match event {
            RowEvent::Begin {
                document_count,
                total_bytes,
            } => {
                group.input_size = Some((document_count, total_bytes));
            }
            RowEvent::Document { name } => {
                *document_count += 1;
                group.document_names.push(name.to_owned());
            }
            RowEvent::Notice(notice) => group.notices.push(notice),
            RowEvent::Row(row) => {
                let kept_bytes: usize = row.kept_cells.iter().map(|cell| cell.len()).sum();
                group.byte_count += row.text.len() + kept_bytes;
                group.rows.push(OwnedRow {
                    document_index: *document_count - 1,
                    line: row.line,
                    text: row.text.to_owned(),
                    label: row.label.map(str::to_owned),
                    kept_cells: row.kept_cells.iter().map(|cell| cell.to_string()).collect(),
                });
                if group.rows.len() == 1 || group.is_full() {
                    self.changed.notify_all();
                }
            }
        }
        Ok(())
    }
}

pub struct RowStream {
    shared: Arc<Shared>,
    /// Whether the input includes a pipe. Groups of other input do not depend on timing.
    has_timeout: bool,
}

impl RowStream {
    pub fn spawn(
        texts: Vec<Text>,
        encoding: Option<String>,
        parsing: ParseOptions,
        row_options: RowOptions,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            group: Mutex::new(Some(RowGroup::default())),
            changed: Condvar::new(),
        });
        let stream = Self {
            shared: shared.clone(),
            has_timeout: row_options.is_per_line && texts.iter().any(Text::is_stream),
        };
        let read_rows = move |shared: &Shared| {
            let options = LoadOptions {
                encoding: encoding.as_deref(),
                parsing,
                mode: Mode::Lines,
                ..LoadOptions::default()
            };
            let mut document_count = 0;
            let push_event = |event: RowEvent| shared.push_event(event, &mut document_count);
            TextReader::new(&options)?.read_rows(&texts, &row_options, push_event)
        };
        let run = move || {
            // The consumer would otherwise wait forever after a panic.
            let result = std::panic::catch_unwind(|| read_rows(&shared));
            let result = result.unwrap_or_else(|_| Err(Error::text("the reader thread panicked")));
            if let Some(group) = &mut *shared.wait_while(|_| false) {
                group.end = Some(result);
            }
            shared.changed.notify_all();
        };
        let thread = std::thread::Builder::new()
            .name("row reader".into())
            .spawn(run);
        thread.map_err(|cause| Error::out_of_memory(format!("cannot start a thread: {cause}")))?;
        Ok(stream)
    }

    /// Waits for the next group. It must not be called after a group that has an `end`.
    pub fn receive_group(&self) -> RowGroup {
        let is_open = |group: &RowGroup| group.end.is_none() && !group.is_full();
        let mut guard = (self.shared)
            .wait_while(|group| is_open(group) && (group.rows.is_empty() || !self.has_timeout));
        let result = (self.shared.changed).wait_timeout_while(guard, GROUP_TIMEOUT, |group| {
            group.as_ref().is_some_and(is_open)
        });
        (guard, _) = result.unwrap_or_else(PoisonError::into_inner);
        self.shared.changed.notify_all();
        guard.replace(RowGroup::default()).unwrap_or_default()
    }
}

impl Drop for RowStream {
    /// Makes the reader thread stop at its next row.
    fn drop(&mut self) {
        *self.shared.wait_while(|_| false) = None;
        self.shared.changed.notify_all();
    }
}
