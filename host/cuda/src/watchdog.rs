//! Ends collectives that cannot finish. A kernel that waits for a dead rank would otherwise hang the device for good.
//!
//! An aborted NCCL kernel stops waiting and passes stale data on, with which another rank's ends as if all were well.
//! So a rank aborts only once each of the others has set a flag by which its device makes the results NaN.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use bucketline_collectives::{Error, RankObserver, Result, UnwarnedDevice, check_interrupt};
use bucketline_core::name_ranks;
use parking_lot::Mutex;

use crate::causes;
use crate::driver::{Event, Flag, allow_queries_during_capture};
use crate::nccl::Communicator;

const TICK: Duration = Duration::from_millis(50);
/// The least time from the announcement to the abort. A host that hangs up on a cut link looks dead just before its
/// ranks have set their flags.
const NOTICE: Duration = Duration::from_secs(1);
const CUT_OFF: &str = "some ranks on another host can no longer be heard";

struct Watched {
    name: String,
    start: Event,
    /// Its end and what it has in use, once all of it is queued.
    end: Option<(Event, Box<dyn Send>)>,
    /// When the device was first seen to have reached it. Until then it waits for this rank's own work.
    running_since: Option<Instant>,
}

impl Watched {
    fn has_ended(&self) -> Result<bool> {
        self.end.as_ref().map_or(Ok(false), |(end, _)| end.is_done())
    }
}

pub struct Watchdog {
    /// Until it is aborted or released.
    communicator: Mutex<Option<Arc<Communicator>>>,
    /// Is set before any rank's communicator is aborted.
    pub aborted: Flag,
    /// Until that flag is set, or no collective is left to need it.
    unwarned: Mutex<Option<UnwarnedDevice>>,
    /// Another rank may abort unheard. That harms no collective that has ended, so only a later one fails.
    is_cut_off: AtomicBool,
    pub timeout: Mutex<Duration>,
    observer: RankObserver,
    unfinished: Mutex<VecDeque<Watched>>,
    failure: OnceLock<Error>,
}

impl Watchdog {
    /// Its thread ends when it fails or is dropped.
    pub fn start(communicator: Arc<Communicator>, observer: RankObserver, timeout: Duration) -> Result<Arc<Self>> {
        let (aborted, communicator) = (Flag::new(communicator.context)?, Mutex::new(Some(communicator)));
        let (timeout, unfinished, failure) = (Mutex::new(timeout), Mutex::default(), OnceLock::new());
        let (unwarned, is_cut_off) = (Mutex::new(Some(observer.add_unwarned_device())), AtomicBool::new(false));
        let watchdog =
            Arc::new(Self { communicator, aborted, unwarned, is_cut_off, timeout, observer, unfinished, failure });
        watchdog.hear_aborts();
        let weak = Arc::downgrade(&watchdog);
        let thread = thread::Builder::new().name("bucketline-nccl".into()).spawn(move || keep_watch(&weak));
        thread.map_err(|error| Error::System(format!("could not start the watchdog's thread: {error}")))?;
        Ok(watchdog)
    }

    pub fn communicator(&self) -> Result<Arc<Communicator>> {
        self.communicator.lock().clone().ok_or(Error::Closed)
    }

    /// Ends the watch, and gives the communicator up if nothing is wrong with it.
    pub fn release(&self) -> Option<Arc<Communicator>> {
        self.failure.set(Error::Closed).ok()?;
        self.unwarned.lock().take();
        self.communicator.lock().take()
    }

    /// Watches a collective that is about to be queued after `start`.
    pub fn watch(&self, name: &str, start: &Event) -> Result<()> {
        let watched = Watched { name: name.into(), start: start.clone(), end: None, running_since: None };
        self.unfinished.lock().push_back(watched);
        // Another thread may just have found none unfinished, and would abort without setting the flag.
        self.check().and_then(|()| self.refuse_if_cut_off(name))
    }

    fn refuse_if_cut_off(&self, name: &str) -> Result<()> {
        if !self.is_cut_off.load(SeqCst) {
            return Ok(());
        }
        self.poison_results();
        Err(self.explain(name, CUT_OFF))
    }

