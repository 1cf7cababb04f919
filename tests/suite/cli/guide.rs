//! Runs the shell recipes of `docs/guide.md`, in order, on small synthetic inputs.
#![cfg(unix)]

use crate::common::{CommandOutput, Random, Sandbox, generate_names, generate_prose};
use crate::data::fixtures::{generate_cards, generate_pets_table};

const GUIDE: &str = include_str!("../../../docs/guide.md");
/// Runs each command on the CPU. A server is stopped once it has printed its address, and Python is
/// left to the tests of the ONNX clients.
const PRELUDE: &str = r#"set -e
charrnn() {
  case $1 in
    export) "$0" "$@" ;;
    serve)
      mkfifo address
      "$0" "$@" --backend cpu --port 0 > address 2>&1 &
      grep -m 1 http:// address
      kill $! 2> /dev/null || true ;;
    *) "$0" "$@" --backend cpu ;;
  esac
}
pip() { :; }
python() { test -f "$PROJECT/$1"; }
"#;
const LANGUAGES: [(&str, &str); 3] = [
    (
        "en",
        "the of and where is station we go to house with water night good they have been",
    ),
    (
        "de",
        "der die und wo ist bahnhof wir gehen zum haus mit wasser nacht gut sie haben nicht",
    ),
    (
        "it",
        "il di e dove stazione noi andiamo alla casa con acqua notte buona loro hanno stato è",
    ),
];

fn generate_lines(random: &mut Random, words: &str, count: usize) -> Vec<String> {
    let mut generate_line = |_| {
        let word_count = 5 + random.next_below(4);
        Vec::from_iter((0..word_count).map(|_| random.choose_word(words))).join(" ")
    };
    (0..count).map(&mut generate_line).collect()
}

/// Writes the inputs of the filter's recipe, and returns the clean lines of `crawl.txt`.
fn write_filter_inputs(sandbox: &Sandbox, random: &mut Random) -> Vec<String> {
    let words = LANGUAGES[2].1;
    sandbox.write("clean.txt", generate_lines(random, words, 600).join("\n"));
    sandbox.write(
        "clean-sample.txt",
        generate_lines(random, words, 1000).join("\n"),
    );
    let clean_lines = generate_lines(random, words, 500);
    let mut crawl = Vec::new();
    for line in &clean_lines {
        let mut shuffled: Vec<char> = line.chars().collect();
        for index in 1..shuffled.len() {
            shuffled.swap(index, random.next_below(index + 1));
        }
        let to_cyrillic = |char| {
            if char == ' ' {
                char
            } else {
                char::from_u32(char as u32 + 0x3cf).unwrap()
            }
        };
        let mojibake = format!("{line} è").bytes().map(char::from).collect();
        let other_script = line.chars().map(to_cyrillic).collect();
        crawl.extend([
            line.clone(),
            String::new(),
            String::from_iter(shuffled),
            other_script,
            mojibake,
        ]);
    }
    sandbox.write("crawl.txt", crawl.join("\n"));
    clean_lines
}

fn write_language_table(sandbox: &Sandbox, random: &mut Random, name: &str, row_count: usize) {
    let mut table = "id\tlanguage\ttext\n".to_owned();
    for (language, words) in LANGUAGES {
        for (index, line) in generate_lines(random, words, row_count).iter().enumerate() {
            table += &format!("{language}{index}\t{language}\t{line}\n");
        }
    }
    sandbox.write(name, table);
}

#[test]
fn every_recipe_of_the_guide_runs() {
    let sandbox = Sandbox::new();
    let mut random = Random(6);
    sandbox.write("novel.txt", generate_prose(100));
    sandbox.write("pets.csv", generate_pets_table());
    sandbox.write("cards.txt", generate_cards().join("\n---\n"));
    sandbox.write("names.txt", generate_names(300).replace("len", "ton"));
    let clean_lines = write_filter_inputs(&sandbox, &mut random);
    write_language_table(&sandbox, &mut random, "languages.tsv", 150);
    write_language_table(&sandbox, &mut random, "languages-test.tsv", 100);

    let mut outputs = Vec::new();
    for block in GUIDE.split("```sh\n").skip(1) {
        let (recipe, _) = block.split_once("```").unwrap();
        let script = PRELUDE.to_owned() + &recipe.replace("--time 30s", "--time 1s");
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_charrnn")]);
        shell
            .current_dir(sandbox.path(""))
            .envs(sandbox.env.iter().cloned());
        let output = shell
            .env("PROJECT", env!("CARGO_MANIFEST_DIR"))
            .output()
            .unwrap();
        let output = CommandOutput::from(output).assert_success();
        // `set -e` misses a failure that is not the last in its pipeline.
        assert!(
            !output.stderr.contains("error:"),
            "{recipe}{}",
            output.stderr
        );
        outputs.push((recipe, output));
    }
    let find_output = |word: &str| {
        &outputs
            .iter()
            .find(|(recipe, _)| recipe.contains(word))
            .unwrap()
            .1
    };
    let read_file = |name: &str| String::from_utf8(sandbox.read(name)).unwrap();

    let names: Vec<&str> = find_output("--match").stdout.lines().collect();
    let is_match = |name: &&str| (5..=8).contains(&name.len()) && name.ends_with("ton");
    assert!(
        names.len() == 25 && names[..20].iter().all(is_match),
        "{names:?}"
    );
    assert!(
        names[20..].iter().all(|name| name.starts_with("ka")),
        "{names:?}"
    );
    let cats = find_output("--label cat").stdout.lines().rev().take(10);
    let is_new_cat = |name: &&str| {
        name.chars().all(char::is_alphabetic)
            && !generate_pets_table().contains(&format!("\n{name},"))
    };
    assert_eq!(cats.filter(is_new_cat).count(), 10);
    assert_eq!(
        find_output("--separator").stdout.split("\n---\n").count(),
        3
    );
    assert!(find_output("serve").stdout.contains("http://127.0.0.1:"));

    let kept = read_file("kept.txt");
    let clean_count = kept
        .lines()
        .filter(|line| clean_lines.iter().any(|clean| clean == line))
        .count();
    let junk_count = kept.lines().count() - clean_count;
    // The limit is the 99th percentile of another sample.
    assert!(
        clean_count >= 480 && junk_count < 5,
        "{clean_count} and {junk_count}"
    );

    let predictions = read_file("predictions.tsv");
    let rows = predictions
        .lines()
        .skip(1)
        .map(|row| Vec::from_iter(row.split('\t')));
    let correct_count = rows.filter(|cells| cells[8].starts_with(cells[6])).count();
    assert!(correct_count >= 297, "{correct_count}");
    let output = find_output("bahnhof");
    assert!(
        output.stderr.contains("on 300 labelled rows") && output.stdout.contains("bahnhof\tde\t")
    );
}
