//! How long a wait may last.

use std::time::{Duration, Instant};

use crate::deadlock::Watch;
use crate::interrupt::check_interrupt;
use crate::{Error, Result};

const WARN_AFTER: Duration = Duration::from_secs(60);

/// The clock of one wait.
pub(crate) struct Deadline {
    since: Instant,
    timeout: Duration,
    warned: bool,
    pub watch: Watch,
}

impl Deadline {
    pub fn new(timeout: Duration) -> Self {
        Self { since: Instant::now(), timeout, warned: false, watch: Watch::default() }
    }

    /// To be called after each slice of waiting. `who_is_late` words the warning and the error, given "within 60 s".
    pub fn check(&mut self, call: &str, who_is_late: impl Fn(&str) -> String) -> Result<()> {
        check_interrupt()?;
        let late_by = |span: Duration| who_is_late(&format!("within {} s", span.as_secs_f32()));
        let (waited, warn_after) = (self.since.elapsed(), WARN_AFTER.min(self.timeout / 2));
        if waited >= self.timeout {
            return Err(Error::Peer { call: call.to_owned(), cause: late_by(self.timeout) });
        }
        if waited >= warn_after && !self.warned {
            self.warned = true;
            log::warn!("{call}: {}; still waiting", late_by(warn_after));
        }
        Ok(())
    }
}
