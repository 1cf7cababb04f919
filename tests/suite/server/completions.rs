//! `/v1/completions` returns what `charrnn generate` prints.

use serde_json::json;

use super::harness::{
    Server, create_labelled_sandbox, create_prose_sandbox, generate_texts, join_streamed_choices,
    list_choice_texts,
};
use crate::clients::Clients;
use crate::common::{Sandbox, generate_names};

#[test]
fn openai_client_receives_the_samples_of_generate() {
    let Some(clients) = Clients::find() else {
        return;
    };
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    let requests = json!([
        { "prompt": "The", "max_tokens": 500, "n": 3, "seed": 5, "temperature": 1.1, "top_p": 0.9,
          "echo": true },
        { "prompt": "The", "max_tokens": 500, "n": 3, "seed": 5, "temperature": 1.1, "top_p": 0.9,
          "echo": true, "stream": true, "stream_options": { "include_usage": true } },
        { "prompt": "The", "max_tokens": 900, "seed": 6, "stop": ["café.", "never"] },
        { "prompt": "The", "max_tokens": 900, "seed": 6, "stop": "café.", "stream": true },
        { "prompt": "The", "max_tokens": 30, "seed": 7, "logprobs": 10 },
        { "prompt": "The", "temperature": -1 },
    ]);
    let arguments = [
        &*format!("http://{}", server.address),
        &requests.to_string(),
    ];
    let output = clients.run(&sandbox, "tests/clients/use_openai.py", &arguments);
    let output = output.parse_json();
    assert_eq!(output["models"], json!(["charrnn"]));
    let responses = output["answers"].as_array().unwrap().as_slice();
    let [whole, stream, stopped, stopped_stream, scored, rejected] = responses else {
        panic!("{output}");
    };

    let arguments = "-p The -n 500 --count 3 --seed 5 -t 1.1 --top-p 0.9";
    let expected = generate_texts(&sandbox, arguments);
    assert_eq!(list_choice_texts(whole), expected);
    assert_eq!(whole["choices"][2]["finish_reason"], "length");
    assert_eq!(whole["usage"]["prompt_tokens"], 3);
    assert_eq!(whole["usage"]["total_tokens"], 1503);
    let events = stream.as_array().unwrap();
    assert_eq!(join_streamed_choices(events), expected);
    assert!(events.len() > expected.len() + 1, "{stream}");
    assert_eq!(events.last().unwrap()["usage"], whole["usage"]);

    let sample = generate_texts(&sandbox, "-p The -n 900 --seed 6 --stop café.").remove(0);
    let expected = [sample["The".len()..].strip_suffix("café.").unwrap()];
    assert_eq!(list_choice_texts(stopped), expected);
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
    let events = stopped_stream.as_array().unwrap();
    assert_eq!(join_streamed_choices(events), expected);

    let logprobs = &scored["choices"][0]["logprobs"];
    assert_eq!(logprobs["text_offset"], json!(Vec::from_iter(3..33)));
    assert!(logprobs["top_logprobs"][0].as_object().unwrap().len() >= 10);

    assert_eq!(rejected["error"], "BadRequestError");
    assert_eq!(rejected["param"], "temperature");
}

/// Later requests of the same size reuse the device job of an earlier one.
#[test]
fn requests_do_not_affect_each_other() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 200 --ngrams 500");
    let server = Server::start(&sandbox, "-m model.safetensors");
    for (seed, prompt) in ["queen", "dog.", "river", "Th", "a", "T"]
        .iter()
        .enumerate()
    {
        let request = json!({ "prompt": prompt, "max_tokens": 300, "seed": seed, "echo": true });
        let expected = generate_texts(&sandbox, &format!("-p {prompt} -n 300 --seed {seed}"));
        assert_eq!(server.fetch_texts(request), expected);
        let invalid = json!({ "prompt": prompt, "max_tokens": 300, "top_p": 2 });
        server.fetch_completion(invalid).assert_error(400, "top_p");
    }

    let unseeded = server.fetch_completion(json!({})).parse_json();
    let expected = generate_texts(&sandbox, &format!("--seed {}", unseeded["seed"]));
    assert_eq!(list_choice_texts(&unseeded), expected);

    let complete = |prompt| server.fetch_texts(json!({ "prompt": prompt, "seed": 1, "n": 2 }));
    let expected = [complete(json!("The")), complete(json!("a"))].concat();
    assert_eq!(complete(json!(["The", "a"])), expected);
}

