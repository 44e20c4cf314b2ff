//! A guest's log reaches the `log` crate, capped.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use bucketline_reducer::Bucketing;
use log::{LevelFilter, Log, Metadata, Record};

use crate::support::{misfit, uniform};

/// Keeps the lines of the policy `flood-log`, since other tests log meanwhile.
struct Recorder(Mutex<Vec<(ThreadId, String)>>);

impl Log for Recorder {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == "bucketline::policy"
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata())
            && let Some(line) = record.args().to_string().strip_prefix("flood-log: ")
        {
            self.0.lock().unwrap().push((thread::current().id(), line.into()));
        }
    }

    fn flush(&self) {}
}

#[test]
fn lines_are_capped_cleaned_and_logged_on_the_callers_thread() {
    static RECORDER: Recorder = Recorder(Mutex::new(Vec::new()));
    log::set_logger(&RECORDER).unwrap();
    log::set_max_level(LevelFilter::Info);

    assert_eq!(misfit("flood-log").plan(&uniform(1, 4)).unwrap(), [[0]]);

    let lines = RECORDER.0.lock().unwrap();
    assert_eq!(lines.len(), 65);
    assert_eq!(lines[0].1, format!("line 0 {}…", "€".repeat(339)));
    assert_eq!(lines[64].1, "936 more lines were dropped");
    assert!(lines.iter().all(|&(thread, _)| thread == thread::current().id()));
}
