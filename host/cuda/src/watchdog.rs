//! Ends collectives that cannot finish. A kernel that waits for a dead rank would otherwise hang the device for good.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use bucketline_collectives::{Error, Lookout, RankState, Result, Sighting, check_interrupt, name_ranks};
use parking_lot::Mutex;

use crate::driver::{Event, Flag, allow_queries_during_capture};
use crate::nccl::Communicator;

const TICK: Duration = Duration::from_millis(50);
/// A rank that has left or given up may have done its part first, so a collective gets this long to finish.
const GRACE: Duration = Duration::from_secs(5);
/// A fault may show on the device just before the channel knows which rank died.
const TIME_TO_NAME: Duration = Duration::from_secs(1);

struct Watched {
    name: String,
    start: Event,
    /// Its end and what it has in use, once all of it is queued.
    end: Option<(Event, Box<dyn Send>)>,
    /// When the device was first seen to have reached it. Until then it waits for this rank's own work.
    running_since: Option<Instant>,
}

pub struct Watchdog {
    pub communicator: Communicator,
    /// Is set before the communicator is aborted, and by the device once it sees that another rank's has been.
    aborted: Flag,
    pub timeout: Mutex<Duration>,
    lookout: Lookout,
    unfinished: Mutex<VecDeque<Watched>>,
    failure: OnceLock<Error>,
}

impl Watchdog {
    /// Its thread ends when it is dropped.
    pub fn start(communicator: Communicator, aborted: Flag, lookout: Lookout, timeout: Duration) -> Result<Arc<Self>> {
        let (timeout, unfinished, failure) = (Mutex::new(timeout), Mutex::default(), OnceLock::new());
        let watchdog = Arc::new(Self { communicator, aborted, timeout, lookout, unfinished, failure });
        let weak = Arc::downgrade(&watchdog);
        let thread = thread::Builder::new().name("bucketline-nccl".into()).spawn(move || keep_watch(&weak));
        thread.map_err(|error| Error::System(format!("could not start the watchdog's thread: {error}")))?;
        Ok(watchdog)
    }

    /// Watches a collective that is about to be queued after `start`.
    pub fn watch(&self, name: &str, start: &Event) -> Result<()> {
        let watched = Watched { name: name.into(), start: start.clone(), end: None, running_since: None };
        self.unfinished.lock().push_back(watched);
        // Another thread may just have found none unfinished, and would abort without setting the flag.
        self.check()
    }

    /// Gives the last collective its `end`, and keeps what it has `in_use` until then.
    pub fn watch_until(&self, end: &Event, in_use: Box<dyn Send>) -> Result<()> {
        if let Some(last) = self.unfinished.lock().back_mut() {
            last.end = Some((end.clone(), in_use));
        }
        self.is_idle().map(drop)
    }

    /// Forgets the collectives that have ended well, and says whether that was all of them.
    pub fn is_idle(&self) -> Result<bool> {
        // Dropped after the lock, since letting go of a tensor can run any code.
        let mut done = Vec::new();
        let mut unfinished = self.unfinished.lock();
        while unfinished.front().and_then(|oldest| oldest.end.as_ref()).map_or(Ok(false), |(end, _)| end.is_done())?
            && !self.aborted.is_set()
        {
            done.push(unfinished.pop_front());
        }
        Ok(unfinished.is_empty())
    }

