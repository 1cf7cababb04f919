//! One model on a device, which scores running text or rows.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::loss::{LossProgram, LossSum};
use super::plan::EvalRequest;
use super::row_stream::OwnedRow;
use super::score::{Part, Prediction, Score};
use crate::backend::{Backend, DeviceOptions};
use crate::conformance::run_startup_check;
use crate::data::{
    Corpus, ITEM_END, ItemSchema, Segment, Vocabulary, get_label_char, split_into_segments,
};
use crate::error::{Error, Result};
use crate::generate::log_sum_exp;
use crate::host_memory;
use crate::model::Model;
use crate::runtime::{SelectedDevice, launch_job};

/// A long text is scored as parallel segments. Each first reads this many of the preceding
/// characters, after which its state is almost that of a single pass.
const WARM_UP_CHARS: usize = 512;
/// The warm-up is at most an eighth of the computation.
pub const MIN_SEGMENT_LEN: usize = 8 * WARM_UP_CHARS;

/// A class that occurred in training.
struct ClassPrior {
    label_index: usize,
    log_probability: f64,
}

pub struct Scorer {
    backend: Box<dyn Backend>,
    program: LossProgram,
    vocabulary: Vocabulary,
    item_end: char,
    item_schema: ItemSchema,
    priors: Vec<ClassPrior>,
    /// The index of each spelling of a label that has occurred.
    label_index_cache: HashMap<String, usize>,
}

/// The known tokens of some rows. Each row is a start token, its characters and the item end.
struct TokenizedRows {
    tokens: Vec<u16>,
    /// `[row]`: its input positions, which are empty if it is blank.
    inputs: Vec<Range<u32>>,
    /// `[row]`
    unknown_counts: Vec<usize>,
    /// The row indices by descending length, so that no long row runs alone at the end.
    order: Vec<usize>,
}

/// A row's running statistics over the classes.
#[derive(Clone, Copy)]
struct Posterior {
    /// The log probability of the row, summed over the classes.
    log_evidence: f64,
    best_log_joint: f64,
    best_label_index: usize,
}

impl Scorer {
    /// Loads `model` on a device that suits `token_count` tokens in `segment_count` segments.
    pub fn launch(
        model: &Model,
        token_count: usize,
        segment_count: usize,
        options: &DeviceOptions,
    ) -> Result<(Self, SelectedDevice)> {
        let request = EvalRequest {
            weights: &model.weights,
            token_count,
            segment_count,
        };
        let launched = launch_job(&request, options, run_startup_check)?;
        let priors = (model.item_schema.shares()).map(|(label_index, share)| ClassPrior {
            label_index,
            log_probability: share.ln(),
        });
        let scorer = Self {
            backend: launched.backend,
            program: launched.handles,
            vocabulary: model.vocabulary.clone(),
            item_end: model.item_end().unwrap_or('\n'),
            item_schema: model.item_schema.clone(),
            priors: priors.collect(),
            label_index_cache: HashMap::new(),
        };
        Ok((scorer, launched.selected_device))
    }

    /// Scores each document of running text, resetting the state every `window` characters.
    pub fn score_documents(&mut self, corpus: Corpus, window: Option<usize>) -> Result<Vec<Score>> {
        let (corpus, unknown_counts) = corpus.into_known(&self.vocabulary)?;
        // The longest segments that still fill the batch need the fewest warm-ups.
        let batch_size = self.program.pass.dims.batch_size;
        let (segment_len, warm_up_len) = match window {
            Some(window) => (window, 0),
            None => (
                corpus.len().div_ceil(batch_size).max(MIN_SEGMENT_LEN),
                WARM_UP_CHARS,
            ),
        };
        let get_segments = |index: usize| {
            let Range { start, end } = corpus.documents()[index].range;
            split_into_segments(start..end.saturating_sub(1), segment_len, warm_up_len)
        };
        let backend = &mut *self.backend;
        let sums =
            (self.program).sum_losses(backend, &corpus, unknown_counts.len(), get_segments)?;
        let scores = sums.into_iter().zip(unknown_counts);
        Ok(scores
            .map(|(sum, unknown_count)| Score::new(sum, unknown_count))
            .collect())
    }

