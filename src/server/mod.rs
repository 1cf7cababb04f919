//! `charrnn serve`
//!
//! A request passes `access_control`, `routes` parses it, and the `scheduler` runs its job, from
//! `completions` or `inspection`, on a worker thread. The playground's files are in `page`.

mod access_control;
mod api_error;
mod choice;
mod completion_request;
mod completions;
mod connections;
mod inspection;
mod json_fields;
mod limits;
mod logprobs;
mod playground;
mod response;
mod routes;
mod scheduler;
mod worker;

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use charrnn::Mode;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use self::access_control::{HostOriginFilter, parse_origin};
use self::routes::ServerState;
use self::scheduler::Scheduler;
use crate::cli::generate::NoveltyArguments;
use crate::cli::options::{CommonArguments, ModelArguments};
use crate::cli::terminal::Stdout;

const EXAMPLES: &str = "\
Examples:
  charrnn serve
  charrnn serve -m names.safetensors --port 9000 --novel names.txt
  curl http://127.0.0.1:8000/v1/completions -d '{\"prompt\": \"ROMEO:\", \"max_tokens\": 100}'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// The port to listen on; 0 selects a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// The address or name to listen on; any but loopback is reachable from other machines
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    host: String,
    /// Let pages of this origin call the API, as in http://localhost:5173; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin)]
    allow_origin: Vec<String>,
    #[command(flatten)]
    novelty: NoveltyArguments,
    #[command(flatten)]
    common: CommonArguments,
}

/// Returns the URL at which a browser on the same machine reaches `address`.
fn format_local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    format!("http://{address}")
}

fn print_address(address: SocketAddr, common: &CommonArguments) -> std::io::Result<()> {
    if !address.ip().is_loopback() {
        common.print_notice(format!(
            "anyone who can reach {address} can use the model: there is no authentication"
        ));
    }
    let url = format_local_url(address);
    common.print_notice(format!(
        "the API is under {url}/v1; Ctrl-C stops the server"
    ));
    let mut stdout = Stdout::new();
    if common.json {
        stdout.write_json(&json!({ "url": url }))?;
    } else {
        stdout.write_line(url)?;
    }
    stdout.flush()
}

/// Returns a reference that every thread may hold until the process ends.
fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

async fn serve(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments {
        host, port, common, ..
    } = &arguments;
    let model = leak(arguments.model.load(common)?);
    let novelty = arguments.novelty.read_texts(model, common)?;
    if novelty.is_some() && model.mode() != Mode::Lines {
        let message = "serve --novel requires a list model, but this one generates running text";
        return Err(charrnn::Error::usage(message).into());
    }
    let listener = TcpListener::bind((host.as_str(), *port)).await;
    let listener = listener.with_context(|| {
        format!("cannot listen on {host}, port {port}; try another --port or --host")
    })?;
    let address = listener.local_addr()?;
    let (scheduler, selected_device) = Scheduler::start(model, common.to_device_options())?;
    common.print_device(&selected_device);
    print_address(address, common)?;

    let state = leak(ServerState {
        model,
        novelty: novelty.map(leak),
        scheduler,
        request_permits: Arc::new(Semaphore::new(limits::MAX_OPEN_REQUESTS)),
        instance_id: RandomState::new().hash_one(()).to_string(),
    });
    let filter = HostOriginFilter {
        host_name: arguments.host,
        address: address.ip(),
        allowed_origins: arguments.allow_origin,
    };
    connections::accept_connections(listener, routes::build_router(state, filter)).await
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build()?.block_on(serve(arguments))
}
