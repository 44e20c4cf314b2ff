//! Carries log lines to Python's `logging`. They wait in a queue, because background threads never take the GIL.

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use pyo3::prelude::*;

const MAX_QUEUED: usize = 1024;

struct Queue(Mutex<Vec<(Level, String)>>);

static QUEUE: Queue = Queue(Mutex::new(Vec::new()));

impl Log for Queue {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("bucketline")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let mut lines = self.0.lock();
            if lines.len() < MAX_QUEUED {
                lines.push((record.level(), record.args().to_string()));
            }
        }
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&QUEUE).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

pub fn forward(py: Python<'_>) -> PyResult<()> {
    let lines = std::mem::take(&mut *QUEUE.0.lock());
    for (level, line) in lines {
        let method = match level {
            Level::Error => "error",
            Level::Warn => "warning",
            Level::Info => "info",
            Level::Debug | Level::Trace => "debug",
        };
        py.import("logging")?.call_method1("getLogger", ("bucketline",))?.call_method1(method, ("%s", line))?;
    }
    Ok(())
}
