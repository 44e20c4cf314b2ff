//! Runs calls that may take seconds off the server's thread.

use std::sync::Arc;
use std::thread;

use tokio::select;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::refusal::Refusal;
use crate::server::StopSignal;

/// As much as a main thread has, since a call may run a guest.
const STACK_BYTES: usize = 8 << 20;

/// A limited number of places for one kind of call.
pub(crate) struct Workers {
    what: &'static str,
    limit: usize,
    places: Arc<Semaphore>,
    stop: StopSignal,
}

impl Workers {
    /// `what` names the calls, in the plural.
    pub(crate) fn new(what: &'static str, limit: usize, stop: StopSignal) -> Self {
        Self { what, limit, places: Arc::new(Semaphore::new(limit)), stop }
    }

    pub(crate) fn reserve(&self) -> Result<Worker, Refusal> {
        let place = Arc::clone(&self.places).try_acquire_owned();
        let place = place.map_err(|_| Refusal::TooManyPending { what: self.what, limit: self.limit })?;
        Ok(Worker { place, stop: self.stop.clone() })
    }

    /// Waits for a place, in turn, where [`Self::reserve`] would refuse.
    pub(crate) async fn wait(&self) -> Result<Worker, Refusal> {
        let place = Arc::clone(&self.places).acquire_owned().await.map_err(|_| Refusal::Stopping)?;
        Ok(Worker { place, stop: self.stop.clone() })
    }
}

/// The right to make one call.
pub(crate) struct Worker {
    place: OwnedSemaphorePermit,
    stop: StopSignal,
}

impl Worker {
    /// The thread is detached, as tokio's blocking pool would make a stop wait for it. The call keeps its place until
    /// it returns, even if its client has left.
    pub(crate) async fn run<T: Send + 'static>(
        self,
        call: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let Self { place, stop } = self;
        let (sender, answer) = oneshot::channel();
        let work = move || {
            let outcome = call();
            // Before the answer, so that a client's next request finds the place free.
            drop(place);
            let _ = sender.send(outcome);
        };
        let builder = thread::Builder::new().name("bucketline-call".into()).stack_size(STACK_BYTES);
        builder.spawn(work).map_err(Refusal::NoThread)?;
        select! {
            biased;
            outcome = answer => outcome.unwrap_or(Err(Refusal::Panicked)),
            () = stop.raised() => Err(Refusal::Stopping),
        }
    }
}
