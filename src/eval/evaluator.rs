//! Scores texts with one or more models.

use std::collections::VecDeque;

use super::row_stream::{RowGroup, RowStream};
use super::score::{Part, Score};
use super::scorer::{MIN_SEGMENT_LEN, Scorer};
use crate::backend::DeviceOptions;
use crate::data::{Corpus, LoadOptions, Mode, ParseOptions, RowOptions, Text};
use crate::error::{Error, Result, require_within};
use crate::host_memory::TryReserve;
use crate::message::{OptionName, message};
use crate::model::Model;
use crate::runtime::SelectedDevice;

/// A pipe that is still open is planned for as if it had this many characters.
const ASSUMED_STREAM_CHARS: usize = 1 << 22;
/// With more labels than this, a notice states the cost of scoring every class.
const MAX_LABELS_WITHOUT_NOTICE: usize = 10;

/// The options of [`Model::evaluate`].
#[derive(Clone, Debug, Default)]
pub struct EvalOptions {
    /// Resets the state every `window` characters.
    pub window: Option<usize>,
    /// Reports each line, item or table row, scored from a zero state. Blank ones are reported too,
    /// invalid bytes are unknown characters, and only a line feed ends a line.
    pub per_line: bool,
    /// With `per_line`, the columns of a table to copy to [`Part::kept_cells`].
    pub keep: Vec<String>,
    /// The texts' encoding, unless it is UTF-8, or UTF-16 with a byte-order mark.
    pub encoding: Option<String>,
    /// How to take items from tables and texts. Without a label column, a model with labels scores
    /// an item by its probability summed over all classes.
    pub parsing: ParseOptions,
    /// The device to compute on.
    pub device: DeviceOptions,
}

impl EvalOptions {
    /// Validates the options, and returns the mode in which all `models` read the texts.
    fn resolve_mode(&self, models: &[&Model]) -> Result<Mode> {
        if let Some(window) = self.window {
            require_within("window", window, 1..=u32::MAX as usize)?;
        }
        if !self.keep.is_empty() && !(self.per_line && self.parsing.column.is_some()) {
            let [keep, per_line, column] = ["keep", "per_line", "column"].map(OptionName);
            return Err(Error::usage(message![
                keep, " needs ", per_line, " and ", column
            ]));
        }
        let has_list_model = models.iter().any(|model| model.mode == Mode::Lines);
        if !self.per_line && !has_list_model && self.parsing.mode_or(Mode::Text) == Mode::Text {
            return Ok(Mode::Text);
        }
        if self.window.is_some() {
            return Err(Error::usage(message![
                OptionName("window"),
                " does not apply when each line is scored from a zero state",
            ]));
        }
        Ok(Mode::Lines)
    }
}

/// The result of [`Model::evaluate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The sum of the parts' scores.
    pub score: Score,
    /// The files or rows, in input order.
    pub parts: Vec<Part>,
    /// The device that ran the evaluation, and the notices.
    pub selected_device: SelectedDevice,
}

/// What an evaluator has yet to score.
enum PendingInput {
    Documents {
        corpus: Corpus,
        window: Option<usize>,
    },
    /// `group` is one that was already received from `stream`.
    Rows {
        stream: RowStream,
        group: Option<RowGroup>,
    },
    Error(Error),
    None,
}

/// An iterator that scores [`Part`]s on demand. Rows are read in bounded memory, and are available
/// while a pipe is still open. It holds its devices until it is dropped.
///
/// Its `size_hint` has a lower bound of zero whenever `next` may block.
pub struct Evaluator {
    scorers: Vec<Scorer>,
    selected_device: SelectedDevice,
    is_per_line: bool,
    kept_column_count: usize,
    input: PendingInput,
    has_several_documents: bool,
    document_names: Vec<String>,
    /// `[document][model]`, unless rows are reported.
    document_scores: Vec<Vec<Score>>,
    ready_parts: VecDeque<Part>,
    /// The number of parts returned so far.
    part_count: usize,
    /// `[model]`
    total_scores: Vec<Score>,
}

impl Model {
    /// Scores every character of each text but its first or, for a list, every item and its end.
    ///
    /// ```
    /// use charrnn::{EvalOptions, Model, Text};
    ///
    /// let text = Text::Memory("To be, or not to be, that is the question.".into());
    /// let evaluation = Model::builtin()?.evaluate(&[text], &EvalOptions::default())?;
    /// assert!(evaluation.score.loss() < 2.0);
    /// # Ok::<(), charrnn::Error>(())
    /// ```
    pub fn evaluate(&self, texts: &[Text], options: &EvalOptions) -> Result<Evaluation> {
        let mut evaluator = self.evaluator(texts, options)?;
        let mut parts = Vec::new();
        for part in &mut evaluator {
            parts.try_reserve_checked(1, 0, "the scores of the lines")?;
            parts.push(part?);
        }
        Ok(Evaluation {
            score: evaluator.score(),
            parts,
            selected_device: evaluator.selected_device,
        })
    }

