//! Texts in directories and archives.

use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder};

use super::fixtures::assert_same_model;
use crate::common::{Sandbox, TINY, generate_names, generate_prose};

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR";

fn compress_gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn create_zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for (name, contents) in files {
        let file = archive.new_file(*name);
        let file = file.compression_method(rawzip::CompressionMethod::DEFLATE);
        let (mut entry, config) = file.start().unwrap();
        let mut writer = config.wrap(DeflateEncoder::new(&mut entry, Compression::fast()));
        writer.write_all(contents).unwrap();
        let (encoder, descriptor) = writer.finish().unwrap();
        encoder.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

#[test]
fn archive_is_read_as_its_contents() {
    let sandbox = Sandbox::new();
    let text = generate_prose(400);
    let (start, end) = text.split_at(text.find('\n').unwrap());
    sandbox.write(
        "joined.txt.gz",
        [compress_gzip(start), compress_gzip(end)].concat(),
    );
    assert_same_model(&sandbox, "prose.txt", "joined.txt.gz");

    let table = format!("name\n{}", generate_names(200));
    sandbox.write("names.txt", generate_names(200));
    sandbox.write("names.csv.gz", compress_gzip(&table));
    let with_notes = [
        ("README", b"Names".as_slice()),
        ("names.csv", table.as_bytes()),
    ];
    sandbox.write("names.zip", create_zip(&with_notes));
    assert_same_model(&sandbox, "names.txt --lines", "names.csv.gz --column name");
    assert_same_model(&sandbox, "names.txt --lines", "names.zip --column name");
    sandbox
        .run("train names.zip")
        .assert_failure(1, "choose one with");

    let files = [
        ("b.txt", text.as_bytes()),
        ("a/c.txt", start.as_bytes()),
        ("a/logo.png", PNG),
        ("__MACOSX/._b.txt", b"resource fork"),
    ];
    for (name, contents) in files {
        sandbox.write(&format!("books/{name}"), contents);
    }
    sandbox.write("books.zip", create_zip(&files));
    assert_same_model(&sandbox, "books", "books.zip");
}

#[test]
fn corrupt_or_oversized_archive_is_rejected() {
    let sandbox = Sandbox::new();
    let gz = compress_gzip(&generate_prose(400));
    sandbox.write("cut.gz", &gz[..gz.len() - 20]);
    sandbox.run("train cut.gz").assert_failure(1, "cut.gz");
    sandbox.write("not.zip", "text");
    sandbox
        .run("train not.zip")
        .assert_failure(1, "cannot unzip not.zip");

    let zip = create_zip(&[("a.txt", generate_prose(4000).as_bytes())]);
    let directory = zip.windows(4).rposition(|four| four == b"PK\x01\x02");
    // The offset of the uncompressed size in the central directory.
    let size_offset = directory.unwrap() + 24;
    for (declared_size, cause) in [(4_100_000_000_u32, "limit of 4 GB"), (50_000, "a.txt")] {
        let mut zip = zip.clone();
        zip[size_offset..][..4].copy_from_slice(&declared_size.to_le_bytes());
        sandbox.write("wrong-size.zip", zip);
        sandbox
            .run("train wrong-size.zip --dry-run")
            .assert_failure(1, cause);
    }
}

#[test]
fn directory_is_read_as_its_text_files() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "*.rs");
    sandbox.write("tree/.gitignore", "build/\n*.log");
    sandbox.write("tree/main.rs", generate_prose(100));
    sandbox.write("tree/build/out.rs", "built");
    sandbox.write("tree/docs/run.log", "logged");
    sandbox.write("tree/docs/logo.png", PNG);
    sandbox.write("tree/docs/paper.pdf", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3");
    sandbox.write("tree/sample.csv", "a,b\n1,2");
    sandbox.train("tree --steps 20 -o tree/model --log tree/a.jsonl --plot tree/a.svg");
    let files = &sandbox.run("eval tree --json").parse_json()["files"];
    assert_eq!(files.as_array().unwrap().len(), 1, "{files}");
    for command in [
        "train tree --dry-run",
        "eval tree",
        "generate -n 9 --novel tree",
    ] {
        let notices = sandbox.run(command).assert_success().stderr;
        for part in [
            "2 files (not text)",
            "2 files (matched by .gitignore)",
            "out.rs",
            "run.log",
            "logo.png",
            "paper.pdf",
            "sample.csv",
        ] {
            assert!(notices.contains(part), "{command}: {notices}");
        }
    }
    let wide: Vec<u8> = "some text".bytes().flat_map(|byte| [byte, 0]).collect();
    for other_encoding in [b"caf\xe9 au lait".to_vec(), wide] {
        sandbox.write("tree/other.txt", other_encoding);
        sandbox.run("eval tree").assert_failure(1, "--encoding");
    }
}

#[test]
fn unsupported_format_error_says_what_to_do() {
    let sandbox = Sandbox::new();
    for (name, advice) in [
        ("a.XLSX", "a spreadsheet; export it as CSV"),
        ("a.tar.gz", "a tar archive; extract it"),
        ("a.txt.xz", "`xz -dk`"),
        ("a.jsonl.zst", "`zstd -d`"),
    ] {
        sandbox.write(name, PNG);
        sandbox
            .run(&format!("train {name}"))
            .assert_failure(1, advice);
    }
}

#[test]
#[cfg(unix)]
fn broken_symbolic_links_are_skipped_and_named() {
    let sandbox = Sandbox::new();
    sandbox.write("books/a.txt", generate_prose(100));
    for (target, link) in [
        ("missing", "books/dangling"),
        (".", "books/loop"),
        ("x", "books/.#a.txt"),
    ] {
        std::os::unix::fs::symlink(target, sandbox.path(link)).unwrap();
    }
    let notices = sandbox.run("train books --dry-run").assert_success().stderr;
    let expected = "2 files (broken symbolic link): \"books/dangling\", \"books/loop\"";
    assert!(notices.contains(expected), "{notices}");
}

#[test]
fn redirected_output_is_not_an_input() {
    let sandbox = Sandbox::new();
    let run_redirected = |arguments: &str, name: &str| {
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(sandbox.path(name))
            .unwrap();
        let mut command = sandbox.command(arguments);
        let status = command
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .status()
            .unwrap();
        assert!(
            status.success(),
            "{}",
            String::from_utf8_lossy(&sandbox.read(name))
        );
    };
    sandbox.train("prose.txt --steps 30 -o .expected");
    sandbox.write("train.out", "an earlier run's output");
    // `tee` has created this file, and writes to it after the text has been read.
    sandbox.write("tee.out", "");
    run_redirected(&format!("train . --steps 30 {TINY}"), "train.out");
    assert!(sandbox.read(".expected") == sandbox.read("model.safetensors"));
    sandbox.write("tee.out", "the run's output");
    run_redirected("train --resume --steps 5", "resume.out");
    sandbox.run("train --resume --steps 5").assert_success();

    run_redirected(
        &format!("train prose.txt train.out --steps 30 --force {TINY}"),
        "train.out",
    );
    assert!(sandbox.read(".expected") == sandbox.read("model.safetensors"));
    sandbox.run("train --resume --steps 5").assert_success();
}
