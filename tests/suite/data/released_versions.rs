//! Files of released versions, whose texts are read and split by their own rules.

use charrnn::{EvalOptions, GenerateOptions, Model, Text};

use crate::common::{Sandbox, get_fixture_path};

#[test]
fn version_2_list_model_loads_and_resumes() {
    let sandbox = Sandbox::new();
    let name = "v2-items.safetensors";
    let resume = format!("{name}.resume");
    sandbox.write(name, std::fs::read(get_fixture_path(name)).unwrap());
    sandbox.write(&resume, std::fs::read(get_fixture_path(&resume)).unwrap());
    let table = std::fs::read_to_string(get_fixture_path("v2-items.csv")).unwrap();

    let model = Model::load(get_fixture_path(name)).unwrap();
    let mut scoring = EvalOptions::default();
    scoring.parsing.column = Some("card".into());
    scoring.parsing.label = Some("kind".into());
    scoring.device.precision = charrnn::Precision::F32;
    let texts = [Text::Path(get_fixture_path("v2-items.csv"))];
    let loss = model.evaluate(&texts, &scoring).unwrap().score.loss();
    assert!((loss - 0.566_520).abs() < 1e-4, "{loss}");
    let options = GenerateOptions {
        label: Some("dog".into()),
        beam: Some(1),
        ..Default::default()
    };
    let item = model.generate(&options).unwrap().next().unwrap().unwrap();
    assert!(item.text.ends_with("\nwoof") && item.label.unwrap() == "dog");

    let command = format!("train --resume -o {name} --steps 5 --backend cpu --json");
    assert_eq!(sandbox.pipe(&command, table).parse_json()["steps"], 405);
}

#[test]
fn version_1_list_run_with_blank_lines_resumes() {
    let sandbox = Sandbox::new();
    let resume = std::fs::read(get_fixture_path("v1-list.safetensors.resume")).unwrap();
    sandbox.write("model.safetensors.resume", resume);
    let list = "emma \n\n  \nava\nmia\n".repeat(20);
    let resumed = sandbox.pipe("train --resume --steps 5 --backend cpu --json", list);
    assert_eq!(resumed.parse_json()["steps"], 65);
}
