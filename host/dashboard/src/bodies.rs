//! Reads requests' bodies, within limits.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use bucketline_core::{MAX_COMPONENT_BYTES, SwapRequest};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::refusal::Refusal;

const MAX_JSON_BYTES: usize = 1 << 20;
const MAX_JSON_DEPTH: usize = 32;
/// The longest component takes this long at 110 kB/s.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// A body whose declared length, if it has one, is within its limit.
pub(crate) struct Limited {
    body: Body,
    what: &'static str,
    max_bytes: usize,
}

impl Limited {
    pub(crate) fn component(body: Body) -> Result<Self, Refusal> {
        Self::new(body, "component", MAX_COMPONENT_BYTES)
    }

    fn new(body: Body, what: &'static str, max_bytes: usize) -> Result<Self, Refusal> {
        if body.size_hint().lower() > max_bytes as u64 {
            return Err(Refusal::BodyTooLong { what, max_bytes });
        }
        Ok(Self { body, what, max_bytes })
    }

    pub(crate) async fn read(self, pause: Duration) -> Result<Vec<u8>, Refusal> {
        let Self { body, what, max_bytes } = self;
        let too_slow = |_| Refusal::BodyTooSlow { pause, total: TIME_LIMIT };
        let reading = async {
            let (mut bytes, mut pieces) = (Vec::new(), body.into_data_stream());
            while let Some(piece) = timeout(pause, pieces.next()).await.map_err(too_slow)? {
                let piece = piece.map_err(|_| Refusal::BodyBroken)?;
                if piece.len() > max_bytes - bytes.len() {
                    return Err(Refusal::BodyTooLong { what, max_bytes });
                }
                bytes.extend_from_slice(&piece);
            }
            Ok(bytes)
        };
        timeout(TIME_LIMIT, reading).await.map_err(too_slow)?
    }
}

/// Reads JSON whatever the content type says, since `curl -d` calls everything a form.
pub(crate) async fn swap_request(body: Body, pause: Duration) -> Result<SwapRequest, Refusal> {
    let bytes = Limited::new(body, "JSON body", MAX_JSON_BYTES)?.read(pause).await?;
    // `curl -d @file` sends the byte order mark that some editors save.
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let mut request: Value = serde_json::from_slice(text).map_err(Refusal::NotJson)?;
    if depth(&request) > MAX_JSON_DEPTH {
        return Err(Refusal::JsonTooDeep(MAX_JSON_DEPTH));
    }
    // serde would take a list for an object's fields in order, hence these checks.
    let fields = request.as_object_mut().ok_or_else(|| Refusal::NotASwap("it is not an object".into()))?;
    for role in ["bucketing", "reduction"] {
        match fields.get_mut(role) {
            Some(name @ Value::String(_)) => *name = json!({ "name": name }),
            None | Some(Value::Null | Value::Object(_)) => {}
            Some(_) => return Err(Refusal::NotASwap(format!("`{role}` is neither a name nor an object"))),
        }
    }
    serde_json::from_value(request).map_err(|error| Refusal::NotASwap(error.to_string()))
}

/// The recursion is bounded, as serde_json parses no deeper than 128 levels.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Middleware that tells a client not to reuse a connection on which a refused body may lie unread.
pub(crate) async fn close_if_refused(request: Request, next: Next) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = next.run(request).await;
    if has_body && !response.status().is_success() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
