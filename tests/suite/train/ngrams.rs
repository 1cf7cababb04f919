//! Models with a table of n-grams: when a run gets one, what it gains, and its files.

use std::ops::ControlFlow;

use charrnn::burn::tensor::activation::softmax;
use charrnn::burn::tensor::{Device, Int, Tensor, TensorData};
use charrnn::{
    BackendChoice, BackendKind, BatchSize, DeviceOptions, Event, Length, Model, Ngrams, Precision,
    Text, TrainOptions,
};
use safetensors::SafeTensors;

use super::helpers::*;
use crate::common::{Random, Sandbox, generate_names, parse_number};

/// Returns lines of random words, too many for a small layer to learn their spelling.
fn generate_words(chars: usize) -> String {
    let mut random = Random(7);
    let word = |_| -> String {
        let len = 5 + random.next_below(4);
        (0..len)
            .map(|_| char::from(b'a' + random.next_below(26) as u8))
            .collect()
    };
    let words: Vec<String> = (0..300).map(word).collect();
    let mut text = String::new();
    while text.len() < chars {
        text += &words[random.next_below(words.len())];
        text.push(if random.next_below(8) == 0 { '\n' } else { ' ' });
    }
    text
}

/// A text of this length gets an n-gram table by default.
const PROSE_CHARS: usize = 300_000;

fn create_prose_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("words.txt", generate_words(PROSE_CHARS));
    sandbox
}

fn build_cpu_options(threads: usize) -> DeviceOptions {
    DeviceOptions {
        backend: BackendChoice::Only(BackendKind::Cpu),
        precision: Precision::F32,
        threads: Some(threads),
        ..Default::default()
    }
}

fn read_format_version(file: &[u8]) -> String {
    let (_, header) = SafeTensors::read_metadata(file).unwrap();
    header.metadata().as_ref().unwrap()["format_version"].clone()
}

#[test]
fn only_prose_gets_a_table_by_default() {
    let sandbox = create_prose_sandbox();
    sandbox.write("short.txt", generate_words(20_000));
    sandbox.write("list.txt", generate_names(50_000));
    sandbox.write(
        "code.txt",
        generate_words(PROSE_CHARS).replace(' ', "(0); "),
    );
    let rows = |arguments: &str| {
        let command = format!("train {arguments} --dry-run --json --backend cpu");
        parse_number(&sandbox.run(&command).parse_json()["ngrams"])
    };
    assert!(rows("words.txt") > 5000.0);
    for plain in [
        "short.txt",
        "list.txt --lines",
        "code.txt",
        "words.txt --ngrams 0",
    ] {
        assert_eq!(rows(plain), 0.0, "{plain}");
    }
    assert_eq!(rows("code.txt --ngrams 700"), 700.0);
    assert!(rows("words.txt --max-memory 8MB") < 0.7 * rows("words.txt"));
    sandbox
        .run("train words.txt --ngrams 99999999")
        .assert_failure(2, "--ngrams");
}

#[test]
fn table_learns_spelling_with_one_or_several_micro_batches() {
    let sandbox = create_prose_sandbox();
    let loss = |arguments: &str| {
        let shape = "--layers 1 --hidden 32 --embed 16 --seq-len 16 --batch-size 24";
        let command = format!("train words.txt {shape} --steps 300 --seed 1 --force --json");
        let command = format!("{command} --backend cpu --precision f32 {arguments}");
        parse_number(&sandbox.run(&command).parse_json()["val_loss"])
    };
    let plain = loss("--ngrams 0");
    assert_eq!(read_format_version(&sandbox.read("model.safetensors")), "1");
    let whole = loss("--threads 2");
    assert_eq!(read_format_version(&sandbox.read("model.safetensors")), "2");
    let sliced = loss("--threads 1");
    assert!(whole < plain - 0.5, "{whole} {plain}");
    assert!((whole - sliced).abs() < 2e-3, "{whole} {sliced}");
}

#[test]
fn held_out_text_gives_no_keys() {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "abba\n".repeat(180) + &"xy".repeat(45));
    sandbox.train("text.txt --steps 20 --ngrams 500 --val-fraction 0.1 --val-split end");
    let file = sandbox.read("model.safetensors");
    let file = SafeTensors::deserialize(&file).unwrap();
    let tokens = file.tensor("ngrams.tokens").unwrap();
    // The vocabulary is a line end, a, b, x and y.
    let highest = tokens.data().iter().max();
    assert_eq!(highest, Some(&2));
}

