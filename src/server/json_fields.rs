//! Extracts a request's JSON object, and reads it field by field so that errors name their field.

use std::ops::RangeInclusive;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::api_error::ApiError;
use super::limits::{MAX_BODY_BYTES, READ_TIMEOUT};
use crate::cli::terminal::{format_bytes, format_count};

/// An error message quotes an invalid value up to this length.
const MAX_QUOTED_BYTES: usize = 40;

/// The fields that have not been taken yet. A null field counts as absent. Unlike `axum::Json`,
/// this accepts any `Content-Type`, so that `curl -d` works.
pub struct JsonFields(Map<String, Value>);

impl<State: Send + Sync> FromRequest<State> for JsonFields {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &State) -> Result<Self, ApiError> {
        let body = tokio::time::timeout(READ_TIMEOUT, Bytes::from_request(request, state)).await;
        let body = body.map_err(|_| {
            let message = format!("the body did not arrive within {READ_TIMEOUT:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })?;
        let bytes = body.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                let limit = format_bytes(MAX_BODY_BYTES);
                ApiError::new(status, format!("the body exceeds {limit}"))
            }
            status => ApiError::new(status, rejection.body_text()),
        })?;
        serde_json::from_slice(&bytes).map(Self).map_err(|error| {
            let message = format!("the body is not a JSON object: {error}");
            ApiError::new(StatusCode::BAD_REQUEST, message)
        })
    }
}

impl JsonFields {
    /// Takes the field `name`. If `convert` fails, the error says that it must be `expected`.
    pub fn take_with<T>(
        &mut self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        let Some(value) = self.0.shift_remove(name).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        convert(&value).map(Some).ok_or_else(|| {
            let mut problem = format!("must be {expected}");
            let json = value.to_string();
            if json.len() <= MAX_QUOTED_BYTES {
                problem += &format!(", not {json}");
            }
            ApiError::from_invalid_field(name, problem)
        })
    }

    pub fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, ApiError> {
        self.take_with(name, expected, |value| T::deserialize(value).ok())
    }

    pub fn take_string(&mut self, name: &str) -> Result<Option<String>, ApiError> {
        self.take(name, "a string")
    }

    pub fn take_number(&mut self, name: &str) -> Result<Option<f32>, ApiError> {
        self.take(name, "a number")
    }

    /// Takes a Boolean, which is false by default.
    pub fn take_flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name, "true or false")?.unwrap_or(false))
    }

    pub fn take_integer(
        &mut self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>, ApiError> {
        let expected = match (range.start(), *range.end()) {
            (min, usize::MAX) => format!("a whole number of at least {min}"),
            (min, max) => format!("a whole number from {min} to {}", format_count(max)),
        };
        self.take_with(name, &expected, |value| {
            let integer = usize::try_from(value.as_u64()?).ok();
            integer.filter(|integer| range.contains(integer))
        })
    }

    /// Rejects any remaining field, since a misspelt one would otherwise be silently ignored.
    pub fn reject_unknown_fields(self) -> Result<(), ApiError> {
        match self.0.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(ApiError::from_invalid_field(name, "is an unknown field")),
            None => Ok(()),
        }
    }
}
