//! Turns the parts that a job sends into a JSON response or a stream of server-sent events.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Frame;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use super::api_error::ApiError;
use super::scheduler::ResponsePart;

/// The receiving end of a job whose first part has arrived. Dropping it cancels the job.
pub struct ResponseReceiver {
    first_part: Option<String>,
    receiver: UnboundedReceiver<ResponsePart>,
    /// The request counts as open until its response has been sent.
    _permit: OwnedSemaphorePermit,
}

impl ResponseReceiver {
    /// Waits for the job's first part, so that an error before it can set the status.
    pub async fn wait_for_first_part(
        mut receiver: UnboundedReceiver<ResponsePart>,
        permit: OwnedSemaphorePermit,
    ) -> Result<Self, ApiError> {
        let first_part = receiver.recv().await.ok_or_else(|| {
            let message = "the job ended without a response";
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
        })??;
        Ok(Self {
            first_part: Some(first_part),
            receiver,
            _permit: permit,
        })
    }

    /// Returns the response of a job that sends one part.
    pub fn into_json(self) -> Response {
        let json = self.first_part.unwrap_or_default();
        ([(header::CONTENT_TYPE, "application/json")], json).into_response()
    }

    pub fn into_event_stream(self) -> Response {
        (
            [(header::CONTENT_TYPE, "text/event-stream")],
            Body::new(self),
        )
            .into_response()
    }
}

impl hyper::body::Body for ResponseReceiver {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let part = match self.first_part.take() {
            Some(part) => Some(Ok(part)),
            None => std::task::ready!(self.receiver.poll_recv(context)),
        };
        Poll::Ready(part.map(|part| {
            // The status has been sent, so an error becomes an event. JSON has no raw line break.
            let data = part.unwrap_or_else(|error| error.to_json().to_string());
            Ok(Frame::data(format!("data: {data}\n\n").into()))
        }))
    }
}
