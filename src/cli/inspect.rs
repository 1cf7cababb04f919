//! `charrnn inspect`

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;

use charrnn::{Label, Mode, Model, TokenInspection, TokenProbability, Unit, quote, quote_char};
use console::Style;
use serde_json::json;

use super::options::{self, CommonArguments, ModelArguments};
use super::terminal::{Stdout, format_count, to_json};

/// Background colours from the 256-colour palette, from white to red.
const SURPRISAL_PALETTE: [u8; 6] = [231, 224, 217, 210, 203, 196];
/// Background colours from blue through white to red.
const ACTIVATION_PALETTE: [u8; 9] = [33, 75, 117, 153, 231, 224, 217, 210, 203];
/// The palette's black, which no terminal theme changes.
const FOREGROUND_COLOR: u8 = 16;
/// The surprisal that gets the last colour: a probability of 1 in 400.
const MAX_COLORED_SURPRISAL: f32 = 6.0;
const LISTED_SURPRISAL_COUNT: usize = 5;
/// This many next characters fit on one line with [`CONTEXT_CHARS`] of context.
const DEFAULT_PRINTED_TOP_COUNT: usize = 3;
const CONTEXT_CHARS: usize = 20;

const EXAMPLES: &str = "\
Examples:
  charrnn inspect
  echo \"To be, or not to be\" | charrnn inspect - --unit 1:42";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Arguments {
    /// A file, or - for stdin, to colour by each character's surprisal
    text: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArguments,
    /// Colour by this hidden unit's output instead; both numbers count from 0
    #[arg(long, value_name = "LAYER:INDEX", requires = "text", value_parser = parse_unit)]
    unit: Option<Unit>,
    /// Condition the items on this class [default: the most frequent]
    #[arg(
        long,
        value_name = "VALUE",
        requires = "text",
        allow_hyphen_values = true
    )]
    label: Option<String>,
    /// List the N most probable next characters, or all with 0 [default: 3, or 5 with --json]
    #[arg(long, value_name = "N", requires = "text")]
    top: Option<usize>,
    /// Print a row for each character, which is the default without colours
    #[arg(long, requires = "text")]
    table: bool,
    /// The text's encoding, such as shift_jis [default: UTF-8]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
    #[command(flatten)]
    common: CommonArguments,
}

fn parse_unit(text: &str) -> Result<Unit, &'static str> {
    let unit = text.split_once(':').and_then(|(layer, index)| {
        Some(Unit {
            layer: layer.parse().ok()?,
            index: index.parse().ok()?,
        })
    });
    unit.ok_or("expected LAYER:INDEX, such as 1:42")
}

fn print_model(model: &Model, is_json: bool, stdout: &mut Stdout) -> io::Result<()> {
    let shape = model.shape();
    let training = json!(model.get_training_metadata());
    if is_json {
        let mut object = json!(shape);
        object["parameters"] = json!(model.parameters());
        object["ngrams"] = json!(model.ngrams());
        object["mode"] = json!(model.mode());
        object["vocabulary"] = json!(model.vocabulary());
        object["labels"] = json!(model.labels());
        object["training"] = training;
        return stdout.write_json(&object);
    }
    stdout.write_wrapped(format!(
        "model: {shape}, embedding {}, {} network parameters",
        shape.embed,
        format_count(shape.parameters())
    ))?;
    stdout.write_wrapped(match model.ngrams() {
        0 => "ngrams: 0".to_owned(),
        row_count => {
            let parameter_count = format_count(model.parameters() - shape.parameters());
            format!(
                "ngrams: {}, with {parameter_count} table parameters",
                format_count(row_count)
            )
        }
    })?;
    stdout.write_wrapped(format!("mode: {:?}", model.mode()).to_lowercase())?;
    let format_label = |label: &Label| {
        format!(
            "{} {}",
            quote(&label.name),
            format_count(label.count as usize)
        )
    };
    let labels: Vec<String> = model.labels().iter().map(format_label).collect();
    if !labels.is_empty() {
        stdout.write_wrapped(format!("labels: {}", labels.join(", ")))?;
    }
    // Each character is quoted alone, so that no combining mark attaches to its neighbour.
    let mut chars = String::new();
    for char in model.vocabulary() {
        let quoted = quote(&char.to_string());
        chars += &quoted[1..quoted.len() - 1];
    }
    let vocab_size = format_count(shape.vocab);
    stdout.write_wrapped(format!("vocabulary: {vocab_size} characters, \"{chars}\""))?;
    for (key, value) in training.as_object().into_iter().flatten() {
        // The loss curve is too long to print.
        if !value.is_array() {
            stdout.write_wrapped(format!("{key}: {value}"))?;
        }
    }
    Ok(())
}

fn format_top_tokens(tokens: &[TokenProbability]) -> String {
    let format_token = |token: &TokenProbability| {
        let percent = 100.0 * token.probability;
        // The tail of a whole distribution would otherwise be all zeros.
        let precision = if percent < 1.0 { 3 } else { 0 };
        format!("{} {percent:.precision$}%", quote_char(token.char))
    };
    Vec::from_iter(tokens.iter().map(format_token)).join("  ")
}

