//! Prints the rows and the totals of `charrnn eval`.

use std::borrow::Cow;
use std::fmt::Write;
use std::io;

use charrnn::{Model, Part, Score};
use serde_json::{Map, Value, json};

use super::Arguments;
use crate::cli::terminal::{Stdout, format_count, format_count_with_noun, to_json};

/// A kept column with one of these names gets a prefix.
const RESERVED_KEYS: [&str; 13] = [
    "loss",
    "bits_per_char",
    "perplexity",
    "log_prob",
    "chars",
    "unknown",
    "unknown_chars",
    "text",
    "line",
    "file",
    "predicted",
    "probability",
    "models",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputFormat {
    Plain,
    Tsv,
    Json,
    JsonLines,
}

/// What is printed about one model, besides its scores.
struct ModelColumns {
    /// The path, if several models are compared.
    name: Option<String>,
    has_predictions: bool,
    labelled_count: usize,
    correct_count: usize,
}

impl ModelColumns {
    fn get_accuracy(&self) -> Option<f64> {
        (self.labelled_count > 0).then(|| self.correct_count as f64 / self.labelled_count as f64)
    }
}

pub struct ResultWriter<'a> {
    arguments: &'a Arguments,
    format: OutputFormat,
    models: Vec<ModelColumns>,
    kept_keys: Vec<String>,
    stdout: Stdout,
    row_count: usize,
    /// The plain row of the first file, which is printed only if a second follows.
    first_file_row: String,
}

impl<'a> ResultWriter<'a> {
    pub fn new(arguments: &'a Arguments, models: &[Model]) -> Self {
        let columns = models
            .iter()
            .enumerate()
            .map(|(index, model)| ModelColumns {
                name: (models.len() > 1).then(|| arguments.model[index].display().to_string()),
                has_predictions: arguments.per_line && !model.labels().is_empty(),
                labelled_count: 0,
                correct_count: 0,
            });
        let to_key = |name: &String| match RESERVED_KEYS.contains(&name.as_str()) {
            true => format!("input_{name}"),
            false => name.clone(),
        };
        Self {
            arguments,
            format: arguments.get_output_format(),
            models: columns.collect(),
            kept_keys: arguments.keep.iter().map(to_key).collect(),
            stdout: Stdout::new(),
            row_count: 0,
            first_file_row: String::new(),
        }
    }

    /// Prints one file or line. `parts` has each model's result.
    pub fn write_row(&mut self, parts: &[Part]) -> io::Result<()> {
        for (model, part) in self.models.iter_mut().zip(parts) {
            let is_correct = part
                .prediction
                .as_ref()
                .and_then(|prediction| prediction.is_correct);
            model.labelled_count += usize::from(is_correct.is_some());
            model.correct_count += usize::from(is_correct == Some(true));
        }
        self.row_count += 1;
        let is_first = self.row_count == 1;
        let text = match self.format {
            OutputFormat::Plain if is_first && !self.arguments.per_line => {
                self.first_file_row = self.format_plain_row(parts);
                return Ok(());
            }
            OutputFormat::Plain => {
                std::mem::take(&mut self.first_file_row) + &self.format_plain_row(parts)
            }
            OutputFormat::Tsv if is_first => {
                self.format_tsv_header(&parts[0]) + &self.format_tsv_row(parts)
            }
            OutputFormat::Tsv => self.format_tsv_row(parts),
            OutputFormat::JsonLines => to_json(&self.build_json_row(parts))? + "\n",
            OutputFormat::Json => {
                let prefix = match (is_first, self.arguments.per_line) {
                    (true, true) => "{\"lines\":[",
                    (true, false) => "{\"files\":[",
                    (false, _) => ",",
                };
                prefix.to_owned() + &to_json(&self.build_json_row(parts))?
            }
        };
        self.stdout.write_text(&text)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }

