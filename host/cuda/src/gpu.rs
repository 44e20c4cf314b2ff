//! One rank's device in a group: setting up, queuing collectives, waiting, and leaving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bucketline_collectives::{Call, Channel, Error, Result};
use parking_lot::Mutex;

use crate::driver::{Context, Event, Flag, Pinned, Span, Stream, StreamId};
use crate::nccl::{self, Calls, Communicator};
use crate::tally::Tally;
use crate::watchdog::Watchdog;

/// The host may be some steps ahead of the device when it leaves, and the other ranks still need that work.
const TIME_TO_FINISH: Duration = Duration::from_secs(30);
const LEAST_STAGING_BYTES: usize = 64 << 10;

/// Where some work begins and ends on a stream. Both events are timed.
#[derive(Clone)]
pub struct Stretch {
    /// Comes when the work before it is done.
    pub start: Event,
    /// Comes when it is done.
    pub end: Event,
}

/// A device, with a communicator over the ranks of a channel.
pub struct Gpu {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The communication stream.
    pub(crate) stream: Stream,
    watchdog: Arc<Watchdog>,
    /// Its lock keeps the calls of one collective together.
    tally: Mutex<Tally>,
    staging: Mutex<Option<Pinned>>,
}

/// The right to call NCCL, during one collective.
pub(crate) struct Turn<'a> {
    gpu: &'a Gpu,
    name: &'a str,
}

impl Turn<'_> {
    /// Queues `calls` on the communication stream.
    pub fn group(&self, calls: impl FnOnce(&Calls<'_>) -> Result<()>) -> Result<()> {
        self.gpu.watchdog.communicator.group(&self.gpu.stream, calls)?;
        self.gpu.watchdog.await_ready(self.name)
    }
}

impl Gpu {
    /// A collective call. `ordinal` is this process's number for its device. If any rank lacks a device or a library,
    /// all get that error, and the channel stays usable.
    pub fn connect(channel: &mut Channel, ordinal: usize) -> Result<Self> {
        let (rank, size, call) = (channel.rank(), channel.size(), Call::named("setting up CUDA"));
        let prepare = || -> Result<_> {
            let context = Context::of(ordinal)?;
            nccl::version()?;
            let (stream, aborted) = (Stream::new(context)?, Flag::new(context)?);
            let tally = Tally::new(&stream, aborted.clone(), size)?;
            let id = if rank == 0 { context.enter(nccl::unique_id)?? } else { Vec::new() };
            Ok((stream, aborted, tally, id))
        };
        let prepared = prepare();
        let own = prepared.as_ref().map(|(.., id)| id.clone()).map_err(Error::to_string);
        let checked = |(rank, id): (usize, Result<Vec<u8>, String>)| {
            id.map_err(|cause| {
                Error::Invalid(format!("rank {rank} cannot use CUDA: {cause}. `bucketline doctor` shows what is there"))
            })
        };
        let ids: Vec<_> =
            channel.gather_messages(call, &own)?.into_iter().enumerate().map(checked).collect::<Result<_>>()?;
        let (stream, aborted, tally, _) = prepared?;

        let start = || {
            let communicator = Communicator::start(stream.context, &ids[0], rank, size)?;
            let watchdog = Watchdog::start(communicator, aborted, channel.lookout(), channel.timeout())?;
            watchdog.await_ready(call.name).map(|()| watchdog)
        };
        let watchdog = start().map_err(|error| channel.fail(error))?;
        Ok(Self { rank, size, stream, watchdog, tally: Mutex::new(tally), staging: Mutex::default() })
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
        if self.watchdog.cut_work_short() { self.check() } else { Ok(()) }
    }

    /// A new flag for this device's kernels.
    pub fn flag(&self) -> Result<Flag> {
        Flag::new(self.stream.context)
    }

    /// A timed event after the work that the trainer's stream has now.
    pub fn mark(&self, stream: StreamId) -> Result<Event> {
        self.trainer(stream)?.timed_mark()
    }

    /// Holds the later work of the trainer's stream back until `event` has come.
    pub fn order_after(&self, stream: StreamId, event: &Event) -> Result<()> {
        self.trainer(stream)?.wait_for(event)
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
        self.wait(&self.stream.mark()?)
    }

    /// Lets queued collectives finish, unless `at_once`, and frees the communicator.
    pub fn shut_down(&self, at_once: bool) {
        let (watchdog, context) = (&self.watchdog, self.stream.context);
        if context.is_inherited() {
            return;
        }
        let in_time = |since: Instant| if since.elapsed() < TIME_TO_FINISH { Ok(()) } else { Err(Error::Closed) };
        if !at_once && watchdog.check().and_then(|()| watchdog.poll(|| watchdog.is_idle(), in_time)).is_ok() {
            watchdog.communicator.close();
        }
        watchdog.fail(Error::Closed);
        let _ = context.trim();
    }

    pub(crate) fn trainer(&self, stream: StreamId) -> Result<Stream> {
        Stream::of_trainer(self.stream.context, stream)
    }

    /// Queues a collective on the communication stream, under the watchdog's eye, and keeps `in_use` until it is done.
    /// Its `results` become NaN if any rank aborts it. A failure in `work` leaves this rank out of step, and so ends
    /// the communicator.
    pub(crate) fn collective(
        &self,
        name: &str,
        in_use: impl Send + 'static,
        results: &[Span<'_>],
        work: impl FnOnce(&Turn<'_>) -> Result<()>,
    ) -> Result<Stretch> {
        let mut tally = self.tally.lock();
        self.check()?;
        let queue = || {
            let start = self.stream.timed_mark()?;
            // From now on, as the driver can make `work` wait for a kernel that it has just queued.
            self.watchdog.watch(name, &start)?;
            let turn = Turn { gpu: self, name };
            work(&turn)?;
            tally.take(&turn, results)?;
            let end = self.stream.timed_mark()?;
            self.watchdog.watch_until(&end, Box::new(in_use)).map(|()| Stretch { start, end })
        };
        queue().map_err(|error| self.watchdog.fail(error))
    }

    /// Shows `span` to `edit` in pinned memory, once `stream` has got there, and copies it back if `edit` says so.
    pub(crate) fn on_host(
        &self,
        stream: &Stream,
        span: Span<'_>,
        edit: impl FnOnce(&mut [u8]) -> Result<bool>,
    ) -> Result<()> {
        let mut staging = self.staging.lock();
        let pinned = match staging.take().filter(|pinned| pinned.capacity() >= span.len()) {
            Some(pinned) => staging.insert(pinned),
            None => staging.insert(Pinned::new(stream.context, span.len().max(LEAST_STAGING_BYTES))?),
        };
        self.wait(&pinned.fill(stream, span)?)?;
        if edit(&mut pinned.bytes()?[..span.len()])? {
            self.wait(&pinned.drain(stream, span)?)?;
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

impl Drop for Gpu {
    fn drop(&mut self) {
        self.shut_down(false);
    }
}
