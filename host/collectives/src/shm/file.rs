//! The anonymous file that a channel's ranks share, and the locks on it that show who is alive.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, process};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::Result;
use crate::error::failed_to;

pub struct SharedFile {
    fd: OwnedFd,
    opened_by: u32,
}

impl SharedFile {
    /// A file of `len` bytes that takes memory only where it is touched.
    pub fn create(len: u64) -> Result<Self> {
        let create = || {
            let fd = rustix::fs::memfd_create("bucketline", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            rustix::fs::ftruncate(&fd, len)?;
            // Were it to shrink, touching a mapping would kill the process.
            rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK)?;
            rustix::io::Result::Ok(Self::from(fd))
        };
        create().map_err(failed_to("create shared memory"))
    }

    /// Whether this process was forked from the one that opened the file, as a DataLoader's worker is.
    pub fn is_inherited(&self) -> bool {
        process::id() != self.opened_by
    }

    /// Backs a range with memory now, so that a shortage is an error and not a signal later.
    pub fn reserve(&self, offset: u64, len: u64) -> Result<()> {
        // In pieces, because a signal undoes a whole call, and a profiler's come every few milliseconds.
        const PIECE: u64 = 1 << 20;
        (0..len).step_by(PIECE as usize).try_for_each(|done| {
            let reserve = || rustix::fs::fallocate(self, FallocateFlags::empty(), offset + done, PIECE.min(len - done));
            rustix::io::retry_on_intr(reserve).map_err(failed_to(&format!("reserve {len} bytes of shared memory")))
        })
    }

    /// Gives a range's memory back. Whoever still maps it reads zeros.
    pub fn release(&self, range: Range<u64>) {
        let (offset, len) = (range.start, range.end - range.start);
        // If this fails, as under gVisor, the memory stays for the range's next use.
        let _ = rustix::fs::fallocate(self, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
    }

    /// Marks `rank` as present for as long as this process lives. A record lock suits: unlike a socket it is not
    /// inherited by a fork, and unlike a process id it means the same in every container.
    pub fn hold(&self, rank: usize) -> Result<()> {
        self.lock(libc::F_SETLK, libc::F_WRLCK, rank).map(drop).map_err(failed_to("lock shared memory"))
    }

    pub fn let_go(&self, rank: usize) {
        // If this fails, the lock goes when the file is closed.
        let _ = self.lock(libc::F_SETLK, libc::F_UNLCK, rank);
    }

    /// Whether `rank` is present; when in doubt, it is.
    pub fn is_held(&self, rank: usize) -> bool {
        // This kind of query also sees the locks of this very process.
        !matches!(self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, rank), Ok(libc::F_UNLCK))
    }

    fn lock(&self, command: libc::c_int, kind: libc::c_int, byte: usize) -> io::Result<libc::c_int> {
        let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
        let mut lock = libc::flock { l_type, l_whence, l_start: byte as libc::off_t, l_len: 1, l_pid: 0 };
        // SAFETY: the descriptor is open, and both lock commands take a pointer to one `flock`.
        let status = unsafe { libc::fcntl(self.fd.as_raw_fd(), command, &raw mut lock) };
        if status == -1 { Err(io::Error::last_os_error()) } else { Ok(lock.l_type.into()) }
    }
}

impl From<OwnedFd> for SharedFile {
    fn from(fd: OwnedFd) -> Self {
        Self { fd, opened_by: process::id() }
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
