//! Keeps a forked child, such as a DataLoader's worker, out of its parent's connections.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::process;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

// The standard library's lock, since releasing it in the child touches nothing but its own word.
static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_OVER_FORK: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

fn sockets() -> MutexGuard<'static, BTreeSet<RawFd>> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _thread_is_ending = HELD_OVER_FORK.try_with(|held| held.set(Some(sockets())));
}

extern "C" fn in_parent() {
    let _thread_is_ending = HELD_OVER_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut sockets)) = HELD_OVER_FORK.try_with(Cell::take) else { return };
    // The set is leaked, as freeing is not allowed here.
    for &socket in &*std::mem::ManuallyDrop::new(std::mem::take(&mut *sockets)) {
        // SAFETY: a marked descriptor is open. Its owner is never dropped in the child, so nothing closes it again.
        unsafe { libc::close(socket) };
    }
}

/// While this lives, a forked child closes its copy of a socket, so that the peer sees the parent's death.
/// It must be dropped before the socket, and both must belong to a thread or to something [`Uninherited`].
pub struct ClosedInForks(RawFd);

impl ClosedInForks {
    pub fn new(socket: &impl AsRawFd) -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers take and release one lock, and in the child only close descriptors.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        sockets().insert(socket.as_raw_fd());
        Self(socket.as_raw_fd())
    }
}

impl Drop for ClosedInForks {
    fn drop(&mut self) {
        sockets().remove(&self.0);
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
