//! A TCP connection that one task can read while it writes.

use std::io::{self, ErrorKind, IoSlice};
use std::time::{Duration, Instant};

use bucketline_kernels::Buffer;
use rustix::net::{SendAncillaryBuffer, SendFlags, sockopt};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::backlog::unsent_bytes;
use super::fork::ClosedInForks;
use super::frame::{FRAME_HEADER_BYTES, Frame, FrameHeader};
use crate::interrupt::SLICE;

/// Often enough that a firewall does not forget an idle connection.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

pub struct Socket {
    mark: ClosedInForks,
    stream: TcpStream,
}

/// Whether the far process closed the connection or ended, as opposed to the network failing.
pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEP_ALIVE)?;
        Ok(Self { mark: ClosedInForks::new(&stream), stream })
    }

    /// Makes the connection fail once the far kernel has not answered for `timeout`. It must never be full.
    pub fn fail_after_silence(&self, timeout: Duration) -> io::Result<()> {
        sockopt::set_tcp_keepidle(&self.stream, Duration::from_secs(1))?;
        sockopt::set_tcp_keepintvl(&self.stream, Duration::from_secs(1))?;
        Ok(sockopt::set_tcp_user_timeout(&self.stream, timeout.as_millis().try_into().unwrap_or(u32::MAX))?)
    }

    pub fn move_to(self, reactor: &Handle) -> io::Result<Self> {
        let _entered = reactor.enter();
        drop(self.mark);
        Self::new(TcpStream::from_std(self.stream.into_std()?)?)
    }

    pub fn stop_writing(&self) {
        // If this fails, the connection has ended anyway.
        let _ = rustix::net::shutdown(&self.stream, rustix::net::Shutdown::Write);
    }

    pub async fn read(&self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let receive = || Ok(rustix::io::read(&self.stream, &mut *bytes)?);
            match self.stream.async_io(Interest::READABLE, receive).await? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }

    pub async fn write(&self, parts: [&[u8]; 2]) -> io::Result<()> {
        self.write_after(0, parts).await
    }

    /// Writes what is left of `parts` after that many bytes.
    pub async fn write_after(&self, written: usize, parts: [&[u8]; 2]) -> io::Result<()> {
        let mut slices = parts.map(IoSlice::new);
        let mut left = &mut slices[..];
        IoSlice::advance_slices(&mut left, written);
        while !left.is_empty() {
            let count = self.stream.async_io(Interest::WRITABLE, || self.write_some(left)).await?;
            IoSlice::advance_slices(&mut left, count);
        }
        Ok(())
    }

    /// Writes as much as the kernel takes now. Any thread may call it.
    pub fn write_some(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // Without the flag, a trainer that has restored SIGPIPE would die with its peer.
        Ok(rustix::net::sendmsg(&self.stream, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
    }

    /// Waits until all that was written has left this host. What a kernel still holds when the process ends is lost
    /// with its container, or if the far end makes no room for a few minutes.
    pub async fn drained(&self) -> io::Result<()> {
        let start = Instant::now();
        while unsent_bytes(&self.stream) > 0 {
            if let Some(error) = self.stream.take_error()? {
                return Err(error);
            }
            sleep((start.elapsed() / 8).clamp(Duration::from_micros(100), SLICE)).await;
        }
        Ok(())
    }

    /// The payload is left empty if it comes by the carrier.
    pub async fn read_frame(&self) -> io::Result<Frame> {
        let mut bytes = [0; FRAME_HEADER_BYTES];
        self.read(&mut bytes).await?;
        let header = FrameHeader::decode(bytes)?;
        let mut payload = Buffer::scratch(if header.tag.is_some() { 0 } else { header.len });
        self.read(&mut payload).await?;
        Ok(Frame { header, payload })
    }

    pub async fn write_frame(&self, header: FrameHeader, payload: &[u8]) -> io::Result<()> {
        self.write([&header.encode(), payload]).await
    }
}
