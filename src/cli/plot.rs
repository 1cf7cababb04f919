//! Plots a run's losses as an SVG, and as a sparkline for the terminal.

use std::ops::Range;

use charrnn::{LossPoint, Trained};
use plotters::prelude::*;

use super::terminal::escape_control_chars;

const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// With its label and the last loss, a sparkline this long fits 40 columns.
const SPARKLINE_LEN: usize = 18;

/// Sizes are in pixels. `OutputFileKind` detects a plot by this size and its white background.
const IMAGE_SIZE: (u32, u32) = (800, 480);
const MARGIN: u32 = 20;
const STEP_AXIS_HEIGHT: u32 = 45;
const LOSS_AXIS_WIDTH: u32 = 60;
const LEGEND_LINE_LEN: i32 = 20;
const TITLE_FONT: (&str, u32) = ("sans-serif", 20);
const LABEL_FONT: (&str, u32) = ("sans-serif", 15);
// These colors are distinguishable with color blindness.
const TRAINING_COLOR: RGBColor = RGBColor(0, 114, 178);
const VALIDATION_COLOR: RGBColor = RGBColor(213, 94, 0);
const SUBSET_COLOR: RGBColor = RGBColor(230, 159, 0);
const BASELINE_COLOR: RGBColor = RGBColor(150, 150, 150);

/// Returns the pairs of a step and a loss that `loss` selects.
fn extract_series(curve: &[LossPoint], loss: fn(&LossPoint) -> Option<f64>) -> Vec<(f64, f64)> {
    curve
        .iter()
        .filter_map(|point| Some((point.step as f64, loss(point)?)))
        .collect()
}

/// Returns the range from the minimum to the maximum, or `None` without values.
fn find_range(losses: impl Iterator<Item = f64> + Clone) -> Option<Range<f64>> {
    Some(losses.clone().reduce(f64::min)?..losses.reduce(f64::max)?)
}

pub fn render_sparkline(curve: &[LossPoint]) -> Option<String> {
    let losses: Vec<f64> = curve.iter().filter_map(|point| point.train_loss).collect();
    let chunks = losses.chunks(losses.len().div_ceil(SPARKLINE_LEN).max(1));
    let means = chunks.map(|chunk| chunk.iter().sum::<f64>() / chunk.len() as f64);
    let range = find_range(means.clone())?;
    let span = (range.end - range.start).max(f64::EPSILON);
    let to_level = |loss: f64| {
        // The square root spreads out the low end, where most of a run is.
        let height = ((loss - range.start) / span).sqrt();
        LEVELS[((height * LEVELS.len() as f64) as usize).min(LEVELS.len() - 1)]
    };
    Some(means.map(to_level).collect())
}

struct Line {
    name: &'static str,
    points: Vec<(f64, f64)>,
    color: RGBColor,
    dot_radius: u32,
}

/// Returns a padded range that contains every line, even if they are flat or empty.
fn compute_loss_axis(lines: &[Line]) -> Range<f64> {
    const PADDING_FRACTION: f64 = 0.05;
    const MIN_PADDING: f64 = 1e-3;

    let points = lines.iter().flat_map(|line| &line.points);
    let losses = find_range(points.map(|(_, loss)| *loss)).unwrap_or(0.0..1.0);
    let padding = PADDING_FRACTION * (losses.end - losses.start) + MIN_PADDING;
    losses.start - padding..losses.end + padding
}

/// Returns the lines that have points.
fn build_lines(trained: &Trained, last_step: f64) -> Vec<Line> {
    let curve = &trained.curve;
    let to_horizontal_line = |loss| [(0.0, loss), (last_step, loss)];
    let saved_point = trained.loss.map(|loss| (trained.best_step as f64, loss));
    let mut lines = vec![
        Line {
            name: "unigram baseline",
            points: trained
                .plan
                .baseline_loss
                .into_iter()
                .flat_map(to_horizontal_line)
                .collect(),
            color: BASELINE_COLOR,
            dot_radius: 0,
        },
        Line {
            name: "training",
            points: extract_series(curve, |point| point.train_loss),
            color: TRAINING_COLOR,
            dot_radius: 0,
        },
        Line {
            name: "validation subset",
            points: extract_series(curve, |point| point.val_loss.filter(|_| point.val_partial)),
            color: SUBSET_COLOR,
            dot_radius: 3,
        },
        Line {
            name: "validation",
            points: extract_series(curve, |point| point.val_loss.filter(|_| !point.val_partial)),
            color: VALIDATION_COLOR,
            dot_radius: 3,
        },
        Line {
            name: "saved",
            points: saved_point.into_iter().filter(|_| trained.saved).collect(),
            color: BLACK,
            dot_radius: 6,
        },
    ];
    lines.retain(|line| !line.points.is_empty());
    lines
}

pub fn render_svg(trained: &Trained) -> anyhow::Result<String> {
    let last_step = trained.progress.step.max(1) as f64;
    let lines = build_lines(trained, last_step);
    // The library escapes markup, but XML has no way to hold a control character.
    let title = format!(
        "{} on {}",
        trained.plan.shape,
        escape_control_chars(&trained.plan.text)
    );
    let step_axis = 0.0..last_step;

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, IMAGE_SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, TITLE_FONT)
            .margin(MARGIN)
            .x_label_area_size(STEP_AXIS_HEIGHT)
            .y_label_area_size(LOSS_AXIS_WIDTH)
            .build_cartesian_2d(step_axis, compute_loss_axis(&lines))?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(LABEL_FONT)
            .x_label_formatter(&|step| format!("{step:.0}"))
            .x_desc("step")
            .y_desc("loss (nats per character)")
            .draw()?;
        for line in lines {
            let style = line.color.stroke_width(2).filled();
            let radius = line.dot_radius;
            let half_len = if line.points.len() > 1 {
                LEGEND_LINE_LEN / 2
            } else {
                0
            };
            let legend = move |(x, y)| {
                EmptyElement::at((x + LEGEND_LINE_LEN / 2, y))
                    + PathElement::new([(-half_len, 0), (half_len, 0)], style)
                    + Circle::new((0, 0), radius, style)
            };
            chart
                .draw_series(LineSeries::new(line.points, style).point_size(line.dot_radius))?
                .label(line.name)
                .legend(legend);
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font(LABEL_FONT)
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
