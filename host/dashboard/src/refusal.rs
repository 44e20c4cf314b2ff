//! The API's errors.

use axum::Json;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

/// Why a request is refused. The client gets it as `{"error": "the cause"}`.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("no token: send the header `Authorization: Bearer TOKEN`, with the token from the dashboard's URL")]
    NoToken,
    #[error("wrong token: each run has a new one, in the dashboard's URL, unless BUCKETLINE_TOKEN sets it")]
    WrongToken,
    #[error("the view token can only read; this request needs the full token")]
    ViewOnly,
    #[error("there is nothing at {0}")]
    NoSuchPath(String),
    #[error("this route does not take {0}; the Allow header lists what it takes")]
    WrongMethod(Method),
    #[error("a model's number is a whole number from 0; GET /api/v1/models lists them")]
    BadModelNumber,
    #[error("there is no model {0}, or the job is done with it; GET /api/v1/models lists the models")]
    NoSuchModel(usize),
    #[error("the query {0:?} is not last=N, with N a whole number from 0")]
    BadStepsQuery(String),
    #[error("{0} clients already follow events, which is the limit; close one or try again later")]
    TooManyEventClients(usize),
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self {
            Self::NoToken | Self::WrongToken => StatusCode::UNAUTHORIZED,
            Self::ViewOnly => StatusCode::FORBIDDEN,
            Self::NoSuchPath(_) | Self::NoSuchModel(_) => StatusCode::NOT_FOUND,
            Self::WrongMethod(_) => StatusCode::METHOD_NOT_ALLOWED,
            Self::BadModelNumber | Self::BadStepsQuery(_) => StatusCode::BAD_REQUEST,
            Self::TooManyEventClients(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(json!({ "error": self.to_string() }))).into_response()
    }
}
