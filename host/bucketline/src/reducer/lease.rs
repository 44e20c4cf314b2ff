//! Reads a dense result where it lies, in memory that the ranks share.

#![allow(unsafe_code)]

use bucketline_collectives::Lease;

/// A dense result of a finished step, from a reducer that does not work in place.
pub fn result_bytes(lease: &Lease) -> &[u8] {
    // SAFETY: the memory is mapped while the lease lives. The step's collectives have ended on every rank, and such a
    // reducer uses no buffer again while any lease on it lives, so nothing writes to it.
    unsafe { &*lease.as_raw() }
}
