//! Gets the shared file from a host's leader to its other ranks.
//!
//! The leader listens on an abstract Unix socket. When its ranks have all shown one password, it stops listening and
//! answers with the other password and the file. Whoever can connect can share memory, whatever its hostname says.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use bucketline_core::name_ranks;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::net::{SendFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::file::SharedFile;
use crate::error::{FORMING, failed_to};
use crate::interrupt::SLICE;
use crate::secret::Secret;
use crate::{Error, Membership, Result};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Passwords {
    pub follower: Secret,
    pub leader: Secret,
}

/// What a leader hands out.
pub struct FileGrant {
    pub file: SharedFile,
    pub spans_hosts: bool,
}

/// The leader's side.
pub struct FileServer {
    listener: UnixListener,
    passwords: Passwords,
    rank: usize,
    followers: Vec<Option<UnixStream>>,
    /// Connections that have not spoken yet; a stray one that never does holds nobody up.
    silent: Vec<UnixStream>,
}

impl FileServer {
    pub fn open(name: &str, passwords: Passwords, member: Membership) -> Result<Self> {
        let listen = || UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
        let listener = listen().map_err(failed_to("listen on a Unix socket"))?;
        let followers = (0..member.size).map(|_| None).collect();
        Ok(Self { listener, passwords, rank: member.rank, followers, silent: Vec::new() })
    }

    pub fn has_connected(&self, rank: usize) -> bool {
        rank == self.rank || self.followers[rank].is_some()
    }

    /// Waits up to `wait` for one caller, and says whether there was one.
    pub fn accept_one(&mut self, wait: Duration) -> Result<bool> {
        let sockets = std::iter::once(self.listener.as_fd()).chain(self.silent.iter().map(AsFd::as_fd));
        match first_readable(sockets, wait) {
            Some(0) => {
                self.silent.push(self.listener.accept().map_err(failed_to("accept a rank's connection"))?.0);
                if self.silent.len() > self.followers.len() + 16 {
                    self.silent.remove(0);
                }
            }
            Some(position) => {
                let stream = self.silent.remove(position - 1);
                if let Some([rank, size]) = read_hello(&stream, &self.passwords.follower) {
                    self.register(stream, rank, size)?;
                }
            }
            None => return self.check_still_waiting().map(|()| false),
        }
        Ok(true)
    }

    fn register(&mut self, stream: UnixStream, rank: usize, size: usize) -> Result<()> {
        let fault = if size != self.followers.len() {
            format!("rank {} expects {} ranks, rank {rank} expects {size}", self.rank, self.followers.len())
        } else if let Some(position @ None) = self.followers.get_mut(rank) {
            *position = Some(stream);
            return Ok(());
        } else {
            format!("two processes both say they are rank {rank}")
        };
        // The leader's own place is free, and the connection that is put there gets the error too.
        self.followers[self.rank] = Some(stream);
        Err(Error::Invalid(format!("{FORMING}: {fault}")))
    }

    /// A follower says nothing after its hello, so one whose socket is readable has hung up.
    pub fn check_still_waiting(&self) -> Result<()> {
        let has_hung_up =
            |follower: &UnixStream| first_readable([follower.as_fd()].into_iter(), Duration::ZERO).is_some();
        let ranks = 0..self.followers.len();
        let gone: Vec<usize> = ranks.filter(|&rank| self.followers[rank].as_ref().is_some_and(has_hung_up)).collect();
        if gone.is_empty() { Ok(()) } else { Err(hung_up(&gone)) }
    }

