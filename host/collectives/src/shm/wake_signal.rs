//! The handshake's primitives, on real shared memory.

use std::sync::atomic::{self, AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

use rustix::thread::futex;

use super::handshake::{Counter, Futex};
use crate::interrupt::SLICE;

const SPINS: usize = 64;
/// Waking from a futex takes tens of microseconds, so short waits only yield. That frees the core for another
/// rank where there are more ranks than cores.
const YIELD_FOR: Duration = Duration::from_micros(200);

/// Something to sleep on, across processes.
#[repr(C, align(128))]
pub struct WakeSignal {
    ticket: AtomicU32,
    sleepers: AtomicU32,
}

impl WakeSignal {
    /// Wakes whoever waits for a condition that the caller has just made true.
    pub fn notify(&self) {
        Futex::notify(self);
    }

    /// Waits for `ready` without sleeping, but only for a moment, and says whether it holds.
    pub fn spin_for(ready: impl Fn() -> bool) -> bool {
        for _ in 0..SPINS {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        let start = Instant::now();
        while !ready() {
            if start.elapsed() > YIELD_FOR {
                return false;
            }
            thread::yield_now();
        }
        true
    }

    /// Sleeps until the next notification, or for one slice at most if `briefly`, unless `ready` holds.
    pub fn sleep_unless(&self, briefly: bool, ready: impl FnOnce() -> bool) {
        Futex::sleep_unless(self, briefly, ready);
    }
}

impl Futex for WakeSignal {
    fn fence(order: Ordering) {
        atomic::fence(order);
    }

    fn sleepers(&self, order: Ordering) -> u32 {
        self.sleepers.load(order)
    }

    fn add_sleepers(&self, change: i32, order: Ordering) {
        self.sleepers.fetch_add(change as u32, order);
    }

    fn ticket(&self, order: Ordering) -> u32 {
        self.ticket.load(order)
    }

    fn wake(&self) {
        self.ticket.fetch_add(1, Ordering::Release);
        // It can only fail for a bad address.
        let _ = futex::wake(&self.ticket, futex::Flags::empty(), i32::MAX as u32);
    }

    fn sleep(&self, ticket: u32, briefly: bool) {
        let slice = futex::Timespec { tv_sec: 0, tv_nsec: SLICE.subsec_nanos().into() };
        // A timeout, a signal and a changed ticket all mean the same to the caller: look again.
        let _ = futex::wait(&self.ticket, futex::Flags::empty(), ticket, briefly.then_some(&slice));
    }
}

impl Counter for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}