#[test]
fn ngram_context_resets_at_each_window_and_item() {
    let sandbox = create_prose_sandbox();
    sandbox.train("words.txt --steps 200");
    let total = |text: &str, option: &str| {
        let scored = sandbox
            .pipe(&format!("eval - --json --precision f32{option}"), text)
            .parse_json();
        parse_number(&scored["loss"]) * parse_number(&scored["chars"])
    };
    let text = generate_words(60_000);
    let parts = total(&text[..11], "") + total(&text[10..21], "");
    assert!((total(&text[..21], " --window 10") - parts).abs() < 1e-4);

    sandbox.write("names.txt", generate_names(600));
    sandbox.train("names.txt --lines --ngrams 500 --steps 200 --force");
    let parts = total("kami", "") + total("rotu", "");
    assert!((total("kami\nrotu", "") - parts).abs() < 1e-4);
}

#[test]
fn interrupted_run_resumes_bit_for_bit_between_table_resets() {
    let sandbox = Sandbox::new();
    for (batch_size, stop_step) in [(8, 20), (8, 101), (40, 101)] {
        let options = |name| TrainOptions {
            texts: vec![Text::Path(sandbox.path("prose.txt"))],
            output: Some(sandbox.path(name)),
            force: true,
            hidden: Some(20),
            embed: Some(9),
            ngrams: Ngrams::Rows(900),
            seq_len: Some(12),
            batch_size: BatchSize::Fixed(batch_size),
            length: Some(Length::Steps(150)),
            seed: Some(5),
            device: build_cpu_options(1),
            ..Default::default()
        };
        charrnn::train(&options("whole"), |_| ControlFlow::Continue(())).unwrap();
        let stop = |event: Event| match event {
            Event::Stepped(progress) if progress.step == stop_step => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        let name = format!("interrupted-{batch_size}-{stop_step}");
        let interrupted = TrainOptions {
            output: Some(sandbox.path(&name)),
            ..options("")
        };
        assert!(charrnn::train(&interrupted, stop).unwrap().interrupted);
        sandbox
            .run(&format!(
                "train --resume -o {name} --backend cpu --threads 1"
            ))
            .assert_success();
        assert!(sandbox.read("whole") == sandbox.read(&name), "{name}");
    }
}

#[test]
fn resuming_and_fine_tuning_keep_the_trie() {
    let sandbox = create_prose_sandbox();
    let base = sandbox.train("words.txt --steps 300 -o base");
    let longer = sandbox
        .run("train --resume -o base --steps 300 --backend cpu --json")
        .parse_json();
    assert_eq!(longer["ngrams"], base["ngrams"]);
    assert!(parse_number(&longer["val_loss"]) < parse_number(&base["val_loss"]));

    sandbox.write("more.txt", format!("!#\n{}", generate_words(20_000)));
    let tuned = sandbox
        .run("train more.txt --init-from base --steps 5 --backend cpu --json")
        .parse_json();
    assert_eq!(tuned["ngrams"], base["ngrams"]);
    assert!(
        parse_number(&tuned["val_loss"]) < parse_number(&longer["val_loss"]) + 0.1,
        "{tuned}"
    );
    sandbox
        .run("train more.txt --init-from base --ngrams 0 -o other")
        .assert_failure(2, "--ngrams 0 contradicts");
}

#[test]
fn burn_module_carries_the_context_in_its_states() {
    let sandbox = create_prose_sandbox();
    sandbox.train("words.txt --steps 100");
    let model = Model::load(sandbox.path("model.safetensors")).unwrap();
    let mut stepper = model.stepper(&build_cpu_options(1)).unwrap();
    let device = Device::flex();
    let module = model.to_burn(&device);
    let mut states = Vec::new();
    for char in generate_words(60_000).chars().take(20) {
        let token = model.vocabulary().binary_search(&char).unwrap() as i32;
        let token = Tensor::<2, Int>::from_data(TensorData::new(vec![token], [1, 1]), &device);
        let (logits, next) = module.forward(token, states);
        states = next;
        let expected = softmax(logits, 2).into_data();
        for (expected, actual) in expected.iter::<f32>().zip(stepper.step(char).unwrap()) {
            assert!((expected - actual).abs() < 1e-5);
        }
    }
}

#[test]
fn corrupt_trie_is_rejected_or_usable() {
    let sandbox = Sandbox::new();
    let mut random = Random(8);
    sandbox.train("prose.txt --steps 20 --ngrams 60");
    // Without its checksum, as a file from another tool is.
    let file = String::from_iter(
        sandbox
            .read("model.safetensors")
            .into_iter()
            .map(char::from),
    );
    let file: Vec<u8> = file
        .replacen("checksum", "unsummed", 1)
        .chars()
        .map(|char| char as u8)
        .collect();
    // The keys come just before the table, which is last.
    let keys_end = file.len() - 60 * 8;
    let mut refused = 0;
    for _ in 0..300 {
        let mut bytes = file.clone();
        bytes[keys_end - 1 - random.next_below(60 * 6)] = random.next_below(64) as u8;
        sandbox.write("damaged", bytes);
        let Ok(model) = Model::load(sandbox.path("damaged")) else {
            refused += 1;
            continue;
        };
        let options = charrnn::GenerateOptions {
            length: 30,
            ..Default::default()
        };
        assert!(model.generate(&options).unwrap().all(|chunk| chunk.is_ok()));
    }
    assert!((150..300).contains(&refused), "{refused}");
}

#[test]
fn longer_time_limit_gets_a_wider_model() {
    let sandbox = Sandbox::new();
    let hidden = |time: &str| {
        let command = format!("train --time {time} --dry-run --json --backend cpu");
        parse_number(&sandbox.run(&command).parse_json()["hidden"])
    };
    // So far apart that no machine's speed could change the answer.
    assert!(hidden("3s") < hidden("300h"));
}

#[test]
fn version_2_files_open_whole() {
    const MODEL: &str = "v2-ngrams.safetensors";
    let sandbox = Sandbox::new();
    copy_fixtures(&sandbox, &[MODEL, "v2-ngrams.safetensors.resume", "v1.txt"]);
    let scored = sandbox
        .run(&format!("eval v1.txt -m {MODEL} --precision f32 --json"))
        .parse_json();
    // As PyTorch scores it.
    let loss = parse_number(&scored["loss"]);
    assert!((loss - 0.657279).abs() < 1e-5, "{loss}");

    let resume = format!("train --resume -o {MODEL} --steps 5 --backend cpu --json");
    let resumed = sandbox.pipe(&resume, sandbox.read("v1.txt")).parse_json();
    assert!(
        resumed["steps"] == 95 && resumed["ngrams"] == 150,
        "{resumed}"
    );
    assert!(
        (parse_number(&resumed["train_loss"]) - loss).abs() < 0.3,
        "{resumed}"
    );
}

#[test]
fn table_size_follows_the_token_budget_however_the_length_is_given() {
    let sandbox = Sandbox::new();
    let plan = |length: &str| {
        let command = format!("train --batch-size 256 --seq-len 128 {length} --backend cpu");
        sandbox
            .run(&format!("{command} --dry-run --json"))
            .parse_json()
    };
    let by_steps = plan("--steps 31");
    let epochs = (31.0 * 256.0 * 128.0 + 0.5) / parse_number(&by_steps["train_chars"]);
    assert_eq!(
        by_steps["ngrams"],
        plan(&format!("--epochs {epochs}"))["ngrams"]
    );
    assert!(parse_number(&by_steps["ngrams"]) > 2.0 * parse_number(&plan("--steps 5")["ngrams"]));
    let parts = ["network_parameters", "ngram_parameters"].map(|key| parse_number(&by_steps[key]));
    assert_eq!(parts[0] + parts[1], parse_number(&by_steps["parameters"]));
    assert_eq!(parts[1], 32.0 * parse_number(&by_steps["ngrams"]));
}

#[test]
fn table_is_zeroed_when_an_epoch_is_left() {
    let sandbox = Sandbox::new();
    sandbox.write("prose.txt", generate_words(20_000));
    let count_trained_rows = |step| {
        std::fs::remove_file(sandbox.path(RESUME)).ok();
        let options = TrainOptions {
            force: true,
            ngrams: Ngrams::Rows(3000),
            val_fraction: Some(0.0),
            ..build_tiny_options(&sandbox, 300)
        };
        charrnn::train(&options, stop_at_step(step)).unwrap();
        let table = read_tensor_bytes(&sandbox.read(RESUME), "ngrams.current");
        let embed = options.embed.unwrap();
        let rows = table.chunks(embed * size_of::<i16>());
        rows.filter(|row| row.iter().any(|byte| *byte != 0)).count()
    };
    let last_epoch_rows = count_trained_rows(300);
    let reset_step = read_trainer_state(&sandbox)["rounds"]["began"]
        .as_u64()
        .unwrap();
    // An epoch is 20,000 characters at 128 per step.
    assert!((142..=144).contains(&reset_step), "{reset_step}");
    assert!(last_epoch_rows > 2900 && count_trained_rows(reset_step) > 2900);
    // One step reads at most eight rows for each of its 128 tokens.
    assert!((1..=8 * 128).contains(&count_trained_rows(reset_step + 1)));
}
