//! How much of what was written to a TCP socket has not left this host.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

/// The bytes that wait for the far end to make room, or for the link. A kernel that cannot tell is taken to have none.
pub fn unsent_bytes(socket: &impl AsFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one int.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut count) };
    count as usize
}
