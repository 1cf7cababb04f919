//! Items that a separator delimits.

use super::fixtures::{assert_same_model, generate_cards, read_metadata, read_row_texts};
use crate::common::{Sandbox, parse_number};

#[test]
fn multi_line_items_are_trained_generated_and_scored() {
    let sandbox = Sandbox::new();
    let cards = generate_cards();
    sandbox.write("cards.txt", cards.join("\n\n"));
    sandbox.write(
        "loose.txt",
        format!("\n{}\n\n", cards.join(" \r\n \r\n\r\n")),
    );
    sandbox.train("loose.txt --separator \\n\\n --steps 300 -o loose");
    sandbox.train("cards.txt --separator \\n\\n --steps 300");
    assert!(sandbox.read("loose") == sandbox.read("model.safetensors"));
    assert_eq!(read_metadata(&sandbox, "loose")["format_version"], "2");

    let command = "generate --count 20 --seed 1 -t 0.7 --novel cards.txt";
    let items = sandbox.run(&format!("{command} --json")).parse_texts();
    let whole = items
        .iter()
        .filter(|item| item.ends_with("\n  cost 2\nflies"));
    assert!(whole.count() >= 18 && items.iter().all(|item| !cards.contains(item)));
    assert_eq!(
        sandbox.run(command).assert_success().stdout,
        items.join("\n\n") + "\n"
    );
    let prompted = sandbox
        .run("generate -p kami\\n -t 0")
        .assert_success()
        .stdout;
    assert_eq!(prompted, "kami\n  cost 2\nflies\n");

    let scored = sandbox.run("eval cards.txt --per-line --json").parse_json();
    assert!(scored["lines"][299]["text"] == cards[299] && parse_number(&scored["loss"]) < 0.6);
    let rows = sandbox
        .run("eval cards.txt --per-line")
        .assert_success()
        .stdout;
    assert_eq!(rows.lines().count(), 300);
    let two = cards[..2].join("\n\n");
    let inspections = sandbox.pipe("inspect - --json", &two).parse_json();
    assert!(parse_number(&inspections[cards[0].len()]["loss"]) < 0.5);

    sandbox.run("train --resume --steps 5").assert_success();
    let tuned = sandbox.run("train cards.txt --init-from loose --steps 5 -o tuned --json");
    assert_eq!(tuned.parse_json()["hidden"], 24);
    assert_eq!(read_metadata(&sandbox, "tuned")["separator"], "\n\n");
}

#[test]
fn byte_order_marks_and_invisible_lines_are_not_learned() {
    let sandbox = Sandbox::new();
    let cards = generate_cards();
    sandbox.write("clean.txt", cards.join("\n\n"));
    sandbox.write("marks.txt", cards.join("\n\n\u{feff}"));
    sandbox.write("invisible.txt", cards.join("\n\u{200b} \u{200e}\n"));
    for options in ["", " --lines", " --separator \\n\\n"] {
        for name in ["marks.txt", "invisible.txt"] {
            assert_same_model(
                &sandbox,
                &format!("clean.txt{options}"),
                &format!("{name}{options}"),
            );
        }
    }
    // Within a word, a zero-width non-joiner is spelling.
    assert_eq!(read_row_texts(&sandbox, "-q", "a\u{200c}b"), ["a\u{200c}b"]);
}

#[test]
fn separator_has_three_escape_sequences() {
    assert_eq!(
        charrnn::unescape(r"a\nb\tc\\n\\\n\x\"),
        "a\nb\tc\\n\\\n\\x\\"
    );
    let sandbox = Sandbox::new();
    assert_eq!(
        read_row_texts(&sandbox, r"--separator \\n", "a\\nb\nc"),
        ["a", "b\nc"]
    );
}