    /// Stops listening, and passes `outcome` on to the followers.
    pub fn close(mut self, outcome: Result<FileGrant>) -> Result<FileGrant> {
        let (followers, password) = (std::mem::take(&mut self.followers), self.passwords.leader);
        drop(self);
        let (words, file) = match &outcome {
            Ok(grant) => (vec![grant.spans_hosts.into()], Some(&grant.file)),
            Err(error) => (error.to_string().into_bytes(), None),
        };
        for follower in followers.iter().flatten() {
            // A follower that has died this instant is named as late in the first round.
            let _ = answer(follower, &[&password[..], &words].concat(), file);
        }
        outcome
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        // Shut down, not just closed, since a child forked meanwhile would keep it listening.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

/// A follower's side.
pub struct FileRequest {
    stream: UnixStream,
    password: Secret,
    pub leader: usize,
}

impl FileRequest {
    /// Nothing if there is no server of that `name` on this host.
    pub fn send(name: &str, leader: usize, passwords: Passwords, member: Membership) -> Result<Option<Self>> {
        let mut stream = match SocketAddr::from_abstract_name(name).and_then(|name| UnixStream::connect_addr(&name)) {
            Ok(stream) => stream,
            Err(error)
                if matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::PermissionDenied) =>
            {
                return Ok(None);
            }
            Err(error) => return Err(failed_to("connect to a Unix socket")(error)),
        };
        // If this fails, so does waiting for the answer.
        let _ = stream.write_all(&[&passwords.follower, bytemuck::bytes_of(&[member.rank, member.size])].concat());
        Ok(Some(Self { stream, password: passwords.leader, leader }))
    }

    /// The file or the leader's error; nothing if the other end was not the leader, or never heard the hello.
    pub fn wait(self, mut keep_waiting: impl FnMut() -> Result<()>) -> Result<Option<FileGrant>> {
        while first_readable([self.stream.as_fd()].into_iter(), SLICE).is_none() {
            keep_waiting()?;
        }
        self.read_answer().transpose()
    }

    fn read_answer(&self) -> Option<Result<FileGrant>> {
        let mut message = [0; 1024];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut message)];
        let received = recvmsg(&self.stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
        // Closing a socket with an unread hello resets it, so a clean end comes from a leader that had accepted this
        // rank.
        if received.bytes == 0 {
            return Some(Err(hung_up(&[self.leader])));
        }
        let (shown, words) = message[..received.bytes].split_at_checked(self.password.len())?;
        bool::from(shown.ct_eq(&self.password)).then_some(())?;
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        Some(fd.map(|fd| FileGrant { file: fd.into(), spans_hosts: words == [1] }).ok_or_else(|| match words {
            [_] => {
                Error::System(format!("{FORMING}: could not receive the shared memory; raise the limit on open files"))
            }
            text => Error::System(format!("rank {} reports: {}", self.leader, String::from_utf8_lossy(text))),
        }))
    }
}

fn hung_up(ranks: &[usize]) -> Error {
    Error::Peer {
        call: FORMING.into(),
        cause: format!("{} died or gave up while waiting for the rest", name_ranks(ranks)),
    }
}

/// Waits less than a second for any of `sockets`, and returns the position of one that is readable or closed.
fn first_readable<'a>(sockets: impl Iterator<Item = BorrowedFd<'a>>, wait: Duration) -> Option<usize> {
    let mut polled: Vec<_> = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    poll(&mut polled, Some(&Timespec { tv_sec: 0, tv_nsec: wait.subsec_nanos().into() })).ok()?;
    polled.iter().position(|socket| !socket.revents().is_empty())
}

/// The sender's rank and group size, if it knows the password. A hello is sent in one piece, so one read gets it all.
fn read_hello(mut stream: &UnixStream, password: &Secret) -> Option<[usize; 2]> {
    let mut hello = [0; size_of::<Secret>() + size_of::<[usize; 2]>()];
    let complete = stream.read(&mut hello).ok()? == hello.len();
    let (shown, numbers) = hello.split_at(password.len());
    (complete && bool::from(shown.ct_eq(password))).then(|| bytemuck::pod_read_unaligned(numbers))
}

fn answer(stream: &UnixStream, message: &[u8], file: Option<&SharedFile>) -> rustix::io::Result<usize> {
    let fds: Vec<_> = file.iter().map(|file| file.as_fd()).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    sendmsg(stream, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)
}
