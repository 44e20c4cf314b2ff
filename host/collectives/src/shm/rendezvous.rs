//! Gets the shared file to every rank.
//!
//! Rank 0 listens on an abstract Unix socket and puts its name and two secrets in the store. When all ranks have shown
//! the first secret, it stops listening and answers with the second and the file. An entry left by an earlier group
//! or run thus names a dead socket, and is simply read again.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, process, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::net::{SendFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::board::{Board, Slots};
use super::file::SharedFile;
use crate::error::{failed_to, name_ranks};
use crate::patience::{Patience, SLICE};
use crate::{Error, Membership, Result, Store};

const CALL: &str = "forming the group";
const RELEASE: &str = env!("CARGO_PKG_VERSION");
const POLL_STORE_EVERY: Duration = Duration::from_millis(5);
/// How much longer than rank 0 the others wait, so that they hear from it who was missing.
const GRACE: Duration = Duration::from_secs(1);

type Secret = [u8; 16];

#[derive(Serialize, Deserialize)]
struct Invitation {
    release: String,
    host: String,
    socket: String,
    guest_secret: Secret,
    host_secret: Secret,
}

/// Blocks until all ranks have called it with the same `name`.
pub fn meet(store: &dyn Store, name: &str, member: Membership) -> Result<Slots> {
    let meeting = Meeting { store, key: format!("bucketline/{name}"), member };
    let file = if member.rank == 0 { meeting.invite()? } else { meeting.attend()? };
    Board::open(file, member.rank, member.size, process_identity())
}

struct Meeting<'a> {
    store: &'a dyn Store,
    key: String,
    member: Membership,
}

impl Meeting<'_> {
    fn invite(&self) -> Result<SharedFile> {
        let size = self.member.size;
        let file = SharedFile::create(Board::file_len(size))?;
        if size == 1 {
            return Ok(file);
        }
        let socket = format!("bucketline-{:032x}", u128::from_le_bytes(secret()?));
        let listen = || UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket)?);
        let listener = listen().map_err(failed_to("listen on a Unix socket"))?;
        let (guest_secret, host_secret) = (secret()?, secret()?);
        let invitation = Invitation { release: RELEASE.into(), host: host(), socket, guest_secret, host_secret };
        self.set(&self.key, &postcard::to_stdvec(&invitation).map_err(|error| Error::Internal(error.to_string()))?)?;

        let mut guests: Vec<Option<UnixStream>> = (0..size).map(|_| None).collect();
        let outcome = self.admit(&listener, &invitation, &mut guests);
        // Shut down, not just closed, since a child forked meanwhile would keep it listening.
        let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        let failure = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
        for guest in guests.iter().flatten() {
            // A guest that has died this instant is named as late in the first round.
            let _ = answer(guest, &[&host_secret[..], failure.as_bytes()].concat(), outcome.is_ok().then_some(&file));
        }
        outcome.map(|()| file)
    }

    fn admit(&self, listener: &UnixListener, invitation: &Invitation, guests: &mut [Option<UnixStream>]) -> Result<()> {
        let mut patience = Patience::new(self.member.timeout);
        // Connections that have not spoken yet; a stray one that never does holds nobody up.
        let mut silent: Vec<UnixStream> = Vec::new();
        loop {
            let missing: Vec<usize> = (1..guests.len()).filter(|&rank| guests[rank].is_none()).collect();
            if missing.is_empty() {
                return check_still_waiting(guests);
            }
            patience.check(CALL, |within| format!("{} did not join {within}", name_ranks(&missing)))?;
            match first_readable(std::iter::once(listener.as_fd()).chain(silent.iter().map(AsFd::as_fd))) {
                Some(0) => {
                    silent.push(listener.accept().map_err(failed_to("accept a rank's connection"))?.0);
                    if silent.len() > guests.len() + 16 {
                        silent.remove(0);
                    }
                }
                Some(position) => {
                    let stream = silent.remove(position - 1);
                    if let Some([rank, size]) = read_hello(&stream, &invitation.guest_secret) {
                        seat(guests, stream, rank, size)?;
                    }
                }
                None => {
                    check_still_waiting(guests)?;
                    if let Some(reason) = self.get(&self.refusal_key(invitation))? {
                        return Err(Error::Invalid(String::from_utf8_lossy(&reason).into_owned()));
                    }
                }
            }
        }
    }

    fn attend(&self) -> Result<SharedFile> {
        let mut patience = Patience::new(self.member.timeout.saturating_add(GRACE));
        let mut keep_waiting = || patience.check(CALL, |within| format!("rank 0 did not answer {within}"));
        loop {
            if let Some(bytes) = self.get(&self.key)? {
                let invitation = self.examine(&bytes)?;
                if let Ok(stream) = self.say_hello(&invitation) {
                    while first_readable([stream.as_fd()].into_iter()).is_none() {
                        keep_waiting()?;
                    }
                    if let Some(outcome) = read_answer(&stream, &invitation.host_secret) {
                        return outcome;
                    }
                }
            }
            keep_waiting()?;
            thread::sleep(POLL_STORE_EVERY);
        }
    }

    /// Refuses, and tells rank 0 so, if this rank can never join.
    fn examine(&self, bytes: &[u8]) -> Result<Invitation> {
        let rank = self.member.rank;
        let another_release = format!("{CALL}: rank 0 and rank {rank} run different releases of bucketline");
        let Ok(invitation) = postcard::from_bytes::<Invitation>(bytes) else {
            return Err(Error::Invalid(another_release));
        };
        let reason = if invitation.release != RELEASE {
            another_release
        } else if invitation.host != host() {
            format!(
                "{CALL}: rank {rank} is not on rank 0's host and network namespace, and bucketline joins only \
                 the processes of one host"
            )
        } else {
            return Ok(invitation);
        };
        self.set(&self.refusal_key(&invitation), reason.as_bytes())?;
        Err(Error::Invalid(reason))
    }

    fn say_hello(&self, invitation: &Invitation) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&invitation.socket)?)?;
        let numbers = [self.member.rank, self.member.size];
        stream.write_all(&[&invitation.guest_secret, bytemuck::bytes_of(&numbers)].concat())?;
        Ok(stream)
    }

    fn refusal_key(&self, invitation: &Invitation) -> String {
        format!("{}/refused/{}", self.key, invitation.socket)
    }

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(key, value).map_err(store_failed)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.get(key).map_err(store_failed)
    }
}

