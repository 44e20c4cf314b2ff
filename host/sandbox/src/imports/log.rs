//! The interface `log`.

use bucketline_core::LogLevel;
use wasmtime::Result;

use super::state::HostState;
use crate::bindings::bucketline::policy::log;

impl HostState {
    fn write(&mut self, level: LogLevel, message: &str) -> Result<()> {
        // Cleaning a text costs far more than copying it.
        self.call.host_calls.count(8 * message.len())?;
        self.log.push(level, message);
        Ok(())
    }
}

impl log::Host for HostState {
    fn debug(&mut self, message: String) -> Result<()> {
        self.write(LogLevel::Debug, &message)
    }

    fn info(&mut self, message: String) -> Result<()> {
        self.write(LogLevel::Info, &message)
    }

    fn warn(&mut self, message: String) -> Result<()> {
        self.write(LogLevel::Warn, &message)
    }

    fn error(&mut self, message: String) -> Result<()> {
        self.write(LogLevel::Error, &message)
    }
}
