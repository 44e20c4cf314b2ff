//! One rank's device in a group: setting up, queuing collectives, waiting, and leaving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bucketline_collectives::{Channel, Error, Result};
use parking_lot::Mutex;

use crate::connect::connect;
use crate::driver::{Context, Event, Flag, Pinned, Span, Stream, StreamId, Words};
use crate::kernels;
use crate::nccl::{self, Calls, Communicator, spare};
use crate::watchdog::Watchdog;

/// The host may be some steps ahead of the device when it leaves, and the other ranks still need that work.
const TIME_TO_FINISH: Duration = Duration::from_secs(30);
const LEAST_STAGING_BYTES: usize = 64 << 10;

/// Where some work begins and ends on a stream. Both events are timed.
#[derive(Clone)]
pub struct Interval {
    /// Comes when the work before it is done.
    pub start: Event,
    /// Comes when it is done.
    pub end: Event,
}

/// How a rank ends its use of a device.
#[derive(Clone, Copy, PartialEq)]
pub enum Shutdown {
    /// At a moment of its own, as when a garbage collector runs. The communicator is kept for reuse.
    Alone,
    /// With the other ranks. The communicator is destroyed.
    Together,
    /// Without waiting for the collectives that are queued.
    AtOnce,
}

#[derive(Default)]
struct Queued {
    /// The stream and the end of the last collective.
    last: Option<(Stream, Event)>,
    is_unconfirmed: bool,
}

/// A device, with a communicator over the ranks of a channel.
pub struct Gpu {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// This process's number for the device.
    pub ordinal: usize,
    /// The communication stream.
    pub(crate) stream: Stream,
    watchdog: Arc<Watchdog>,
    /// Its lock keeps the calls of one collective together.
    queued: Mutex<Queued>,
    staging: Mutex<Option<Pinned>>,
}

/// The right to call NCCL, during one collective.
pub(crate) struct NcclScope<'a> {
    pub stream: &'a Stream,
    pub communicator: &'a Communicator,
    watchdog: &'a Watchdog,
    name: &'a str,
}

impl NcclScope<'_> {
    /// Queues `calls` on its stream.
    pub fn group(&self, calls: impl FnOnce(&Calls<'_>) -> Result<()>) -> Result<()> {
        self.communicator
            .group(self.stream, calls)
            .map_err(|error| self.watchdog.explain(self.name, &error.to_string()))
    }
}

impl Gpu {
    /// A collective call. `ordinal` is this process's number for its device. If any rank lacks a device or a library,
    /// all get that error, and the channel stays usable.
    pub fn connect(channel: &mut Channel, ordinal: usize) -> Result<Self> {
        let (rank, size) = (channel.rank(), channel.size());
        let prepare = || {
            let context = Context::of(ordinal)?;
            nccl::version().and_then(|_| kernels::abort::load_all(context)).map(|()| context)
        };
        let communicator = connect(channel, prepare())?;
        let start = || {
            let stream = Stream::new(communicator.context)?;
            let watchdog = Watchdog::start(communicator, channel.observer(), channel.timeout())?;
            Ok(Self { rank, size, ordinal, stream, watchdog, queued: Mutex::default(), staging: Mutex::default() })
        };
        start().map_err(|error| channel.fail(error))
    }

    /// Replaces the time that a collective may take.
    pub fn set_timeout(&self, timeout: Duration) {
        *self.watchdog.timeout.lock() = timeout;
    }

    /// Fails if a collective has been aborted, which leaves the communicator of no further use.
    pub fn check(&self) -> Result<()> {
        self.watchdog.check()
    }

    /// Fails if the collective that ends with `event` may have been aborted.
    pub fn check_for(&self, event: &Event) -> Result<()> {
        event.is_done()?;
        if self.aborted().is_set() { self.check() } else { Ok(()) }
    }

    /// At least `count` zeros for this device's kernels to write.
    pub fn words(&self, count: usize) -> Result<Words> {
        Words::new(self.stream.context, count)
    }

    /// A timed event after the work that the trainer's stream has now.
    pub fn mark(&self, stream: StreamId) -> Result<Event> {
        self.trainer(stream)?.timed_mark()
    }

    /// Holds the later work of the trainer's stream back until `event` has come.
    pub fn order_after(&self, stream: StreamId, event: &Event) -> Result<()> {
        self.trainer(stream)?.wait_for(event)
    }

    /// Holds the later work of the trainer's stream back until the collectives that are queued have ended.
    pub fn order_after_all(&self, stream: StreamId) -> Result<()> {
        self.follow_collectives(&self.trainer(stream)?)
    }

    /// Gives the memory that no bucket uses back to the device.
    pub fn trim(&self) -> Result<()> {
        self.stream.context.trim()
    }

