//! `charrnn check`

use std::time::Duration;

use charrnn::{CheckOptions, CheckRow, ReportRow};

use super::options::{self, CommonArguments};
use super::terminal::{Stdout, format_count};

const EXAMPLES: &str = "\
Examples:
  charrnn check
  charrnn check --backend cuda --full
  charrnn check --report > report.md";

const TABLE_HEADINGS: [&str; 8] = [
    "backend",
    "type",
    "cell",
    "variant",
    "case",
    "error",
    "tolerance",
    "",
];
const REPORT_HEADINGS: &str = "\
| test | variant | result | error | tolerance | identical bits | characters/s | note |
|---|---|---|--:|--:|---|--:|---|";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Also run the large cases
    #[arg(long)]
    full: bool,
    /// Run only this case; may be repeated
    #[arg(long = "case", value_name = "NAME")]
    cases: Vec<String>,
    /// Also repeat and time training and sampling, and print Markdown for a bug report
    #[arg(long)]
    report: bool,
    /// The time limit of --report
    #[arg(long, default_value = "3m", requires = "report", value_parser = options::parse_duration)]
    time: Duration,
    #[command(flatten)]
    common: CommonArguments,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let common = &arguments.common;
    let options = CheckOptions {
        full: arguments.full,
        cases: arguments.cases,
        device: common.to_device_options(),
    };
    let results = if arguments.report {
        print_report(&options, arguments.time, common)?
    } else {
        print_suite(&options, common)?
    };
    let failure_count = results.iter().filter(|passed| !**passed).count();
    anyhow::ensure!(
        failure_count == 0,
        "{failure_count} of {} checks failed",
        results.len()
    );
    common.print_notice(format!("all {} checks passed", results.len()));
    Ok(())
}

/// Runs the conformance suite, and returns whether each comparison passed.
fn print_suite(options: &CheckOptions, common: &CommonArguments) -> anyhow::Result<Vec<bool>> {
    let mut rows: Vec<CheckRow> = Vec::new();
    let skip_notices = charrnn::check(options, |row| {
        let is_same_device =
            |last: &CheckRow| last.device == row.device && last.precision == row.precision;
        if !rows.last().is_some_and(is_same_device) {
            common.print_notice(format!(
                "checking {} ({}) in {}",
                row.backend, row.device, row.precision
            ));
        }
        rows.push(row);
    })?;
    for notice in skip_notices {
        common.print_notice(notice);
    }

    let mut stdout = Stdout::new();
    if common.json {
        stdout.write_json(&rows)?;
    } else {
        stdout.write_table(TABLE_HEADINGS, rows.iter().map(format_table_cells))?;
    }
    stdout.flush()?;
    Ok(rows.iter().map(|row| row.passed).collect())
}

fn format_table_cells(row: &CheckRow) -> [String; TABLE_HEADINGS.len()] {
    [
        row.backend.to_string(),
        row.precision.to_string(),
        row.cell.to_string(),
        match row.kernel_set {
            Some(kernel_set) => format!("{kernel_set} {}", row.variant),
            None => row.variant.into(),
        },
        row.case.to_string(),
        format!("{:.1e}", row.error),
        format!("{:.1e}", row.tolerance),
        format_result(row.passed).into(),
    ]
}

fn format_result(passed: bool) -> &'static str {
    if passed { "ok" } else { "FAILED" }
}

/// Prints each row as its test ends, so that a crash loses none, and returns whether each passed.
fn print_report(
    options: &CheckOptions,
    time_limit: Duration,
    common: &CommonArguments,
) -> anyhow::Result<Vec<bool>> {
    let mut stdout = Stdout::new();
    if !common.json {
        let (version, os, arch) = (
            env!("CARGO_PKG_VERSION"),
            std::env::consts::OS,
            std::env::consts::ARCH,
        );
        stdout.write_line(format!("## charrnn {version} on {os} {arch}"))?;
    }
    let mut device = String::new();
    let mut print_row = |row: &ReportRow| {
        if common.json {
            stdout.write_json(row)?;
        } else {
            if row.device != device {
                device.clone_from(&row.device);
                for line in ["", &format!("### {device}"), ""]
                    .into_iter()
                    .chain(REPORT_HEADINGS.lines())
                {
                    stdout.write_line(line)?;
                }
            }
            stdout.write_line(format_markdown_row(row))?;
        }
        stdout.flush()
    };
    let mut results = Vec::new();
    let mut write_result = Ok(());
    charrnn::run_device_report(options, time_limit, |row| {
        results.extend(row.passed);
        if write_result.is_ok() {
            write_result = print_row(&row);
        }
    })?;
    write_result?;
    anyhow::ensure!(!results.is_empty(), "no device was checked");
    Ok(results)
}

fn format_markdown_row(row: &ReportRow) -> String {
    let format_error = |error: f64| format!("{error:.1e}");
    let cells = [
        row.test.clone(),
        row.variant.clone(),
        row.passed.map_or("skipped", format_result).into(),
        row.error.map_or_default(format_error),
        row.tolerance.map_or_default(format_error),
        row.identical_bits
            .map_or("", |identical| if identical { "yes" } else { "NO" })
            .into(),
        row.chars_per_second
            .map_or_default(|rate| format_count(rate as usize).to_string()),
        row.note.replace('|', "\\|").replace('\n', " "),
    ];
    format!("| {} |", cells.join(" | "))
}
