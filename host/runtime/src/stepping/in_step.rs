//! Keeps a reducer's ranks from going on once their calls have differed.

use bucketline_collectives::{Channel, Error, Result};

/// Runs a collective of a reducer. Ranks that disagree there cannot find each other again, so that ends the channel.
pub fn in_step<T>(channel: &mut Channel, collective: impl FnOnce(&mut Channel) -> Result<T>) -> Result<T> {
    collective(channel).map_err(|error| match error {
        Error::Mismatch(_) => channel.fail(error),
        other => other,
    })
}
