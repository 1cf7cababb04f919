//! CSV, TSV and JSON tables.

use charrnn::{Format, Model, ParseOptions};

use super::fixtures::{assert_same_model, evaluate_row_texts, read_metadata, read_row_texts};
use crate::common::{Random, Sandbox, TINY, generate_names};

/// Returns one line for each of 200 names, formatted by `row`.
fn format_rows(row: fn(usize, &str) -> String) -> String {
    let names = generate_names(200);
    let lines = names.lines().enumerate();
    lines.map(|(index, name)| row(index, name) + "\n").collect()
}

#[test]
fn every_list_format_trains_the_same_model() {
    let sandbox = Sandbox::new();
    sandbox.write("clean.txt", generate_names(200));
    sandbox.train("clean.txt --lines --steps 8 -o clean");
    assert_eq!(read_metadata(&sandbox, "clean")["format_version"], "1");
    let plain = format_rows(|index, name| format!("{index},{name}"));
    let quoted = format_rows(|index, name| format!("\"a \"\"{index}\"\",\nb\",\"{name}\""));
    let excel = format_rows(|index, name| format!("{index};{name} ;;\n;;;")).replace('\n', "\r\n");
    let files = [
        ("a.csv", format!("id,name\n{plain}")),
        ("b.CSV", format!("note,Name\n{quoted}9,\n")),
        (
            "c.csv",
            format!("\u{feff}Name;;;\r\n\r\nid;NAME;;\r\n{excel}"),
        ),
        (
            "d.csv",
            format!("id,name\n{plain}id,name").replace(',', ", "),
        ),
        ("e.tsv", format!("id,name\n{plain}").replace(',', "\t")),
        (
            "f.csv",
            format!("name\n{}", generate_names(200)).replace('\n', "\r"),
        ),
        (
            "g.jsonl",
            format_rows(|_, name| format!("{{\"Name\":\"{name}\"}}\n\n{{\"name\":null}}")),
        ),
    ];
    let mut inputs = Vec::new();
    for (name, contents) in &files {
        sandbox.write(name, contents);
        inputs.push(format!("{name} --column name"));
    }
    sandbox.write(
        "blanks.txt",
        format_rows(|_, name| format!("{name} \t\n  ")),
    );
    sandbox.write("commas.txt", generate_names(200).replace('\n', ","));
    inputs.push("blanks.txt --lines".into());
    inputs.push("commas.txt --separator ,".into());
    inputs.push("- --format csv --column name".into());
    for input in inputs {
        let command = format!("train {input} --steps 8 --force {TINY}");
        sandbox.pipe(&command, &files[0].1).assert_success();
        let is_same = sandbox.read("model.safetensors") == sandbox.read("clean");
        assert!(is_same, "{input}");
    }
}

