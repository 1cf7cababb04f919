//! The options of a training run.

use std::path::PathBuf;
use std::time::Duration;

use crate::backend::DeviceOptions;
use crate::data::{ParseOptions, Text, ValSplit};
use crate::error::{Error, Result, require_within};
use crate::formats::atomic_file::is_directory_path;
use crate::message::{OptionName, message};
use crate::model::ngram_trie::MAX_ROWS;
use crate::model::{Model, Shape};
use crate::ops::Cell;
use crate::optim::Optimizer;

/// The model's file name if `output` is a directory.
const DEFAULT_MODEL_NAME: &str = "model.safetensors";
/// This is more than any device holds, and small enough that no buffer size overflows.
pub const MAX_BATCH_SIZE: usize = 1 << 20;
const MAX_SEQ_LEN: usize = 1 << 16;
const MAX_STEPS: u64 = 4_000_000_000;

/// The trade-off between training time and loss that the defaults follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Preset {
    /// A good model in seconds to a minute on two cores.
    #[default]
    Quick,
    /// A larger model, trained for ten to twenty times as long.
    Best,
}

/// The number of sequences per optimizer step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BatchSize {
    /// A size that grows with the square root of the run's token budget, if that fits in memory.
    #[default]
    Auto,
    /// The largest that fits in memory.
    Max,
    /// This size, accumulated over micro-batches if it does not fit at once.
    Fixed(usize),
}

impl BatchSize {
    pub(super) fn get_fixed(self) -> Option<usize> {
        match self {
            Self::Fixed(batch_size) => Some(batch_size),
            Self::Auto | Self::Max => None,
        }
    }
}

/// What determined the batch size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BatchSizeLimit {
    /// No larger batch fits in memory.
    Memory,
    /// The default rule derived it from the run's token budget.
    Learning,
    /// The text has no more sequences.
    Corpus,
    /// The options or the resumed run set it.
    #[default]
    User,
}

/// The number of rows in a new model's n-gram table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ngrams {
    /// A table sized to the text if it is long prose, and none otherwise.
    #[default]
    Auto,
    /// At most this many rows. Zero gives a model without a table.
    Rows(usize),
}

/// How long to train.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Length {
    /// Passes over the training text.
    Epochs(f64),
    /// Optimizer steps.
    Steps(u64),
    /// Wall-clock time, to which the schedule is fitted. A run that stops improving ends sooner.
    Time(Duration),
}

/// The interval between validations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interval {
    /// Optimizer steps.
    Steps(u64),
    /// Wall-clock time.
    Time(Duration),
}

/// Options of [`train`](crate::train()). Unset values follow from the text's size and vocabulary.
#[derive(Clone, Debug, Default)]
pub struct TrainOptions {
    /// The training texts. If empty: the built-in Shakespeare or, when resuming, the run's texts.
    pub texts: Vec<Text>,
    /// The texts' encoding, unless it is UTF-8, or UTF-16 with a byte-order mark.
    pub encoding: Option<String>,
    /// Whether each line is an item of a list.
    pub lines: bool,
    /// How items are read from tables and texts. A resumed run keeps its own.
    pub parsing: ParseOptions,
    /// The model file, or a directory for `model.safetensors`. The checkpoint is `FILE.resume`
    /// beside it. Without an output, nothing is written.
    pub output: Option<PathBuf>,
    /// Files that the caller writes about the run, such as a log. They are never read as text.
    pub reports: Vec<PathBuf>,
    /// Whether an existing model is replaced once this run has finished.
    pub force: bool,
    /// Whether to continue the run of `output`. With `length`, the run is extended by that much.
    pub resume: bool,
    /// The pretrained model to fine-tune.
    pub init_from: Option<Model>,
    /// The source of the defaults.
    pub preset: Preset,
    /// The recurrent cell.
    pub cell: Option<Cell>,
    /// The number of recurrent layers.
    pub layers: Option<usize>,
    /// The hidden size of each layer.
    pub hidden: Option<usize>,
    /// The embedding size.
    pub embed: Option<usize>,
    /// Embeddings of the last few characters and the current word, added to the character's.
    pub ngrams: Ngrams,
    /// The number of characters that gradients are backpropagated through.
    pub seq_len: Option<usize>,
    /// The number of sequences per optimizer step.
    pub batch_size: BatchSize,
    /// How long to train.
    pub length: Option<Length>,
    /// The optimizer.
    pub optimizer: Option<Optimizer>,
    /// The peak learning rate.
    pub lr: Option<f32>,
    /// The dropout probability on each layer's output.
    pub dropout: Option<f32>,
    /// The decoupled weight decay.
    pub weight_decay: Option<f32>,
    /// The maximum gradient norm. Zero disables clipping.
    pub clip: Option<f32>,
    /// Validation texts, which are read as `texts` are. With these, nothing else is held out.
    pub val_texts: Vec<Text>,
    /// The fraction of the text that is held out: by default 0.1, or less of a very long text.
    pub val_fraction: Option<f64>,
    /// How the held-out text is chosen. A resumed run keeps its own.
    pub val_split: Option<ValSplit>,
    /// How often to validate. The default is 5 to 20 times per warm-restart cycle.
    pub val_every: Option<Interval>,
    /// The random seed. Without one, each run differs.
    pub seed: Option<u64>,
    /// How often to save. The default is every minute.
    pub save_every: Option<Duration>,
    /// Whether to omit [`Event::Sampled`](crate::Event::Sampled) and the sampling behind it.
    pub skip_previews: bool,
    /// Where to compute.
    pub device: DeviceOptions,
}

