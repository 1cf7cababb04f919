//! Invalid requests and arguments.

use serde_json::json;

use super::harness::{Server, create_prose_sandbox};
use crate::common::Sandbox;

#[test]
fn invalid_request_is_rejected_with_its_field() {
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    let cases = json!([
        [{ "max_tokens": -1 }, "max_tokens", "a whole number from 0 to 250,000, not -1"],
        [{ "max_tokens": 250_001 }, "max_tokens", "250,000"],
        [{ "max_tokens": 2000, "n": 128 }, "max_tokens", "250,000"],
        [{ "logprobs": 1, "n": 100 }, "n", "10,000"],
        [{ "logprobs": 1, "prompt": "a".repeat(10_001) }, "prompt", "10,000"],
        [{ "n": 0 }, "n", "`n` must be a whole number from 1 to 128, not 0"],
        [{ "n": 65, "prompt": ["a", "T"] }, "n", "at most 128, not 130"],
        [{ "beam": 129 }, "beam", "128"],
        [{ "top_k": 1.5 }, "top_k", "a whole number of at least 1, not 1.5"],
        [{ "top_p": 90 }, "top_p", "`top_p` must be between 0 and 1, not 90"],
        [{ "seed": "x" }, "seed", "a whole number"],
        [{ "stop": vec!["a"; 17] }, "stop", "16"],
        [{ "stop": "", "stream": true }, "stop", "empty"],
        [{ "stop": "\\n" }, "stop", "cannot be generated"],
        [{ "prompt": [1, 999] }, "prompt", "token indices below"],
        [{ "match": "a{9}", "max_tokens": 5 }, "match", "but `max_tokens` is 5"],
        [{ "temperature": "hot" }, "temperature", "a number, not \"hot\""],
        [{ "presence_penalty": 1 }, "presence_penalty", "not supported"],
        [{ "temprature": 1 }, "temprature", "unknown field"],
    ]);
    for case in cases.as_array().unwrap() {
        let response = server.fetch_completion(case[0].clone());
        let error = response.assert_error(400, case[2].as_str().unwrap());
        assert_eq!(error["param"], case[1], "{error}");
        assert_eq!(error["type"], "invalid_request_error");
    }
    let post = |body: &str| server.fetch("POST /v1/completions", body);
    post("[").assert_error(400, "JSON");
    post(&" ".repeat((1 << 20) + 1)).assert_error(413, "MiB");
    let inspect = |request| server.fetch_inspection(request);
    inspect(json!({ "text": "a".repeat(10_001) })).assert_error(400, "10,000");
    inspect(json!({ "layer": 2, "unit": 0 })).assert_error(400, "from 0 to 1");

    let client_defaults = json!({
        "model": "any", "max_tokens": 5, "presence_penalty": 0, "best_of": 1, "logit_bias": {},
        "suffix": null, "user": "me",
    });
    assert_eq!(server.fetch_texts(client_defaults)[0].chars().count(), 5);
}

#[test]
fn port_in_use_is_an_error() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, "-m builtin");
    let (_, port) = server.address.split_once(':').unwrap();
    let output = sandbox.run(&format!("serve --port {port}"));
    output.assert_failure(1, "try another --port");
}
