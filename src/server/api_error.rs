//! An error response in the format of OpenAI's API. Messages quote field names in backticks.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use charrnn::{Message, OptionName};
use serde_json::{Value, json};

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
    /// The invalid field of the request.
    field: Option<String>,
}

/// Returns the request field that sets a library option.
fn get_field_name(option: OptionName) -> &'static str {
    match option.0 {
        "length" => "max_tokens",
        "count" => "n",
        "pattern" => "match",
        name => name,
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
            field: None,
        }
    }

    /// Creates a 400 response whose message is the field's name followed by `problem`.
    pub fn from_invalid_field(field: &str, problem: impl AsRef<str>) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message: format!("`{field}` {}", problem.as_ref()),
            field: Some(field.to_owned()),
        }
    }

    /// Creates a 400 response from a library message, whose first option is the invalid one.
    pub fn from_message(message: &Message) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message: message.format_with(|option| format!("`{}`", get_field_name(option))),
            field: (message.list_options().next()).map(|option| get_field_name(option).to_owned()),
        }
    }

    pub fn with_prefix(mut self, prefix: &str) -> Self {
        self.message.insert_str(0, prefix);
        self
    }

    pub fn to_json(&self) -> Value {
        let error_type = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let error = json!({
            "message": self.message,
            "type": error_type,
            "param": self.field,
            "code": null,
        });
        json!({ "error": error })
    }
}

impl From<charrnn::Error> for ApiError {
    fn from(error: charrnn::Error) -> Self {
        use charrnn::Error::{OutOfMemory, Text, Usage};
        let status = match &error {
            Usage(message) | Text(message) => return Self::from_message(message),
            OutOfMemory(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        // The options that these errors name are flags of `charrnn serve`.
        let message = error.to_message().format_with(crate::cli::format_flag);
        Self::new(status, message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, axum::Json(self.to_json())).into_response()
    }
}
