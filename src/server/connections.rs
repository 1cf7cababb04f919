//! Accepts connections up to the limit, and serves HTTP/1 on each with a header timeout.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::limits::{MAX_CONNECTIONS, READ_TIMEOUT};

/// The delay after `accept` fails, usually because no file descriptor is available.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Runs until the process ends.
pub async fn accept_connections(listener: TcpListener, router: Router) -> anyhow::Result<()> {
    let connection_permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let permit = connection_permits.clone().acquire_owned().await?;
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let router = router.clone();
        tokio::spawn(async move {
            // A connection error affects only its client.
            serve_connection(socket, router).await.ok();
            drop(permit);
        });
    }
}

async fn serve_connection(socket: TcpStream, router: Router) -> anyhow::Result<()> {
    // Each event of a stream is sent immediately.
    socket.set_nodelay(true)?;
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router))
        .await?;
    Ok(())
}
