//! The validation split, through `charrnn train`.

use super::fixtures::{generate_pets_table, generate_sentences};
use crate::common::{Random, Sandbox, generate_prose, parse_number};

#[test]
fn validation_text_is_all_that_is_held_out() {
    let sandbox = Sandbox::new();
    let held_out = "The river follows a queen!\n".repeat(4);
    sandbox.write("held.txt", &held_out);
    let summary = sandbox.train("prose.txt --val-text held.txt --steps 60");
    assert_eq!(
        summary["train_chars"],
        generate_prose(400).chars().count() - 1
    );
    assert_eq!(summary["val_chars"], held_out.len() - 1);
    let scored = sandbox.run("eval held.txt --json").parse_json();
    assert!((parse_number(&scored["loss"]) - parse_number(&summary["val_loss"])).abs() < 0.01);

    sandbox.run("train --resume --steps 5").assert_success();
    sandbox.write("held.txt", "");
    let changed = sandbox.run("train --resume --steps 5");
    changed.assert_failure(1, "held.txt has changed");
    let empty = sandbox.run("train prose.txt --val-text held.txt --force");
    empty.assert_failure(1, "nothing to validate on");
    let over = sandbox.run("train prose.txt --val-text held.txt -o held.txt --force");
    over.assert_failure(1, "among the texts");
}

#[test]
fn validation_file_is_not_trained_on() {
    let sandbox = Sandbox::new();
    let (train_text, val_text) = (generate_prose(100), generate_sentences(1, 20).join("\n"));
    sandbox.write("corpus/train.txt", &train_text);
    sandbox.write("corpus/valid.txt", &val_text);
    sandbox.write("copy.txt", &val_text);
    for texts in [
        "corpus",
        "corpus/train.txt corpus/valid.txt",
        "corpus/train.txt copy.txt",
    ] {
        let output = sandbox.run(&format!(
            "train {texts} --val-text corpus/valid.txt --steps 10 --dry-run --json"
        ));
        assert!(
            output
                .stderr
                .contains("not training on the validation text"),
            "{}",
            output.stderr
        );
        assert_eq!(
            output.parse_json()["train_chars"],
            train_text.chars().count() - 1
        );
    }
    let output = sandbox.run("train copy.txt --val-text copy.txt");
    output.assert_failure(1, "is also given as --val-text");
}

#[test]
fn duplicates_of_an_item_are_on_one_side() {
    let sandbox = Sandbox::new();
    let items: String = (100..200).map(|item| format!("{item}\n")).collect();
    let [once, seven_times] = [1, 7].map(|copy_count| {
        let plan = sandbox.pipe(
            "train - --lines --steps 10 --dry-run --json",
            items.repeat(copy_count),
        );
        parse_number(&plan.parse_json()["val_chars"])
    });
    assert!(once > 0.0 && once % 4.0 == 0.0 && seven_times == 7.0 * once);
}

#[test]
fn frequent_item_is_learned_at_its_frequency() {
    let sandbox = Sandbox::new();
    let mut random = Random(4);
    let generate_line = |_| format!("{}\navery\n", random.next_below(100_000));
    // The hash of `avery` is below the validation fraction.
    sandbox.write("names.txt", String::from_iter((0..1000).map(generate_line)));
    let summary = sandbox.train("names.txt --lines --steps 300");
    let val_share = parse_number(&summary["val_chars"]) / 12_000.0;
    assert!((0.08..0.12).contains(&val_share), "{val_share}");
    let items = sandbox
        .run("generate --count 1000 -t 1 --seed 1 --json")
        .parse_texts();
    let count = items.iter().filter(|item| *item == "avery").count();
    assert!((400..600).contains(&count), "{count}");
}

#[test]
fn every_class_is_trained_on() {
    let sandbox = Sandbox::new();
    // With one row the item is not frequent, and only the limit for its class keeps it.
    for row_count in [200, 1] {
        let pets: String = generate_pets_table()
            .split_inclusive('\n')
            .take(30 + 3 * row_count)
            .collect();
        sandbox.write("pets.csv", pets + &"avery,owl\n".repeat(row_count));
        let options = "--column name --label kind";
        let plan = sandbox
            .run(&format!(
                "train pets.csv {options} --steps 10 --dry-run --json"
            ))
            .parse_json();
        sandbox.write(
            "without.csv",
            String::from_utf8(sandbox.read("pets.csv"))
                .unwrap()
                .replace("avery,owl\n", ""),
        );
        let without = sandbox
            .run(&format!(
                "train without.csv {options} --steps 10 --dry-run --json"
            ))
            .parse_json();
        let trained_count =
            (parse_number(&plan["train_chars"]) - parse_number(&without["train_chars"])) / 6.0;
        assert_eq!(trained_count, (row_count as f64 * 0.9).ceil());
    }
}

#[test]
fn edited_copy_does_not_lower_the_validation_loss() {
    let sandbox = Sandbox::new();
    let sentences = generate_sentences(2, 100);
    sandbox.write("books/first.txt", sentences.join(" "));
    sandbox.write(
        "books/second.txt",
        format!(
            "Preface.\n{}",
            sentences.join("\n").replace("kami", "KAMI,")
        ),
    );
    sandbox.write("new.txt", generate_sentences(3, 100).join(" "));
    // This model memorizes its training text.
    let options =
        "--hidden 96 --layers 1 --ngrams 4000 --epochs 12 --dropout 0 --backend cpu --seed 1";
    let summary = sandbox
        .run(&format!("train books {options} --json"))
        .parse_json();
    let new_loss = parse_number(&sandbox.run("eval new.txt --json").parse_json()["loss"]);
    let val_loss = parse_number(&summary["val_loss"]);
    assert!(val_loss > new_loss - 0.1, "{val_loss} and {new_loss}");
}

#[test]
fn repetitive_text_is_validated_with_a_notice() {
    let sandbox = Sandbox::new();
    sandbox.write("books/one.txt", "ab".repeat(500));
    sandbox.write("books/more/two.txt", "cd".repeat(999) + "c𝄞");
    sandbox.write("books/.git/index", b"\0\xff");
    sandbox.write("colors.txt", "red\ngreen\nblue\n".repeat(100));
    for (input, val_chars) in [("books", 99 + 199), ("colors.txt --lines", 150)] {
        let output = sandbox.run(&format!("train {input} --steps 10 --dry-run --json"));
        assert!(
            output.stderr.contains("also occurs in the training text"),
            "{}",
            output.stderr
        );
        assert_eq!(output.parse_json()["val_chars"], val_chars);
    }
}
