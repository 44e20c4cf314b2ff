//! Answers that may be long: they are made off the server's thread, and the memory that they hold is bounded.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::refusal::Refusal;
use crate::server::StopSignal;
use crate::workers::Workers;

/// So that viewers, however many, take few cores from the job.
const MAX_AT_ONCE: usize = 2;
/// Over all answers that clients have not read to their end, each rounded down.
const MAX_UNREAD_MIB: usize = 256;

pub(crate) struct Answers {
    workers: Workers,
    unread_mib: Arc<Semaphore>,
}

/// Gives its room back once it has been sent, or its client has left.
struct Unread {
    json: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

impl Answers {
    pub(crate) fn new(stop: StopSignal) -> Self {
        Self {
            workers: Workers::new("readings", MAX_AT_ONCE, stop),
            unread_mib: Arc::new(Semaphore::new(MAX_UNREAD_MIB)),
        }
    }

    /// For an answer that takes long, but is short.
    pub(crate) async fn text(
        &self,
        make: impl FnOnce() -> Result<String, Refusal> + Send + 'static,
    ) -> Result<String, Refusal> {
        self.workers.wait().await?.run(make).await
    }

    pub(crate) async fn json<T: Serialize>(
        &self,
        make: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<Response, Refusal> {
        let serialise =
            move || Ok(serde_json::to_vec(&make()?).expect("answers hold no map with keys other than strings"));
        let mut json = self.workers.wait().await?.run(serialise).await?;
        json.shrink_to_fit();
        let room = Arc::clone(&self.unread_mib).try_acquire_many_owned((json.len() >> 20).min(MAX_UNREAD_MIB) as u32);
        let unread = Unread { json, _room: room.map_err(|_| Refusal::TooMuchUnread(MAX_UNREAD_MIB))? };
        Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(unread)).into_response())
    }
}
