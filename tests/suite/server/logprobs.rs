//! `logprobs` and `/playground/inspect` read a prompt as generation does.

use serde_json::{Value, json};

use super::harness::{Server, create_labelled_sandbox, create_prose_sandbox};
use crate::common::parse_number;

fn fetch_logprobs(server: &Server, prompt: &str, max_tokens: usize, echo: bool) -> Vec<Value> {
    let request = json!({
        "prompt": prompt, "max_tokens": max_tokens, "echo": echo, "seed": 1, "logprobs": 0,
    });
    let choice = server.fetch_first_choice(request);
    let logprobs = choice["logprobs"]["token_logprobs"].as_array().unwrap();
    assert_eq!(
        logprobs.len(),
        choice["text"].as_str().unwrap().chars().count()
    );
    logprobs.clone()
}

#[test]
fn generated_logprobs_sum_to_that_of_generate_with_or_without_echo() {
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "--precision f32");
    for prompt in ["", "The", "Ťhe", "The☃", "☃", "cafe\u{301}", "Æ"] {
        let command = format!("generate --prompt={prompt} -n 100 --seed 1 --precision f32 --json");
        let expected = parse_number(&sandbox.run(&command).parse_json()["log_prob"]);
        let logprobs = fetch_logprobs(&server, prompt, 100, false);
        let sum: f64 = logprobs.iter().map(parse_number).sum();
        assert!((sum - expected).abs() < 1e-3, "{prompt}: {sum} {expected}");
        assert!(fetch_logprobs(&server, prompt, 100, true).ends_with(&logprobs));
    }
}

#[test]
fn echoed_prompt_is_scored_with_its_substitutes() {
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "--precision f32");
    let score_prompt = |prompt| fetch_logprobs(&server, prompt, 0, true);
    let mut expected = score_prompt("The café");
    assert_eq!(score_prompt("ŤHe CAFE\u{301}"), expected);

    let mut logprobs = score_prompt("The☃ café");
    let unknown_logprob = parse_number(&logprobs.remove(3));
    assert!((unknown_logprob + charrnn::UNKNOWN_CHAR_LOSS).abs() < 1e-5);
    assert_eq!(logprobs, expected);

    // The vocabulary has no ligature, so this is read as two characters.
    let second_logprob = parse_number(&score_prompt("The caff")[7]);
    expected.truncate(7);
    let ligature_logprob = parse_number(&score_prompt("The caﬀ")[6]);
    assert!((ligature_logprob - parse_number(&expected[6]) - second_logprob).abs() < 1e-5);

    let fetch_next = |text| {
        server
            .fetch_inspection(json!({ "text": text }))
            .parse_json()["next"]
            .take()
    };
    assert_eq!(fetch_next("ŤHe CA"), fetch_next("The ca"));
    let response = server.fetch_completion(json!({ "prompt": "Ť", "max_tokens": 0 }));
    assert!(
        response.body.contains("'Ť' is read as"),
        "{}",
        response.body
    );
}

#[test]
fn logprobs_match_inspect_and_list_up_to_the_whole_vocabulary() {
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "--precision f32");
    let request = json!({ "prompt": "The cat", "max_tokens": 0, "echo": true, "logprobs": 999 });
    let logprobs = server.fetch_first_choice(request)["logprobs"].take();
    let expected = sandbox.pipe("inspect - --precision f32 --json", "The cat");
    let expected = expected.parse_json();
    assert_eq!(logprobs["token_logprobs"][0], Value::Null);
    for index in 1..7 {
        let logprob = parse_number(&logprobs["token_logprobs"][index]);
        assert_eq!(logprob, -parse_number(&expected[index]["loss"]));
        assert_eq!(logprobs["tokens"][index], expected[index]["char"]);
        let top_logprobs = logprobs["top_logprobs"][index].as_object().unwrap();
        assert_eq!(
            expected[index - 1]["next"][0][0],
            **top_logprobs.keys().next().unwrap()
        );
        let total: f64 = top_logprobs.values().map(|it| parse_number(it).exp()).sum();
        assert!((total - 1.0).abs() < 1e-4, "{total}");
    }
}

#[test]
fn inspection_matches_the_inspect_command() {
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    for text in ["The queen sees a ☃.", "a cafe\u{301}."] {
        let response = server.fetch_inspection(json!({ "text": text, "layer": 1, "unit": 3 }));
        let expected = sandbox.pipe("inspect - --unit 1:3 --backend cpu --json", text);
        assert_eq!(response.parse_json()["readings"], expected.parse_json());
    }
}

#[test]
fn next_characters_are_marginalised_over_the_labels() {
    let sandbox = create_labelled_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    let inspect = |request| server.fetch_inspection(request).parse_json();
    let get_top_probability = |response: &Value| parse_number(&response["next"][0][1]);

    // The less frequent label is the only one with upper case.
    let inferred = inspect(json!({ "text": "KAM" }));
    let given = inspect(json!({ "text": "KAM", "label": "loud" }));
    assert!(inferred["label"] == "loud" && inferred["readings"] == given["readings"]);
    assert!((get_top_probability(&inferred) - get_top_probability(&given)).abs() < 0.02);

    // Two thirds of the items have the other label.
    let soft = inspect(json!({ "label": "soft" }));
    let ratio = get_top_probability(&inspect(json!({}))) / get_top_probability(&soft);
    assert!((ratio - 2.0 / 3.0).abs() < 0.05, "{ratio}");
}
