//! Model and resume files from earlier releases and from untrusted sources.

use charrnn::{Error, Model};
use serde_json::{Value, json};

use crate::common::{Random, Sandbox, get_fixture_path, parse_number};

const MODEL: &str = "v1.safetensors";
const RESUME: &str = "v1.safetensors.resume";

fn create_fixture_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    [MODEL, RESUME, "v1.txt"]
        .iter()
        .for_each(|name| sandbox.write(name, std::fs::read(get_fixture_path(name)).unwrap()));
    sandbox
}

fn edit_header(file: &[u8], edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let (header, data) =
        file[8..].split_at(u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
    let mut header = serde_json::from_slice(header).unwrap();
    edit(&mut header);
    let header = header.to_string();
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}

#[test]
fn version_1_files_open_whole() {
    let sandbox = create_fixture_sandbox();
    // As PyTorch scores it.
    let loss = parse_number(
        &sandbox
            .run(&format!("eval v1.txt -m {MODEL} --precision f32 --json"))
            .parse_json()["loss"],
    );
    assert!((loss - 1.822685).abs() < 1e-5, "{loss}");
    let resumed = sandbox
        .pipe(
            &format!("train --resume -o {MODEL} --steps 5 --backend cpu --json"),
            sandbox.read("v1.txt"),
        )
        .parse_json();
    assert!(
        resumed["steps"] == 65 && (parse_number(&resumed["train_loss"]) - loss).abs() < 0.3,
        "{resumed}"
    );
}

#[test]
fn version_1_resume_file_leaves_another_model_alone() {
    let sandbox = create_fixture_sandbox();
    Model::builtin().unwrap().save(sandbox.path(MODEL)).unwrap();
    sandbox
        .run(&format!("train v1.txt --resume -o {MODEL}"))
        .assert_failure(1, "not the model of the run");
}

#[test]
fn any_flipped_bit_in_the_tensors_is_detected() {
    let sandbox = Sandbox::new();
    let mut random = Random(6);
    sandbox.train(&format!("prose.txt --steps 20 -o {MODEL}"));
    let model = sandbox.read(MODEL);
    for (name, command) in [(MODEL, "generate -m"), (RESUME, "train --resume -o")] {
        let file = sandbox.read(name);
        let data_start = 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
        for _ in 0..15 {
            let mut bytes = file.clone();
            // In the mantissa, so that the value stays finite.
            let value = data_start + 4 * random.next_below((file.len() - data_start) / 4);
            bytes[value + random.next_below(2)] ^= 1 << random.next_below(8);
            sandbox.write(name, bytes);
            sandbox
                .run(&format!("{command} {MODEL}"))
                .assert_failure(1, "checksum");
        }
        sandbox.write(name, file);
    }
    let other_seed = edit_header(&sandbox.read(RESUME), |header| {
        let run = &mut header["__metadata__"]["run"];
        *run = run
            .as_str()
            .unwrap()
            .replace("\"seed\":1", "\"seed\":3")
            .into();
    });
    sandbox.write(RESUME, other_seed);
    sandbox
        .run(&format!("train --resume -o {MODEL}"))
        .assert_failure(1, "checksum");
    assert!(sandbox.read(MODEL) == model);
}

#[test]
fn other_tools_may_rewrite_a_model_and_drop_the_checksum_to_edit_it() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 20 -o model");
    let file = sandbox.read("model");
    let (_, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    let mut metadata = header.metadata().clone().unwrap();
    metadata.insert("author".into(), "someone".into());
    let tensors = safetensors::SafeTensors::deserialize(&file)
        .unwrap()
        .tensors();
    // The library writes the tensors in another order.
    let mut rewritten = safetensors::serialize(tensors, Some(metadata)).unwrap();
    sandbox.write("model", &rewritten);
    sandbox.run("generate -m model").assert_success();

    let last_value = rewritten.len() - 4;
    rewritten[last_value..].copy_from_slice(&0.5f32.to_le_bytes());
    sandbox.write("model", &rewritten);
    sandbox
        .run("generate -m model")
        .assert_failure(1, "drop the \"checksum\" key");
    let unchecked = edit_header(&rewritten, |header| {
        header["__metadata__"]
            .as_object_mut()
            .unwrap()
            .remove("checksum");
    });
    sandbox.write("model", unchecked);
    sandbox.run("generate -m model").assert_success();
}

#[test]
fn error_names_each_kind_of_corruption() {
    let sandbox = create_fixture_sandbox();
    let file = sandbox.read(MODEL);
    let metadata = |key: &str, value: &str| {
        edit_header(&file, |header| header["__metadata__"][key] = json!(value))
    };
    for (bytes, cause) in [
        (Vec::new(), "too short"),
        (b"just some text, not a model".to_vec(), "no header"),
        (
            file[..file.len() - 1].to_vec(),
            "where its header describes",
        ),
        (
            [&file[..file.len() - 4], &f32::NAN.to_le_bytes()].concat(),
            "not finite",
        ),
        (sandbox.read(RESUME), "format"),
        (metadata("format_version", "3"), "newer than this charrnn"),
        (metadata("cell", "gru"), "has shape"),
        (metadata("cell", "rnn"), "neither lstm nor gru"),
        (metadata("vocab", r#"["a", "b"]"#), "never seen"),
        (metadata("vocab", r#"["a", "a"]"#), "listed twice"),
        (metadata("vocab", r#"["ab"]"#), "\"vocab\" is not valid"),
        (
            edit_header(&file, |header| header["head.bias"]["dtype"] = json!("I32")),
            "not F32",
        ),
        (
            edit_header(&file, |header| {
                header["head.weight"]["shape"] = json!([1u64 << 40, 1u64 << 40])
            }),
            "not a valid safetensors",
        ),
    ] {
        sandbox.write("bad", bytes);
        sandbox.run("generate -m bad").assert_failure(1, cause);
    }
}

#[test]
fn corrupt_models_are_rejected_or_usable() {
    let sandbox = create_fixture_sandbox();
    let mut random = Random(4);
    let file = sandbox.read(MODEL);
    let mut rejected_count = 0;
    for _ in 0..1500 {
        let mut bytes = file.clone();
        match random.next_below(4) {
            0 => bytes.truncate(random.next_below(file.len())),
            1 => bytes[random.next_below(file.len())] = random.next_below(256) as u8,
            _ => bytes[random.next_below(1200)] = b"0123456789,[]\"-"[random.next_below(15)],
        }
        sandbox.write("corrupt", bytes);
        match Model::load(sandbox.path("corrupt")) {
            Ok(model) => assert!(
                model
                    .generate(&charrnn::GenerateOptions {
                        length: 3,
                        ..Default::default()
                    })
                    .unwrap()
                    .all(|chunk| chunk.is_ok())
            ),
            Err(Error::File { .. }) => rejected_count += 1,
            Err(other) => panic!("{other}"),
        }
    }
    assert!((500..1500).contains(&rejected_count), "{rejected_count}");
}

#[test]
fn resume_file_with_any_number_changed_never_panics() {
    fn collect_number_pointers(value: &Value, path: String, pointers: &mut Vec<String>) {
        match value {
            Value::Number(_) => pointers.push(path),
            Value::Array(items) => items.iter().take(2).enumerate().for_each(|(index, item)| {
                collect_number_pointers(item, format!("{path}/{index}"), pointers)
            }),
            Value::Object(items) => items.iter().for_each(|(key, item)| {
                collect_number_pointers(item, format!("{path}/{key}"), pointers)
            }),
            _ => {}
        }
    }
    let sandbox = create_fixture_sandbox();
    let mut paths = Vec::new();
    let file = sandbox.read(RESUME);
    let mut run = Value::Null;
    edit_header(&file, |header| {
        run = serde_json::from_str(header["__metadata__"]["run"].as_str().unwrap()).unwrap()
    });
    collect_number_pointers(&run, String::new(), &mut paths);
    assert!(paths.len() > 25);
    for (path, value) in paths
        .iter()
        .flat_map(|path| [0, u32::MAX.into(), u64::MAX].map(|value| (path, value)))
    {
        let mut run = run.clone();
        *run.pointer_mut(path).unwrap() = json!(value);
        sandbox.write(
            RESUME,
            edit_header(&file, |header| {
                header["__metadata__"]["run"] = json!(run.to_string())
            }),
        );
        let outcome = sandbox.run(&format!(
            "train v1.txt --resume -o {MODEL} --steps 2 --backend cpu"
        ));
        assert!(
            matches!(outcome.code, Some(0 | 1)),
            "{path} = {value}: {}",
            outcome.stderr
        );
    }
}
