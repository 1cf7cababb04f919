//! `charrnn inspect`

use serde_json::Value;

use crate::common::{Sandbox, parse_number};
use crate::data::fixtures::generate_pets_table;

#[test]
fn inspect_agrees_with_eval() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 50");
    let model = sandbox.run("inspect --json").parse_json();
    assert!(model["hidden"] == 24 && model["cell"] == "lstm" && model["training"]["seed"] == 1);
    assert_eq!(model["ngrams"], 0);
    let rows = sandbox
        .pipe("inspect - --json --unit 1:3 --precision f32", "The dog")
        .parse_json();
    let rows = rows.as_array().unwrap();
    assert!(
        rows.len() == 7
            && rows[0]["loss"].is_null()
            && parse_number(&rows[6]["activation"]).abs() < 1.0
    );
    let mean = rows[1..]
        .iter()
        .map(|row| parse_number(&row["loss"]))
        .sum::<f64>()
        / 6.0;
    assert!(
        (mean
            - parse_number(
                &sandbox
                    .pipe("eval - --json --precision f32", "The dog")
                    .parse_json()["loss"]
            ))
        .abs()
            < 1e-5
    );
    sandbox
        .run("inspect prose.txt --unit 2:0")
        .assert_failure(2, "between 0:0 and 1:23");
}

#[test]
fn inspect_shows_vowel_signs_as_themselves() {
    let sandbox = Sandbox::new();
    sandbox.write("vowels.txt", "كَتَبَ कुल\n".repeat(50));
    sandbox.train("vowels.txt --steps 5");
    for command in ["inspect", "inspect vowels.txt"] {
        let shown = sandbox.run(command).assert_success().stdout;
        assert!(shown.contains("◌\u{64e}") && shown.contains("◌\u{941}"));
        assert!(!shown.contains("\\u{"), "{shown}");
    }
}

#[test]
fn unknown_character_has_the_stated_loss_and_leaves_the_state() {
    let sandbox = Sandbox::new();
    let [clean, dirty] =
        ["The", "Th§e"].map(|text| sandbox.pipe("inspect - --json", text).parse_json());
    assert_eq!(dirty[2]["known"], false);
    assert!((parse_number(&dirty[2]["loss"]) - 1_112_064_f64.ln()).abs() < 1e-5);
    assert_eq!(clean[2], dirty[3]);
    sandbox.pipe("inspect -", "").assert_failure(1, "is empty");
}

#[test]
fn top_lists_a_distribution_without_label_tokens() {
    let sandbox = Sandbox::new();
    sandbox.write("pets.csv", generate_pets_table());
    // After so few steps the labels still have some probability.
    sandbox.train("pets.csv --column name --label kind --steps 10");
    let list_next = |options: &str| -> Vec<Value> {
        let rows = sandbox
            .pipe(&format!("inspect - --json{options}"), "m")
            .parse_json();
        rows[0]["next"].as_array().unwrap().clone()
    };
    let all = list_next(" --top 0");
    assert_eq!(all.len(), "robugdmikelst\n".len());
    let probabilities: Vec<f64> = all.iter().map(|pair| parse_number(&pair[1])).collect();
    assert!((probabilities.iter().sum::<f64>() - 1.0).abs() < 1e-5);
    assert!(probabilities.is_sorted_by(|a, b| a >= b));
    assert_eq!(list_next(""), all[..5]);
    assert_eq!(list_next(" --top 9"), all[..9]);
    assert_eq!(list_next(" --top 1000"), all);
    let table = sandbox
        .pipe("inspect - --top 7", "m")
        .assert_success()
        .stdout;
    assert_eq!(table.matches('%').count(), 7);
}
