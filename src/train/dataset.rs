//! A run's text, loaded and split, and what a checkpoint records in order to load it again.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::Xxh3;

use super::options::TrainOptions;
use super::plan::is_short_list;
use super::validation::EvalSets;
use crate::data::{
    Corpus, DataVersion, Document, ITEM_END, ItemSchema, LoadOptions, Mode, ParseOptions, Split,
    Text, ValSplit, Vocabulary, quote,
};
use crate::error::{Error, Result};
use crate::generate::RepetitionStats;
use crate::message::{OptionName, message};
use crate::model::{Model, TrainingMetadata};

/// A checkpoint records at most this many document digests, which bounds the size of its header.
const MAX_DOCUMENT_DIGESTS: usize = 256;
/// The kind of text shows in a prefix of this length.
const PREFIX_CHARS: usize = 1 << 16;

/// How a run's text is loaded and split. Checkpoints store it under the keys that released
/// versions wrote.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct DatasetConfig {
    texts: Vec<Text>,
    #[serde(default)]
    pub val_texts: Vec<Text>,
    encoding: Option<String>,
    /// A version 1 checkpoint lacks this, and had its texts read verbatim.
    parsing: Option<ParseOptions>,
    /// The rules for reading and splitting. Released versions did not store it.
    pub data_version: Option<DataVersion>,
    documents: Vec<Document>,
    pub mode: Mode,
    pub val_fraction: f64,
    #[serde(default = "ValSplit::unrecorded")]
    pub val_split: ValSplit,
    /// Whether the run began with the defaults for a short list.
    #[serde(default)]
    pub is_short_list: bool,
    pub vocabulary: Vocabulary,
    /// What generation is fed without a prompt.
    pub start: String,
    #[serde(default, rename = "listing")]
    pub item_schema: ItemSchema,
    /// Every log, plot and redirected output of the run, which its input directories exclude.
    #[serde(default, rename = "reports")]
    excluded_paths: Vec<PathBuf>,
}

pub struct Dataset {
    pub corpus: Corpus,
    pub split: Split,
    /// Each token's frequency among the training targets.
    pub frequencies: Vec<f64>,
    pub eval_sets: EvalSets,
    /// Whether it is read as running text although it appears to be a list.
    pub looks_like_list: bool,
    pub max_item_len: Option<usize>,
    repetition: Arc<OnceLock<RepetitionStats>>,
}

impl Dataset {
    pub fn new(corpus: Corpus, split: Split) -> Self {
        let frequencies = split.compute_token_frequencies(&corpus);
        let is_list = split.mode == Mode::Lines;
        Self {
            repetition: Arc::default(),
            eval_sets: EvalSets::new(&corpus, &split, &frequencies),
            looks_like_list: !is_list && looks_like_list(&get_prefix(&corpus)),
            max_item_len: is_list.then(|| corpus.max_item_len()),
            frequencies,
            corpus,
            split,
        }
    }

    /// Returns the text's repetition statistics, which are computed on first use.
    pub fn get_repetition(&self) -> &RepetitionStats {
        self.repetition
            .get_or_init(|| measure_repetition(&self.corpus, self.split.mode))
    }

    /// Starts computing [`get_repetition`](Self::get_repetition) on another thread.
    pub fn prefetch_repetition(&self) {
        let (stats, corpus, mode) = (
            self.repetition.clone(),
            self.corpus.clone(),
            self.split.mode,
        );
        let compute = move || _ = stats.get_or_init(|| measure_repetition(&corpus, mode));
        std::thread::Builder::new().spawn(compute).ok();
    }
}

/// Repetition is measured on at most this many evenly spaced sections, which bounds its time.
const REPETITION_SECTION_COUNT: usize = 16;
const REPETITION_SECTION_LEN: usize = 1 << 17;

fn measure_repetition(corpus: &Corpus, mode: Mode) -> RepetitionStats {
    let stride = corpus
        .len()
        .div_ceil(REPETITION_SECTION_COUNT)
        .max(REPETITION_SECTION_LEN);
    let get_section = |start: usize| start..corpus.len().min(start + REPETITION_SECTION_LEN);
    let indices = (0..corpus.len()).step_by(stride).flat_map(get_section);
    let tokens = indices.map(|index| corpus.token(index as u32));
    let item_end = corpus.vocabulary().token(corpus.item_end());
    RepetitionStats::measure(tokens, item_end.filter(|_| mode == Mode::Lines))
}

