//! Synthetic inputs and helpers for the tests of reading and evaluation.

use charrnn::{EvalOptions, Model, ParseOptions, Text};
use serde_json::Value;

use crate::common::{Random, Sandbox, generate_names};

/// Returns a CSV table with three cats to each dog, whose names share no letter.
pub fn generate_pets_table() -> String {
    let mut random = Random(3);
    let mut table = "name,kind\n".to_owned();
    for index in 0..800 {
        let (kind, syllables) = match index % 4 {
            0 => ("dog", "ro bu gor dub"),
            _ => ("cat", "mi ke lis ti"),
        };
        let name =
            String::from_iter((0..2 + random.next_below(3)).map(|_| random.choose_word(syllables)));
        table += &format!("{name},{kind}\n");
    }
    table
}

/// Returns items of three lines, the second of which is indented.
pub fn generate_cards() -> Vec<String> {
    let names = generate_names(300);
    let card = |name| format!("{name}\n  cost 2\nflies");
    names.lines().map(card).collect()
}

pub fn read_metadata(sandbox: &Sandbox, name: &str) -> Value {
    let file = sandbox.read(name);
    let len = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    serde_json::from_slice::<Value>(&file[8..][..len]).unwrap()["__metadata__"].clone()
}

/// Returns sentences of invented words, in which no long passage repeats.
pub fn generate_sentences(seed: u64, count: usize) -> Vec<String> {
    let mut random = Random(1);
    let mut generate_word = |_| -> String {
        let syllables = "ka mi ro tu len sa vi no da pe or is an el";
        (0..2 + random.next_below(2))
            .map(|_| random.choose_word(syllables))
            .collect()
    };
    let words: Vec<String> = (0..300).map(&mut generate_word).collect();
    let mut random = Random(seed);
    let generate_sentence = |_| {
        let sentence =
            (0..4 + random.next_below(8)).map(|_| words[random.next_below(words.len())].as_str());
        Vec::from_iter(sentence).join(" ") + "."
    };
    (0..count).map(generate_sentence).collect()
}

/// Asserts that two inputs of `train` give identical model files.
#[track_caller]
pub fn assert_same_model(sandbox: &Sandbox, first: &str, second: &str) {
    sandbox.train(&format!("{first} --steps 8 --force -o .first"));
    sandbox.train(&format!("{second} --steps 8 --force -o .second"));
    assert!(
        sandbox.read(".first") == sandbox.read(".second"),
        "{first} and {second}"
    );
}

/// Returns the text of each row that `eval --per-line` reads from `input`.
#[track_caller]
pub fn read_row_texts(sandbox: &Sandbox, options: &str, input: impl AsRef<[u8]>) -> Vec<String> {
    sandbox.write("input", input);
    let command = format!("eval input -m builtin --backend cpu --per-line --jsonl {options}");
    sandbox.run(&command).parse_texts()
}

/// As [`read_row_texts`], through the library.
pub fn evaluate_row_texts(
    model: &Model,
    parsing: ParseOptions,
    input: &str,
) -> charrnn::Result<Vec<String>> {
    let mut options = EvalOptions {
        per_line: true,
        parsing,
        ..Default::default()
    };
    options.device.backend = charrnn::BackendChoice::Only(charrnn::BackendKind::Cpu);
    options.device.threads = Some(1);
    let parts = model
        .evaluate(&[Text::Memory(input.into())], &options)?
        .parts;
    Ok(parts.into_iter().map(|part| part.name).collect())
}
