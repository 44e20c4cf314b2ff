//! The ranks of a job.

use std::time::Duration;

use bucketline_collectives::{Call, Channel, Lane, Membership, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// This process's handle on the ranks of a job. Dropping it leaves the group.
pub struct Group {
    lane: Lane,
}

impl Group {
    /// Waits until all `size` ranks have called this with one `store`. `timeout` bounds this and every later wait.
    pub fn with_store(store: &dyn Store, rank: usize, size: usize, timeout: Duration) -> Result<Self, Error> {
        let channel = Channel::connect(store, "group", Membership { rank, size, timeout });
        Ok(Self { lane: Lane::new(channel.map_err(Error::from_collective)?) })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.lane.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.lane.size()
    }

    pub(crate) fn gather<M: Serialize + DeserializeOwned>(&self, name: &str, message: &M) -> Result<Vec<M>, Error> {
        self.lane.run(|channel| channel.gather_messages(Call::named(name), message)).map_err(Error::from_collective)
    }
}