fn seat(guests: &mut [Option<UnixStream>], stream: UnixStream, rank: usize, size: usize) -> Result<()> {
    let fault = if size != guests.len() {
        format!("rank 0 expects {} ranks, rank {rank} expects {size}", guests.len())
    } else if let Some(seat @ None) = guests.get_mut(rank) {
        *seat = Some(stream);
        return Ok(());
    } else {
        format!("two processes both say they are rank {rank}")
    };
    // Rank 0's own seat is free, and whoever sits there is told the error too.
    guests[0] = Some(stream);
    Err(Error::Invalid(format!("{CALL}: {fault}")))
}

/// A guest says nothing after its hello, so one whose socket is readable has hung up.
fn check_still_waiting(guests: &[Option<UnixStream>]) -> Result<()> {
    let has_hung_up = |guest| poll(&mut [PollFd::new(guest, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    let gone: Vec<usize> = (0..guests.len()).filter(|&rank| guests[rank].as_ref().is_some_and(has_hung_up)).collect();
    if gone.is_empty() { Ok(()) } else { Err(hung_up(&gone)) }
}

fn hung_up(ranks: &[usize]) -> Error {
    Error::Peer {
        call: CALL.into(),
        cause: format!("{} died or gave up while waiting for the rest", name_ranks(ranks)),
    }
}

fn store_failed(cause: String) -> Error {
    Error::System(format!("{CALL}: the store failed: {cause}"))
}

/// Waits one slice for any of `sockets`, and returns the position of one that is readable or closed.
fn first_readable<'a>(sockets: impl Iterator<Item = std::os::fd::BorrowedFd<'a>>) -> Option<usize> {
    let mut polled: Vec<_> = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    poll(&mut polled, Some(&Timespec { tv_sec: 0, tv_nsec: SLICE.subsec_nanos().into() })).ok()?;
    polled.iter().position(|socket| !socket.revents().is_empty())
}

/// The sender's rank and group size, if it knows the secret. A hello is sent in one piece, so one read gets all of it.
fn read_hello(mut stream: &UnixStream, secret: &Secret) -> Option<[usize; 2]> {
    let mut hello = [0; size_of::<Secret>() + size_of::<[usize; 2]>()];
    let complete = stream.read(&mut hello).ok()? == hello.len();
    let (shown, numbers) = hello.split_at(secret.len());
    (complete && bool::from(shown.ct_eq(secret))).then(|| bytemuck::pod_read_unaligned(numbers))
}

fn answer(stream: &UnixStream, message: &[u8], file: Option<&SharedFile>) -> rustix::io::Result<usize> {
    let fds: Vec<_> = file.iter().map(|file| file.as_fd()).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    sendmsg(stream, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)
}

/// The file or rank 0's error; nothing if the other end was not rank 0, or never heard the hello.
fn read_answer(stream: &UnixStream, secret: &Secret) -> Option<Result<SharedFile>> {
    let mut message = [0; 1024];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(stream, &mut [IoSliceMut::new(&mut message)], &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
    // Closing a socket with an unread hello resets it, so a clean end comes from a rank 0 that had seated this rank.
    if received.bytes == 0 {
        return Some(Err(hung_up(&[0])));
    }
    let (shown, failure) = message[..received.bytes].split_at_checked(secret.len())?;
    bool::from(shown.ct_eq(secret)).then_some(())?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Some(fd.map(SharedFile::from).ok_or_else(|| match failure {
        [] => Error::System(format!("{CALL}: could not receive the shared memory; raise the limit on open files")),
        text => Error::System(format!("rank 0 reports: {}", String::from_utf8_lossy(text))),
    }))
}

fn secret() -> Result<Secret> {
    let mut bytes = Secret::default();
    getrandom::fill(&mut bytes).map_err(failed_to("get random bytes"))?;
    Ok(bytes)
}

/// Equal for exactly those processes that can reach each other's abstract sockets.
fn host() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/net").unwrap_or_default().display())
}

/// The random part tells containers apart, and the process id tells forks apart.
fn process_identity() -> u64 {
    static RANDOM: LazyLock<u64> = LazyLock::new(|| getrandom::u64().unwrap_or_default());
    *RANDOM ^ (u64::from(process::id()) << 1)
}