    /// Scores each row from a zero state: in its own class if it has a label, and otherwise
    /// marginalized over all classes. If `classifies`, each row also gets a prediction.
    ///
    /// Only the fields of each part that depend on the model are set.
    pub fn score_rows(&mut self, rows: &[OwnedRow], classifies: bool) -> Result<Vec<Part>> {
        let labels = rows.iter().map(|row| row.label.as_deref());
        let labels: Vec<Option<usize>> = labels
            .map(|label| label.map(|name| self.find_label(name)).transpose())
            .collect::<Result<_>>()?;
        let mut tokenized = self.tokenize_rows(rows)?;
        let mut sums = vec![LossSum::default(); rows.len()];

        let mut posteriors = Vec::new();
        if !self.priors.is_empty() && (classifies || labels.contains(&None)) {
            posteriors = self.compute_posteriors(&mut tokenized, &labels, &mut sums)?;
        }
        // What remains are the rows of a model without labels, or of a class that was not scored.
        let mut start_chars = vec![None; rows.len()];
        for (index, sum) in sums.iter().enumerate() {
            let start_char = labels[index].map_or(self.item_end, get_label_char);
            start_chars[index] = (sum.chars == 0).then_some(start_char);
        }
        self.run_rows(
            &mut tokenized,
            |index| start_chars[index],
            |index, sum| sums[index] = sum,
        )?;

        let create_part = |(index, row): (usize, &OwnedRow)| {
            let unknown_count = tokenized.unknown_counts[index];
            let posterior = posteriors
                .get(index)
                .filter(|_| classifies && !row.text.is_empty());
            Part {
                score: Score::new(sums[index], unknown_count),
                unknown_chars: match unknown_count {
                    0 => String::new(),
                    _ => self.list_unknown_chars(&row.text),
                },
                prediction: posterior.map(|posterior| Prediction {
                    label: self.item_schema.labels[posterior.best_label_index]
                        .name
                        .clone(),
                    probability: (posterior.best_log_joint - posterior.log_evidence).exp(),
                    is_correct: labels[index].map(|label| label == posterior.best_label_index),
                }),
                ..Part::default()
            }
        };
        Ok(rows.iter().enumerate().map(create_part).collect())
    }

    /// Scores the rows once for each class. Sets the sum of each row whose label is among the
    /// classes, and the marginal of each row that has no label.
    fn compute_posteriors(
        &mut self,
        rows: &mut TokenizedRows,
        labels: &[Option<usize>],
        sums: &mut [LossSum],
    ) -> Result<Vec<Posterior>> {
        let initial = Posterior {
            log_evidence: f64::NEG_INFINITY,
            best_log_joint: f64::NEG_INFINITY,
            best_label_index: 0,
        };
        let mut posteriors = vec![initial; labels.len()];
        for prior_index in 0..self.priors.len() {
            let ClassPrior {
                label_index,
                log_probability,
            } = self.priors[prior_index];
            let update_posterior = |index: usize, sum: LossSum| {
                let posterior = &mut posteriors[index];
                let log_joint = log_probability - sum.nats;
                posterior.log_evidence =
                    log_sum_exp([posterior.log_evidence, log_joint].into_iter());
                if log_joint > posterior.best_log_joint {
                    (posterior.best_log_joint, posterior.best_label_index) =
                        (log_joint, label_index);
                }
                match labels[index] {
                    Some(label) if label == label_index => sums[index] = sum,
                    Some(_) => {}
                    None => {
                        sums[index] = LossSum {
                            nats: -posterior.log_evidence,
                            ..sum
                        }
                    }
                }
            };
            self.run_rows(
                rows,
                |_| Some(get_label_char(label_index)),
                update_posterior,
            )?;
        }
        Ok(posteriors)
    }