#[test]
fn invalid_table_error_names_the_cause_and_line() {
    let sandbox = Sandbox::new();
    let many: String = (0..1001).map(|index| format!("x,{index}\n")).collect();
    let many = format!("a,b\n{many}");
    for (options, table, cause) in [
        (
            "csv",
            "Pets\nid;name\n1;x",
            "columns \"id\", \"name\"; choose",
        ),
        ("jsonl", "{\"a\":1,\"b\":2}", "columns \"a\", \"b\"; choose"),
        (
            "csv --column c",
            "a,b\n1,2",
            "no column \"c\"; it has \"a\"",
        ),
        ("csv --column a --label c", "a,b\n1,2", "no column \"c\""),
        (
            "jsonl --column c",
            "{\"a\":1}",
            "no column \"c\"; it has \"a\"",
        ),
        ("csv --column a", "a,a\n1,2", "several columns named"),
        (
            "csv --column a",
            "a,b\r\n\"1\r\n\",2\r\n\r\n1,2,3",
            "line 5: the header has 2",
        ),
        (
            "csv --column b",
            "a,b\n1,2\nTotal\n",
            "line 3: the header has 2",
        ),
        (
            "csv --column b",
            "a,b\n1,2\n3,\"4\n5,6\n",
            "line 3: a quote is never",
        ),
        (
            "csv --column b",
            "a,b\n1,2\n3,\"4\" x\n",
            "line 3: a quote is misplaced",
        ),
        (
            "csv --column b",
            "a,b\n1,5\" disk\n",
            "line 2: a quote is misplaced",
        ),
        (
            "csv --column text",
            "id,title,type\n3,C,text\n4,D,x",
            "no column \"text\"; it has \"id\"",
        ),
        (
            "jsonl --column a",
            "{\"a\":1}\n{\"a\":1,\"b\":NaN}",
            "line 2: not a JSON object at byte 12: NaN",
        ),
        (
            "jsonl --column a",
            "{\"a\":\"\\ud800\"}",
            "line 1: \"a\" has a lone surrogate",
        ),
        ("csv --column b", "a,b\n1,\n", "no item in the column \"b\""),
        ("csv --column a --label b", &many, "over 1000 different"),
        (
            "jsonl --column a",
            "{\"a\":1}\n{\"a\":",
            "line 2: not a JSON object",
        ),
        ("jsonl --column a", "{\"a\":[1]}", "line 1: \"a\" is a list"),
        ("jsonl --column a", "{\"a\":\"\\u0000\"}", "NUL"),
        ("text --separator ==", "a\nb", "does not divide stdin"),
    ] {
        let command = format!("train - --dry-run --format {options}");
        sandbox.pipe(&command, table).assert_failure(1, cause);
    }
    let text = sandbox.run("train prose.txt --column a");
    text.assert_failure(1, "prose.txt has no table's extension");
    let label = sandbox.run("train prose.txt --label a");
    label.assert_failure(2, "--label needs --column");

    sandbox.write("pets.csv", "name,kind\nrex,dog\ntom,\nbo,Dog");
    sandbox
        .run("eval pets.csv")
        .assert_failure(1, "--format text");
    sandbox
        .run("generate --novel pets.csv")
        .assert_failure(1, "--column");
    sandbox.run("eval pets.csv --format text").assert_success();
    let plan = sandbox.run("train pets.csv --column name --label kind --dry-run");
    let notices = plan.assert_success().stderr;
    assert!(notices.contains("1 row with no label, on line 3") && notices.contains("only in case"));
}

#[test]
fn tsv_quotes_are_text_unless_a_spreadsheet_wrote_them() {
    let sandbox = Sandbox::new();
    let read_cells = |table: &str| read_row_texts(&sandbox, "--format tsv --column text", table);
    let sentences = [
        "\"Well, no.\"",
        "\"Go",
        "plain",
        "he said.\"",
        "\"Yes,\" she said.",
    ];
    let rows: String = sentences
        .iter()
        .map(|sentence| format!("1\t{sentence}\n"))
        .collect();
    assert_eq!(read_cells(&format!("id\ttext\n{rows}")), sentences);
    assert_eq!(
        read_cells("id\ttext\n1\t\"Yes\"\n2\tno\n"),
        ["\"Yes\"", "no"]
    );
    assert_eq!(
        read_cells("id\ttext\n1\t\"a \"\"b\"\"\"\n2\t\"c\nd\"\n"),
        ["a \"b\"", "c\nd"]
    );
    assert_eq!(read_cells("\"id\"\t\"text\"\n1\t\"Yes\"\n"), ["Yes"]);

    // Training reads a pipe as it does a file.
    sandbox.write("sentences.txt", sentences.join("\n"));
    sandbox.train("sentences.txt --lines --format text --steps 30 -o clean");
    let command = format!("train - --format tsv --column 2 --steps 30 {TINY}");
    sandbox.pipe(&command, rows).assert_success();
    assert!(sandbox.read("clean") == sandbox.read("model.safetensors"));
}

