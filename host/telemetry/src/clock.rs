//! The time of day, as records give it.

use std::time::SystemTime;

/// The microseconds since 1970.
pub fn unix_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}
