//! Who may use the API.

use std::io;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::error::StartError;
use crate::refusal::Refusal;

/// The token that allows everything, and the one that can only read.
pub(crate) struct Tokens {
    full: String,
    view: Option<String>,
}

impl Tokens {
    pub(crate) fn new(full: Option<String>, view: Option<String>) -> Result<Self, StartError> {
        let full = match full {
            Some(token) => validated(token, "token")?,
            None => random_token()?,
        };
        let view = view.map(|token| validated(token, "view token")).transpose()?;
        if view.as_ref() == Some(&full) {
            return Err(StartError::SameTokens);
        }
        Ok(Self { full, view })
    }

    pub(crate) fn full(&self) -> &str {
        &self.full
    }
}

/// Which token a request came with. [`require`] adds it to the request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Full,
    View,
}

/// Middleware that lets a request through only if its token allows it.
pub(crate) async fn require(
    State(tokens): State<Arc<Tokens>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let offered = bearer_token(request.headers()).ok_or(Refusal::NoToken)?;
    let is_offered = |token: &str| bool::from(token.as_bytes().ct_eq(offered));
    let access = match (is_offered(&tokens.full), tokens.view.as_deref().is_some_and(is_offered)) {
        (true, _) => Access::Full,
        (false, true) if request.method().is_safe() => Access::View,
        (false, true) => return Err(Refusal::ViewOnly),
        (false, false) => return Err(Refusal::WrongToken),
    };
    request.extensions_mut().insert(access);
    Ok(next.run(request).await)
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"Bearer ";
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then(|| token.trim_ascii())
}

fn validated(token: String, which: &'static str) -> Result<String, StartError> {
    if token.is_empty() {
        return Err(StartError::EmptyToken { which });
    }
    // HTTP strips the spaces around a header's value.
    if token.trim_ascii() != token || !token.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err(StartError::UnsendableToken { which });
    }
    Ok(token)
}

fn random_token() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