    /// Sets the flag, and only then lets the other ranks know that they may abort.
    fn poison_results(&self) {
        self.aborted.set();
        self.unwarned.lock().take();
    }

    fn hear_aborts(&self) -> bool {
        let is_announced = !self.observer.aborters().is_empty();
        if is_announced {
            self.poison_results();
        }
        is_announced
    }

    /// Gives the last collective its `end`, and keeps what it has `in_use` until then.
    pub fn watch_until(&self, end: &Event, in_use: Box<dyn Send>) {
        if let Some(last) = self.unfinished.lock().back_mut() {
            last.end = Some((end.clone(), in_use));
        }
    }

    /// Forgets the collectives that have ended well, and says whether that was all of them.
    pub fn is_idle(&self) -> Result<bool> {
        // Dropped after the lock, since letting go of a tensor can run any code.
        let mut done = Vec::new();
        let mut unfinished = self.unfinished.lock();
        while unfinished.front().map_or(Ok(false), Watched::has_ended)? && !self.aborted.is_set() {
            done.push(unfinished.pop_front());
        }
        Ok(unfinished.is_empty())
    }

    /// Fails if the communicator has been aborted, here or as far as is known on another rank.
    pub fn check(&self) -> Result<()> {
        if self.aborted.is_set() && self.failure.get().is_none() {
            let name = self.name_of_the_running();
            let ranks = Some(self.observer.aborters()).filter(|ranks| !ranks.is_empty());
            let symptom =
                format!("it was aborted on {}", ranks.map_or("another rank".into(), |ranks| name_ranks(&ranks)));
            self.fail_aloud(self.explain(&name, &symptom));
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn name_of_the_running(&self) -> String {
        let unfinished = self.unfinished.lock();
        let running = unfinished.iter().find(|each| !each.has_ended().unwrap_or(false)).or(unfinished.back());
        running.map_or("a collective".into(), |running| running.name.clone())
    }

    /// The error for a `symptom` in the collective of that `name`.
    pub fn explain(&self, name: &str, symptom: &str) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| causes::explain(&self.observer, name, symptom))
    }

    /// Aborts the communicator, and returns the first cause of that.
    pub fn fail(&self, error: Error) -> Error {
        let is_interrupt = matches!(error, Error::Interrupted);
        let first = self.failure.get_or_init(|| if is_interrupt { Error::Broken(error.into()) } else { error }).clone();
        let (communicator, is_idle) = (self.communicator.lock().take(), self.is_idle().unwrap_or(false));
        if let Some(communicator) = communicator {
            if (!matches!(first, Error::Closed) || !is_idle) && !self.hear_aborts() {
                self.poison_results();
                self.observer.announce_abort();
            }
            self.unwarned.lock().take();
            if !is_idle && communicator.size > 1 {
                self.await_warned_ranks();
            }
            communicator.abort();
        }
        if is_interrupt { Error::Interrupted } else { first }
    }

    fn await_warned_ranks(&self) {
        let announced = Instant::now();
        thread::sleep(NOTICE);
        while !self.observer.may_abort(announced) {
            thread::sleep(TICK);
        }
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

    fn look(&self) -> Result<()> {
        if self.hear_aborts() {
            return self.check();
        }
        self.is_cut_off.store(self.observer.is_cut_off(), SeqCst);
        self.is_idle()?;
        let (name, waited) = {
            let mut unfinished = self.unfinished.lock();
            let Some(oldest) = unfinished.front_mut() else { return Ok(()) };
            if oldest.running_since.is_none() && oldest.start.is_done()? {
                oldest.running_since = Some(Instant::now());
            }
            // One that has not started is never late, but it fails too if a rank dies.
            (oldest.name.clone(), oldest.running_since.map_or(Duration::ZERO, |since| since.elapsed()))
        };
        self.refuse_if_cut_off(&name)?;
        self.communicator()?.is_ready().map_err(|error| self.explain(&name, &error.to_string()))?;
        let timeout = *self.timeout.lock();
        causes::check_ranks(&self.observer, &name, waited, timeout)
    }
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