    /// As [`evaluate`](Self::evaluate), one part at a time.
    pub fn evaluator(&self, texts: &[Text], options: &EvalOptions) -> Result<Evaluator> {
        Evaluator::new(&[self], texts, options)
    }
}

/// Returns the input, its number of tokens and its number of segments.
fn load_documents(texts: &[Text], options: &EvalOptions) -> Result<(PendingInput, usize, usize)> {
    let load_options = LoadOptions {
        encoding: options.encoding.as_deref(),
        parsing: options.parsing.clone(),
        ..LoadOptions::default()
    };
    let corpus = Corpus::load(&load_options, texts, &[])?;
    let segment_len = options.window.unwrap_or(MIN_SEGMENT_LEN);
    let input_lens =
        (corpus.documents().iter()).map(|document| document.range.len().saturating_sub(1));
    let segment_count = input_lens.map(|len| len.div_ceil(segment_len)).sum();
    if segment_count == 0 {
        let name = corpus.name();
        return Err(Error::text(format!(
            "nothing to score in {name}: it needs two characters"
        )));
    }
    let (token_count, window) = (corpus.len(), options.window);
    Ok((
        PendingInput::Documents { corpus, window },
        token_count,
        segment_count,
    ))
}

/// Returns the input, and estimates of its number of tokens and its number of segments.
fn open_rows(
    models: &[&Model],
    texts: &[Text],
    options: &EvalOptions,
) -> Result<(PendingInput, usize, usize)> {
    let separator = models
        .iter()
        .find_map(|model| model.item_schema.separator.clone());
    let row_options = RowOptions {
        is_per_line: options.per_line,
        kept_columns: options.keep.clone(),
    };
    let parsing = options.parsing.or_separator(&separator);
    let stream = RowStream::spawn(
        texts.to_vec(),
        options.encoding.clone(),
        parsing,
        row_options,
    )?;
    let mut group = stream.receive_group();
    let (token_count, segment_count) = match group.end.take_if(|end| end.is_err()) {
        Some(Err(error)) => return Err(error),
        _ if group.end.is_none() => {
            let stored_bytes = group.input_size.map_or(0, |(_, bytes)| bytes as usize);
            (stored_bytes.max(ASSUMED_STREAM_CHARS), usize::MAX)
        }
        _ if group.rows.is_empty() => {
            let name = match &group.document_names[..] {
                [only] => only.clone(),
                all => format!("{} files", all.len()),
            };
            return Err(Error::text(format!(
                "nothing to score in {name}: it has no item"
            )));
        }
        _ => (group.byte_count + group.rows.len(), group.rows.len()),
    };
    let group = Some(group);
    Ok((
        PendingInput::Rows { stream, group },
        token_count,
        segment_count,
    ))
}

impl Evaluator {
    /// Creates an evaluator that reads `texts` once and scores them with each of `models`. It yields
    /// one part for each model in turn, for each file or row. If any model is of a list, all of them
    /// score the texts as a list.
    pub fn new(models: &[&Model], texts: &[Text], options: &EvalOptions) -> Result<Self> {
        let mode = options.resolve_mode(models)?;
        let (input, token_count, segment_count) = match mode {
            Mode::Text => load_documents(texts, options)?,
            Mode::Lines => open_rows(models, texts, options)?,
        };
        let scores_all_classes = options.per_line || options.parsing.label.is_none();
        let mut scorers = Vec::new();
        let mut first_device: Option<SelectedDevice> = None;
        for model in models {
            let label_count = model.item_schema.shares().count();
            let pass_count = if scores_all_classes {
                label_count.max(1)
            } else {
                1
            };
            let token_count = token_count.saturating_mul(pass_count);
            let (scorer, mut device) =
                Scorer::launch(model, token_count, segment_count, &options.device)?;
            scorers.push(scorer);
            if pass_count > MAX_LABELS_WITHOUT_NOTICE {
                device.notices.push(format!(
                    "each row is scored once for each of the model's {pass_count} labels, which \
                     takes {pass_count} times as long as scoring it once"
                ));
            }
            match &mut first_device {
                Some(first) => first.notices.append(&mut device.notices),
                None => first_device = Some(device),
            }
        }
        let mut evaluator = Self {
            scorers,
            selected_device: first_device
                .ok_or_else(|| Error::usage("`models` must not be empty"))?,
            is_per_line: options.per_line,
            kept_column_count: options.keep.len(),
            input,
            has_several_documents: false,
            document_names: Vec::new(),
            document_scores: Vec::new(),
            ready_parts: VecDeque::new(),
            part_count: 0,
            total_scores: vec![Score::default(); models.len()],
        };
        if let PendingInput::Documents { corpus, .. } = &evaluator.input {
            (evaluator.selected_device.notices).extend_from_slice(corpus.notices());
        }
        Ok(evaluator)
    }