    /// Fails if the communicator has been aborted, here or as far as the device has seen on another rank.
    pub fn check(&self) -> Result<()> {
        if self.aborted.is_set() && self.failure.get().is_none() {
            let name = self.unfinished.lock().front().map_or("a collective".into(), |oldest| oldest.name.clone());
            self.fail_aloud(self.explain(&name, "it was aborted on another rank"));
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether it was aborted for a fault or with work unfinished, and not merely closed.
    pub fn cut_work_short(&self) -> bool {
        self.aborted.is_set()
    }

    /// Aborts the communicator, and returns the first cause of that.
    pub fn fail(&self, error: Error) -> Error {
        let is_interrupt = matches!(error, Error::Interrupted);
        let first = self.failure.get_or_init(|| if is_interrupt { Error::Broken(error.into()) } else { error }).clone();
        if !matches!(first, Error::Closed) || !self.is_idle().unwrap_or(false) {
            self.aborted.set();
        }
        self.communicator.abort();
        if is_interrupt { Error::Interrupted } else { first }
    }

    /// The same, for a fault that the trainer may hear of only after it has used the results.
    fn fail_aloud(&self, error: Error) {
        if self.failure.set(error.clone()).is_ok() {
            log::error!("{error}. Its results, and those of later collectives, are NaN");
            self.fail(error);
        }
    }

    /// Polls `is_done` until it holds. Between polls, `on_delay` is told now and then since when that has gone on.
    pub fn poll(&self, is_done: impl Fn() -> Result<bool>, on_delay: impl Fn(Instant) -> Result<()>) -> Result<()> {
        let since = Instant::now();
        let mut checked = since;
        while !is_done()? {
            match since.elapsed() {
                waited if waited < Duration::from_millis(2) => thread::yield_now(),
                waited => thread::sleep((waited / 32).min(Duration::from_millis(2))),
            }
            if checked.elapsed() >= TICK {
                checked = Instant::now();
                self.check().and_then(|()| check_interrupt()).and_then(|()| on_delay(since))?;
            }
        }
        // An aborted collective ends too.
        self.check()
    }

    /// Waits until the communicator's last call has taken effect, which may need the other ranks.
    pub fn await_ready(&self, name: &str) -> Result<()> {
        self.poll(|| self.is_ready(name), |since| self.judge(name, since)).map_err(|error| self.fail(error))
    }

    fn is_ready(&self, name: &str) -> Result<bool> {
        self.communicator.is_ready().or_else(|error| {
            self.check()?;
            Err(self.explain(name, &error.to_string()))
        })
    }

    /// The error for a `symptom` on the device, with the rank that caused it if that can be seen.
    fn explain(&self, name: &str, symptom: &str) -> Error {
        let noticed = Instant::now();
        let cause = loop {
            let sightings = self.lookout.sightings();
            if let Some(cause) = blame_the_dead(&sightings) {
                break cause;
            }
            if noticed.elapsed() >= TIME_TO_NAME {
                break blame_the_absent(&sightings).map_or(symptom.into(), |absent| format!("{absent}; {symptom}"));
            }
            thread::sleep(TICK);
        };
        Error::Peer { call: name.into(), cause }
    }

    /// Fails if what has been waiting `since` then is not to be expected any more.
    fn judge(&self, name: &str, since: Instant) -> Result<()> {
        let (sightings, waited, timeout) = (self.lookout.sightings(), since.elapsed(), *self.timeout.lock());
        let late = || {
            let stalest = sightings.iter().enumerate().max_by_key(|(_, sighting)| sighting.since);
            let hint =
                stalest.map(|(rank, last)| format!("; rank {rank} has been silent longest, since {}", last.place));
            format!("the devices did not finish it within {} s{}", timeout.as_secs_f32(), hint.unwrap_or_default())
        };
        let cause = blame_the_dead(&sightings)
            .or_else(|| blame_the_absent(&sightings).filter(|_| waited >= GRACE))
            .or_else(|| (waited >= timeout).then(late));
        cause.map_or(Ok(()), |cause| Err(Error::Peer { call: name.into(), cause }))
    }

    fn look(&self) -> Result<()> {
        self.is_idle()?;
        let (name, since) = {
            let mut unfinished = self.unfinished.lock();
            let Some(oldest) = unfinished.front_mut() else { return Ok(()) };
            if oldest.running_since.is_none() && oldest.start.is_done()? {
                oldest.running_since = Some(Instant::now());
            }
            // One that has not started is never late, but a death dooms it too.
            (oldest.name.clone(), oldest.running_since.unwrap_or_else(Instant::now))
        };
        self.is_ready(&name)?;
        self.judge(&name, since)
    }
}

fn blame(sightings: &[Sighting], state: RankState, fate: &str) -> Option<String> {
    let ranks: Vec<usize> = (0..sightings.len()).filter(|&rank| sightings[rank].state == state).collect();
    (!ranks.is_empty()).then(|| format!("{} {fate}", name_ranks(&ranks)))
}

fn blame_the_dead(sightings: &[Sighting]) -> Option<String> {
    blame(sightings, RankState::Dead, "died; look for the cause in the output there")
}

fn blame_the_absent(sightings: &[Sighting]) -> Option<String> {
    blame(sightings, RankState::Left, "exited or left the group")
        .or_else(|| blame(sightings, RankState::GaveUp, "gave up, after a timeout, an interrupt or an error there"))
}

fn keep_watch(watchdog: &Weak<Watchdog>) {
    allow_queries_during_capture();
    while let Some(watchdog) = watchdog.upgrade().filter(|watchdog| watchdog.check().is_ok()) {
        if let Err(error) = watchdog.look() {
            watchdog.fail_aloud(error);
        }
        drop(watchdog);
        thread::sleep(TICK);
    }
}
