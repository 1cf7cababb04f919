//! The router, and the handler of each path.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use charrnn::{Model, Novelty};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::access_control::{HostOriginFilter, filter_request};
use super::api_error::ApiError;
use super::completion_request::CompletionRequest;
use super::completions::{CompletionJob, MODEL_ID};
use super::inspection::InspectionRequest;
use super::json_fields::JsonFields;
use super::limits::{MAX_BODY_BYTES, MAX_OPEN_REQUESTS};
use super::playground;
use super::response::ResponseReceiver;
use super::scheduler::Scheduler;

/// The page may load only its own files, run no inline script, and appear in no frame.
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'";
/// This header changes when the server restarts, which tells the page to fetch the model again.
const INSTANCE_HEADER: HeaderName = HeaderName::from_static("charrnn-instance");

/// The state that all handlers share. It lives until the process ends.
pub struct ServerState {
    pub model: &'static Model,
    /// The items that no completion may return.
    pub novelty: Option<&'static Novelty>,
    pub scheduler: &'static Scheduler,
    pub request_permits: Arc<Semaphore>,
    pub instance_id: String,
}

type SharedState = &'static ServerState;

/// Admits a request. It is extracted before the body, so a rejected body is never read.
struct RequestPermit(OwnedSemaphorePermit);

impl FromRequestParts<SharedState> for RequestPermit {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, state: &SharedState) -> Result<Self, ApiError> {
        let permit = state.request_permits.clone().try_acquire_owned();
        permit.map(Self).map_err(|_| {
            let message = format!("{MAX_OPEN_REQUESTS} requests are open; retry shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        })
    }
}

pub fn build_router(state: SharedState, filter: HostOriginFilter) -> Router {
    let mut router = Router::new()
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(get_model))
        .route("/v1/completions", post(create_completion))
        .route("/playground/model", get(describe_model))
        .route("/playground/inspect", post(inspect_text));
    for file in playground::FILES {
        let response = ([(header::CONTENT_TYPE, file.media_type)], file.contents);
        router = router.route(file.path, get(response));
    }
    router
        .fallback(async |method, uri| reject_route(StatusCode::NOT_FOUND, method, uri))
        .method_not_allowed_fallback(async |method, uri| {
            reject_route(StatusCode::METHOD_NOT_ALLOWED, method, uri)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(
            Arc::new(filter),
            filter_request,
        ))
        .layer(middleware::map_response_with_state(
            state,
            add_common_headers,
        ))
        .with_state(state)
}

async fn add_common_headers(State(state): State<SharedState>, response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // The next server on this port may have another model.
        (header::CACHE_CONTROL, "no-store"),
        (INSTANCE_HEADER, &state.instance_id),
    ];
    (headers, response).into_response()
}

fn reject_route(status: StatusCode, method: Method, uri: Uri) -> ApiError {
    let path = uri.path();
    let message =
        format!("there is no {method} {path}; the API is POST /v1/completions and GET /v1/models");
    ApiError::new(status, message)
}

fn describe_api_model() -> Value {
    json!({ "id": MODEL_ID, "object": "model", "created": 0, "owned_by": MODEL_ID })
}

async fn list_models() -> Json<Value> {
    Json(json!({ "object": "list", "data": [describe_api_model()] }))
}

async fn get_model(Path(id): Path<String>) -> Result<Json<Value>, ApiError> {
    if id != MODEL_ID {
        let message = format!("there is no model {id:?}; the only model is {MODEL_ID:?}");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    Ok(Json(describe_api_model()))
}

async fn create_completion(
    State(state): State<SharedState>,
    RequestPermit(permit): RequestPermit,
    fields: JsonFields,
) -> Result<Response, ApiError> {
    let request = CompletionRequest::parse(fields, state.model)?;
    let is_streamed = request.is_streamed;
    let cost = request.estimate_cost(state.model);
    let mut job = CompletionJob::new(request, state.model, state.novelty);
    let receiver = (state.scheduler).submit(cost, move |worker, context| job.run(worker, context));
    let receiver = ResponseReceiver::wait_for_first_part(receiver, permit).await?;
    Ok(match is_streamed {
        true => receiver.into_event_stream(),
        false => receiver.into_json(),
    })
}

async fn describe_model(State(state): State<SharedState>) -> Json<Value> {
    Json(playground::describe_model(state.model))
}

async fn inspect_text(
    State(state): State<SharedState>,
    RequestPermit(permit): RequestPermit,
    fields: JsonFields,
) -> Result<Response, ApiError> {
    let request = InspectionRequest::parse(fields, state.model)?;
    let cost = request.estimate_cost();
    let receiver =
        (state.scheduler).submit(cost, move |worker, context| request.run(worker, context));
    let receiver = ResponseReceiver::wait_for_first_part(receiver, permit).await?;
    Ok(receiver.into_json())
}