#[test]
fn valid_openai_requests_are_accepted() {
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    let model = charrnn::Model::load(sandbox.path("model.safetensors")).unwrap();
    let encode_char = |char| model.vocabulary().iter().position(|it| *it == char);
    let tokens = Vec::from_iter("The".chars().map(encode_char));
    let max_seed = format!("--seed {}", u64::MAX);
    for (mut request, arguments) in [
        (json!({ "seed": -1 }), max_seed.as_str()),
        (json!({ "seed": u64::MAX }), &max_seed),
        (json!({ "seed": u64::MAX.to_string() }), &max_seed),
        (json!({ "top_p": 0 }), "-t 0"),
        (json!({ "seed": 1, "prompt": tokens }), "--seed 1 -p The"),
        (json!({ "seed": 1, "prompt": [tokens] }), "--seed 1 -p The"),
        (json!({ "seed": 1, "prompt": [] }), "--seed 1"),
        (json!({ "seed": 1, "prompt": r"a\n" }), r"--seed 1 -p a\\n"),
    ] {
        request["max_tokens"] = 50.into();
        request["echo"] = true.into();
        let expected = generate_texts(&sandbox, &format!("-n 50 {arguments}"));
        assert_eq!(server.fetch_texts(request), expected, "{arguments}");
    }

    assert_eq!(server.fetch("GET /health", "").parse_json()["status"], "ok");
    let expected = server.fetch("GET /v1/models", "").parse_json()["data"][0].take();
    assert_eq!(
        server.fetch("GET /v1/models/charrnn", "").parse_json(),
        expected
    );
    let unknown_model = server.fetch("GET /v1/models/other", "");
    unknown_model.assert_error(404, "no model \"other\"");
}

#[test]
fn list_model_supports_labels_patterns_and_beams() {
    let sandbox = create_labelled_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    for (mut request, arguments) in [
        (json!({ "n": 30 }), "--count 30"),
        (json!({ "n": 9, "label": "loud" }), "--count 9 --label loud"),
        (json!({ "n": 9, "match": ".*ro" }), "--count 9 --match .*ro"),
        (json!({ "beam": 4 }), "--beam 4"),
    ] {
        request["seed"] = 1.into();
        let expected = generate_texts(&sandbox, &format!("--seed 1 {arguments}"));
        assert_eq!(server.fetch_texts(request), expected);
    }
    let item = server.fetch_first_choice(json!({ "label": "loud" }));
    assert!(item["label"] == "loud" && item["finish_reason"] == "stop");
    let unknown_label = server.fetch_completion(json!({ "label": "sweet" }));
    unknown_label.assert_error(400, "loud");
}

#[test]
fn max_tokens_truncates_an_item() {
    let sandbox = create_labelled_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    let mut request = json!({ "prompt": "k", "temperature": 0, "echo": true, "seed": 1 });
    let whole_item = server.fetch_texts(request.clone()).remove(0);
    for max_tokens in [0, 1, 2] {
        request["max_tokens"] = max_tokens.into();
        let choice = server.fetch_first_choice(request.clone());
        assert_eq!(choice["text"], whole_item[..=max_tokens]);
        assert_eq!(choice["finish_reason"], "length");
    }
    request["max_tokens"] = 100.into();
    let choice = server.fetch_first_choice(request);
    assert!(choice["text"] == whole_item && choice["finish_reason"] == "stop");
}

#[test]
fn long_training_item_does_not_limit_requests_for_short_items() {
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", generate_names(3000) + &"kami".repeat(600));
    sandbox.train("names.txt --lines --steps 200");
    let server = Server::start(&sandbox, "-m model.safetensors");
    for (request, expected_count) in [
        (json!({ "match": "ka..", "n": 2 }), 2),
        (json!({ "beam": 3 }), 3),
        (
            json!({ "n": 128, "logprobs": 1, "prompt": "ro", "seed": 1 }),
            128,
        ),
    ] {
        assert_eq!(server.fetch_texts(request).len(), expected_count);
    }
}

#[test]
fn novel_option_returns_only_new_items() {
    const NOVEL: &str = "--novel table.csv --column name";
    let sandbox = create_labelled_sandbox();
    let server = Server::start(&sandbox, NOVEL);
    let items = server.fetch_texts(json!({ "n": 40, "seed": 1 }));
    assert_eq!(
        items,
        generate_texts(&sandbox, &format!("--count 40 --seed 1 {NOVEL}"))
    );
    assert_ne!(items, generate_texts(&sandbox, "--count 40 --seed 1"));
    let output = sandbox.run("serve -m builtin --port 0 --novel prose.txt");
    output.assert_failure(2, "requires a list model");
}

#[test]
fn default_temperature_comes_from_the_model_file() {
    let sandbox = Sandbox::new();
    sandbox.write("names.txt", generate_names(40));
    let output = sandbox.run("train names.txt --lines --seed 1 --backend cpu");
    output.assert_success();
    let expected = generate_texts(&sandbox, "--count 30 --seed 1 -t 0.5");
    assert_ne!(
        generate_texts(&sandbox, "--count 30 --seed 1 -t 0.8"),
        expected
    );
    assert_eq!(generate_texts(&sandbox, "--count 30 --seed 1"), expected);
    let server = Server::start(&sandbox, "-m model.safetensors");
    assert_eq!(server.fetch_texts(json!({ "n": 30, "seed": 1 })), expected);
    let model = server.fetch("GET /playground/model", "").parse_json();
    assert_eq!(model["temperature"], 0.5);
}
