//! Runs a channel's collectives in the order they were asked for, in the background or on the caller's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::deadlock::{Activity, Watch, mark_progress_thread};
use crate::error::failed_to;
use crate::interrupt::{SLICE, check_interrupt};
use crate::pending::{contain, promise};
use crate::shm::{self, SharedHeader};
use crate::wait_clock::Waiting;
use crate::{Backing, Channel, Error, Pending, Result, Segment};

type Job = Box<dyn FnOnce(&mut Channel) + Send>;

#[derive(Default)]
struct State {
    /// Absent while a thread works with it, and after closing.
    channel: Option<Box<Channel>>,
    held_by: Option<ThreadId>,
    queue: VecDeque<Job>,
    has_thread: bool,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work_for_thread: Condvar,
    channel_returned: Condvar,
}

/// A channel with a queue. Its progress thread starts with the first background job and sleeps when there is none.
/// Dropping the queue leaves the group once the queued jobs are done.
pub struct ChannelQueue {
    shared: Arc<Shared>,
    header: Arc<SharedHeader>,
    cancelled: Arc<AtomicBool>,
    activity: Arc<Activity>,
}

impl ChannelQueue {
    /// Takes over `channel`.
    pub fn new(mut channel: Channel) -> Self {
        // Without point-to-point messages, no rank will connect again.
        channel.connector = None;
        let (header, cancelled) = (Arc::clone(channel.end.header()), Arc::clone(&channel.end.cancelled));
        let activity = Arc::clone(&channel.end.activity);
        let state = Mutex::new(State { channel: Some(Box::new(channel)), ..State::default() });
        Self { shared: Arc::new(Shared { state, ..Shared::default() }), header, cancelled, activity }
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.header.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.header.size
    }

    /// A buffer of `len` bytes, with any contents, for [`Channel::all_reduce_shared`]. It involves no other rank.
    pub fn allocate(&self, len: usize, backing: Backing) -> Result<Segment> {
        refuse_if_inherited(&self.header)?;
        Segment::new(&self.header, len, backing)
    }

    /// Gives back the memory of freed segments, which until then is kept for new ones, and what no lease needs of
    /// dropped ones.
    pub fn trim(&self) {
        shm::trim(&self.header);
    }

    /// Queues `job` for the progress thread.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Channel) -> Result<T> + Send + 'static,
    ) -> Result<Pending<T>> {
        let mut state = self.open()?;
        if !state.has_thread {
            let shared = Arc::clone(&self.shared);
            let thread = thread::Builder::new().name("bucketline".into()).spawn(move || shared.serve());
            thread.map_err(failed_to("start the progress thread"))?;
            state.has_thread = true;
        }
        let ((promise, pending), queued) = (promise(), self.activity.queue_job());
        state.queue.push_back(Box::new(move |channel| {
            promise.resolve(guarded(channel, job));
            drop(queued);
        }));
        drop(state);
        self.shared.work_for_thread.notify_one();
        Ok(pending.queued_on(&self.activity))
    }

    /// Runs `job` on this thread, after the queued jobs. It runs those too if it can, which saves two wake-ups.
    pub fn run<T>(&self, job: impl FnOnce(&mut Channel) -> Result<T>) -> Result<T> {
        let (_waiting, _queued, mut watch) = (Waiting::begin(), self.activity.queue_job(), Watch::default());
        let mut state = self.open()?;
        loop {
            if let Some(channel) = state.channel.take() {
                drop(watch);
                let earlier = std::mem::take(&mut state.queue);
                let result = self.shared.work(&mut state, channel, |channel| {
                    earlier.into_iter().for_each(|job| job(channel));
                    guarded(channel, job)
                });
                if !state.queue.is_empty() || state.closed {
                    self.shared.work_for_thread.notify_one();
                }
                return result;
            }
            if state.held_by == Some(thread::current().id()) {
                return Err(Error::Invalid("a collective was called from a signal handler during another".into()));
            }
            let between_slices = || check_interrupt().map(|()| watch.wait_on(&self.activity));
            if self.shared.channel_returned.wait_for(&mut state, SLICE).timed_out()
                && let Err(interrupt) = MutexGuard::unlocked(&mut state, between_slices)
            {
                // The other ranks still make this call, so a later one here would be paired with the wrong one.
                state.queue.push_back(Box::new(|channel| drop(channel.fail(Error::Interrupted))));
                self.shared.work_for_thread.notify_one();
                return Err(interrupt);
            }
            if state.closed {
                return Err(Error::Closed);
            }
        }
    }

    /// Gives the queued jobs `grace` to finish, then leaves the group. Jobs that still wait for another rank end with
    /// [`Error::Closed`].
    pub fn shut_down(&self, grace: Duration) {
        let is_busy = self.open().is_ok_and(|state| state.channel.is_none() || !state.queue.is_empty());
        if is_busy {
            // An interrupt only cuts the grace short.
            let _ = self.submit(|_| Ok(())).and_then(|last| last.wait(grace));
        }
        self.cancelled.store(true, Ordering::Relaxed);
        self.close();
    }

    fn close(&self) {
        // After a fork the progress thread is gone, and may have been holding the lock.
        if !self.header.is_inherited() {
            let mut state = self.shared.state.lock();
            state.closed = true;
            state.leave_if_done();
            self.shared.work_for_thread.notify_one();
        }
    }

    fn open(&self) -> Result<MutexGuard<'_, State>> {
        refuse_if_inherited(&self.header)?;
        let state = self.shared.state.lock();
        if state.closed { Err(Error::Closed) } else { Ok(state) }
    }
}

impl Drop for ChannelQueue {
    fn drop(&mut self) {
        self.close();
    }
}

impl State {
    fn leave_if_done(&mut self) {
        if self.closed && self.queue.is_empty() {
            self.channel = None;
        }
    }
}

impl Shared {
    fn serve(&self) {
        mark_progress_thread();
        let mut state = self.state.lock();
        while !(state.closed && state.queue.is_empty()) {
            if !state.queue.is_empty()
                && let Some(channel) = state.channel.take()
                && let Some(job) = state.queue.pop_front()
            {
                self.work(&mut state, channel, job);
            } else {
                self.work_for_thread.wait(&mut state);
            }
        }
    }

    fn work<T>(
        &self,
        state: &mut MutexGuard<'_, State>,
        mut channel: Box<Channel>,
        job: impl FnOnce(&mut Channel) -> T,
    ) -> T {
        state.held_by = Some(thread::current().id());
        let output = MutexGuard::unlocked(state, || job(&mut channel));
        (state.channel, state.held_by) = (Some(channel), None);
        state.leave_if_done();
        self.channel_returned.notify_all();
        output
    }
}

fn guarded<T>(channel: &mut Channel, job: impl FnOnce(&mut Channel) -> Result<T>) -> Result<T> {
    contain(|| job(channel)).map_err(|panic| channel.fail(panic))?
}

pub(crate) fn refuse_if_inherited(header: &SharedHeader) -> Result<()> {
    let forked = || Error::Invalid("a forked process cannot use its parent's group".into());
    if header.is_inherited() { Err(forked()) } else { Ok(()) }
}