impl DatasetConfig {
    /// Returns the configuration of a new run, which inherits the list mode, the labels and the
    /// vocabulary of a `pretrained` model.
    pub fn new(options: &TrainOptions, pretrained: Option<&Model>) -> Self {
        let item_schema = pretrained
            .map(|model| model.item_schema.clone())
            .unwrap_or_default();
        let mut parsing = options.parsing.clone();
        let mut mode = Mode::Lines;
        if !options.lines {
            parsing = parsing.or_separator(&item_schema.separator);
            mode = parsing.mode_or(pretrained.map(Model::mode).unwrap_or_default());
        }
        Self {
            texts: vec![Text::Shakespeare],
            val_texts: Vec::new(),
            encoding: None,
            parsing: Some(parsing),
            data_version: Some(DataVersion::CURRENT),
            documents: Vec::new(),
            mode,
            val_fraction: 0.0,
            is_short_list: false,
            val_split: options.val_split.unwrap_or_default(),
            vocabulary: pretrained
                .map(|model| model.vocabulary.clone())
                .unwrap_or_default(),
            start: String::from_iter(pretrained.and_then(Model::item_end)),
            item_schema,
            excluded_paths: Vec::new(),
        }
    }

    /// Loads the texts of `options` or, if it has none, the recorded ones, and records the result.
    pub fn load_dataset(&mut self, options: &TrainOptions) -> Result<Dataset> {
        self.merge_options(options)?;
        let version = DataVersion::infer_unrecorded(self.parsing.is_some());
        let load_options = LoadOptions {
            encoding: self.encoding.as_deref(),
            parsing: self.parsing.clone().unwrap_or_else(ParseOptions::raw),
            mode: self.mode,
            excluded_paths: &self.excluded_paths,
            version: *self.data_version.get_or_insert(version),
            base_labels: &self.item_schema.labels,
            base_vocabulary: Some(&self.vocabulary),
            // A model that has a token for the end of an item keeps it.
            item_end: self.start.starts_with(ITEM_END).then_some(ITEM_END),
        };
        let texts = choose_texts(&options.texts, &self.texts);
        let val_texts = choose_texts(&options.val_texts, &self.val_texts);
        let corpus = Corpus::load(&load_options, texts, val_texts)?;
        self.texts = texts.iter().map(to_recorded_text).collect();
        self.val_texts = val_texts.iter().map(to_recorded_text).collect();
        self.exclude_paths(corpus.skipped_outputs());

        if options.resume {
            self.require_same_corpus(&corpus)?;
        } else if self.mode == Mode::Lines && is_short_list(options, &corpus) {
            self.is_short_list = true;
        } else if self.val_texts.is_empty() {
            let default_fraction = self.val_split.default_fraction(corpus.len());
            self.val_fraction = options.val_fraction.unwrap_or(default_fraction);
        }
        let split = Split::build(&corpus, self.val_fraction, self.val_split)?;
        self.require_nonempty(&corpus, &split)?;

        self.documents = digest_documents(corpus.documents());
        self.vocabulary = corpus.vocabulary().clone();
        self.start = choose_start_text(&corpus, self.mode);
        let separator = (self.parsing.as_ref()).and_then(|parsing| parsing.separator.clone());
        self.item_schema = ItemSchema {
            labels: corpus.labels().to_vec(),
            separator: separator.filter(|_| corpus.item_end() == ITEM_END),
        };
        Ok(Dataset::new(corpus, split))
    }

    /// Applies the options that may change on resuming, and rejects another way to read the texts.
    fn merge_options(&mut self, options: &TrainOptions) -> Result<()> {
        self.encoding = options.encoding.clone().or(self.encoding.take());
        self.exclude_paths(&options.reports);

        // A column may be spelled differently. The documents' digests catch a different column.
        let requested = &options.parsing;
        let recorded = self.parsing.clone().unwrap_or_else(ParseOptions::raw);
        let added_option = if requested.column.is_some() && recorded.column.is_none() {
            "column"
        } else if requested.label.is_some() && recorded.label.is_none() {
            "label"
        } else if requested.separator.is_some() && recorded.separator.is_none() {
            "separator"
        } else if options.resume && !options.val_texts.is_empty() && self.val_texts.is_empty() {
            "val_texts"
        } else {
            self.parsing = self.parsing.as_ref().map(|recorded| requested.or(recorded));
            return Ok(());
        };
        let problem = " contradicts the run being resumed, which had none";
        Err(Error::usage(message![OptionName(added_option), problem]))
    }

    fn exclude_paths(&mut self, paths: &[PathBuf]) {
        let recorded_paths = paths.iter().map(|path| to_recorded_path(path));
        self.excluded_paths.extend(recorded_paths);
        self.excluded_paths.sort();
        self.excluded_paths.dedup();
    }

    fn require_nonempty(&self, corpus: &Corpus, split: &Split) -> Result<()> {
        let name = corpus.name();
        let parsing = self.parsing.clone().unwrap_or_default();
        let cause = match (self.mode, &parsing.column) {
            (Mode::Lines, Some(column)) => format!(" has no item in the column {}", quote(column)),
            (Mode::Lines, None) => " has no line that is not empty".to_owned(),
            (Mode::Text, _) => " is empty, or has only one character".to_owned(),
        };
        let problem = if split.train.is_empty() {
            message!["nothing to train on: ", name, cause]
        } else if !self.val_texts.is_empty() && split.validation.is_empty() {
            message!["nothing to validate on: ", OptionName("val_texts"), cause]
        } else if let Some(separator) = &parsing.separator
            && split.train.len() + split.validation.len() == 1
        {
            format!("the separator {} does not divide {name}", quote(separator)).into()
        } else {
            return Ok(());
        };
        Err(Error::text(problem))
    }