fn select_style(inspection: &TokenInspection) -> Style {
    let select_color = |palette: &[u8], fraction: f32| {
        let index = (fraction * palette.len() as f32) as usize;
        let background = palette[index.min(palette.len() - 1)];
        Style::new()
            .color256(FOREGROUND_COLOR)
            .on_color256(background)
    };
    if !inspection.known {
        Style::new().dim().strikethrough()
    } else if inspection.char == '\n' {
        Style::new()
    } else if let Some(activation) = inspection.activation {
        select_color(&ACTIVATION_PALETTE, (activation + 1.0) / 2.0)
    } else {
        select_color(
            &SURPRISAL_PALETTE,
            inspection.loss.unwrap_or(0.0) / MAX_COLORED_SURPRISAL,
        )
    }
}

struct SurprisingChar {
    loss: f32,
    /// The preceding text and the character itself.
    context: String,
    predicted: Vec<TokenProbability>,
}

fn print_colored(
    inspections: impl Iterator<Item = charrnn::Result<TokenInspection>>,
    has_unit: bool,
    stdout: &mut Stdout,
) -> anyhow::Result<()> {
    let mut context = VecDeque::new();
    let mut predicted = Vec::new();
    let mut most_surprising = Vec::new();
    for inspection in inspections {
        let inspection = inspection?;
        stdout.write_styled(&inspection.char.to_string(), &select_style(&inspection))?;
        if context.len() == CONTEXT_CHARS {
            context.pop_front();
        }
        context.push_back(inspection.char);
        if !inspection.known {
            continue;
        }
        let predicted = std::mem::replace(&mut predicted, inspection.next);
        if let Some(loss) = inspection.loss.filter(|_| !has_unit) {
            let context = context.iter().collect();
            most_surprising.push(SurprisingChar {
                loss,
                context,
                predicted,
            });
            most_surprising.sort_by(|a, b| b.loss.total_cmp(&a.loss));
            most_surprising.truncate(LISTED_SURPRISAL_COUNT);
        }
    }
    stdout.write_wrapped(if has_unit {
        "\nactivation: blue is -1, white 0, red +1"
    } else {
        "\nsurprisal: white is 0 nats, red 5 or more"
    })?;
    for char in most_surprising {
        stdout.write_wrapped(format!(
            "{:4.1} nats at {}, predicted {}",
            char.loss,
            quote(&char.context),
            format_top_tokens(&char.predicted)
        ))?;
    }
    Ok(stdout.write_wrapped(format!("likeliest next: {}", format_top_tokens(&predicted)))?)
}

fn print_table(
    inspections: impl Iterator<Item = charrnn::Result<TokenInspection>>,
    has_unit: bool,
    stdout: &mut Stdout,
) -> anyhow::Result<()> {
    let unit_heading = if has_unit { "unit\t" } else { "" };
    stdout.write_line(format!("char\tloss\t{unit_heading}likeliest next"))?;
    for inspection in inspections {
        let inspection = inspection?;
        let loss = inspection
            .loss
            .map_or("-".into(), |loss| format!("{loss:.2}"));
        let activation = match inspection.activation {
            Some(activation) => format!("{activation:+.2}\t"),
            None if has_unit => "-\t".into(),
            None => String::new(),
        };
        let next = match inspection.known {
            true => format_top_tokens(&inspection.next),
            false => "unknown".into(),
        };
        let char = quote_char(inspection.char);
        stdout.write_line(format!("{char}\t{loss}\t{activation}{next}"))?;
    }
    Ok(())
}

fn print_json(
    inspections: impl Iterator<Item = charrnn::Result<TokenInspection>>,
    stdout: &mut Stdout,
) -> anyhow::Result<()> {
    stdout.write_text("[")?;
    for (index, inspection) in inspections.enumerate() {
        let separator = if index > 0 { "," } else { "" };
        stdout.write_line(format!("{separator}{}", to_json(&inspection?)?))?;
    }
    Ok(stdout.write_line("]")?)
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let common = &arguments.common;
    let model = arguments.model.load(common)?;
    let mut stdout = Stdout::new();
    let Some(path) = &arguments.text else {
        print_model(&model, common.json, &mut stdout)?;
        return Ok(stdout.flush()?);
    };
    let mut inspector = model.inspector(arguments.unit, &common.to_device_options())?;
    inspector.restart(arguments.unit, arguments.label.as_deref())?;
    if let Some(top_count) = (arguments.top).or((!common.json).then_some(DEFAULT_PRINTED_TOP_COUNT))
    {
        inspector.set_top_count(top_count);
    }
    let mut text = options::parse_text_source(path).read(arguments.encoding.as_deref())?;
    let separator = model.item_separator();
    if model.mode() == Mode::Lines && separator != "\n" {
        // The model's token for the end of a multi-line item is U+0000.
        text = text.replace(&separator, "\0");
    }
    anyhow::ensure!(!text.is_empty(), "nothing to inspect: the text is empty");

    let inspections = text.chars().map(|char| inspector.read(char));
    let has_unit = arguments.unit.is_some();
    if common.json {
        print_json(inspections, &mut stdout)?;
    } else if arguments.table || !console::colors_enabled() {
        print_table(inspections, has_unit, &mut stdout)?;
    } else {
        print_colored(inspections, has_unit, &mut stdout)?;
    }
    Ok(stdout.flush()?)
}
