//! Concurrent, long and abandoned requests.

use std::io::{ErrorKind, Read, Write};

use serde_json::json;

use super::harness::{HttpResponse, Server, create_prose_sandbox, join_streamed_choices};
use crate::common::Sandbox;

#[test]
fn request_beyond_the_open_limit_is_rejected_before_its_body() {
    const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
    const BODY: &str = r#"{"max_tokens":1}"#;
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    let head = format!(
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\
         Content-Length: {}\r\nExpect: 100-continue\r\n\r\n",
        BODY.len()
    );
    // The server asks for a body only once it has admitted the request.
    let mut admitted_sockets = Vec::from_iter((0..128).map(|_| server.send_raw(&head)));
    for socket in &mut admitted_sockets {
        let mut response = [0; CONTINUE.len()];
        socket.read_exact(&mut response).unwrap();
        assert_eq!(response, CONTINUE);
    }
    HttpResponse::read(server.send_raw(&head)).assert_error(429, "128 requests");

    for socket in &mut admitted_sockets {
        socket.write_all(BODY.as_bytes()).unwrap();
    }
    for socket in admitted_sockets {
        HttpResponse::read(socket).parse_json();
    }
    server.fetch_texts(json!({ "max_tokens": 1 }));
}

#[test]
fn short_requests_finish_before_any_number_of_long_searches() {
    let server = Server::start(&Sandbox::new(), "-m builtin --threads 1");
    // Each takes minutes.
    let start_search = |_| server.start_completion(json!({ "beam": 1, "max_tokens": 200_000 }));
    let searches = Vec::from_iter((0..6).map(start_search));
    for request in [
        json!({ "max_tokens": 20 }),
        json!({ "max_tokens": 1, "beam": 1 }),
    ] {
        assert_eq!(server.fetch_texts(request).len(), 1);
    }
    for mut socket in searches {
        socket.set_nonblocking(true).unwrap();
        assert_eq!(
            socket.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
    }
}

#[test]
fn preempted_stream_continues_where_it_stopped() {
    let server = Server::start(&Sandbox::new(), "-m builtin --threads 1");
    let start_stream = |max_tokens: usize| {
        let socket = server.start_completion(json!({ "max_tokens": max_tokens, "stream": true }));
        socket.peek(&mut [0]).unwrap();
        socket
    };
    let long_streams = [250_000; 2].map(start_stream);
    let preempted_stream = start_stream(30_000);
    // The third worker is free for this only once that stream has been preempted.
    server.fetch_texts(json!({ "max_tokens": 1 }));
    drop(long_streams);

    let events = HttpResponse::read(preempted_stream).parse_events();
    let expected = server.fetch_texts(json!({ "max_tokens": 30_000, "seed": events[0]["seed"] }));
    assert!(join_streamed_choices(&events) == expected);
    assert!(events.iter().all(|event| event["id"] == events[0]["id"]));
}

#[cfg(target_os = "linux")]
#[test]
fn concurrent_clients_get_their_own_texts_without_memory_growth() {
    const CLIENT_COUNT: usize = 64;
    const ROUND_COUNT: usize = 6;
    /// Leaking one response per request would add 3 MB, and one plan per request much more.
    const MAX_GROWTH_KB: usize = 2000;
    let sandbox = create_prose_sandbox();
    let server = Server::start(&sandbox, "-m model.safetensors");
    let requests = (0..CLIENT_COUNT)
        .map(|client| json!({ "seed": client, "max_tokens": 40 + client, "logprobs": 5 }));
    let expected = Vec::from_iter(requests.clone().map(|it| server.fetch_texts(it)));
    let measure_round = |_| {
        let sockets = Vec::from_iter(requests.clone().map(|it| server.start_completion(it)));
        for (socket, expected) in sockets.into_iter().zip(&expected) {
            let completion = HttpResponse::read(socket).parse_json();
            assert_eq!(&super::harness::list_choice_texts(&completion), expected);
        }
        let status = server.read_proc_file("status");
        let (_, resident) = status.split_once("RssAnon:").unwrap();
        resident.split_whitespace().next().unwrap().parse().unwrap()
    };
    let resident_kb: Vec<usize> = (0..ROUND_COUNT).map(measure_round).collect();
    let growth_kb = resident_kb[ROUND_COUNT - 1].saturating_sub(resident_kb[1]);
    assert!(growth_kb < MAX_GROWTH_KB, "{resident_kb:?}");
}

/// This compares CPU times, which other load does not change.
#[cfg(target_os = "linux")]
#[test]
fn disconnecting_cancels_sampling_and_searches() {
    let server = Server::start(&Sandbox::new(), "-m builtin --threads 1");
    let get_cpu_ticks = || -> u64 {
        // The 14th and 15th fields are the user time and the system time.
        let stat = server.read_proc_file("stat");
        let times = stat.split(' ').skip(13).take(2);
        times.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    };
    let measure_reference_request = || {
        server.fetch_texts(json!({ "max_tokens": 10_000 }));
        get_cpu_ticks()
    };
    let start_ticks = get_cpu_ticks();
    let reference_ticks = measure_reference_request() - start_ticks;

    // Each is at least 25 times the reference request.
    for mut request in [
        json!({ "stream": true }),
        json!({}),
        json!({ "beam": 1 }),
        json!({ "match": "[^e]*" }),
    ] {
        request["max_tokens"] = 250_000.into();
        let _socket = server.start_completion(request);
        // By the time that a later request is answered, this one has started.
        server.fetch_texts(json!({ "max_tokens": 1 }));
    }
    let total_ticks = measure_reference_request() - start_ticks;
    assert!(
        total_ticks < 10 * reference_ticks,
        "{total_ticks} {reference_ticks}"
    );
}
