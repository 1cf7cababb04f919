//! A list of a few dozen items trains, with no options, to samples that have its format.

use super::helpers::*;
use crate::common::{Random, Sandbox, parse_number};

#[test]
fn sixty_codes_give_new_codes_of_the_same_format() {
    let sandbox = Sandbox::new();
    let mut random = Random(5);
    let create_code = |_| {
        let letters = [
            random.choose_word("A B D K M X Z"),
            random.choose_word("A C R T"),
        ];
        format!("{}-{:03}", letters.concat(), random.next_below(1000))
    };
    let codes: Vec<String> = (0..60).map(create_code).collect();
    sandbox.write("codes.txt", codes.join("\n"));
    let command = "train codes.txt --lines --seed 1 --backend cpu --json";
    let summary = sandbox.run(command).parse_json();
    assert!(summary["train_items"] == 60 && summary["val_chars"] == 0);
    assert!(summary["hidden"] == 32 && parse_number(&summary["steps"]) > 250.0);

    let temperature = &read_training_metadata(&sandbox)["temperature"];
    let command = format!("generate --count 200 --seed 1 --temperature {temperature} --json");
    let samples = sandbox.run(&command).parse_texts();
    let get_format = |text: &str| {
        let without_letters = text.replace(char::is_uppercase, "A");
        without_letters.replace(char::is_numeric, "0")
    };
    let is_well_formed = |sample: &&String| get_format(sample) == "AA-000";
    assert!(samples.iter().filter(is_well_formed).count() >= 180);
    assert!(
        samples
            .iter()
            .filter(|sample| !codes.contains(sample))
            .count()
            >= 100
    );
}

#[test]
fn explicit_length_keeps_validation_and_a_tiny_list_gets_a_notice() {
    let sandbox = Sandbox::new();
    let plan = |item_count, options: &str| {
        sandbox.write("names.txt", crate::common::generate_names(item_count));
        sandbox.run(&format!(
            "train names.txt --lines --dry-run --json --backend cpu{options}"
        ))
    };
    assert!(parse_number(&plan(300, " --epochs 500").parse_json()["val_chars"]) > 0.0);
    assert!(plan(12, "").stderr.contains("only 12 items"));
    assert!(!plan(30, "").stderr.contains("only"));
}