impl TrainOptions {
    /// Returns the model file that [`output`](Self::output) refers to.
    pub fn model_path(&self) -> Option<PathBuf> {
        let mut path = self.output.clone()?;
        if is_directory_path(&path) {
            path.push(DEFAULT_MODEL_NAME);
        }
        Some(path)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.device.validate()?;
        let smallest_shape = Shape {
            cell: Cell::Lstm,
            layers: 1,
            hidden: 1,
            embed: 1,
            vocab: 1,
        };
        self.override_shape(smallest_shape).validate()?;
        require_within("seq_len", self.seq_len.unwrap_or(1), 1..=MAX_SEQ_LEN)?;
        if let BatchSize::Fixed(batch_size) = self.batch_size {
            require_within("batch_size", batch_size, 1..=MAX_BATCH_SIZE)?;
        }
        if let Ngrams::Rows(rows) = self.ngrams {
            require_within("ngrams", rows, 0..=MAX_ROWS)?;
        }
        match self.length {
            Some(Length::Epochs(epochs)) => require_within("epochs", epochs, 1e-9..=1e6)?,
            Some(Length::Steps(steps)) => require_within("steps", steps, 1..=MAX_STEPS)?,
            Some(Length::Time(time)) => require_within("time", time.as_secs_f64(), 1e-3..=1e8)?,
            None => {}
        }
        require_within("lr", self.lr.unwrap_or(1.0), 1e-12..=1e3)?;
        require_within("dropout", self.dropout.unwrap_or(0.0), 0.0..=0.99)?;
        require_within("weight_decay", self.weight_decay.unwrap_or(0.0), 0.0..=1e2)?;
        require_within("clip", self.clip.unwrap_or(0.0), 0.0..=1e9)?;
        require_within("val_fraction", self.val_fraction.unwrap_or(0.0), 0.0..=0.99)?;
        if let Some(Interval::Steps(steps)) = self.val_every {
            require_within("val_every", steps, 1..=MAX_STEPS)?;
        }
        let (option, relation, other_option) = match !self.val_texts.is_empty() {
            true if self.val_fraction.is_some() => ("val_texts", " excludes ", "val_fraction"),
            true if self.val_split.is_some() => ("val_texts", " excludes ", "val_split"),
            _ if self.resume && self.init_from.is_some() => ("resume", " excludes ", "init_from"),
            _ if self.resume && self.output.is_none() => ("resume", " requires ", "output"),
            _ => return Ok(()),
        };
        Err(Error::usage(message![
            OptionName(option),
            relation,
            OptionName(other_option)
        ]))
    }

    pub(super) fn get_optimizer(&self) -> Optimizer {
        self.optimizer.unwrap_or(Optimizer::Muon)
    }

    pub(super) fn get_time_limit(&self) -> Option<Duration> {
        match self.length {
            Some(Length::Time(limit)) => Some(limit),
            _ => None,
        }
    }

    /// Returns `default_shape` with the dimensions that these options set.
    pub(super) fn override_shape(&self, default_shape: Shape) -> Shape {
        Shape {
            cell: self.cell.unwrap_or(default_shape.cell),
            layers: self.layers.unwrap_or(default_shape.layers),
            hidden: self.hidden.unwrap_or(default_shape.hidden),
            embed: self.embed.unwrap_or(default_shape.embed),
            vocab: default_shape.vocab,
        }
    }

    /// Rejects dimensions that differ from those of an existing model, which `source` names.
    pub(super) fn require_matching_shape(
        &self,
        shape: Shape,
        ngram_rows: usize,
        source: &str,
    ) -> Result<()> {
        // `ngrams` is an upper bound, so the command that began a run can be repeated.
        if let Ngrams::Rows(max_rows) = self.ngrams
            && (max_rows < ngram_rows || ngram_rows == 0)
        {
            require_match("ngrams", Some(max_rows), ngram_rows, source)?;
        }
        require_match("cell", self.cell, shape.cell, source)?;
        require_match("layers", self.layers, shape.layers, source)?;
        require_match("hidden", self.hidden, shape.hidden, source)?;
        require_match("embed", self.embed, shape.embed, source)
    }
}

/// Rejects a `requested` value of `option` that differs from the `actual` value in `source`.
pub fn require_match<T: PartialEq + std::fmt::Debug>(
    option: &'static str,
    requested: Option<T>,
    actual: T,
    source: &str,
) -> Result<()> {
    let Some(requested) = requested.filter(|requested| *requested != actual) else {
        return Ok(());
    };
    let problem = format!(" {requested:?} contradicts {source}, which has {actual:?}");
    Err(Error::usage(message![
        OptionName(option),
        problem.to_lowercase()
    ]))
}
