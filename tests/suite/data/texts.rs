//! Encodings, normalization and the limits on a text.

use crate::common::{Sandbox, TINY, generate_prose, parse_number};

#[test]
fn every_encoding_and_line_end_trains_the_same_model() {
    let sandbox = Sandbox::new();
    let text = generate_prose(400);
    sandbox.train("prose.txt --steps 3 -o clean");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(bytes)
            .collect::<Vec<u8>>()
    };
    for (option, bytes) in [
        (
            "",
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
        ),
        ("", text.replace('\n', "\r").into_bytes()),
        ("", text.replace('\n', "\u{2028}").into_bytes()),
        ("", text.replace('é', "e\u{301}").into_bytes()),
        ("", utf16(u16::to_le_bytes)),
        ("", utf16(u16::to_be_bytes)),
        (
            " --encoding latin1",
            text.chars().map(|char| char as u8).collect(),
        ),
    ] {
        sandbox
            .pipe(&format!("train - --steps 3 --force {TINY}{option}"), bytes)
            .assert_success();
        assert!(sandbox.read("model.safetensors") == sandbox.read("clean"));
    }
}

#[test]
fn invalid_text_error_names_the_file() {
    let sandbox = Sandbox::new();
    sandbox.write("latin1.txt", b"plain\ncaf\xe9 au lait");
    sandbox.write("image.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR");
    sandbox.write("empty.txt", "");
    sandbox.write("blank.txt", "\n\n\n");
    sandbox.write("directory/.hidden", "text");
    sandbox.run("train latin1.txt").assert_failure(
        1,
        "latin1.txt, line 2: byte 0xE9 at offset 9 is not valid UTF-8; correct or convert the file. \
         --encoding applies to every line of every input",
    );
    sandbox
        .run("train prose.txt image.png")
        .assert_failure(1, "image.png has NUL bytes");
    sandbox
        .run("train empty.txt")
        .assert_failure(1, "empty.txt is empty");
    sandbox
        .run("train blank.txt --lines")
        .assert_failure(1, "blank.txt has no line");
    sandbox
        .run("train directory")
        .assert_failure(1, "directory contains no text");
    sandbox
        .run("train missing.txt")
        .assert_failure(1, "missing.txt");
    sandbox
        .run("train prose.txt --encoding klingon")
        .assert_failure(2, "unknown --encoding");
    sandbox.write("wide.txt", String::from_iter(('\u{30000}'..).take(70_000)));
    sandbox
        .run("train wide.txt")
        .assert_failure(1, "65535 distinct");
    assert!(
        !sandbox.path("model.safetensors").exists()
            && !sandbox.path("model.safetensors.lock").exists()
    );
}

#[test]
fn the_shortest_texts_train() {
    let sandbox = Sandbox::new();
    for text in [
        "ab",
        "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
        "One line, no end",
    ] {
        sandbox
            .pipe("train - --force --backend cpu --steps 20", text)
            .assert_success();
        assert!(
            sandbox
                .run("generate --length 20")
                .assert_success()
                .stdout
                .chars()
                .all(|char| text.contains(char))
        );
    }
}

#[test]
fn vocabulary_may_exceed_256_characters() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "han.txt",
        String::from_iter(('\u{4e00}'..).take(300)).repeat(10),
    );
    assert!(parse_number(&sandbox.train("prose.txt han.txt --steps 600")["val_loss"]) < 1.0);
}

#[test]
fn model_and_resume_files_in_a_directory_are_skipped() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 60 -o poetry");
    let files = &sandbox.run("eval . -m poetry --json").parse_json()["files"];
    assert_eq!(files.as_array().unwrap().len(), 1, "{files}");
    sandbox
        .run("generate -m poetry --length 9 --novel .")
        .assert_success();
    sandbox.run("eval poetry").assert_failure(1, "NUL bytes");
}

#[test]
fn widening_the_symbols_preserves_earlier_text() {
    let sandbox = Sandbox::new();
    let han = String::from_iter(('\u{4e00}'..).take(300));
    sandbox.write("late.txt", format!("{han}\n"));
    sandbox.write("early.txt", "the king\n");
    let [alone, both] = ["early.txt", "early.txt late.txt"].map(|texts| {
        sandbox
            .run(&format!("eval {texts} --json --precision f32"))
            .parse_json()
    });
    let [alone_loss, loss] =
        [&alone, &both].map(|result| parse_number(&result["files"][0]["loss"]));
    assert!((alone_loss - loss).abs() < 1e-5 && both["files"][1]["unknown"] == 300);
}

/// Runs the command with its data segment limited to `megabytes`.
#[cfg(target_os = "linux")]
fn run_with_memory_limit(
    sandbox: &Sandbox,
    megabytes: usize,
    arguments: &str,
) -> crate::common::CommandOutput {
    let script = format!("ulimit -d {}; exec \"$0\" {arguments}", megabytes * 1000);
    let output = std::process::Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_charrnn")])
        .current_dir(sandbox.path(""))
        .output();
    output.unwrap().into()
}

#[test]
#[cfg(target_os = "linux")]
fn text_takes_one_byte_per_character_or_fails_with_sizes() {
    let sandbox = Sandbox::new();
    sandbox.write("large.txt", generate_prose(400).repeat(8000));
    let plan = "train large.txt --dry-run --backend cpu --threads 1 --hidden 16 --ngrams 0";
    run_with_memory_limit(&sandbox, 140, plan).assert_success();
    for command in [
        plan,
        "eval large.txt",
        "inspect large.txt --threads 1",
        "generate --novel large.txt",
        "generate --prompt-file large.txt",
    ] {
        run_with_memory_limit(&sandbox, 80, command)
            .assert_failure(1, "not enough memory for the text: it needs");
    }
}

#[test]
fn normalization_does_not_depend_on_block_boundaries() {
    let sandbox = Sandbox::new();
    let read_text = |text: String| {
        sandbox.write("text.txt", text);
        charrnn::Text::Path(sandbox.path("text.txt"))
            .read(None)
            .unwrap()
    };
    // The odd lengths put every byte of the pattern on some boundary.
    assert!(read_text("e\u{301}\r\n".repeat(300_000)) == "é\n".repeat(300_000));
    assert!(read_text("e\u{301}".repeat(300_000)) == "é".repeat(300_000));
    let marks = "\u{301}".repeat(500_000);
    assert!(read_text(format!("e{marks}\u{301}")) == format!("é{marks}"));
}

#[test]
#[cfg(target_os = "linux")]
fn unused_json_values_are_not_built() {
    let sandbox = Sandbox::new();
    let row = format!(
        "{{\"text\":\"abc\",\"unused\":[{}0]}}",
        "0,".repeat(10_000_000)
    );
    sandbox.write("wide.jsonl", row);
    let command = "train wide.jsonl --column text --dry-run --backend cpu --threads 1";
    run_with_memory_limit(&sandbox, 140, command).assert_success();
}
