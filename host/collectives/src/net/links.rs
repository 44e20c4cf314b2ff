//! A leader's links with all other hosts, as the thread that runs a collective sees them.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use super::frame::{Frame, Header, Kind};
use super::link::{Bulletin, Delivery, Link, Parcel};
use super::reactor::Reactor;
use super::socket::Socket;
use crate::error::failed_to;
use crate::interrupt::SLICE;
use crate::shm::{Board, Fate};
use crate::{Network, Result};

const HEARTBEAT: Duration = Duration::from_millis(200);
/// How long a leader whose last bytes have left its host waits for the others to have read them.
const PARTING: Duration = Duration::from_secs(2);

/// Tells when some frames have all left this process.
pub struct Receipt {
    stub: Option<mpsc::Sender<()>>,
    all_dropped: mpsc::Receiver<()>,
}

impl Receipt {
    pub fn new() -> Self {
        let (stub, all_dropped) = mpsc::channel();
        Self { stub: Some(stub), all_dropped }
    }

    /// Waits one slice at most, and says whether they have left.
    pub fn wait(&mut self) -> bool {
        self.wait_for(SLICE)
    }

    fn wait_for(&mut self, timeout: Duration) -> bool {
        self.stub = None;
        self.all_dropped.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
    }
}

/// Dropping it says farewell.
pub struct Links {
    board: Arc<Board>,
    /// For each other host.
    outgoing: Vec<Option<UnboundedSender<Parcel>>>,
    /// For each other host, until the farewell.
    incoming: Mutex<Vec<Option<mpsc::Receiver<Delivery>>>>,
    reports: watch::Sender<Bulletin>,
    tasks: Mutex<Receipt>,
    link_timeout: Duration,
    _reactor: Reactor,
}

fn publish_report(board: &Board, reports: &watch::Sender<Bulletin>) {
    // Made under the watch's lock, so that an older report never replaces a newer one.
    reports.send_modify(|bulletin| {
        bulletin.is_last = board.end_of(board.rank) == Some(Fate::Left);
        bulletin.report = Arc::new(postcard::to_stdvec(&board.report()).unwrap_or_default());
    });
}

impl Links {
    /// Takes, for each other host, the connections for heartbeats and for collectives.
    pub(super) fn start(board: &Arc<Board>, sockets: Vec<Option<(Socket, Socket)>>, network: &Network) -> Result<Self> {
        let (reactor, reports, tasks) = (Reactor::start()?, watch::Sender::default(), Receipt::new());
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        board.note_link_timeout(network.link_timeout);
        for (host, pair) in sockets.into_iter().enumerate() {
            let start = |(heartbeats, collectives): (Socket, Socket)| {
                let link = Link {
                    board: Arc::clone(board),
                    host,
                    heartbeats: heartbeats.move_to(&reactor.handle)?,
                    carrier: network.carrier.clone(),
                };
                link.heartbeats.fail_after_silence(network.link_timeout)?;
                let (collectives, reports) = (collectives.move_to(&reactor.handle)?, reports.subscribe());
                let ((sender, parcels), (deliveries, receiver)) = (unbounded_channel(), mpsc::channel());
                let stub = tasks.stub.clone();
                reactor.handle.spawn(async move {
                    link.serve(collectives, parcels, deliveries, reports).await;
                    drop(stub);
                });
                std::io::Result::Ok((sender, receiver))
            };
            let (sender, receiver) = pair.map(start).transpose().map_err(failed_to("set up a connection"))?.unzip();
            outgoing.push(sender);
            incoming.push(receiver);
        }
        let (watched, heartbeats) = (Arc::clone(board), reports.clone());
        reactor.handle.spawn(async move {
            loop {
                publish_report(&watched, &heartbeats);
                tokio::time::sleep(HEARTBEAT).await;
            }
        });
        let (incoming, tasks) = (Mutex::new(incoming), Mutex::new(tasks));
        let link_timeout = network.link_timeout;
        Ok(Self { board: Arc::clone(board), outgoing, incoming, reports, tasks, link_timeout, _reactor: reactor })
    }

    /// Queues a frame of this rank's stage for each of `hosts`, and returns how many bytes that makes. It never waits.
    pub fn send(&self, hosts: impl Iterator<Item = usize>, kind: Kind, payload: Vec<u8>, receipt: &Receipt) -> u64 {
        let header = Header { stage: self.board.stage() as u32, ..Header::new(kind, &payload) };
        let (payload, mut bytes) = (Arc::new(payload), 0);
        for queue in hosts.filter_map(|host| self.outgoing[host].as_ref()) {
            // A link that has ended has put the cause on the board.
            let _ = queue.send(Parcel { header, payload: Arc::clone(&payload), _stub: receipt.stub.clone() });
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

    /// Tells the other hosts at once what the board says, and that no collective's bytes will follow.
    pub fn say_farewell(&self) {
        self.send_farewell(&Receipt::new());
    }

    fn send_farewell(&self, receipt: &Receipt) {
        publish_report(&self.board, &self.reports);
        if !std::mem::take(&mut *self.incoming.lock()).is_empty() {
            let report = self.reports.borrow().report.to_vec();
            self.send(0..self.outgoing.len(), Kind::Farewell, report, receipt);
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // A leader that has given up has said it before, and so does not wait for this.
        let mut receipt = Receipt::new();
        self.send_farewell(&receipt);
        receipt.wait_for(self.link_timeout);
        self.tasks.lock().wait_for(PARTING);
    }
}
