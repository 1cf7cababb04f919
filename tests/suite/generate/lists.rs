//! Sampling items: their lengths and labels.

use super::{create_list_sandbox, generate_texts, parse_samples};
use crate::clients::{LABELLED_TRAIN_ARGUMENTS, generate_labelled_table};
use crate::common::{Random, Sandbox};

#[test]
fn item_over_the_length_is_rejected_instead_of_truncated() {
    let sandbox = create_list_sandbox();
    let generate =
        |options| generate_texts(&sandbox, &format!("--seed 1 --precision f32 {options}"));
    let mut short_items = generate("--count 400 --length 1000");
    short_items.retain(|item| item.len() <= 4);
    assert_eq!(generate("--count 20 --length 4"), short_items[..20]);
    let output = sandbox.run("generate --temperature 0 --length 1");
    output.assert_failure(1, "(dropped 1 item over --length 1); try a larger --length");
}

#[test]
fn default_length_is_the_longest_training_item() {
    let sandbox = Sandbox::new();
    let mut random = Random(4);
    for item_len in [30, 1500] {
        let generate_item =
            |_| String::from_iter((0..item_len / 2).map(|_| random.choose_word("ab cd"))) + "\n";
        sandbox.write("items.txt", String::from_iter((0..40).map(generate_item)));
        sandbox.train("items.txt --lines --steps 30 --force");
        let items = generate_texts(&sandbox, "--count 100 --seed 1 --temperature 1");
        let max_len = items.iter().map(String::len).max().unwrap();
        assert!(
            (item_len * 3 / 4..=item_len).contains(&max_len),
            "{max_len}"
        );
    }
}

#[test]
fn label_is_sampled_given_the_prompt() {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", generate_labelled_table());
    sandbox.train(&format!("{LABELLED_TRAIN_ARGUMENTS} --steps 300"));
    // A third of the items are "loud", and only those are in upper case.
    for (arguments, expected_count) in [
        ("--prompt=", 70..=130),
        ("--prompt K", 285..=300),
        ("--prompt KAM", 285..=300),
        ("--prompt KAM --match .*", 285..=300),
        ("--prompt kam", 0..=15),
    ] {
        let output = sandbox.run(&format!("generate --count 300 --seed 1 --json {arguments}"));
        let items = parse_samples(output);
        let loud_count = items.iter().filter(|item| item["label"] == "loud").count();
        assert!(
            expected_count.contains(&loud_count),
            "{arguments}: {loud_count}"
        );
    }
}
