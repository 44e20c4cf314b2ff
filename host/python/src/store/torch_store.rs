//! PyTorch's store, with a limit on every wait.
//!
//! Its client waits for a frozen server for ever, and no signal ends that wait. So a thread makes the calls, and is
//! left behind if one does not return.

use std::cell::OnceCell;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bucketline::adapter::collectives::{Error, Store, check_interrupt};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// Between two looks for Ctrl-C.
const SLICE: Duration = Duration::from_millis(50);
/// What a call may take even at the end of the meeting's time, so that a late rank is not blamed on the store.
const LEAST_WAIT: Duration = Duration::from_secs(2);

/// The fields of the package's `Server`.
#[derive(FromPyObject)]
pub struct Server {
    address: String,
    process: String,
}

enum Request {
    Set(String, Vec<u8>),
    Get(String),
    Stop,
}

struct Failure {
    text: String,
    is_disconnected: bool,
}

type Answer = Result<Option<Vec<u8>>, Failure>;

/// For one meeting. It must be used and dropped without the GIL.
pub struct TorchStore {
    requests: Sender<Request>,
    answers: Receiver<Answer>,
    thread: Option<JoinHandle<()>>,
    server: Option<Server>,
    since: Instant,
    timeout: Duration,
    /// Why a call was given up. The thread may still be in it, so later calls fail in the same way.
    abandoned: OnceCell<String>,
}

impl TorchStore {
    pub fn start(store: Py<PyAny>, server: Option<Server>, timeout: Duration) -> Result<Self, Error> {
        let ((requests, asked), (answered, answers)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::Builder::new().name("bucketline-store".into());
        let thread = thread.spawn(move || serve(&store, &asked, &answered));
        let thread =
            thread.map_err(|error| Error::System(format!("could not start a thread for the store: {error}")))?;
        let (since, abandoned) = (Instant::now(), OnceCell::new());
        Ok(Self { requests, answers, thread: Some(thread), server, since, timeout, abandoned })
    }

    fn call(&self, request: Request) -> Result<Option<Vec<u8>>, String> {
        if let Some(cause) = self.abandoned.get() {
            return Err(cause.clone());
        }
        // If the thread has ended, waiting for the answer says so.
        let _ = self.requests.send(request);
        let asked = Instant::now();
        let cause = loop {
            match self.answers.recv_timeout(SLICE) {
                Ok(answer) => return answer.map_err(|failure| self.explain(failure)),
                Err(RecvTimeoutError::Disconnected) => break "Python is shutting down".into(),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Err(interrupt) = check_interrupt() {
                break interrupt.to_string();
            }
            if self.since.elapsed() >= self.timeout && asked.elapsed() >= LEAST_WAIT {
                break self.explain_silence();
            }
        };
        Err(self.abandoned.get_or_init(|| cause).clone())
    }

    fn explain(&self, Failure { text, is_disconnected }: Failure) -> String {
        match &self.server {
            Some(Server { address, process }) if is_disconnected => format!(
                "the connection to {address} is lost, so {process} died or exited, unless another process serves the \
                 store there ({})",
                text.lines().next().unwrap_or_default()
            ),
            _ => text,
        }
    }

    fn explain_silence(&self) -> String {
        let seconds = self.timeout.as_secs_f32();
        match &self.server {
            Some(Server { address, process }) => format!(
                "{address} did not answer within {seconds} s, so {process} is frozen or cannot be reached, unless \
                 another process serves the store there"
            ),
            None => format!("it did not answer within {seconds} s"),
        }
    }
}

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.call(Request::Set(key.into(), value.into())).map(drop)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        self.call(Request::Get(key.into()))
    }
}

impl Drop for TorchStore {
    fn drop(&mut self) {
        let _ = self.requests.send(Request::Stop);
        if let Some(thread) = self.thread.take().filter(|_| self.abandoned.get().is_none()) {
            let _ = thread.join();
        }
    }
}

fn serve(store: &Py<PyAny>, requests: &Receiver<Request>, answers: &Sender<Answer>) {
    for request in requests.iter().take_while(|request| !matches!(request, Request::Stop)) {
        let answer = |py: Python<'_>| {
            perform(store.bind(py), request).map_err(|error| Failure {
                is_disconnected: error.get_type(py).name().is_ok_and(|name| name == "DistNetworkError"),
                text: error.to_string(),
            })
        };
        if Python::try_attach(answer).is_none_or(|answer| answers.send(answer).is_err()) {
            return;
        }
    }
}

fn perform(store: &Bound<'_, PyAny>, request: Request) -> PyResult<Option<Vec<u8>>> {
    match request {
        Request::Set(key, value) => store.call_method1("set", (key, PyBytes::new(store.py(), &value))).map(|_| None),
        Request::Get(key) => {
            let is_set = store.call_method1("check", ([&key],))?.is_truthy()?;
            is_set.then(|| store.call_method1("get", (key,))?.extract()).transpose()
        }
        Request::Stop => Ok(None),
    }
}
