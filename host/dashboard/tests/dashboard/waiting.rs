//! Waits for what another thread does.

use std::thread;
use std::time::{Duration, Instant};

/// Only turns a hang into a failure.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(120);

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + HANG_TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
