//! The task that serves the link with one other host.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::num::NonZeroU32;
use std::pin::pin;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bucketline_kernels::Buffer;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::frame::{Frame, FrameHeader, Kind, garbled};
use super::socket::{Socket, is_hang_up};
use crate::Carrier;
use crate::interrupt::SLICE;
use crate::shm::{RankEvent, SharedHeader};

/// The frames that are read ahead of the collective.
const READ_AHEAD: usize = 4;
/// A smaller payload goes with its header, even where there is a carrier.
const CARRIED_BYTES: usize = 1 << 10;
/// A carrier's tags are from this up to twice this: above those that trainers use, and within what MPI libraries take.
const FIRST_TAG: u32 = 1 << 22;
/// The time for the heartbeats to explain a carrier's failure.
const CARRIER_GRACE: Duration = Duration::from_secs(1);

/// Follows a header once the carrier has taken the payload. From then on the payload comes, however long that takes and
/// even if its sender ends. The carrier cannot be asked: it sees no death while a forked child holds the sockets.
const CARRIED: [u8; 1] = [1];

/// A frame on its way out.
pub struct OutgoingFrame {
    pub header: FrameHeader,
    pub payload: Arc<Buffer>,
    /// How many bytes of the two are with the kernel already.
    pub written: usize,
    /// Shows that the link has a frame left to write.
    pub _queued: Arc<()>,
    pub _token: Option<mpsc::Sender<()>>,
}

/// A frame on its way in.
pub struct IncomingFrame {
    pub frame: Frame,
    _room: Option<OwnedSemaphorePermit>,
}

/// This host's latest report, encoded once for all links.
#[derive(Clone, Default)]
pub struct EncodedReport {
    pub report: Arc<Vec<u8>>,
    /// Whether it says that this leader has left.
    pub is_last: bool,
}

pub struct Link {
    pub header: Arc<SharedHeader>,
    pub host: usize,
    pub heartbeats: Socket,
    pub carrier: Option<Arc<dyn Carrier>>,
}

/// Reads until `reading` ends. After a hang-up there may be more to read, so `writing` ends it only by another error.
async fn both_ways<T>(
    reading: impl Future<Output = io::Result<T>>,
    writing: impl Future<Output = io::Result<()>>,
) -> io::Result<T> {
    let writing = async {
        match writing.await {
            Err(error) if !is_hang_up(&error) => Err(error),
            _ => pending().await,
        }
    };
    tokio::select! { outcome = reading => outcome, outcome = writing => outcome }
}

impl Link {
    /// Runs until both connections have ended. Why they did is in the shared header before `deliveries` is dropped.
    pub async fn serve(
        &self,
        socket: Arc<Socket>,
        outgoing: UnboundedReceiver<OutgoingFrame>,
        deliveries: mpsc::Sender<IncomingFrame>,
        reports: watch::Receiver<EncodedReport>,
    ) {
        let mut collectives = pin!(async move {
            let mut openings = 0;
            let reading = self.take_frames(&socket, &deliveries, &mut openings);
            match both_ways(reading, self.send_frames(&socket, outgoing)).await {
                // The other host hangs up when it has read this one's closing frame.
                Err(error) if !(is_hang_up(&error) && self.has_closed()) => self.record_end(&error),
                _ => {}
            }
            if !self.has_closed() {
                self.header.fail_stage(openings + 1);
            }
        });
        let mut heartbeats = pin!(async {
            let heard = AtomicU64::new(0);
            let Err(error) = both_ways(self.take_reports(&heard), self.send_reports(reports, &heard)).await;
            if !self.header.has_left(self.header.rank) {
                self.record_end(&error);
            }
            self.heartbeats.stop_writing();
            error
        });
        tokio::select! {
            () = &mut collectives => drop(heartbeats.await),
            // What a process has handed to its kernel still comes after it has ended.
            error = &mut heartbeats => if is_hang_up(&error) { collectives.await },
        }
    }

    fn leader(&self) -> usize {
        self.header.topology.leader_of(self.host)
    }

    fn has_closed(&self) -> bool {
        self.header.has_left(self.header.rank) || self.header.has_given_up(self.header.rank)
    }

