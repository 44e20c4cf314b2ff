//! How a wait is interrupted.

use std::cell::Cell;
use std::time::Duration;

use crate::{Error, Result};

/// The longest that any wait sleeps before it looks for an interrupt, a dead rank or its deadline.
pub(crate) const SLICE: Duration = Duration::from_millis(50);

thread_local! {
    static INTERRUPTED: Cell<fn() -> bool> = const { Cell::new(|| false) };
}

/// Runs `body`. Any wait that it makes on this thread polls `interrupted`, and ends with [`Error::Interrupted`] once
/// that returns true.
pub fn interruptible<T>(interrupted: fn() -> bool, body: impl FnOnce() -> T) -> T {
    let before = INTERRUPTED.replace(interrupted);
    let output = body();
    INTERRUPTED.set(before);
    output
}

/// Fails if the check given to [`interruptible`] asks to stop. A wait calls it now and then.
pub fn check_interrupt() -> Result<()> {
    if INTERRUPTED.get()() { Err(Error::Interrupted) } else { Ok(()) }
}
