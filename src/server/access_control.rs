//! Rejects cross-site requests and DNS rebinding, and implements CORS for the allowed origins.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::api_error::ApiError;

/// Parses a value of `--allow-origin` into the form in which browsers send it.
pub fn parse_origin(text: &str) -> Result<String, &'static str> {
    const EXPECTED: &str = "expected a scheme, a host and any port, as in http://localhost:5173";
    let uri: Uri = text.parse().map_err(|_| EXPECTED)?;
    let (Some(scheme), Some(host), "/") = (uri.scheme_str(), uri.host(), uri.path()) else {
        return Err(EXPECTED);
    };
    if host.contains('*') {
        return Err("wildcards are not supported; repeat the option for each origin");
    }
    Ok(match (scheme, uri.port_u16()) {
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    })
}

pub struct HostOriginFilter {
    /// The value of `--host`.
    pub host_name: String,
    pub address: IpAddr,
    pub allowed_origins: Vec<String>,
}

impl HostOriginFilter {
    /// The port is ignored, since a tunnel or a container may map it.
    fn is_own_host(&self, authority: &Authority) -> bool {
        let host = authority.host().trim_matches(['[', ']']);
        match host.parse::<IpAddr>() {
            // Unlike a name, an IP address cannot be rebound.
            Ok(ip) => ip.is_loopback() || ip == self.address || self.address.is_unspecified(),
            Err(_) => ["localhost", &self.host_name]
                .iter()
                .any(|name| host.eq_ignore_ascii_case(name)),
        }
    }

    /// Returns the `Origin` header if the request is cross-origin and allowed.
    fn check_headers(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
        let get_text = |name| Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()));
        let host = get_text(header::HOST).unwrap_or_default();
        if !host.parse().is_ok_and(|host| self.is_own_host(&host)) {
            let message = format!(
                "the Host {host:?} is not this server; use its address, or pass that name to --host"
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        }
        let origin = get_text(header::ORIGIN);
        let Some(origin) = origin.filter(|it| !it.eq_ignore_ascii_case(&format!("http://{host}")))
        else {
            return Ok(None);
        };
        if !(self.allowed_origins.iter()).any(|allowed| origin.eq_ignore_ascii_case(allowed)) {
            let message = format!("the Origin {origin:?} is not allowed; see --allow-origin");
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        }
        Ok(headers.get(header::ORIGIN).cloned())
    }
}

/// Allows the headers that the preflight request names. GET and POST are always allowed.
fn respond_to_preflight(request_headers: &HeaderMap) -> Response {
    let names = request_headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let allowed = names.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, allowed, ()).into_response()
}

pub async fn filter_request(
    State(filter): State<Arc<HostOriginFilter>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let Some(origin) = filter.check_headers(request.headers())? else {
        return Ok(next.run(request).await);
    };
    let response = match *request.method() {
        Method::OPTIONS => respond_to_preflight(request.headers()),
        _ => next.run(request).await,
    };
    let headers = [
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (header::VARY, HeaderValue::from_static("Origin")),
    ];
    Ok((headers, response).into_response())
}