    fn record_end(&self, error: &io::Error) {
        if is_hang_up(error) {
            return self.header.record_event(self.leader(), RankEvent::Died);
        }
        if !self.header.is_gone(self.leader()) {
            log::warn!("the link with the host of rank {} is cut: {error}", self.leader());
            self.header
                .topology
                .ranks_of(self.host)
                .iter()
                .for_each(|&rank| self.header.record_event(rank, RankEvent::Unreachable));
        }
        self.header.fail_stage(1);
    }

    async fn take_reports(&self, heard: &AtomicU64) -> io::Result<Infallible> {
        loop {
            let frame = self.heartbeats.read_frame().await?;
            if frame.header.kind != Kind::Heartbeat {
                return Err(garbled("something other than a heartbeat"));
            }
            self.header.apply_report(self.host, &frame.report()?);
            heard.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Stays at most two reports ahead of the other host, so that the connection does not fill while that is frozen.
    async fn send_reports(&self, mut reports: watch::Receiver<EncodedReport>, heard: &AtomicU64) -> io::Result<()> {
        let mut sent = 0;
        while reports.changed().await.is_ok() {
            let EncodedReport { report, is_last } = reports.borrow_and_update().clone();
            if is_last || sent <= heard.load(Ordering::Relaxed) + 1 {
                self.heartbeats.write_frame(FrameHeader::new(Kind::Heartbeat, &report), &report).await?;
                sent += 1;
            }
            if is_last {
                self.heartbeats.stop_writing();
                break;
            }
        }
        Ok(())
    }

    /// Ends well at the other host's closing frame.
    async fn take_frames(
        &self,
        socket: &Socket,
        deliveries: &mpsc::Sender<IncomingFrame>,
        openings: &mut u64,
    ) -> io::Result<()> {
        let room = Arc::new(Semaphore::new(READ_AHEAD));
        loop {
            let _room = Arc::clone(&room).acquire_owned().await.ok();
            let mut frame = socket.read_frame().await?;
            if let Some(tag) = frame.header.tag {
                let (leader, len, mut carried) = (self.leader(), frame.header.len, CARRIED);
                let receiving = self.by_carrier(move |carrier| carrier.receive(leader, tag.get(), len));
                frame.payload = tokio::try_join!(receiving, socket.read(&mut carried))?.0[..].into();
            }
            match frame.header.kind {
                Kind::Close => return frame.report().map(|report| self.header.apply_report(self.host, &report)),
                Kind::Heartbeat | Kind::Messages => return Err(garbled("a frame that is no part of a collective")),
                Kind::Opening => *openings += 1,
                Kind::Fragment | Kind::Piece => {}
            }
            let _after_closing = deliveries.send(IncomingFrame { frame, _room });
        }
    }

    async fn send_frames(&self, socket: &Socket, mut outgoing: UnboundedReceiver<OutgoingFrame>) -> io::Result<()> {
        // One count for the process, as several channels can share a carrier.
        static TAGS: AtomicU32 = AtomicU32::new(0);
        while let Some(frame) = outgoing.recv().await {
            if self.carrier.is_none() || frame.header.len < CARRIED_BYTES || frame.header.kind == Kind::Close {
                socket.write_after(frame.written, [&frame.header.encode(), &frame.payload]).await?;
                if frame.header.kind == Kind::Close {
                    socket.drained().await?;
                }
                continue;
            }
            let tag = FIRST_TAG + TAGS.fetch_add(1, Ordering::Relaxed) % FIRST_TAG;
            socket.write_frame(FrameHeader { tag: NonZeroU32::new(tag), ..frame.header }, &[]).await?;
            let (leader, payload) = (self.leader(), Arc::clone(&frame.payload));
            tokio::select! {
                outcome = self.by_carrier(move |carrier| carrier.send(leader, tag, &payload)) => outcome?,
                () = self.leader_goes() => return Err(io::ErrorKind::BrokenPipe.into()),
            }
            socket.write([&CARRIED, &[]]).await?;
        }
        Ok(())
    }

    async fn leader_goes(&self) {
        while !self.header.is_gone(self.leader()) {
            sleep(SLICE).await;
        }
    }

    async fn by_carrier<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Carrier) -> Result<T, String> + Send + 'static,
    ) -> io::Result<T> {
        let carrier = self.carrier.clone().ok_or_else(|| garbled("a frame by a carrier that this rank lacks"))?;
        let outcome = spawn_blocking(move || call(&*carrier)).await?;
        if outcome.is_err() {
            sleep(CARRIER_GRACE).await;
        }
        outcome.map_err(io::Error::other)
    }
}
