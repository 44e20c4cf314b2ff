//! The API's errors.

use std::io;
use std::time::Duration;

use axum::Json;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bucketline_core::Refusal as PolicyRefusal;
use bucketline_telemetry::RecordError;
use schemars::JsonSchema;
use serde::Serialize;

const SWAP_EXAMPLE: &str =
    r#"send one such as {"bucketing": {"name": "size-cap", "config": {"cap_mb": 5}}, "reduction": "mean"}"#;

/// Why a request is refused. The client gets it as `{"error": "the cause"}`.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("no token: send the header `Authorization: Bearer TOKEN`, with the token from the dashboard's URL")]
    NoToken,
    #[error("wrong token: each run has a new one, in the dashboard's URL, unless BUCKETLINE_TOKEN sets it")]
    WrongToken,
    #[error("the view token can only read; this request needs the full token")]
    ViewOnly,
    #[error("another run now answers at this address; GET /api/v1/models gives its identity")]
    OtherRun,
    #[error("there is nothing at {0}")]
    NoSuchPath(String),
    #[error("this route does not take {0}; the Allow header lists what it takes")]
    WrongMethod(Method),
    #[error("a model's number is a whole number from 0; GET /api/v1/models lists them")]
    BadModelNumber,
    #[error("there is no model {0}, or the job is done with it; GET /api/v1/models lists the models")]
    NoSuchModel(usize),
    #[error("the query {query:?} does not fit this route, which takes {takes}")]
    BadQuery { query: String, takes: &'static str },
    #[error("there is no plan {0}, or it is no longer kept")]
    NoSuchPlan(u64),
    #[error("swap {0} was not applied, or its plans are no longer kept")]
    NoSuchSwap(u64),
    #[error("there is no step {0}, or it is no longer kept; GET /api/v1/models gives the first and the last")]
    NoSuchStep(u64),
    #[error("there is no rank {0} in this job")]
    NoSuchRank(usize),
    #[error("this is the record of a run, not a running job, so nothing can be changed")]
    OnlyARecord,
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error("{0} MiB of long answers are still being read by clients, which is the limit; ask for less, or later")]
    TooMuchUnread(usize),
    #[error("{0} clients already follow events, which is the limit; close one or try again later")]
    TooManyEventClients(usize),
    #[error("the policy's name in the path is not UTF-8")]
    BadPolicyName,
    #[error("the {what} is longer than the limit of {} MiB; send a shorter one", max_bytes >> 20)]
    BodyTooLong { what: &'static str, max_bytes: usize },
    #[error("the body paused for {} s, or took over {} s in all; send it again", pause.as_secs(), total.as_secs())]
    BodyTooSlow { pause: Duration, total: Duration },
    #[error("the body broke off before its end; send it again")]
    BodyBroken,
    #[error("the body cannot be read as JSON: {0}; {SWAP_EXAMPLE}")]
    NotJson(serde_json::Error),
    #[error("the body is nested deeper than the limit of {0} levels; flatten the config")]
    JsonTooDeep(usize),
    #[error("the body does not describe a swap: {0}; {SWAP_EXAMPLE}")]
    NotASwap(String),
    #[error("{limit} {what} are already under way, which is the limit; try again later")]
    TooManyPending { what: &'static str, limit: usize },
    #[error("the host cannot start a thread for this request: {0}; try again later")]
    NoThread(io::Error),
    #[error("this request met a bug in bucketline; the job's stderr has the details")]
    Panicked,
    #[error("the dashboard stopped before this request was done")]
    Stopping,
    #[error(transparent)]
    Policy(#[from] PolicyRefusal),
}

/// Why a request was refused.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub(crate) struct ErrorBody {
    error: String,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self {
            Self::NoToken | Self::WrongToken => StatusCode::UNAUTHORIZED,
            Self::ViewOnly => StatusCode::FORBIDDEN,
            Self::NoSuchPath(_)
            | Self::NoSuchModel(_)
            | Self::NoSuchPlan(_)
            | Self::NoSuchSwap(_)
            | Self::NoSuchStep(_)
            | Self::NoSuchRank(_)
            | Self::Policy(PolicyRefusal::Unknown(_)) => StatusCode::NOT_FOUND,
            Self::OtherRun => StatusCode::PRECONDITION_FAILED,
            Self::WrongMethod(_) => StatusCode::METHOD_NOT_ALLOWED,
            Self::BadModelNumber
            | Self::BadQuery { .. }
            | Self::BadPolicyName
            | Self::BodyBroken
            | Self::NotJson(_)
            | Self::JsonTooDeep(_)
            | Self::NotASwap(_) => StatusCode::BAD_REQUEST,
            Self::BodyTooSlow { .. } => StatusCode::REQUEST_TIMEOUT,
            Self::OnlyARecord | Self::Policy(PolicyRefusal::Conflict(_)) => StatusCode::CONFLICT,
            Self::BodyTooLong { .. } | Self::Policy(PolicyRefusal::TooLarge(_)) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Policy(PolicyRefusal::Invalid(_)) => StatusCode::UNPROCESSABLE_ENTITY,
            Self::TooManyPending { .. } | Self::TooMuchUnread(_) | Self::Policy(PolicyRefusal::Busy(_)) => {
                StatusCode::TOO_MANY_REQUESTS
            }
            Self::NoThread(_) | Self::Panicked | Self::Record(_) | Self::Policy(PolicyRefusal::Host(_)) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Self::TooManyEventClients(_) | Self::Stopping => StatusCode::SERVICE_UNAVAILABLE,
        };
        let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(ErrorBody { error: self.to_string() })).into_response()
    }
}