#[test]
fn column_number_reads_a_table_without_a_header() {
    let sandbox = Sandbox::new();
    assert_eq!(
        read_row_texts(&sandbox, "--format csv --column 1", "1,a\n2,b"),
        ["1", "2"]
    );
    assert_eq!(
        read_row_texts(&sandbox, "--format csv --column 2", "1;a\n2;b, c"),
        ["a", "b, c"]
    );
    assert_eq!(
        read_row_texts(&sandbox, "--format csv --column 2024", "id,2024\n1,a"),
        ["a"]
    );
}

#[test]
fn concatenated_exports_are_read_as_one_table() {
    let sandbox = Sandbox::new();
    let names = generate_names(200);
    sandbox.write("twice.txt", names.repeat(2));
    let id_first = format_rows(|index, name| format!("{index},{name}"));
    let name_first = format_rows(|index, name| format!("{name},{index}"));
    for table in [
        format!("\u{feff}\"id\",name\n{id_first}").repeat(2),
        format!("name\n{names}").repeat(2),
        format!("id,name\n{id_first}Name,ID\n{name_first}"),
    ] {
        sandbox.write("joined.csv", table);
        assert_same_model(&sandbox, "twice.txt --lines", "joined.csv --column name");
        let notices = sandbox
            .run("train joined.csv --column name --dry-run")
            .stderr;
        assert!(
            notices.contains("1 row with a repeated header, on line 202"),
            "{notices}"
        );
    }
}

#[test]
fn table_read_as_lines_gets_a_notice() {
    let sandbox = Sandbox::new();
    for (text, expected_format) in [
        ("1\tann\n2\tbob\n", Some("tsv")),
        ("title\n\"a, \"\"b\"\"\"\nc\n", Some("csv")),
        ("\"a\" b\nc, d\n\te\n", None),
    ] {
        let notices = sandbox
            .pipe("train - --lines --dry-run", text)
            .assert_success()
            .stderr;
        let format = notices.split_once("--format ").map(|(_, rest)| &rest[..3]);
        assert_eq!(format, expected_format, "{notices}");
    }
}

#[test]
fn json_values_are_exact_and_missing_ones_are_counted() {
    let sandbox = Sandbox::new();
    let table = "{\"a\":1.50,\"\\ud800\":\"\\udc00\",\"c\":1e999}\n{\"b\":1}\n{\"a\":\"x\\ny\"}\n{\"a\":null}";
    assert_eq!(
        read_row_texts(&sandbox, "--format jsonl --column a", table),
        ["1.50", "", "x\ny", ""]
    );
    let output = sandbox.pipe("train - --format jsonl --column a --dry-run", table);
    let notices = output.assert_success().stderr;
    assert!(
        notices.contains("skipped 2 rows with no item, from line 2"),
        "{notices}"
    );
}

#[test]
fn json_array_is_read_as_a_list() {
    let sandbox = Sandbox::new();
    let names = generate_names(200);
    sandbox.write("names.txt", &names);
    // The padding makes elements cross the boundaries of blocks.
    let to_object = |name| serde_json::json!({"padding": vec![-1.5e-7; 500], "name": name});
    let objects: Vec<_> = names.lines().map(to_object).collect();
    sandbox.write(
        "objects.json",
        serde_json::to_string_pretty(&objects).unwrap(),
    );
    sandbox.write(
        "strings.json",
        serde_json::to_string(&Vec::from_iter(names.lines())).unwrap(),
    );
    assert_same_model(&sandbox, "names.txt --lines", "objects.json --column name");
    assert_same_model(&sandbox, "names.txt --lines", "strings.json --lines");
    sandbox
        .run("train objects.json")
        .assert_failure(1, "choose one with --column");
    sandbox
        .run("train strings.json")
        .assert_failure(1, "as an item with --lines");
}

