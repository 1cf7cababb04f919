//! The defaults for a list that is too short to hold validation items out. The general rules give
//! it a few steps of a model that is sized for a book. These values are fitted to lists of 30 to
//! 200 names, codes and phrases.

use super::hyperparameters::get_lr_ratio;
use crate::data::Corpus;
use crate::train::options::{BatchSize, Length, Ngrams, TrainOptions};

const MAX_ITEMS: usize = 400;
const MAX_CHARS: usize = 8000;
const BATCH_SIZE: usize = 2;
const SEQ_LEN: usize = 32;
const EPOCHS: f64 = 45.0;
const MIN_STEPS: u64 = 100;
/// Such a model is uncertain, so most of its samples have the list's format only at this
/// temperature or below.
pub const SHORT_LIST_TEMPERATURE: f32 = 0.5;

/// Returns whether a new run on the list `corpus` gets these defaults. With a length, a shape or
/// a pretrained model of the user's, only validation can tell when the model overfits.
pub fn is_short_list(options: &TrainOptions, corpus: &Corpus) -> bool {
    let sets_model = [options.layers, options.hidden, options.embed]
        .iter()
        .any(Option::is_some)
        || matches!(options.ngrams, Ngrams::Rows(1..))
        || options.init_from.is_some();
    let sets_validation = !options.val_texts.is_empty() || options.val_fraction > Some(0.0);
    corpus.len() <= MAX_CHARS
        && corpus.items(0..corpus.len() as u32).count() <= MAX_ITEMS
        && !(options.resume || options.length.is_some() || sets_model || sets_validation)
}

/// Returns `options` with the short-list defaults in place of the values that they leave unset.
pub fn fill_defaults(options: &TrainOptions, train_chars: usize) -> TrainOptions {
    let batch_size = options.batch_size.get_fixed().unwrap_or(BATCH_SIZE);
    let seq_len = options.seq_len.unwrap_or(SEQ_LEN);
    let steps = EPOCHS * train_chars as f64 / (batch_size * seq_len) as f64;
    TrainOptions {
        layers: Some(1),
        hidden: Some(32),
        embed: Some(4),
        seq_len: Some(seq_len),
        batch_size: BatchSize::Fixed(batch_size),
        length: Some(Length::Steps(MIN_STEPS.max(steps as u64))),
        lr: options
            .lr
            .or(Some(0.05 * get_lr_ratio(options.get_optimizer()) as f32)),
        dropout: options.dropout.or(Some(0.45)),
        weight_decay: options.weight_decay.or(Some(0.3)),
        ..options.clone()
    }
}
