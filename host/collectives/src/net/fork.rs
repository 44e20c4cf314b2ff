//! Keeps a forked child, such as a DataLoader's worker, out of its parent's connections.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::process;

use crate::forks::InForks;

/// While this lives, a forked child closes its copy of a socket, so that the peer sees the parent's death.
/// It must be dropped before the socket, and both must belong to a thread or to something [`Uninherited`].
pub struct ClosedInForks {
    _closing: InForks,
}

impl ClosedInForks {
    pub fn new(socket: &impl AsRawFd) -> Self {
        let socket = socket.as_raw_fd();
        // SAFETY: a marked descriptor is open. Its owner is never dropped in the child, so nothing closes it again.
        Self { _closing: InForks::run(move || _ = unsafe { libc::close(socket) }) }
    }
}

/// Is not dropped in a forked child, where the threads that it would wake or wait for are gone.
pub struct Uninherited<T> {
    value: Option<T>,
    process: u32,
}

impl<T> Uninherited<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process: process::id() }
    }
}

impl<T> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is only taken when dropped")
    }
}

impl<T> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if process::id() != self.process {
            std::mem::forget(self.value.take());
        }
    }
}
