//! `charrnn generate`

mod printer;

use std::path::PathBuf;

use charrnn::{GenerateOptions, Generator, Mode, Model, Novelty, ParseOptions, unescape};

use self::printer::SamplePrinter;
use super::format_flag;
use super::options::{self, CommonArguments, ItemArguments, ModelArguments};
use super::terminal::{format_count, format_count_with_noun};

const EXAMPLES: &str = "\
Examples:
  charrnn generate --prompt \"ROMEO:\" --length 300
  charrnn generate -m names.safetensors --count 20 --novel names.txt
  charrnn generate -m names.safetensors --count 20 --match '.{2,5}ton'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The text that each sample starts with; \n, \t and \\ are escapes
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt literally from a file, or - for stdin
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Characters to generate, excluding the prompt; a longer item of a list is rejected
    /// [default: 1000 and the rest of that sentence or line, or the longest training item]
    #[arg(short = 'n', long, value_name = "N")]
    length: Option<u32>,
    /// The number of samples or, for a list model, items
    #[arg(long, value_name = "N", default_value_t = 1)]
    count: usize,
    /// Generate in this class [default: sampled given the prompt]
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    label: Option<String>,
    /// Generate only samples whose whole text matches this regular expression
    #[arg(long = "match", value_name = "REGEX", allow_hyphen_values = true)]
    pattern: Option<String>,
    /// Print the N most probable continuations or items, in descending order
    #[arg(long, value_name = "N")]
    #[arg(conflicts_with_all = ["count", "temperature", "top_k", "top_p", "min_p"])]
    beam: Option<usize>,
    /// Lower is more predictable, higher is more varied; 0 is greedy [default: 0.8, or the value in
    /// the model file]
    #[arg(short, long, value_name = "X")]
    temperature: Option<f32>,
    /// Sample only from the N most probable characters
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Sample only from the most probable characters whose probabilities sum to X
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    top_p: f32,
    /// Sample only from characters with at least X times the highest probability
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    min_p: f32,
    /// Makes the samples reproducible [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End a sample once it has generated this text, with escapes as in --prompt; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Let a sample repeat itself for longer than the training text does
    #[arg(long)]
    allow_loops: bool,
    #[command(flatten)]
    novelty: NoveltyArguments,
    #[command(flatten)]
    common: CommonArguments,
}

/// The texts that samples are compared with, for `generate` and `serve`.
#[derive(clap::Args)]
pub struct NoveltyArguments {
    /// Generate only items that are not in these texts; for running text, `generate` reports each
    /// sample's longest passage shared with them
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    novel: Vec<PathBuf>,
    /// The encoding of the input files, as in latin1
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
    #[command(flatten, next_help_heading = "How --novel reads its texts")]
    items: ItemArguments,
}

impl NoveltyArguments {
    /// Reads the texts of `--novel`, if it was given, and prints their notices.
    pub fn read_texts(
        &self,
        model: &Model,
        common: &CommonArguments,
    ) -> charrnn::Result<Option<Novelty>> {
        let parse_options = self.items.to_parse_options(None);
        if self.novel.is_empty() && parse_options != ParseOptions::default() {
            let message = "--column, --separator and --format are for the texts of --novel";
            return Err(charrnn::Error::usage(message));
        }
        if self.novel.is_empty() {
            return Ok(None);
        }
        let texts = options::parse_text_sources(&self.novel);
        let novelty = model.novelty(&texts, self.encoding.as_deref(), &parse_options)?;
        for notice in novelty.notices() {
            common.print_notice(notice);
        }
        Ok(Some(novelty))
    }
}

impl Arguments {
    fn read_prompt(&self, is_list: bool) -> charrnn::Result<String> {
        let Some(path) = &self.prompt_file else {
            return Ok(self.prompt.as_deref().map(unescape).unwrap_or_default());
        };
        let encoding = self.novelty.encoding.as_deref();
        let mut prompt = options::parse_text_source(path).read(encoding)?;
        if is_list {
            // The final line end that an editor adds is not part of an item.
            prompt.truncate(prompt.trim_end_matches('\n').len());
        }
        Ok(prompt)
    }

