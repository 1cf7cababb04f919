//! Shared test helpers: training texts, and a temporary directory in which to run the binary.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

pub use crate::skipped::skip;

/// Options for a model that trains in milliseconds.
pub const TINY: &str =
    "--backend cpu --layers 2 --hidden 24 --embed 8 --seq-len 16 --batch-size 8 --seed 1";

/// A linear congruential generator, with Knuth's constants.
pub struct Random(pub u64);

impl Random {
    pub fn next_below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        // The low bits have short periods.
        (self.0 >> 33) as usize % bound
    }

    /// Returns one of the space-separated `words`.
    pub fn choose_word<'a>(&mut self, words: &'a str) -> &'a str {
        let words: Vec<&str> = words.split(' ').collect();
        words[self.next_below(words.len())]
    }
}

/// Generates `line_count` sentences of a small grammar.
pub fn generate_prose(line_count: usize) -> String {
    const NOUNS: &str = "cat dog café miller queen river";
    let mut random = Random(1);
    let mut text = String::new();
    for _ in 0..line_count {
        let subject = random.choose_word(NOUNS);
        let verb = random.choose_word("sees likes follows");
        let object = random.choose_word(NOUNS);
        text += &format!("The {subject} {verb} a {object}.\n");
    }
    text
}

/// Generates `count` items of two or three syllables, some of them duplicates.
pub fn generate_names(count: usize) -> String {
    let mut random = Random(2);
    let mut text = String::new();
    for _ in 0..count {
        for _ in 0..2 + random.next_below(2) {
            text += random.choose_word("ka mi ro tu len sa vi no da");
        }
        text.push('\n');
    }
    text
}

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

/// A temporary working directory for the binary, which contains `prose.txt`.
pub struct Sandbox {
    directory: tempfile::TempDir,
    pub env: Vec<(&'static str, String)>,
}

pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn parse_json(self) -> Value {
        serde_json::from_str(&self.assert_success().stdout).unwrap()
    }

    /// Returns the `text` of each line of JSON.
    #[track_caller]
    pub fn parse_texts(self) -> Vec<String> {
        let mut texts = Vec::new();
        for line in self.assert_success().stdout.lines() {
            let sample: Value = serde_json::from_str(line).unwrap();
            texts.push(sample["text"].as_str().unwrap().to_owned());
        }
        texts
    }

    #[track_caller]
    pub fn assert_failure(self, code: i32, cause: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(cause),
            "expected {code} and {cause:?}, got {:?}: {}",
            self.code,
            self.stderr
        );
    }
}

impl From<std::process::Output> for CommandOutput {
    fn from(output: std::process::Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Sandbox {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let cache = directory.path().join(".cache");
        let sandbox = Self {
            env: vec![("CHARRNN_CACHE", cache.display().to_string())],
            directory,
        };
        sandbox.write("prose.txt", generate_prose(400));
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_charrnn"));
        command
            .args(arguments.split(' '))
            .current_dir(&self.directory)
            .envs(self.env.iter().cloned());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn run(&self, arguments: &str) -> CommandOutput {
        self.pipe(arguments, "")
    }

    pub fn pipe(&self, arguments: &str, input: impl AsRef<[u8]>) -> CommandOutput {
        let mut child = self.command(arguments).spawn().unwrap();
        // A rejected command exits without reading its input.
        child.stdin.take().unwrap().write_all(input.as_ref()).ok();
        child.wait_with_output().unwrap().into()
    }

    /// Trains a tiny model and returns the summary.
    #[track_caller]
    pub fn train(&self, arguments: &str) -> Value {
        self.run(&format!("train {arguments} {TINY} --json"))
            .parse_json()
    }

    /// Returns whether a wgpu adapter exists, and records a skip if not.
    pub fn has_wgpu(&self) -> bool {
        let has_adapter = self
            .run("devices --backend wgpu --json")
            .parse_json()
            .as_array()
            .is_some_and(|devices| !devices.is_empty());
        if !has_adapter {
            skip("wgpu", "there is no Vulkan, Metal or DX12 adapter");
        }
        has_adapter
    }
}

#[track_caller]
pub fn parse_number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is not a number"))
}

/// Runs `check` and returns the variants that it covered.
#[track_caller]
pub fn run_check(sandbox: &Sandbox, arguments: &str) -> BTreeSet<String> {
    let rows = sandbox
        .run(&format!("check --json {arguments}"))
        .parse_json();
    let mut variants = BTreeSet::new();
    for row in rows.as_array().unwrap() {
        assert!(
            parse_number(&row["error"]) < parse_number(&row["tolerance"]),
            "{row}"
        );
        variants.insert(row["variant"].as_str().unwrap().to_owned());
    }
    variants
}
