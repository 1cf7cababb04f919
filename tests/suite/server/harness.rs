//! Starts `charrnn serve` on loopback, and sends it raw HTTP requests.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::clients::{LABELLED_TRAIN_ARGUMENTS, generate_labelled_table};
use crate::common::Sandbox;

/// This only makes a server that hangs fail its test.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns a sandbox whose `model.safetensors` was trained on running text.
pub fn create_prose_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 200");
    sandbox
}

/// Returns a sandbox whose `model.safetensors` was trained on the labelled list in `table.csv`.
pub fn create_labelled_sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", generate_labelled_table());
    sandbox.train(&format!("{LABELLED_TRAIN_ARGUMENTS} --steps 200"));
    sandbox
}

/// Returns the texts that `charrnn generate` prints.
#[track_caller]
pub fn generate_texts(sandbox: &Sandbox, arguments: &str) -> Vec<String> {
    let command = format!("generate {arguments} --backend cpu --json");
    sandbox.run(&command).parse_texts()
}

pub fn list_choice_texts(completion: &Value) -> Vec<String> {
    let get_text = |choice: &Value| choice["text"].as_str().unwrap().to_owned();
    Vec::from_iter(
        completion["choices"]
            .as_array()
            .unwrap()
            .iter()
            .map(get_text),
    )
}

/// Returns the texts of a stream's choices, each of which must finish exactly once.
pub fn join_streamed_choices(events: &[Value]) -> Vec<String> {
    let mut texts = vec![String::new()];
    for choice in events
        .iter()
        .flat_map(|it| it["choices"].as_array().unwrap())
    {
        assert_eq!(choice["index"], texts.len() - 1);
        *texts.last_mut().unwrap() += choice["text"].as_str().unwrap();
        if !choice["finish_reason"].is_null() {
            texts.push(String::new());
        }
    }
    assert_eq!(texts.pop().unwrap(), "");
    texts
}

pub struct HttpResponse {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl HttpResponse {
    pub fn read(mut socket: TcpStream) -> Self {
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.to_owned(),
            body: body.to_owned(),
        }
    }

    #[track_caller]
    pub fn parse_json(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn parse_events(self) -> Vec<Value> {
        let events = self.body.strip_suffix("\n\ndata: [DONE]\n\n").unwrap();
        let parse_event = |event: &str| serde_json::from_str(&event["data: ".len()..]).unwrap();
        events.split("\n\n").map(parse_event).collect()
    }

    /// Returns the error object, whose message must contain `cause`.
    #[track_caller]
    pub fn assert_error(self, status: u16, cause: &str) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        let error = serde_json::from_str::<Value>(&self.body).unwrap()["error"].take();
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(cause), "{error}");
        error
    }
}

/// The process is killed when this is dropped.
pub struct Server {
    child: Child,
    /// The IP address and port, as in `127.0.0.1:8000`.
    pub address: String,
}

impl Server {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        let mut command = sandbox.command(&format!("serve {arguments} --port 0 --backend cpu -q"));
        let mut child = command.stderr(Stdio::inherit()).spawn().unwrap();
        let mut url = String::new();
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        stdout.read_line(&mut url).unwrap();
        let address = url.trim_end().trim_start_matches("http://").to_owned();
        let server = Self { child, address };
        assert!(server.address.starts_with("127.0.0.1:"), "{url}");
        server
    }

    #[cfg(target_os = "linux")]
    pub fn read_proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    /// Connects and sends exactly `bytes`.
    pub fn send_raw(&self, bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        socket.write_all(bytes.as_bytes()).unwrap();
        socket
    }

    /// Uses HTTP/1.0, whose responses are not chunked.
    pub fn send_request(&self, method_and_path: &str, body: &str) -> TcpStream {
        let (host, len) = (&self.address, body.len());
        self.send_raw(&format!(
            "{method_and_path} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {len}\r\n\r\n{body}"
        ))
    }

    pub fn fetch(&self, method_and_path: &str, body: &str) -> HttpResponse {
        HttpResponse::read(self.send_request(method_and_path, body))
    }

    pub fn start_completion(&self, request: Value) -> TcpStream {
        self.send_request("POST /v1/completions", &request.to_string())
    }

    pub fn fetch_completion(&self, request: Value) -> HttpResponse {
        HttpResponse::read(self.start_completion(request))
    }

    #[track_caller]
    pub fn fetch_first_choice(&self, request: Value) -> Value {
        self.fetch_completion(request).parse_json()["choices"][0].take()
    }

    #[track_caller]
    pub fn fetch_texts(&self, request: Value) -> Vec<String> {
        list_choice_texts(&self.fetch_completion(request).parse_json())
    }

    pub fn fetch_inspection(&self, request: Value) -> HttpResponse {
        self.fetch("POST /playground/inspect", &request.to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