/// Formats a row as Python's `csv.writer` does with `QUOTE_MINIMAL` or `QUOTE_ALL`.
fn format_python_row(cells: &[String], delimiter: char, quotes_all: bool) -> String {
    let format_cell = |cell: &String| {
        let is_only_empty_cell = cells.len() == 1 && cell.is_empty();
        match quotes_all || is_only_empty_cell || cell.contains([delimiter, '"', '\r', '\n']) {
            true => format!("\"{}\"", cell.replace('"', "\"\"")),
            false => cell.clone(),
        }
    };
    Vec::from_iter(cells.iter().map(format_cell)).join(&delimiter.to_string()) + "\r\n"
}

/// Returns whether `cell` is exactly what a CSV writer makes of some other cell, or could begin or
/// end one. A table of only such quotes is the output of both writers, and is read as quoted.
fn may_be_quoted_cell(cell: &str) -> bool {
    let inner = cell.strip_prefix('"').unwrap_or(cell);
    let inner = inner.strip_suffix('"').unwrap_or(inner);
    [inner, cell.get(1..).unwrap_or(""), cell]
        .iter()
        .any(|text| !text.replace("\"\"", "").contains('"'))
}

#[test]
fn random_tables_read_back_as_their_cells() {
    const FRAGMENTS: [&str; 12] = [
        "a", "é", "text", "\"", "\"\"", ",", ";", "|", " ", "=1", "\t", "\n",
    ];
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 8");
    let model = Model::load(sandbox.path("model.safetensors")).unwrap();
    let mut random = Random(5);
    for case in 0..1500 {
        let is_tab_join = case % 3 == 0;
        let column_count = 1 + random.next_below(3);
        let column = random.next_below(column_count);
        let mut header: Vec<String> = (0..column_count).map(|index| format!("c{index}")).collect();
        header[column] = "text".into();
        let fragment_count = FRAGMENTS.len() - if is_tab_join { 2 } else { 0 };
        let mut rows = vec![header];
        for _ in 0..1 + random.next_below(6) {
            let mut generate_cell = |_| -> String {
                (0..random.next_below(5))
                    .map(|_| FRAGMENTS[random.next_below(fragment_count)])
                    .collect()
            };
            rows.push((0..column_count).map(&mut generate_cell).collect());
        }
        let is_ambiguous = rows.iter().flatten().any(|cell| cell.starts_with('"'))
            && rows.iter().flatten().all(|cell| may_be_quoted_cell(cell));
        if is_tab_join && is_ambiguous {
            rows.push(vec!["a\"b".into(); column_count]);
        }
        let delimiter = if is_tab_join {
            '\t'
        } else {
            [',', ';', '\t'][random.next_below(3)]
        };
        let quotes_all = random.next_below(4) == 0;
        let format_row = |row: &Vec<String>| match is_tab_join {
            true => row.join("\t") + "\n",
            false => format_python_row(row, delimiter, quotes_all),
        };
        let table: String = rows.iter().map(format_row).collect();

        let to_item = |row: &Vec<String>| {
            let lines = row[column].trim_end().split_inclusive('\n');
            let item: String = lines.skip_while(|line| line.trim().is_empty()).collect();
            if *row == rows[0] { String::new() } else { item }
        };
        let expected: Vec<String> = rows[1..].iter().map(to_item).collect();
        let parsing = ParseOptions {
            format: Some(if delimiter == '\t' {
                Format::Tsv
            } else {
                Format::Csv
            }),
            column: Some("text".into()),
            ..Default::default()
        };
        match evaluate_row_texts(&model, parsing, &table) {
            Ok(items) => assert_eq!(items, expected, "case {case}: {table:?}"),
            // One column has no delimiter to show that it is not a comma.
            Err(error) => assert!(
                column_count == 1 && delimiter == ';' && error.to_string().contains(", line "),
                "case {case}: {table:?}: {error}"
            ),
        }
    }
}
