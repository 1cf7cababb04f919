//! A fine-tune's hyperparameters follow from the pretrained model's loss on the text.

use serde_json::Value;

use crate::common::{Sandbox, generate_prose, parse_number};

/// Maps the lowercase Latin letters to Cyrillic ones.
fn to_cyrillic(text: &str) -> String {
    let moved = |char: char| match char {
        'a'..='z' => char::from_u32(u32::from(char) - u32::from('a') + u32::from('а')).unwrap(),
        _ => char,
    };
    text.chars().map(moved).collect()
}

fn train(sandbox: &Sandbox, arguments: &str) -> Value {
    let command = format!("train {arguments} --backend cpu --seed 1 --force --json");
    sandbox.run(&command).parse_json()
}

#[test]
fn maximum_domain_shift_gets_the_lr_and_length_of_a_new_model() {
    let sandbox = Sandbox::new();
    sandbox.write("long.txt", generate_prose(20_000));
    sandbox.write("known.txt", generate_prose(100));
    sandbox.write("shifted.txt", to_cyrillic(&generate_prose(100)));
    sandbox.train("long.txt --steps 200 --ngrams 0 -o base");
    let shape = "--hidden 24 --embed 8";
    let new = train(&sandbox, &format!("shifted.txt {shape}"));
    let shifted = train(&sandbox, &format!("shifted.txt {shape} --init-from base"));
    let known = train(&sandbox, &format!("known.txt {shape} --init-from base"));

    assert!(new["initial_val_loss"].is_null() && new["new_chars"].is_null());
    assert!(known["new_chars"] == 0 && parse_number(&known["initial_val_loss"]) < 0.6);
    assert!(parse_number(&known["lr"]) < 0.3 * parse_number(&new["lr"]));
    assert!(parse_number(&known["steps"]) < 0.6 * parse_number(&new["steps"]));

    assert!(parse_number(&shifted["new_chars"]) > 15.0);
    assert!(parse_number(&shifted["initial_val_loss"]) > parse_number(&shifted["baseline_loss"]));
    assert!(shifted["lr"] == new["lr"] && shifted["steps"] == new["steps"]);
}

#[test]
fn useless_pretrained_model_is_discarded_unless_options_require_it() {
    let sandbox = Sandbox::new();
    sandbox.write("shifted.txt", to_cyrillic(&generate_prose(100)));
    sandbox.train("prose.txt --steps 200 -o base");
    let scratch = train(
        &sandbox,
        "shifted.txt --init-from base --steps 5 -o scratch",
    );
    train(&sandbox, "shifted.txt --steps 5 -o new");
    assert!(scratch["starts_afresh"] == true && parse_number(&scratch["new_chars"]) > 15.0);
    assert!(sandbox.read("scratch") == sandbox.read("new"));
    for arguments in ["shifted.txt --lr 0.1", "prose.txt"] {
        let plan = train(&sandbox, &format!("{arguments} --init-from base --dry-run"));
        assert!(plan["starts_afresh"] == false && plan["hidden"] == 24);
    }
}

#[test]
fn long_prose_extends_the_pretrained_ngram_table() {
    let sandbox = Sandbox::new();
    let base = sandbox.train("prose.txt --steps 200 --ngrams 400 -o base");
    sandbox.write("long.txt", generate_prose(14_000));
    let tuned = sandbox.train("long.txt --init-from base --steps 20");
    assert!(parse_number(&tuned["ngrams"]) > parse_number(&base["ngrams"]));
    assert!(parse_number(&tuned["initial_val_loss"]) < parse_number(&base["val_loss"]) + 0.1);
    assert_eq!(
        sandbox.train("--resume --steps 5")["ngrams"],
        tuned["ngrams"]
    );
}

#[test]
fn discarded_list_model_leaves_running_text_as_running_text() {
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", crate::common::generate_names(300));
    sandbox.write(
        "other-names.txt",
        to_cyrillic(&crate::common::generate_names(300)),
    );
    sandbox.train("names.txt --lines --steps 50 -o base");
    let summary = train(&sandbox, "prose.txt --init-from base --steps 5 -o scratch");
    assert!(summary["starts_afresh"] == true && summary["mode"] == "text");
    train(&sandbox, "prose.txt --steps 5 -o new");
    assert!(sandbox.read("scratch") == sandbox.read("new"));
    let plan = train(&sandbox, "other-names.txt --init-from base --dry-run");
    assert!(plan["starts_afresh"] == true && plan["mode"] == "lines");
}

#[test]
fn losses_are_not_compared_with_a_model_that_may_have_seen_the_validation_text() {
    let sandbox = Sandbox::new();
    for (val_fraction, is_comparable) in [("0.1", true), ("0", false)] {
        sandbox.train(&format!(
            "prose.txt --steps 200 --val-fraction {val_fraction} -o base --force"
        ));
        let command =
            "train prose.txt --init-from base --steps 5 --lr 0.5 --backend cpu --force --seed 1";
        let output = sandbox.run(command).assert_success();
        assert_eq!(output.stderr.contains("worse than"), is_comparable);
        assert_eq!(output.stdout.contains("do not compare"), !is_comparable);
    }
}
