//! A leader's links with all other hosts, as the thread that runs a collective sees them.

use std::io::IoSlice;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use super::frame::{FRAME_HEADER_BYTES, Frame, FrameHeader, Kind};
use super::link::{EncodedReport, IncomingFrame, Link, OutgoingFrame};
use super::reactor::Reactor;
use super::socket::Socket;
use crate::error::failed_to;
use crate::interrupt::SLICE;
use crate::shm::{RankEvent, SharedHeader};
use crate::{Network, Result};

const HEARTBEAT: Duration = Duration::from_millis(200);

/// Tells when some frames have all left this process.
pub struct SendTracker {
    token: Option<mpsc::Sender<()>>,
    all_dropped: mpsc::Receiver<()>,
}

impl SendTracker {
    pub fn new() -> Self {
        let (token, all_dropped) = mpsc::channel();
        Self { token: Some(token), all_dropped }
    }

    /// Waits one slice at most, and says whether they have left.
    pub fn wait(&mut self) -> bool {
        self.wait_for(SLICE)
    }

    fn wait_for(&mut self, timeout: Duration) -> bool {
        self.token = None;
        self.all_dropped.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
    }
}

/// The way to one other host.
struct Outlet {
    queue: UnboundedSender<OutgoingFrame>,
    /// Each frame in the queue has a clone.
    queued: Arc<()>,
    /// Empty once the link has ended, and where a carrier takes the payloads.
    socket: Weak<Socket>,
}

impl Outlet {
    /// Writes what the kernel takes of a frame, unless others are queued. That saves a copy and a switch of threads.
    fn write_at_once(&self, header: FrameHeader, payload: &[u8]) -> usize {
        // The link's task must see the closing frame, and meets an error again by itself.
        let is_first = header.kind != Kind::Close && Arc::strong_count(&self.queued) == 1;
        let write = |socket: Arc<Socket>| socket.write_some(&[&header.encode(), payload].map(IoSlice::new)).ok();
        self.socket.upgrade().filter(|_| is_first).and_then(write).unwrap_or(0)
    }
}

/// Dropping it sends the closing frame.
pub struct Links {
    header: Arc<SharedHeader>,
    /// For each other host.
    outgoing: Vec<Option<Outlet>>,
    /// For each other host, until the closing frame.
    incoming: Mutex<Vec<Option<mpsc::Receiver<IncomingFrame>>>>,
    reports: watch::Sender<EncodedReport>,
    tasks: Mutex<SendTracker>,
    link_timeout: Duration,
    close_timeout: Duration,
    _reactor: Reactor,
}

fn publish_report(header: &SharedHeader, reports: &watch::Sender<EncodedReport>) {
    // Made under the watch's lock, so that an older report never replaces a newer one.
    reports.send_modify(|latest| {
        latest.is_last = header.end_of(header.rank) == Some(RankEvent::Left);
        latest.report = Arc::new(postcard::to_stdvec(&header.report()).unwrap_or_default());
    });
}

impl Links {
    /// Takes, for each other host, the connections for heartbeats and for collectives.
    pub(super) fn start(
        header: &Arc<SharedHeader>,
        sockets: Vec<Option<(Socket, Socket)>>,
        network: &Network,
    ) -> Result<Self> {
        let (reactor, reports, tasks) = (Reactor::start()?, watch::Sender::default(), SendTracker::new());
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        header.record_link_timeout(network.link_timeout);
        for (host, pair) in sockets.into_iter().enumerate() {
            let start = |(heartbeats, collectives): (Socket, Socket)| {
                let link = Link {
                    header: Arc::clone(header),
                    host,
                    heartbeats: heartbeats.move_to(&reactor.handle)?,
                    carrier: network.carrier.clone(),
                };
                link.heartbeats.fail_after_silence(network.link_timeout)?;
                let (collectives, reports) = (Arc::new(collectives.move_to(&reactor.handle)?), reports.subscribe());
                let socket = if network.carrier.is_some() { Weak::new() } else { Arc::downgrade(&collectives) };
                let ((queue, outgoing), (deliveries, receiver)) = (unbounded_channel(), mpsc::channel());
                let token = tasks.token.clone();
                reactor.handle.spawn(async move {
                    link.serve(collectives, outgoing, deliveries, reports).await;
                    drop(token);
                });
                std::io::Result::Ok((Outlet { queue, queued: Arc::default(), socket }, receiver))
            };
            let (sender, receiver) = pair.map(start).transpose().map_err(failed_to("set up a connection"))?.unzip();
            outgoing.push(sender);
            incoming.push(receiver);
        }
        let (watched, heartbeats) = (Arc::clone(header), reports.clone());
        reactor.handle.spawn(async move {
            loop {
                publish_report(&watched, &heartbeats);
                tokio::time::sleep(HEARTBEAT).await;
            }
        });
        let (incoming, tasks) = (Mutex::new(incoming), Mutex::new(tasks));
        let Network { link_timeout, close_timeout, .. } = *network;
        Ok(Self {
            header: Arc::clone(header),
            outgoing,
            incoming,
            reports,
            tasks,
            link_timeout,
            close_timeout,
            _reactor: reactor,
        })
    }

    /// Sends or queues a frame of this rank's stage for each of `hosts`, and returns how many bytes that makes. It never
    /// waits.
    pub fn send(&self, hosts: impl Iterator<Item = usize>, kind: Kind, payload: &[u8], tracker: &SendTracker) -> u64 {
        let header = FrameHeader { stage: self.header.stage() as u32, ..FrameHeader::new(kind, payload) };
        let (mut copy, mut bytes) = (None, 0);
        for outlet in hosts.filter_map(|host| self.outgoing[host].as_ref()) {
            let written = outlet.write_at_once(header, payload);
            if written < FRAME_HEADER_BYTES + payload.len() {
                let payload = Arc::clone(copy.get_or_insert_with(|| Arc::new(payload.into())));
                let (_queued, _token) = (Arc::clone(&outlet.queued), tracker.token.clone());
                // A link that has ended has put the cause in the shared header.
                let _ = outlet.queue.send(OutgoingFrame { header, payload, written, _queued, _token });
            }
            bytes += header.len as u64;
        }
        bytes
    }

    /// Waits one slice at most for the next frame from `host`.
    pub fn receive(&self, host: usize) -> Result<Frame, RecvTimeoutError> {
        let incoming = self.incoming.lock();
        let queue = incoming.get(host).and_then(Option::as_ref).ok_or(RecvTimeoutError::Disconnected)?;
        queue.recv_timeout(SLICE).map(|delivery| delivery.frame)
    }

    /// Tells the other hosts at once what the shared header says, and that no collective's bytes will follow.
    pub fn close(&self) {
        self.send_close(&SendTracker::new());
    }

    fn send_close(&self, tracker: &SendTracker) {
        publish_report(&self.header, &self.reports);
        if !std::mem::take(&mut *self.incoming.lock()).is_empty() {
            let report = Arc::clone(&self.reports.borrow().report);
            self.send(0..self.outgoing.len(), Kind::Close, &report, tracker);
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // A leader that has given up has sent it before, and so does not wait for this.
        let mut tracker = SendTracker::new();
        self.send_close(&tracker);
        tracker.wait_for(self.link_timeout);
        self.tasks.lock().wait_for(self.close_timeout);
    }
}
