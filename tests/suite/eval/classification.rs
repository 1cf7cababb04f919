//! Classification by a model with labels.

use crate::common::{Sandbox, parse_number};
use crate::data::fixtures::generate_pets_table;

#[test]
fn prediction_is_the_posterior_and_accuracy_counts_labelled_rows() {
    let sandbox = Sandbox::new();
    sandbox.write("pets.csv", generate_pets_table());
    sandbox.train("pets.csv --column name --label kind --steps 200");
    let command = "eval - --per-line --format csv --column name --precision f32";
    let table = "name,kind\nromi,dog\nromi,CAT\nrobu,dog\nmike,cat\ngordub,\n,cat\n";
    let labelled = sandbox
        .pipe(&format!("{command} --label kind --json"), table)
        .parse_json();
    let rows = &labelled["lines"];
    // One of the first two rows is wrong, and the last two do not count.
    assert_eq!(labelled["accuracy"], 0.75);
    assert!(
        rows[2]["predicted"] == "dog"
            && rows[3]["predicted"] == "cat"
            && rows[4]["predicted"] == "dog"
    );
    assert!(rows[5]["predicted"].is_null() && rows[5]["probability"].is_null());

    let dog = 0.25 * parse_number(&rows[0]["log_prob"]).exp();
    let cat = 0.75 * parse_number(&rows[1]["log_prob"]).exp();
    assert_eq!(rows[0]["predicted"], if dog > cat { "dog" } else { "cat" });
    assert!((parse_number(&rows[0]["probability"]) - dog.max(cat) / (dog + cat)).abs() < 1e-5);

    let unlabelled = sandbox
        .pipe(&format!("{command} --json"), table)
        .parse_json();
    assert!(unlabelled.get("accuracy").is_none());
    assert_eq!(
        unlabelled["lines"][0]["probability"],
        rows[0]["probability"]
    );
    let tsv = sandbox
        .pipe(&format!("{command} --label kind --tsv"), table)
        .assert_success();
    assert!(
        tsv.stdout.contains("\tline\tpredicted\tprobability\n")
            && tsv.stdout.contains("\trobu\t4\tdog\t")
    );
    assert!(
        tsv.stderr.contains("accuracy 75.00% on 4 labelled rows"),
        "{}",
        tsv.stderr
    );
    let plain = sandbox.pipe("eval - --per-line", "robu").assert_success();
    assert!(plain.stdout.contains("\trobu\tdog\t") && !plain.stderr.contains("times as long"));
}

#[test]
fn many_labels_get_a_notice_about_speed() {
    let sandbox = Sandbox::new();
    let rows: String = (0..200)
        .map(|index| format!("a{index},{}\n", index % 20))
        .collect();
    sandbox.write("items.csv", rows);
    sandbox.train("items.csv --column 1 --label 2 --steps 60");
    let notices = sandbox
        .pipe("eval - --per-line", "a1")
        .assert_success()
        .stderr;
    assert!(notices.contains("20 times as long"), "{notices}");
}