    fn to_generate_options(&self, model: &Model) -> charrnn::Result<GenerateOptions> {
        Ok(GenerateOptions {
            prompt: self.read_prompt(model.mode() == Mode::Lines)?,
            length: (self.length).map_or(GenerateOptions::NATURAL_LENGTH, |length| length as usize),
            truncate_items: false,
            count: self.count,
            temperature: self.temperature.unwrap_or(model.get_default_temperature()),
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            seed: self.seed,
            stop: self.stop.iter().map(|stop| unescape(stop)).collect(),
            label: self.label.clone(),
            pattern: self.pattern.clone(),
            beam: self.beam,
            allow_loops: self.allow_loops,
            log_prob: self.common.json,
            device: self.common.to_device_options(),
        })
    }
}

/// Lists the rejected items by cause. Copies and duplicates are listed if `lists_copies`, even if
/// there are none.
fn describe_rejections(generator: &Generator, lists_copies: bool) -> Option<String> {
    let counts = generator.rejection_counts();
    let mut causes = Vec::new();
    let mut add_cause = |is_listed: bool, count, singular: &str, plural: &str| {
        if is_listed {
            causes.push(format_count_with_noun(count, singular, plural));
        }
    };
    add_cause(lists_copies, counts.copies, "copy", "copies");
    add_cause(lists_copies, counts.duplicates, "duplicate", "duplicates");
    let over_length = format!(" over --length {}", generator.length());
    for (count, prefix, suffix) in [
        (counts.too_long, "", over_length.as_str()),
        (counts.empty, "empty ", ""),
        (counts.malformed, "malformed ", ""),
    ] {
        let [singular, plural] = ["item", "items"].map(|noun| format!("{prefix}{noun}{suffix}"));
        add_cause(count > 0, count, &singular, &plural);
    }
    (!causes.is_empty()).then(|| format!("dropped {}", causes.join(", ")))
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let common = &arguments.common;
    let model = arguments.model.load(common)?;
    let is_list = model.mode() == Mode::Lines;
    let options = arguments.to_generate_options(&model)?;
    let novelty = arguments.novelty.read_texts(&model, common)?;
    let mut generator = model.generate(&options)?;
    if let Some(known) = &novelty {
        generator.only_new_items(known)?;
    }
    common.print_device(generator.selected_device());
    for notice in generator.notices() {
        common.print_notice(notice);
    }
    if options.seed.is_none() && options.beam.is_none() {
        common.print_notice(format!("seed: {}", generator.seed()));
    }

    let requires_new_items = is_list && novelty.is_some();
    let compared_texts = novelty.filter(|_| !is_list);
    let mut printer = SamplePrinter::new(&model, &generator, compared_texts, common.json);
    let mut sample_count = 0;
    for chunk in &mut generator {
        let chunk = chunk?;
        sample_count += usize::from(chunk.summary.is_some());
        printer.print_chunk(chunk)?;
    }
    printer.finish()?;

    let Some(cause) = generator.describe_early_stop() else {
        // A beam skips copies during its search, and does not count them.
        let lists_copies = requires_new_items && options.beam.is_none();
        if let Some(rejections) = describe_rejections(&generator, lists_copies) {
            common.print_notice(rejections);
        }
        return Ok(());
    };
    let rejections = describe_rejections(&generator, requires_new_items);
    let message = format!(
        "found only {} of {} {}{}{}; {}",
        format_count(sample_count),
        format_count(generator.requested_count()),
        if requires_new_items { "new " } else { "" },
        if is_list { "items" } else { "samples" },
        rejections.map_or_default(|rejections| format!(" ({rejections})")),
        cause.format_with(format_flag),
    );
    // A beam that has returned every possible sample has not failed.
    anyhow::ensure!(options.beam.is_some() && sample_count > 0, message);
    common.print_notice(message);
    Ok(())
}
