//! Writes a record from a thread of its own.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, mem, thread};

use bucketline_core::{JobRecord, Parameter};
use parking_lot::{Condvar, Mutex};

use super::file::create_beside_any_earlier;
use super::format::{Header, Line};
use crate::error::{Cause, RecordError};
use crate::event::Event;
use crate::health::JobHealth;
use crate::monitor::Monitor;
use crate::process_bound::ProcessBound;

/// The writer looks for events this often, so that the training thread never has to wake it.
const PERIOD: Duration = Duration::from_millis(200);
/// How long closing waits for a disk that does not answer.
const CLOSING_GRACE: Duration = Duration::from_secs(5);
/// In bucket timings. Beyond it steps and log lines are dropped, and beyond twice as much everything is.
const MAX_BACKLOG: usize = 1 << 20;
const WEIGHT_OF_ANY_EVENT: usize = 16;

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Unused,
    Open,
    Closing,
    Closed,
}

#[derive(Default)]
struct Backlog {
    events: Vec<Event>,
    weight: usize,
    lost: u64,
    phase: Phase,
}

impl Backlog {
    fn push(&mut self, event: &Event) {
        let (weight, limit) = match event {
            Event::Step(step) => (step.timing_count(), MAX_BACKLOG),
            Event::Log(line) => (line.text.len() / 64, MAX_BACKLOG),
            Event::Plan(plan) => (plan.buckets.iter().map(|bucket| bucket.parameters.len()).sum(), 2 * MAX_BACKLOG),
            Event::Swap(_) | Event::Incident(_) | Event::Fault(_) | Event::Skipped(_) => (0, 2 * MAX_BACKLOG),
        };
        match self.phase {
            Phase::Open if self.weight >= limit => self.lost += 1,
            Phase::Open => {
                self.weight += weight + WEIGHT_OF_ANY_EVENT;
                self.events.push(event.clone());
            }
            _ => {}
        }
    }
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    phase_changed: Condvar,
    health: OnceLock<Arc<JobHealth>>,
    job: OnceLock<Option<Arc<JobRecord>>>,
}

/// A run record that is being written. Dropping it closes it. In a forked child it does nothing.
pub struct Recorder {
    path: PathBuf,
    shared: ProcessBound<Arc<Shared>>,
}

impl Recorder {
    /// Makes the file at `path`, or under a numbered name beside it if that is taken. Whatever goes wrong later costs
    /// one warning and the rest of the record.
    pub fn create(
        path: &Path,
        model: &str,
        parameters: impl IntoIterator<Item = Parameter>,
    ) -> Result<Self, RecordError> {
        let start = || {
            let (path, file) = create_beside_any_earlier(path)?;
            Self::start(path, file, Header::new(model, parameters))
        };
        start().map_err(|error| RecordError { path: path.into(), cause: Cause::Create(error) })
    }

    fn start(path: PathBuf, file: impl Write + Send + 'static, header: Header) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let recorder = Self { path: path.clone(), shared: ProcessBound::new(Arc::clone(&shared)) };
        thread::Builder::new().name("bucketline-record".into()).spawn(move || {
            if let Err(error) = write_until_closed(&shared, BufWriter::new(file), header) {
                log::warn!("the run record {} ends here, but training goes on: {error}", path.display());
            }
            let _unwritten =
                mem::replace(&mut *shared.backlog.lock(), Backlog { phase: Phase::Closed, ..Backlog::default() });
            shared.phase_changed.notify_all();
        })?;
        Ok(recorder)
    }

    /// Where the record is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Records what `monitor` has seen before its first step, and all that it sees from now on.
    pub fn follow(&self, monitor: &Monitor) {
        let Some(shared) = self.shared.get() else { return };
        shared.health.get_or_init(|| Arc::clone(monitor.health()));
        shared.job.get_or_init(|| monitor.archive().job());
        let mut events = vec![Event::Plan(monitor.plan())];
        events.extend(monitor.swaps().into_iter().map(Event::Swap).chain(monitor.log().into_iter().map(Event::Log)));
        *shared.backlog.lock() = Backlog { events, phase: Phase::Open, ..Backlog::default() };
        shared.phase_changed.notify_all();
        let shared = ProcessBound::new(Arc::clone(shared));
        monitor.listen(move |event, _| {
            if let Some(shared) = shared.get() {
                shared.backlog.lock().push(event);
            }
        });
    }