    /// Prints the totals. `scores` has each model's.
    pub fn finish(mut self, scores: &[Score]) -> io::Result<()> {
        if self.format == OutputFormat::Json {
            let totals = self.nest_by_model(|index| {
                let mut members = build_json_score(scores[index]);
                let accuracy = self.models[index].get_accuracy();
                members.extend(accuracy.map(|accuracy| ("accuracy".to_owned(), json!(accuracy))));
                members
            });
            // The totals are further members of the object that the first row opened.
            (self.stdout).write_line(format!("],{}", &to_json(&totals)?["{".len()..]))?;
        } else if self.format != OutputFormat::Plain || self.arguments.per_line {
            // On stderr, the totals do not mix with the rows.
            self.stdout.flush()?;
            for (model, score) in self.models.iter().zip(scores) {
                self.arguments
                    .common
                    .print_notice(format_summary(model, *score));
            }
        } else if let [score] = scores {
            self.stdout
                .write_wrapped(format_summary(&self.models[0], *score))?;
        } else {
            let headings = [
                "model",
                "loss",
                "bits_per_char",
                "perplexity",
                "chars",
                "unknown",
            ];
            let rows = self.models.iter().zip(scores).map(|(model, score)| {
                [
                    model.name.clone().unwrap_or_default(),
                    format!("{:.4}", score.loss()),
                    format!("{:.3}", score.bits_per_char()),
                    format!("{:.2}", score.perplexity()),
                    format_count(score.chars).to_string(),
                    format_count(score.unknown).to_string(),
                ]
            });
            self.stdout.write_table(headings, rows)?;
        }
        self.stdout.flush()
    }

    fn format_plain_row(&self, parts: &[Part]) -> String {
        let mut row = String::new();
        for part in parts {
            push_number(&mut row, get_if_scored(part.score, Score::loss), "-");
        }
        let first = &parts[0];
        push_cell(&mut row, &quote_multiline(&first.name));
        for (_, part) in self
            .models
            .iter()
            .zip(parts)
            .filter(|(model, _)| model.has_predictions)
        {
            let prediction = part.prediction.as_ref();
            push_cell(
                &mut row,
                &quote_multiline(prediction.map_or("-", |prediction| &prediction.label)),
            );
            push_number(
                &mut row,
                prediction.map(|prediction| prediction.probability),
                "-",
            );
        }
        for cell in &first.kept_cells {
            push_cell(&mut row, &quote_multiline(cell));
        }
        match first.score.unknown {
            count if count == 0 || parts.len() > 1 => {}
            count if first.line.is_none() => push_cell(&mut row, &format!("{count} unknown")),
            count => {
                let chars = charrnn::quote(&first.unknown_chars);
                push_cell(&mut row, &format!("{count} unknown: {chars}"));
            }
        }
        end_row(row)
    }

    fn format_tsv_header(&self, first: &Part) -> String {
        let mut row = String::new();
        let push_model_keys = |row: &mut String, model: &ModelColumns, keys: &[&str]| {
            for key in keys {
                match &model.name {
                    Some(name) => push_tsv_text(row, &format!("{key}:{name}")),
                    None => push_cell(row, key),
                }
            }
        };
        for model in &self.models {
            push_model_keys(&mut row, model, &["loss", "log_prob", "chars", "unknown"]);
        }
        push_cell(
            &mut row,
            if first.line.is_some() {
                "text\tline"
            } else {
                "file"
            },
        );
        for model in self.models.iter().filter(|model| model.has_predictions) {
            push_model_keys(&mut row, model, &["predicted", "probability"]);
        }
        let file_key = first.file.as_ref().map(|_| "file");
        for key in file_key
            .into_iter()
            .chain(self.kept_keys.iter().map(String::as_str))
        {
            push_tsv_text(&mut row, key);
        }
        end_row(row)
    }

    fn format_tsv_row(&self, parts: &[Part]) -> String {
        let mut row = String::new();
        for Part { score, .. } in parts {
            push_number(&mut row, get_if_scored(*score, Score::loss), "");
            push_number(&mut row, get_if_scored(*score, Score::log_prob), "");
            push_cell(&mut row, &format!("{}\t{}", score.chars, score.unknown));
        }
        let first = &parts[0];
        push_tsv_text(&mut row, &first.name);
        if let Some(line) = first.line {
            push_cell(&mut row, &line.to_string());
        }
        for (_, part) in self
            .models
            .iter()
            .zip(parts)
            .filter(|(model, _)| model.has_predictions)
        {
            let prediction = part.prediction.as_ref();
            push_tsv_text(
                &mut row,
                prediction.map_or("", |prediction| &prediction.label),
            );
            push_number(
                &mut row,
                prediction.map(|prediction| prediction.probability),
                "",
            );
        }
        if let Some(file) = &first.file {
            push_tsv_text(&mut row, file);
        }
        for cell in &first.kept_cells {
            // A negative id must still join with its table, and is no formula.
            match cell.starts_with('-') && cell.parse::<f64>().is_ok_and(f64::is_finite) {
                true => push_cell(&mut row, cell),
                false => push_tsv_text(&mut row, cell),
            }
        }
        end_row(row)
    }