    /// Rejects a corpus that differs from the one that the run began with.
    fn require_same_corpus(&self, corpus: &Corpus) -> Result<()> {
        // A released checkpoint lists every document.
        let recorded = digest_documents(&self.documents);
        let current = digest_documents(corpus.documents());
        let unchanged_count = (recorded.iter().zip(&current))
            .take_while(|(old, new)| old.hash == new.hash && old.range == new.range)
            .count();
        let is_added = |new: &Document| recorded.iter().all(|old| old.name != new.name);
        let change = match (recorded.get(unchanged_count), current.get(unchanged_count)) {
            (None, None) if *corpus.vocabulary() == self.vocabulary => return Ok(()),
            (Some(old), _) if current.len() < recorded.len() => format!("{} is missing", old.name),
            (_, Some(new)) if current.len() > recorded.len() && is_added(new) => {
                format!("{} was added", new.name)
            }
            (_, Some(new)) => format!("{} has changed", new.name),
            (_, None) => "the text has changed".to_owned(),
        };
        Err(Error::text(message![
            format!("cannot resume: {change} since the run began; to continue on other text, use "),
            OptionName("init_from"),
        ]))
    }

    pub fn count_chars(&self) -> u32 {
        self.documents.last().map_or(0, |last| last.range.end)
    }

    /// Returns whether the model of `metadata` is known to have held out this validation text.
    pub fn was_held_out_by(&self, metadata: &TrainingMetadata) -> bool {
        let is_same_text =
            metadata.text_chars == self.count_chars() && metadata.val_fraction == self.val_fraction;
        // A split by content holds out the same passages from any text that contains them.
        let is_split_by_content = self.data_version >= Some(DataVersion::V3)
            && self.val_split == ValSplit::Spread
            && self.val_texts.is_empty();
        !metadata.may_have_seen_validation
            && (metadata.data_version, metadata.val_split) == (self.data_version, self.val_split)
            && (is_same_text || (is_split_by_content && metadata.val_fraction >= self.val_fraction))
    }
}

/// Returns `documents` or, if there are too many, a digest of all of them as one document.
fn digest_documents(documents: &[Document]) -> Vec<Document> {
    if documents.len() <= MAX_DOCUMENT_DIGESTS {
        return documents.to_vec();
    }
    let mut hasher = Xxh3::new();
    for document in documents {
        hasher.update(&document.hash.to_le_bytes());
    }
    vec![Document {
        name: "the set of input files".to_owned(),
        range: 0..documents[documents.len() - 1].range.end,
        hash: hasher.digest(),
    }]
}

fn choose_texts<'a>(requested: &'a [Text], recorded: &'a [Text]) -> &'a [Text] {
    if requested.is_empty() {
        recorded
    } else {
        requested
    }
}

/// Returns an absolute path, so that the run resumes from any directory, in Unicode for JSON.
fn to_recorded_path(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or(path.to_owned());
    absolute.to_string_lossy().as_ref().into()
}

fn to_recorded_text(text: &Text) -> Text {
    match text {
        Text::Path(path) => Text::Path(to_recorded_path(path)),
        Text::Memory(_) => Text::Memory(String::new()),
        other => other.clone(),
    }
}

fn get_prefix(corpus: &Corpus) -> String {
    let len = corpus.len().min(PREFIX_CHARS) as u32;
    (0..len).map(|index| corpus.char(index)).collect()
}

/// Returns what generation is fed without a prompt: the strongest break that recurs in the text.
fn choose_start_text(corpus: &Corpus, mode: Mode) -> String {
    const MIN_OCCURRENCES: usize = 3;
    if mode == Mode::Lines {
        return corpus.item_end().to_string();
    }
    let prefix = get_prefix(corpus);
    let recurs = |text: &&str| prefix.matches(text).count() >= MIN_OCCURRENCES;
    let text_break = ["\n\n", "\n", " "].into_iter().find(recurs);
    text_break.map_or(prefix.chars().take(1).collect(), str::to_owned)
}

fn looks_like_list(text: &str) -> bool {
    const MIN_LINES: usize = 50;
    /// Names and titles have at most this many words. Most lines of verse and prose have more.
    const MAX_ITEM_WORDS: usize = 5;
    /// Verse and code fall below this because of empty, indented and punctuated lines.
    const MIN_ITEM_FRACTION: f64 = 0.9;
    const CLAUSE_ENDS: &str = ".,;:!?{}\"”。，；！？」।";

    let is_item = |line: &&str| {
        (1..=MAX_ITEM_WORDS).contains(&line.split_whitespace().count())
            && !line.starts_with(char::is_whitespace)
            && !line.ends_with(|last| CLAUSE_ENDS.contains(last))
    };
    let line_count = text.lines().count();
    let item_count = text.lines().filter(is_item).count();
    line_count >= MIN_LINES && item_count as f64 >= MIN_ITEM_FRACTION * line_count as f64
}
