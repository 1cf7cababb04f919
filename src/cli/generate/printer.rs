//! Prints samples as text or JSON, and reports the passages that they share with known texts.

use charrnn::{Generator, Mode, Model, Novelty, SampleSummary, TextChunk};

use crate::cli::terminal::{self, Stdout};

/// Each search for shared passages reads all known texts, so samples are batched up to this size.
const COMPARISON_BATCH_BYTES: usize = 1 << 18;

#[derive(serde::Serialize)]
struct Sample {
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    seed: u64,
    #[serde(flatten)]
    summary: SampleSummary,
}

#[derive(serde::Serialize)]
struct ComparedSample<'a> {
    #[serde(flatten)]
    sample: &'a Sample,
    longest_shared: &'a str,
    longest_shared_chars: usize,
}

pub struct SamplePrinter {
    stdout: Stdout,
    is_json: bool,
    is_list: bool,
    sample_count: usize,
    seed: u64,
    separator: String,
    /// Whether a sample has ended and the next has not begun.
    is_between_samples: bool,
    /// The texts in which to search for shared passages.
    novelty: Option<Novelty>,
    prompt_bytes: usize,
    /// The prompt as the model read it, which replaces the printed one in that search.
    model_prompt: String,
    /// The current sample so far, if it is needed whole.
    current_text: String,
    uncompared_samples: Vec<Sample>,
    uncompared_bytes: usize,
}

impl SamplePrinter {
    pub fn new(
        model: &Model,
        generator: &Generator,
        novelty: Option<Novelty>,
        is_json: bool,
    ) -> Self {
        Self {
            stdout: Stdout::new(),
            is_json,
            is_list: model.mode() == Mode::Lines,
            sample_count: generator.requested_count(),
            seed: generator.seed(),
            separator: model.item_separator(),
            is_between_samples: false,
            novelty,
            prompt_bytes: generator.prompt().len(),
            model_prompt: generator.model_prompt().to_owned(),
            current_text: String::new(),
            uncompared_samples: Vec::new(),
            uncompared_bytes: 0,
        }
    }

    pub fn print_chunk(&mut self, chunk: TextChunk) -> anyhow::Result<()> {
        if !self.is_json {
            self.print_text(&chunk)?;
        }
        if !self.is_json && self.novelty.is_none() {
            return Ok(());
        }
        self.current_text.try_reserve(chunk.text.len())?;
        self.current_text += &chunk.text;
        let Some(summary) = chunk.summary else {
            return Ok(());
        };
        let sample = Sample {
            text: std::mem::take(&mut self.current_text),
            label: chunk.label,
            seed: self.seed,
            summary,
        };
        if self.novelty.is_none() {
            return Ok(self.stdout.write_json(&sample)?);
        }
        self.uncompared_bytes += sample.text.len() + size_of::<Sample>();
        self.uncompared_samples.push(sample);
        if self.uncompared_bytes >= COMPARISON_BATCH_BYTES {
            self.report_shared_passages()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        self.report_shared_passages()?;
        Ok(self.stdout.flush()?)
    }

    fn print_text(&mut self, chunk: &TextChunk) -> std::io::Result<()> {
        let is_last = chunk.summary.is_some();
        if std::mem::replace(&mut self.is_between_samples, is_last) {
            // The separator's first line end was printed with the previous sample.
            self.stdout.write_text(&self.separator["\n".len()..])?;
        }
        self.stdout.write_text(&chunk.text)?;
        // A single piped sample gets no line end.
        if is_last && (self.is_list || self.sample_count > 1 || self.stdout.is_terminal) {
            self.stdout.write_text("\n")?;
        }
        if !is_last || (self.stdout.is_terminal && !self.is_list) {
            self.stdout.flush()?;
        }
        Ok(())
    }

    fn report_shared_passages(&mut self) -> anyhow::Result<()> {
        let samples = std::mem::take(&mut self.uncompared_samples);
        self.uncompared_bytes = 0;
        let Some(novelty) = self.novelty.as_ref().filter(|_| !samples.is_empty()) else {
            return Ok(());
        };
        self.stdout.flush()?;
        let to_model_text = |it: &Sample| self.model_prompt.clone() + &it.text[self.prompt_bytes..];
        let model_texts: Vec<String> = samples.iter().map(to_model_text).collect();
        let model_texts: Vec<&str> = model_texts.iter().map(String::as_str).collect();
        for (sample, passage) in samples.iter().zip(novelty.longest_shared(&model_texts)?) {
            let char_count = passage.chars().count();
            if self.is_json {
                self.stdout.write_json(&ComparedSample {
                    sample,
                    longest_shared: passage,
                    longest_shared_chars: char_count,
                })?;
            } else {
                terminal::print_notice(format!(
                    "sample {}: the longest shared passage has {char_count} characters: {}",
                    sample.summary.index + 1,
                    charrnn::quote(passage)
                ));
            }
        }
        Ok(())
    }
}
