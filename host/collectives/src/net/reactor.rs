//! A thread that runs network tasks, whatever the trainer's threads are doing.

use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::Result;
use crate::error::failed_to;

/// Dropping it ends the thread and its tasks, which closes their sockets.
pub struct Reactor {
    pub handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Reactor {
    pub fn start() -> Result<Self> {
        const NAME: &str = "bucketline-net";
        let start = || {
            let runtime = Builder::new_current_thread().enable_all().thread_name(NAME).build()?;
            let (handle, (alive, dropped)) = (runtime.handle().clone(), oneshot::channel());
            let thread = thread::Builder::new().name(NAME.into()).spawn(move || {
                let _ = runtime.block_on(dropped);
                // A carrier's call may never return.
                runtime.shutdown_background();
            })?;
            std::io::Result::Ok(Self { handle, running: Some((alive, thread)) })
        };
        start().map_err(failed_to("start the network thread"))
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.running.take() {
            drop(alive);
            let _has_been_reported = thread.join();
        }
    }
}