    /// Returns the first model's device. Its notices grow as more of the input is read.
    pub fn selected_device(&self) -> &SelectedDevice {
        &self.selected_device
    }

    /// Returns the first model's total over the parts so far.
    pub fn score(&self) -> Score {
        self.total_scores[0]
    }

    /// Returns each model's total over the parts so far.
    pub fn scores(&self) -> &[Score] {
        &self.total_scores
    }

    fn score_documents(&mut self, corpus: Corpus, window: Option<usize>) -> Result<()> {
        self.add_documents(
            corpus
                .documents()
                .iter()
                .map(|document| document.name.clone()),
        );
        // The last model gets the original, which it can then modify without a copy.
        let corpora = std::iter::repeat_n(corpus, self.scorers.len());
        for (model_index, corpus) in corpora.enumerate() {
            let scores = self.scorers[model_index].score_documents(corpus, window)?;
            for (document_scores, score) in self.document_scores.iter_mut().zip(scores) {
                document_scores[model_index] = score;
            }
        }
        self.finish_documents();
        Ok(())
    }

    fn add_documents(&mut self, names: impl IntoIterator<Item = String>) {
        self.document_names.extend(names);
        let zero_scores = vec![Score::default(); self.scorers.len()];
        (self.document_scores).resize(self.document_names.len(), zero_scores);
    }

    fn finish_documents(&mut self) {
        for (name, scores) in self.document_names.iter().zip(&self.document_scores) {
            self.ready_parts.extend(scores.iter().map(|score| Part {
                name: name.clone(),
                score: *score,
                ..Part::default()
            }));
        }
    }

    fn score_row_group(&mut self, stream: RowStream, mut group: RowGroup) -> Result<()> {
        self.has_several_documents |= group.input_size.is_some_and(|(count, _)| count > 1);
        self.add_documents(group.document_names);
        self.selected_device.notices.append(&mut group.notices);
        let mut parts_by_model = Vec::new();
        for scorer in &mut self.scorers {
            parts_by_model.push(
                scorer
                    .score_rows(&group.rows, self.is_per_line)?
                    .into_iter(),
            );
        }
        for mut row in group.rows {
            row.kept_cells.resize(self.kept_column_count, String::new());
            let cells = std::iter::repeat_n((row.text, row.kept_cells), self.scorers.len());
            let parts = parts_by_model.iter_mut().flat_map(Iterator::next);
            for (model_index, (part, (name, kept_cells))) in parts.zip(cells).enumerate() {
                if !self.is_per_line {
                    self.document_scores[row.document_index][model_index] += part.score;
                    continue;
                }
                let file = &self.document_names[row.document_index];
                self.ready_parts.push_back(Part {
                    name,
                    line: Some(row.line),
                    file: self.has_several_documents.then(|| file.clone()),
                    kept_cells,
                    ..part
                });
            }
        }
        match group.end {
            None => {
                self.input = PendingInput::Rows {
                    stream,
                    group: None,
                }
            }
            Some(Err(error)) => self.input = PendingInput::Error(error),
            Some(Ok(())) if self.is_per_line => {}
            Some(Ok(())) => self.finish_documents(),
        }
        Ok(())
    }
}

impl Iterator for Evaluator {
    type Item = Result<Part>;

    fn next(&mut self) -> Option<Result<Part>> {
        loop {
            if let Some(part) = self.ready_parts.pop_front() {
                self.total_scores[self.part_count % self.scorers.len()] += part.score;
                self.part_count += 1;
                return Some(Ok(part));
            }
            let result = match std::mem::replace(&mut self.input, PendingInput::None) {
                PendingInput::Documents { corpus, window } => self.score_documents(corpus, window),
                PendingInput::Rows { stream, group } => {
                    let group = group.unwrap_or_else(|| stream.receive_group());
                    self.score_row_group(stream, group)
                }
                PendingInput::Error(error) => Err(error),
                PendingInput::None => return None,
            };
            if let Err(error) = result {
                return Some(Err(error));
            }
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.ready_parts.len(), None)
    }
}
