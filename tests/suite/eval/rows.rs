//! `charrnn eval --per-line`: one output row for each input row.

use std::io::{BufRead, BufReader, Write};

use serde_json::Value;

use crate::common::{Sandbox, parse_number};

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn every_line_gives_one_row() {
    let sandbox = Sandbox::new();
    let input =
        b"the king\r\n\n  \nthe\xff ki\0ng\na\rb\xe2\x80\xa8c\xc2\x85d\n\xe6\x97\xa5\xe6\x97\xa5";
    let output = sandbox
        .pipe("eval - --per-line --jsonl", input)
        .assert_success();
    assert!(output.stderr.contains("invalid bytes"), "{}", output.stderr);
    let rows = parse_json_lines(&output.stdout);
    let expected = [
        ("the king", 0),
        ("", 0),
        ("", 0),
        ("the\u{fffd} ki\u{fffd}ng", 2),
        ("a\rb\u{2028}c\u{85}d", 3),
        ("日日", 2),
    ];
    assert_eq!(rows.len(), expected.len());
    for ((row, (text, unknown)), line) in rows.iter().zip(expected).zip(1..) {
        assert!(
            row["text"] == text && row["unknown"] == unknown && row["line"] == line,
            "{row}"
        );
        assert_eq!(row["loss"].is_null(), text.is_empty());
    }
    assert_eq!(rows[5]["unknown_chars"], "日");
    assert_eq!(
        sandbox.pipe("eval - --per-line --json", input).parse_json()["lines"],
        Value::from(rows)
    );

    let plain = sandbox
        .pipe("eval - --per-line", input)
        .assert_success()
        .stdout;
    let plain_rows: Vec<&str> = plain.lines().collect();
    assert!(
        plain_rows.len() == 6
            && plain_rows[1] == "-\t"
            && plain_rows[5].ends_with("\t日日\t2 unknown: \"日\"")
    );
}

#[test]
fn every_table_row_gives_one_row_with_its_kept_cells() {
    let sandbox = Sandbox::new();
    let csv = "id,line,text\n-7,x,\"a\nb\"\n8,y,\n\n9,z,c\n";
    let jsonl =
        "{\"id\":-7,\"line\":\"x\",\"text\":\"a\\nb\"}\n{\"id\":8}\n\n{\"id\":9,\"text\":\"c\"}";
    for (format, table, lines) in [("csv", csv, [2, 4, 5, 6]), ("jsonl", jsonl, [1, 2, 3, 4])] {
        let command =
            format!("eval - --per-line --format {format} --column text --keep id --keep line");
        let rows = parse_json_lines(
            &sandbox
                .pipe(&format!("{command} --jsonl"), table)
                .assert_success()
                .stdout,
        );
        let get_column = |key: &str| Vec::from_iter(rows.iter().map(|row| row[key].clone()));
        assert_eq!(get_column("text"), ["a\nb", "", "", "c"]);
        assert_eq!(get_column("id"), ["-7", "8", "", "9"]);
        assert_eq!(get_column("line"), lines);
        assert_eq!(rows[0]["input_line"], "x");
        let tsv = sandbox
            .pipe(&format!("{command} --tsv"), table)
            .assert_success()
            .stdout;
        assert!(
            tsv.contains("\ttext\tline\tid\tinput_line\n") && tsv.contains("\t-7\tx\n"),
            "{tsv}"
        );
    }
    sandbox
        .run("eval prose.txt --keep id")
        .assert_failure(2, "--keep needs --per-line and --column");
    let missing = sandbox.pipe(
        "eval - --per-line --format csv --column text --keep key",
        csv,
    );
    missing.assert_failure(1, "no column \"key\"");
}

#[test]
fn tsv_cells_stay_text_in_a_spreadsheet() {
    let sandbox = Sandbox::new();
    let text = "the king\na\t\"b\n=1+1\n+a\n-5\n@a\n=\"a\"\n";
    let tsv = sandbox
        .pipe("eval - --per-line --tsv", text)
        .assert_success()
        .stdout;
    let lines = &sandbox.pipe("eval - --per-line --json", text).parse_json()["lines"];
    let [loss, log_prob] = ["loss", "log_prob"].map(|key| parse_number(&lines[0][key]));
    let rows: Vec<&str> = tsv.lines().collect();
    assert_eq!(rows[0], "loss\tlog_prob\tchars\tunknown\ttext\tline");
    assert_eq!(
        rows[1],
        format!("{loss:.4}\t{log_prob:.4}\t9\t0\tthe king\t1")
    );
    let cells = [
        "\"a\t\"\"b\"",
        "'=1+1",
        "'+a",
        "'-5",
        "'@a",
        "\"'=\"\"a\"\"\"",
    ];
    for ((row, cell), line) in rows[2..].iter().zip(cells).zip(2..) {
        assert!(row.ends_with(&format!("\t{cell}\t{line}")), "{row}");
    }
    assert_eq!(lines[2]["text"], "=1+1");
}

#[test]
fn rows_are_written_while_stdin_is_open() {
    let sandbox = Sandbox::new();
    for (options, header, row_format) in [
        ("--format text", "", "TEXT"),
        ("--format csv --column text", "id,text\n", "1,\"TEXT\""),
        ("--format tsv --column 2", "", "1\tTEXT"),
        ("--format jsonl --column text", "", "{\"text\":\"TEXT\"}"),
    ] {
        let command = format!("eval - --per-line --jsonl --backend cpu {options}");
        let mut child = sandbox.command(&command).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let mut rows = BufReader::new(child.stdout.take().unwrap()).lines();
        stdin.write_all(header.as_bytes()).unwrap();
        for text in ["the king", "the queen", "no"] {
            writeln!(stdin, "{}", row_format.replace("TEXT", text)).unwrap();
            let row: Value = serde_json::from_str(&rows.next().unwrap().unwrap()).unwrap();
            assert_eq!(row["text"], text, "{options}");
        }
        drop(stdin);
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn scores_do_not_depend_on_the_group_or_the_file() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 20");
    sandbox.write("one.txt", "a\n§cat\n\n".repeat(22_000));
    sandbox.write("two.txt", "a\n§cat");
    let result = sandbox
        .run("eval one.txt two.txt --per-line --json --precision f32")
        .parse_json();
    let rows = result["lines"].as_array().unwrap();
    assert_eq!(rows.len(), 66_002);
    assert!(result["chars"] == 22_001 * 7 && result["unknown"] == 22_001);
    for (index, row) in rows.iter().enumerate() {
        let first = &rows[index % 3];
        let [loss, first_loss] = [row, first].map(|row| row["loss"].as_f64().unwrap_or(0.0));
        assert!(row["text"] == first["text"] && (loss - first_loss).abs() < 1e-5);
        assert_eq!(row["line"], index % 66_000 + 1);
        assert_eq!(row["file"], ["one.txt", "two.txt"][index / 66_000]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn input_may_be_larger_than_memory() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 20");
    // The model has no `z`, so 150 MB of these lines cost it almost nothing.
    let script = format!(
        "yes {} | head -n 150000 | (ulimit -d 100000; \"$0\" eval - --per-line --backend cpu --threads 1) | wc -l",
        "z".repeat(999)
    );
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_charrnn")]);
    let output = shell
        .current_dir(sandbox.path(""))
        .envs(sandbox.env.iter().cloned())
        .output();
    let output = crate::common::CommandOutput::from(output.unwrap());
    assert_eq!(output.stdout.trim(), "150000", "{}", output.stderr);
}
