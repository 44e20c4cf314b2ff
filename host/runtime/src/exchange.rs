//! Small exchanges on a model's channel.

use bucketline_collectives::{self as collectives, Call, Channel, ChannelQueue};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Runs a collective of a reducer. Ranks that disagree there cannot find each other again, so that ends the channel.
pub fn in_step<T>(
    channel: &mut Channel,
    collective: impl FnOnce(&mut Channel) -> collectives::Result<T>,
) -> collectives::Result<T> {
    collective(channel).map_err(|error| match error {
        collectives::Error::Mismatch(_) => channel.fail(error),
        other => other,
    })
}

/// Every rank's `message`.
pub fn gather<M: Serialize + DeserializeOwned>(
    channel: &mut Channel,
    name: &str,
    message: &M,
) -> collectives::Result<Vec<M>> {
    in_step(channel, |channel| channel.gather_messages(Call::named(name), message))
}

/// Ends the channel with `error` after the jobs that are queued, and tells the other ranks.
pub fn fail(queue: &ChannelQueue, error: collectives::Error) -> collectives::Error {
    queue.run(|channel| Ok(channel.fail(error))).unwrap_or_else(|earlier| earlier)
}

/// The same, without waiting for those jobs.
pub fn fail_later(queue: &ChannelQueue, error: &collectives::Error) {
    let error = error.clone();
    let _has_ended_already = queue.submit(move |channel| Ok(channel.fail(error)));
}

/// Compares `entries`, each a name and a description, with rank 0's. Names may differ; they only word the error.
pub fn check_same(queue: &ChannelQueue, what: &str, entries: &Vec<(String, String)>) -> Result<()> {
    let lists = queue.run(|channel| channel.gather_messages(Call::named(&format!("comparing {what}")), entries))?;
    let show = |entry: Option<&(String, String)>| {
        entry.map_or("nothing".to_owned(), |(name, description)| format!("{name} ({description})"))
    };
    let first = &lists[0];
    for (rank, list) in lists.iter().enumerate() {
        let differs = |&at: &usize| first.get(at).map(|entry| &entry.1) != list.get(at).map(|entry| &entry.1);
        if let Some(position) = (0..first.len().max(list.len())).find(differs) {
            let (expected, found) = (show(first.get(position)), show(list.get(position)));
            return Err(Error::ModelsDiffer { what: what.into(), position, rank, expected, found });
        }
    }
    Ok(())
}
