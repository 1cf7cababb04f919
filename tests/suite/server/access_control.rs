//! The `Host` and `Origin` checks, CORS, and the served paths.

use super::harness::{HttpResponse, Server};
use crate::common::Sandbox;

fn fetch_with_headers(server: &Server, method: &str, headers: &str) -> HttpResponse {
    let request = format!("{method} /v1/models HTTP/1.0\r\n{headers}\r\n\r\n");
    HttpResponse::read(server.send_raw(&request))
}

#[test]
fn foreign_host_or_origin_is_rejected() {
    let server = Server::start(&Sandbox::new(), "-m builtin");
    let get = |headers: &str| fetch_with_headers(&server, "GET", headers);
    let address = &server.address;
    get(&format!("Host: {address}\r\nOrigin: http://{address}")).parse_json();
    get("Host: LocalHost:9\r\nOrigin: http://localhost:9").parse_json();
    get("Host: [::1]:9").parse_json();
    for host in [
        "example.invalid",
        "localhost.invalid:80",
        "192.0.2.1",
        "é",
        "",
    ] {
        get(&format!("Host: {host}")).assert_error(403, "Host");
    }
    for origin in ["http://example.invalid", "http://127.0.0.1:9", "null"] {
        get(&format!("Host: {address}\r\nOrigin: {origin}")).assert_error(403, "Origin");
    }
}

#[test]
fn allowed_origins_pass_the_preflight_and_may_read_responses() {
    let sandbox = Sandbox::new();
    let origins = "--allow-origin http://localhost:9/ --allow-origin https://app.invalid:443";
    let server = Server::start(&sandbox, origins);
    let fetch = |method, origin: &str| {
        let headers = format!(
            "Host: localhost\r\nOrigin: {origin}\r\nAccess-Control-Request-Headers: authorization"
        );
        fetch_with_headers(&server, method, &headers)
    };
    for origin in ["http://localhost:9", "https://app.invalid"] {
        for (method, status) in [("OPTIONS", 204), ("GET", 200), ("POST", 405)] {
            let HttpResponse {
                status: actual_status,
                head,
                ..
            } = fetch(method, origin);
            assert_eq!(actual_status, status);
            assert!(
                head.contains(&format!("allow-origin: {origin}\r\n")),
                "{head}"
            );
            assert_eq!(head.contains("allow-headers: authorization"), status == 204);
        }
    }
    for method in ["OPTIONS", "GET"] {
        let response = fetch(method, "http://localhost:8");
        assert!(!response.head.contains("access-control"));
        response.assert_error(403, "--allow-origin");
    }
    for origin in ["*", "localhost:9", "http://localhost/page"] {
        let output = sandbox.run(&format!("serve --port 0 --allow-origin {origin}"));
        output.assert_failure(2, "as in http://localhost:5173");
    }
}

#[test]
fn only_the_embedded_files_are_served() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, "-m builtin");
    let page = server.fetch("GET /", "");
    assert!(page.body.contains("<title>charrnn</title>"));
    assert!(page.head.contains("default-src 'self'"), "{}", page.head);
    for (path, status) in [
        ("/prose.txt", 404),
        ("/../prose.txt", 404),
        ("/v1/completions", 405),
    ] {
        server
            .fetch(&format!("GET {path}"), "")
            .assert_error(status, path);
    }
    let chat = server.fetch("POST /v1/chat/completions", "");
    chat.assert_error(404, "POST /v1/completions");
}