    /// Scores each row that is not blank and has a start character, and passes it to `visit`.
    fn run_rows(
        &mut self,
        rows: &mut TokenizedRows,
        get_start_char: impl Fn(usize) -> Option<char>,
        mut visit: impl FnMut(usize, LossSum),
    ) -> Result<()> {
        let mut selected = Vec::new();
        for &index in &rows.order {
            if let Some(start_char) = get_start_char(index) {
                rows.tokens[rows.inputs[index].start as usize] =
                    self.get_special_token(start_char)?;
                selected.push(index);
            }
        }
        let corpus = Corpus::from_tokens(&self.vocabulary, &rows.tokens);
        let get_segments =
            |rank: usize| std::iter::once(Segment::from(rows.inputs[selected[rank]].clone()));
        let sums =
            (self.program).sum_losses(&mut *self.backend, &corpus, selected.len(), get_segments)?;
        (selected.iter().zip(sums)).for_each(|(index, sum)| visit(*index, sum));
        Ok(())
    }

    fn tokenize_rows(&self, rows: &[OwnedRow]) -> Result<TokenizedRows> {
        let max_len: usize = rows.iter().map(|row| row.text.len() + 2).sum();
        if u32::try_from(max_len).is_err() {
            return Err(Error::text("a line is over the limit of 4 GB"));
        }
        // `run_rows` copies the tokens to a corpus.
        host_memory::require_available(2 * max_len * size_of::<u16>(), "the longest line")?;
        let end_token = self.get_special_token(self.item_end)?;
        let ascii_tokens: [_; 128] =
            std::array::from_fn(|byte| self.get_text_token(char::from(byte as u8)));
        let mut tokens = Vec::with_capacity(max_len);
        let mut inputs = vec![0..0; rows.len()];
        let mut unknown_counts = vec![0; rows.len()];
        let mut order = Vec::with_capacity(rows.len());
        for (index, row) in rows
            .iter()
            .enumerate()
            .filter(|(_, row)| !row.text.is_empty())
        {
            let start = tokens.len() as u32;
            tokens.push(end_token);
            for char in row.text.chars() {
                match (ascii_tokens.get(char as usize).copied())
                    .unwrap_or_else(|| self.get_text_token(char))
                {
                    Some(token) => tokens.push(token),
                    None => unknown_counts[index] += 1,
                }
            }
            inputs[index] = start..tokens.len() as u32;
            tokens.push(end_token);
            order.push(index);
        }
        order.sort_by_key(|index| Reverse(inputs[*index].len()));
        Ok(TokenizedRows {
            tokens,
            inputs,
            unknown_counts,
            order,
        })
    }

    /// Returns the token of a character in a row's text, where special tokens are unknown.
    fn get_text_token(&self, char: char) -> Option<u16> {
        let token = self.vocabulary.token(char)?;
        (char != ITEM_END && !self.item_schema.is_label(char)).then_some(token as u16)
    }

    fn get_special_token(&self, char: char) -> Result<u16> {
        let token = self.vocabulary.token(char).map(|token| token as u16);
        token.ok_or_else(|| {
            Error::text("the model's vocabulary has no line feed, so it cannot score lines")
        })
    }

    fn list_unknown_chars(&self, text: &str) -> String {
        let mut listed = HashSet::new();
        let is_new_unknown =
            |char: &char| self.get_text_token(*char).is_none() && listed.insert(*char);
        text.chars().filter(is_new_unknown).collect()
    }

    fn find_label(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.label_index_cache.get(name) {
            return Ok(*index);
        }
        let index = self.item_schema.find(name)?;
        self.label_index_cache.insert(name.to_owned(), index);
        Ok(index)
    }
}
