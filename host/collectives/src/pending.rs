//! The result of work that another thread does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::deadlock::{Activity, Watch};
use crate::interrupt::{SLICE, check_interrupt};
use crate::wait_clock::Waiting;
use crate::{Error, Result};

enum State<T> {
    Running,
    Done(Result<T>),
    Taken,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    done: Condvar,
}

/// A result that will come. Dropping it does not stop the work.
pub struct Pending<T> {
    shared: Arc<Shared<T>>,
    /// Of the channel that the work is queued on, if it is.
    activity: Option<Arc<Activity>>,
}

/// The working thread's end of a [`Pending`]. Dropped unresolved, it reports [`Error::Closed`].
pub(crate) struct Promise<T>(Arc<Shared<T>>);

pub(crate) fn promise<T>() -> (Promise<T>, Pending<T>) {
    let shared = Arc::new(Shared { state: Mutex::new(State::Running), done: Condvar::new() });
    (Promise(Arc::clone(&shared)), Pending { shared, activity: None })
}

impl<T> Promise<T> {
    pub fn resolve(self, result: Result<T>) {
        *self.0.state.lock() = State::Done(result);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if matches!(*state, State::Running) {
            *state = State::Done(Err(Error::Closed));
        }
        self.0.done.notify_all();
    }
}

impl<T: Send + 'static> Pending<T> {
    /// Runs `work` on a thread of its own, so that waiting for it can be interrupted.
    pub fn spawn(work: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let (promise, pending) = promise();
        // NCCL's search of a large topology needs more than Rust's default stack.
        let thread = std::thread::Builder::new().name("bucketline-load".into()).stack_size(8 << 20);
        thread.spawn(move || promise.resolve(contain(work))).map_err(crate::error::failed_to("start a thread"))?;
        Ok(pending)
    }
}

impl<T> Pending<T> {
    pub(crate) fn queued_on(self, activity: &Arc<Activity>) -> Self {
        Self { activity: Some(Arc::clone(activity)), ..self }
    }

    /// Whether the work has ended, well or badly.
    pub fn is_done(&self) -> bool {
        !matches!(*self.shared.state.lock(), State::Running)
    }

    /// Waits for the work, for `timeout` at most, and says whether it has ended. An interrupt leaves it running.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        let (start, mut watch) = (Instant::now(), Watch::default());
        let _waiting = self.activity.as_ref().and_then(|_| Waiting::begin());
        loop {
            let mut state = self.shared.state.lock();
            if matches!(*state, State::Running) {
                self.shared.done.wait_for(&mut state, SLICE.min(timeout.saturating_sub(start.elapsed())));
            }
            let done = !matches!(*state, State::Running);
            drop(state);
            if done || start.elapsed() >= timeout {
                return Ok(done);
            }
            check_interrupt()?;
            // A wait with a limit ends by itself.
            if let Some(activity) = self.activity.as_ref().filter(|_| timeout == Duration::MAX) {
                watch.wait_on(activity);
            }
        }
    }

    /// Waits for the result and takes it, which can be done once.
    pub fn take(&self) -> Result<T> {
        self.wait(Duration::MAX)?;
        match std::mem::replace(&mut *self.shared.state.lock(), State::Taken) {
            State::Done(result) => result,
            _ => Err(Error::Internal("a result was taken twice".into())),
        }
    }
}

/// Turns a panic in `work` into an error, so that it ends neither the process nor a thread that others wait for.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Error::Internal(text.unwrap_or("a panic").to_owned())
    })
}