    /// Waits until the rest is written, for a few seconds at most. A record that never followed a monitor is removed.
    pub fn close(&self) {
        let Some(shared) = self.shared.get() else { return };
        let mut backlog = shared.backlog.lock();
        match backlog.phase {
            Phase::Unused => {
                backlog.phase = Phase::Closed;
                shared.phase_changed.notify_all();
                let _ = fs::remove_file(&self.path);
            }
            Phase::Open => {
                backlog.phase = Phase::Closing;
                shared.phase_changed.notify_all();
                let is_closing = |backlog: &mut Backlog| backlog.phase == Phase::Closing;
                if shared.phase_changed.wait_while_for(&mut backlog, is_closing, CLOSING_GRACE).timed_out() {
                    log::warn!("the run record {} may lack its end, as its disk is slow", self.path.display());
                }
            }
            Phase::Closing | Phase::Closed => {}
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.close();
    }
}

fn write_until_closed(shared: &Shared, mut file: impl Write, header: Header) -> io::Result<()> {
    shared.phase_changed.wait_while(&mut shared.backlog.lock(), |backlog| backlog.phase == Phase::Unused);
    let mut opening = vec![Line::BucketlineRecord(header)];
    opening.extend(shared.job.get().cloned().flatten().map(Line::Job));
    let mut has_failed = false;
    loop {
        let Backlog { events, lost, phase, .. } = {
            let mut backlog = shared.backlog.lock();
            if opening.is_empty() && backlog.phase == Phase::Open {
                shared.phase_changed.wait_for(&mut backlog, PERIOD);
            }
            let phase = backlog.phase;
            mem::replace(&mut *backlog, Backlog { phase, ..Backlog::default() })
        };
        if phase == Phase::Closed {
            return Ok(());
        }
        // Written at once and not with the end, since a launcher soon kills the ranks that are left.
        let failure = shared.health.get().filter(|_| !has_failed).and_then(|health| health.failure());
        has_failed |= failure.is_some();
        let last = [
            (lost > 0).then_some(Line::Lost { events: lost }),
            failure.map(|cause| Line::Failure { cause }),
            (phase == Phase::Closing).then_some(Line::End {}),
        ];
        for line in opening.drain(..).chain(events.into_iter().map(Line::from)).chain(last.into_iter().flatten()) {
            serde_json::to_writer(&mut file, &line)?;
            file.write_all(b"\n")?;
        }
        file.flush()?;
        if phase == Phase::Closing {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufRead, BufReader};
    use std::sync::Arc;
    use std::thread;

    use bucketline_core::{BucketTiming, PlanRecord, RankTiming, StepRecord};

    use super::{Event, Header, Line, Monitor, Recorder};

    #[test]
    fn a_disk_that_does_not_answer_blocks_nothing_and_loses_only_steps() {
        const STEPS: u64 = 300;
        let (disk, file) = io::pipe().unwrap();
        let recorder = Recorder::start("pipe".into(), file, Header::new("Net", [])).unwrap();
        let monitor = Monitor::new(PlanRecord::default());
        recorder.follow(&monitor);
        for step in 0..STEPS {
            let ranks = vec![RankTiming { buckets: vec![BucketTiming::default(); 10_000], ..RankTiming::default() }];
            monitor.publish(Event::Step(Arc::new(StepRecord { step, ranks, ..StepRecord::default() })));
        }
        monitor.publish(Event::Plan(Arc::new(PlanRecord { version: 1, ..PlanRecord::default() })));

        let closing = thread::spawn(move || drop(recorder));
        let (mut written, mut lost, mut plans) = (0, 0, 0);
        for line in BufReader::new(disk).lines().map(Result::unwrap) {
            if line.starts_with("{\"step\"") {
                written += 1;
            } else if let Some(Line::Lost { events }) = Line::parse(line.as_bytes()).unwrap() {
                lost += events;
            }
            plans += u32::from(line.starts_with("{\"plan\""));
        }
        closing.join().unwrap();
        assert!(lost > 0);
        assert_eq!((written + lost, plans), (STEPS, 2));
    }
}