    fn build_json_row(&self, parts: &[Part]) -> Map<String, Value> {
        let first = &parts[0];
        let mut row = self.nest_by_model(|index| {
            let part = &parts[index];
            let mut members = build_json_score(part.score);
            if part.line.is_some() {
                members.insert("unknown_chars".into(), json!(part.unknown_chars));
            }
            if self.models[index].has_predictions {
                let prediction = part.prediction.as_ref();
                members.insert(
                    "predicted".into(),
                    json!(prediction.map(|prediction| &prediction.label)),
                );
                members.insert(
                    "probability".into(),
                    json!(prediction.map(|prediction| prediction.probability)),
                );
            }
            members
        });
        let Some(line) = first.line else {
            row.insert("file".into(), json!(first.name));
            return row;
        };
        row.insert("text".into(), json!(first.name));
        row.insert("line".into(), json!(line));
        row.extend(
            first
                .file
                .iter()
                .map(|file| ("file".to_owned(), json!(file))),
        );
        let kept_values = first.kept_cells.iter().map(|cell| json!(cell));
        row.extend(self.kept_keys.iter().cloned().zip(kept_values));
        row
    }

    /// Returns the members of the only model, or else a member `models` with those of each.
    fn nest_by_model(
        &self,
        build_members: impl Fn(usize) -> Map<String, Value>,
    ) -> Map<String, Value> {
        if self.models.len() == 1 {
            return build_members(0);
        }
        let objects = self.models.iter().enumerate().map(|(index, model)| {
            let name = ("model".to_owned(), json!(model.name));
            Value::Object(std::iter::once(name).chain(build_members(index)).collect())
        });
        Map::from_iter([("models".to_owned(), objects.collect())])
    }
}

/// Returns a metric of `score`, unless no character was scored.
fn get_if_scored(score: Score, get_metric: fn(&Score) -> f64) -> Option<f64> {
    (score.chars > 0).then(|| get_metric(&score))
}

fn build_json_score(score: Score) -> Map<String, Value> {
    let members = [
        ("loss", json!(get_if_scored(score, Score::loss))),
        (
            "bits_per_char",
            json!(get_if_scored(score, Score::bits_per_char)),
        ),
        ("perplexity", json!(get_if_scored(score, Score::perplexity))),
        ("log_prob", json!(get_if_scored(score, Score::log_prob))),
        ("chars", json!(score.chars)),
        ("unknown", json!(score.unknown)),
    ];
    Map::from_iter(members.map(|(key, value)| (key.to_owned(), value)))
}

fn format_summary(model: &ModelColumns, score: Score) -> String {
    let mut summary = model
        .name
        .as_ref()
        .map_or(String::new(), |name| format!("{name}: "));
    if score.chars == 0 {
        return summary + "every row is blank";
    }
    summary += &format!(
        "loss {:.4}, {:.3} bits per character, perplexity {:.2}, over {}",
        score.loss(),
        score.bits_per_char(),
        score.perplexity(),
        format_count_with_noun(score.chars, "character", "characters")
    );
    if score.unknown > 0 {
        let (count, loss) = (format_count(score.unknown), charrnn::UNKNOWN_CHAR_LOSS);
        summary += &format!(", including {count} unknown at {loss:.2} nats each");
    }
    if let Some(accuracy) = model.get_accuracy() {
        let rows = format_count_with_noun(model.labelled_count, "labelled row", "labelled rows");
        summary += &format!("; accuracy {:.2}% on {rows}", 100.0 * accuracy);
    }
    summary
}

/// Appends `cell` and a tab.
fn push_cell(row: &mut String, cell: &str) {
    row.push_str(cell);
    row.push('\t');
}

fn push_number(row: &mut String, number: Option<f64>, placeholder: &str) {
    match number {
        Some(number) => write!(row, "{number:.4}\t").expect("writing to a string cannot fail"),
        None => push_cell(row, placeholder),
    }
}

/// Appends a cell that spreadsheets and data frames read as text: an apostrophe precedes what would
/// be a formula, and a cell with a tab, a line end or a quote is quoted.
fn push_tsv_text(row: &mut String, text: &str) {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    let prefix = if is_formula { "'" } else { "" };
    if text.contains(['\t', '\n', '\r', '"']) {
        push_cell(row, &format!("\"{prefix}{}\"", text.replace('"', "\"\"")));
    } else {
        row.push_str(prefix);
        push_cell(row, text);
    }
}

/// Replaces the last tab with a line feed.
fn end_row(mut row: String) -> String {
    row.pop();
    row + "\n"
}

/// Quotes a text of several lines, so that each row stays on one line and rows can be sorted.
fn quote_multiline(text: &str) -> Cow<'_, str> {
    match text.contains('\n') {
        true => charrnn::quote(text).into(),
        false => text.into(),
    }
}