    /// Makes the host wait until `event` has come.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.watchdog.poll(|| event.is_done(), |_| Ok(()))
    }

    /// The same for `timeout` at most. Says whether it came.
    pub fn wait_at_most(&self, event: &Event, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        self.watchdog.poll(|| Ok(event.is_done()? || start.elapsed() >= timeout), |_| Ok(()))?;
        event.is_done()
    }

    /// Makes the host wait for all collectives that are queued.
    pub fn wait_for_all(&self) -> Result<()> {
        self.watchdog.poll(|| self.watchdog.is_idle(), |_| Ok(()))
    }

    /// Later calls fail. Unless it is at once, the collectives that are queued may finish first.
    pub fn shut_down(&self, how: Shutdown) {
        let watchdog = &self.watchdog;
        if self.stream.context.is_inherited() {
            return;
        }
        let in_time = |since: Instant| if since.elapsed() < TIME_TO_FINISH { Ok(()) } else { Err(Error::Closed) };
        let finish = || watchdog.check().and_then(|()| watchdog.poll(|| watchdog.is_idle(), in_time)).is_ok();
        match (how != Shutdown::AtOnce && finish()).then(|| watchdog.release()).flatten() {
            Some(communicator) if how == Shutdown::Alone => spare::keep(communicator),
            Some(communicator) => communicator.close(),
            None => drop(watchdog.fail(Error::Closed)),
        }
        let _ = self.trim();
    }

    pub(crate) fn trainer(&self, stream: StreamId) -> Result<Stream> {
        Stream::of_trainer(self.stream.context, stream)
    }

    pub(crate) fn aborted(&self) -> &Flag {
        &self.watchdog.aborted
    }

    pub(crate) fn is_confirmed(&self) -> bool {
        !self.queued.lock().is_unconfirmed
    }

    pub(crate) fn mark_confirmed(&self) {
        self.queued.lock().is_unconfirmed = false;
    }

    pub(crate) fn follow_collectives(&self, stream: &Stream) -> Result<()> {
        self.queued.lock().precede(stream)
    }

    /// Queues a collective on `stream`, after the last one and watched by the watchdog, and keeps `in_use` until it is
    /// done. A failure in `work` leaves this rank out of step, and so ends the communicator.
    pub(crate) fn collective(
        &self,
        name: &str,
        stream: &Stream,
        in_use: impl Send + 'static,
        work: impl FnOnce(&NcclScope<'_>) -> Result<()>,
    ) -> Result<Interval> {
        let (mut queued, watchdog) = (self.queued.lock(), &*self.watchdog);
        self.check()?;
        let queue = || {
            queued.precede(stream)?;
            let start = stream.timed_mark()?;
            // From now on, as NCCL and the driver can make `work` wait for other ranks.
            watchdog.watch(name, &start)?;
            work(&NcclScope { stream, communicator: &*watchdog.communicator()?, watchdog, name })?;
            let end = stream.timed_mark()?;
            watchdog.watch_until(&end, Box::new(in_use));
            *queued = Queued { last: Some((stream.clone(), end.clone())), is_unconfirmed: true };
            Ok(Interval { start, end })
        };
        queue().map_err(|error| watchdog.fail(error))
    }

    /// Shows `span` to `edit` in pinned memory, once `stream` has got there, and copies it back if `edit` says so.
    pub(crate) fn on_host(
        &self,
        stream: &Stream,
        span: Span<'_>,
        edit: impl FnOnce(&mut [u8]) -> Result<bool>,
    ) -> Result<()> {
        self.on_host_after(Self::wait, stream, span, edit)
    }

    /// Like [`Self::wait`], but a collective's failure does not count once the event has come.
    pub(crate) fn wait_despite_failure(&self, event: &Event) -> Result<()> {
        let start = Instant::now();
        loop {
            match self.wait(event) {
                Err(_) if event.is_done()? => return Ok(()),
                Err(_) if self.check().is_err() && start.elapsed() < TIME_TO_FINISH => {}
                outcome => return outcome,
            }
        }
    }

    /// [`Self::on_host`], with that way to `wait` for the copies.
    pub(crate) fn on_host_after(
        &self,
        wait: fn(&Self, &Event) -> Result<()>,
        stream: &Stream,
        span: Span<'_>,
        edit: impl FnOnce(&mut [u8]) -> Result<bool>,
    ) -> Result<()> {
        let mut staging = self.staging.lock();
        let pinned = match staging.take().filter(|pinned| pinned.capacity() >= span.len()) {
            Some(pinned) => staging.insert(pinned),
            None => staging.insert(Pinned::new(stream.context, span.len().max(LEAST_STAGING_BYTES))?),
        };
        wait(self, &pinned.fill(stream, span)?)?;
        if edit(&mut pinned.bytes()?[..span.len()])? {
            wait(self, &pinned.drain(stream, span)?)?;
        }
        Ok(())
    }

    /// The numbers in `span`, once `stream` has got there.
    pub(crate) fn read<T: bytemuck::Pod>(&self, stream: &Stream, span: Span<'_>) -> Result<Vec<T>> {
        let mut numbers = Vec::new();
        self.on_host(stream, span, |bytes| {
            numbers = bytemuck::pod_collect_to_vec(bytes);
            Ok(false)
        })?;
        Ok(numbers)
    }
}

impl Queued {
    fn precede(&self, stream: &Stream) -> Result<()> {
        self.last.iter().filter(|(last, _)| !last.is(stream)).try_for_each(|(_, end)| stream.wait_for(end))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.shut_down(Shutdown::Alone);
    }
}
