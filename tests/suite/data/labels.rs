//! Lists whose items have classes.

use charrnn::Model;
use serde_json::Value;

use super::fixtures::{assert_same_model, generate_pets_table, read_metadata};
use crate::common::{Sandbox, parse_number};

/// Returns the share of the JSON lines `items` that use only the letters of their class.
fn compute_in_class_share(items: &str) -> f64 {
    let is_in_class = |line: &&str| {
        let item: Value = serde_json::from_str(line).unwrap();
        let letters = if item["label"] == "dog" {
            "robugd"
        } else {
            "mikelst"
        };
        let text = item["text"].as_str().unwrap();
        text.chars().all(|char| letters.contains(char))
    };
    items.lines().filter(is_in_class).count() as f64 / items.lines().count() as f64
}

#[test]
fn model_generates_the_requested_class() {
    let sandbox = Sandbox::new();
    sandbox.write("pets.csv", generate_pets_table());
    for ngrams in [0, 300] {
        let options = format!("--column name --label kind --ngrams {ngrams}");
        let command = format!("train pets.csv {options} --seed 1 --backend cpu --force");
        sandbox.run(&command).assert_success();
        for (options, dogs) in [
            ("--label DOG", 400..401),
            ("--label cat", 0..1),
            ("--length 20", 70..130),
            ("--match [a-z]+", 70..130),
        ] {
            let command = format!("generate --count 400 --seed 1 --json {options}");
            let items = sandbox.run(&command).assert_success().stdout;
            let count = items.matches("\"dog\"").count();
            assert!(dogs.contains(&count), "{options}: {count}");
            let share = compute_in_class_share(&items);
            assert!(share >= 0.95, "{options}: {share}");
        }
    }
    let unknown = sandbox.run("generate --label cow");
    unknown.assert_failure(2, "no label \"cow\"; it has \"dog\", \"cat\"");
    let none = sandbox.run("generate -m builtin --label cat");
    none.assert_failure(2, "has no labels");
    let high_temperature = sandbox.run("generate -t 1000 --count 50 --seed 1 -n 40");
    assert!(high_temperature.assert_success().stdout.is_ascii());
    let described = sandbox.run("inspect --json").parse_json();
    assert_eq!(described["labels"][1]["count"], 600);
    assert_eq!(
        read_metadata(&sandbox, "model.safetensors")["format_version"],
        "2"
    );
}

#[test]
fn every_command_gives_a_labelled_item_the_same_probability() {
    let sandbox = Sandbox::new();
    sandbox.write("pets.csv", generate_pets_table());
    sandbox.train("pets.csv --column name --label kind --steps 30");
    let exact = "--json --precision f32";
    let eval = format!("eval - --format csv --column name --label kind {exact}");
    let in_class = |item: &str, label: &str| {
        let scored = sandbox.pipe(&eval, format!("name,kind\n{item},{label}"));
        parse_number(&scored.parse_json()["log_prob"])
    };
    let item = sandbox.run(&format!("generate --label dog --seed 1 {exact}"));
    let item = item.parse_json();
    let text = item["text"].as_str().unwrap();
    let as_dog = in_class(text, "dog");
    assert!((parse_number(&item["log_prob"]) - as_dog).abs() < 1e-3);

    let read = sandbox.pipe(
        &format!("inspect - --label dog {exact}"),
        format!("{text}\n"),
    );
    let inspections = read.parse_json();
    let losses = inspections.as_array().unwrap().iter();
    assert!((losses.map(|one| parse_number(&one["loss"])).sum::<f64>() + as_dog).abs() < 1e-3);

    let mixed = (0.25 * as_dog.exp() + 0.75 * in_class(text, "cat").exp()).ln();
    for options in ["", " --per-line"] {
        let scored = sandbox.pipe(
            &format!("eval - {exact}{options}"),
            format!("{text}\n{text}"),
        );
        assert!((parse_number(&scored.parse_json()["log_prob"]) - 2.0 * mixed).abs() < 1e-3);
    }
    let unknown = sandbox.pipe(&eval, "name,kind\nmoo,cow");
    unknown.assert_failure(2, "no label \"cow\"");

    // A prompt is read after each item's own label.
    let greedy = |options: &str| sandbox.run(&format!("generate -p ro -t 0 {exact} {options}"));
    for line in greedy("--count 12 --seed 1")
        .assert_success()
        .stdout
        .lines()
    {
        let item: Value = serde_json::from_str(line).unwrap();
        let label = format!("--label {}", item["label"].as_str().unwrap());
        assert_eq!(greedy(&label).parse_json()["text"], item["text"]);
    }
}

#[test]
fn labelled_run_resumes_and_fine_tuning_adds_labels() {
    let sandbox = Sandbox::new();
    sandbox.write("pets.csv", generate_pets_table());
    sandbox.write("held.csv", "kind,name\ncat,mimi\ndog,roro\n");
    let options = "pets.csv --column name --label kind --val-text held.csv";
    let first = sandbox.train(&format!("{options} --steps 60"));
    let resumed = sandbox.run("train --resume --steps 60 --json").parse_json();
    assert!(first["val_chars"] == 10 && resumed["val_chars"] == 10 && resumed["steps"] == 120);
    let other = sandbox.run("train --resume --steps 1 --column kind");
    other.assert_failure(1, "pets.csv has changed");

    sandbox.write("more.csv", generate_pets_table().replace("dog", "wolf"));
    let base = "--init-from model.safetensors --steps 60";
    sandbox.train(&format!(
        "more.csv --column name --label kind {base} -o wolves"
    ));
    let labels = Model::load(sandbox.path("wolves")).unwrap().labels();
    let counts = labels.iter().map(|label| (&*label.name, label.count));
    assert!(counts.eq([("dog", 0), ("cat", 600), ("wolf", 200)]));
    sandbox
        .run("generate -m wolves --label wolf")
        .assert_success();

    // A text in another script keeps the base model's labels.
    sandbox.write(
        "greek.csv",
        "name,kind\n".to_owned() + &"αβγ,owl\nγδ,owl\n".repeat(50),
    );
    let greek = format!("train greek.csv --column name --label kind {base} -o owls");
    sandbox.run(&greek).assert_success();
    assert_eq!(
        sandbox.run("generate -m owls --json").parse_json()["label"],
        "owl"
    );

    sandbox.train(&format!("more.csv --column name {base} -o plain"));
    let item = sandbox.run("generate -m plain --json").parse_json();
    assert!(item.get("label").is_none());
}

#[test]
fn labels_that_differ_in_case_or_spacing_are_one_class() {
    let sandbox = Sandbox::new();
    let table = generate_pets_table().replace("cat", "big cat");
    sandbox.write("clean.csv", &table);
    let (head, tail) = table.split_at(200);
    sandbox.write(
        "mixed.csv",
        format!("{head}{}", tail.replace("big cat", " Big  CAT")),
    );
    let options = "--column name --label kind";
    assert_same_model(
        &sandbox,
        &format!("clean.csv {options}"),
        &format!("mixed.csv {options}"),
    );
    let notices = sandbox
        .run(&format!("train mixed.csv {options} --dry-run"))
        .assert_success()
        .stderr;
    assert!(notices.contains("are one class"), "{notices}");
}
