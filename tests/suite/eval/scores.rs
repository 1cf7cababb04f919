//! The loss that `charrnn eval` reports, and comparisons of models.

use crate::common::{Sandbox, generate_names, generate_prose, parse_number};

#[test]
fn unknown_character_costs_a_uniform_choice_among_all_characters() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 100");
    let unknown_loss = 1_112_064_f64.ln();
    assert!((charrnn::UNKNOWN_CHAR_LOSS - unknown_loss).abs() < 1e-12);
    for (options, char_count) in [("", 11), (" --per-line", 13)] {
        let command = format!("eval - --json --precision f32{options}");
        let [clean, dirty] = ["The cat sees", "The c§at sees€"]
            .map(|text| sandbox.pipe(&command, text).parse_json());
        assert!(
            clean["chars"] == char_count
                && dirty["chars"] == char_count + 2
                && dirty["unknown"] == 2
        );
        let difference = parse_number(&clean["log_prob"]) - parse_number(&dirty["log_prob"]);
        assert!(
            (difference - 2.0 * unknown_loss).abs() < 1e-4,
            "{difference}"
        );
        let total = parse_number(&dirty["loss"]) * parse_number(&dirty["chars"]);
        assert!((total + parse_number(&dirty["log_prob"])).abs() < 1e-9);
        let bits = parse_number(&clean["perplexity"]).log2();
        assert!((bits - parse_number(&clean["bits_per_char"])).abs() < 1e-9);
    }
    let all_unknown = sandbox.pipe("eval - --json", "§§").parse_json();
    assert!((parse_number(&all_unknown["loss"]) - unknown_loss).abs() < 1e-9);
}

#[test]
fn parallel_segments_give_the_loss_of_one_pass() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 100");
    let [parallel, single] = ["", " --window 1000000"].map(|options| {
        let output = sandbox.pipe(
            &format!("eval - --json --precision f32{options}"),
            generate_prose(1000),
        );
        parse_number(&output.parse_json()["loss"])
    });
    assert!((parallel - single).abs() < 1e-4);
}

#[test]
fn empty_file_has_no_loss_and_empty_input_is_an_error() {
    let sandbox = Sandbox::new();
    sandbox.write("empty.txt", "");
    let files = sandbox
        .run("eval prose.txt empty.txt")
        .assert_success()
        .stdout;
    assert!(
        files.contains("\tprose.txt") && files.contains("\n-\tempty.txt\n"),
        "{files}"
    );
    for command in ["eval -", "eval - --per-line", "eval - --per-line --json"] {
        let output = sandbox.pipe(command, "");
        assert_eq!(output.stdout, "");
        output.assert_failure(1, "nothing to score in stdin");
    }
}

#[test]
fn several_models_score_the_same_input() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 60 -o prose");
    sandbox.write("names.txt", generate_names(200));
    sandbox.train("names.txt --lines --steps 60 -o names");
    let text = "The cat sees a dog.\nkami§\n";
    let evaluate = |options: &str| sandbox.pipe(&format!("eval - --precision f32 {options}"), text);
    for (models, options) in [
        (["prose", "builtin"], "--json"),
        (["prose", "names"], "--json --per-line"),
    ] {
        let both = evaluate(&format!("-m {} -m {} {options}", models[0], models[1])).parse_json();
        for (index, model) in models.into_iter().enumerate() {
            let alone = evaluate(&format!("-m {model} {options}")).parse_json();
            assert_eq!(both["models"][index]["model"], model);
            assert_eq!(both["models"][index]["loss"], alone["loss"]);
            assert_eq!(
                both["lines"][1]["models"][index]["loss"],
                alone["lines"][1]["loss"]
            );
        }
    }
    let table = evaluate("-m prose -m names").assert_success().stdout;
    let rows: Vec<Vec<&str>> = table
        .lines()
        .map(|row| row.split_whitespace().collect())
        .collect();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| (row[0], row[4]))),
        [("model", "chars"), ("prose", "26"), ("names", "26")]
    );
    let tsv = evaluate("-m prose -m names --per-line --tsv")
        .assert_success()
        .stdout;
    assert!(
        tsv.starts_with("loss:prose\tlog_prob:prose\tchars:prose\tunknown:prose\tloss:names\t")
    );
    assert!(tsv.lines().count() == 3 && tsv.lines().all(|row| row.split('\t').count() == 10));
}
