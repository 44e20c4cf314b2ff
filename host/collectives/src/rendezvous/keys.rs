//! The store, as the ranks of one channel use it during their rendezvous.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::FORMING;
use crate::interrupt::SLICE;
use crate::secret::Secret;
use crate::{Error, Result, Store};

/// The keys under one prefix.
pub struct StoreKeys<'a> {
    store: &'a dyn Store,
    prefix: String,
    since: Instant,
}

impl<'a> StoreKeys<'a> {
    pub fn new(store: &'a dyn Store, prefix: String) -> Self {
        Self { store, prefix, since: Instant::now() }
    }

    /// The keys of one attempt to connect, which no earlier run can have written.
    pub fn of_attempt(&self, id: &Secret) -> Self {
        Self::new(self.store, format!("{}/{:032x}/", self.prefix, u128::from_le_bytes(*id)))
    }

    pub fn post(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(value).map_err(|error| Error::Internal(error.to_string()))?;
        self.store.set(&format!("{}{key}", self.prefix), &bytes).map_err(store_failed)
    }

    pub fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let bytes = self.store.get(&format!("{}{key}", self.prefix)).map_err(store_failed)?;
        let foreign = |_| Error::Invalid(format!("{FORMING}: the ranks run different releases of bucketline"));
        bytes.map(|bytes| postcard::from_bytes(&bytes).map_err(foreign)).transpose()
    }

    /// How long to wait before reading again. It grows, so that many waiting ranks do not swamp the store.
    pub fn pause(&self) -> Duration {
        (self.since.elapsed() / 16).clamp(Duration::from_millis(2), 2 * SLICE)
    }

    /// Tells all ranks that `rank` gives up the attempt, unless another has before. That one's error then
    /// stands in for one that only says that a rank is missing.
    pub fn report_failure(&self, rank: usize, error: Error) -> Error {
        match self.read_failure() {
            Ok(Some(first)) if matches!(error, Error::Peer { .. }) => first,
            Ok(None) => {
                // Without the store the others find out by themselves.
                let _ = self.post("failure", &format!("rank {rank} reports: {error}"));
                error
            }
            _ => error,
        }
    }

    /// Fails if another rank has given up the attempt.
    pub fn check(&self) -> Result<()> {
        self.read_failure()?.map_or(Ok(()), Err)
    }

    pub fn read_failure(&self) -> Result<Option<Error>> {
        Ok(self.read("failure")?.map(Error::System))
    }
}

fn store_failed(cause: String) -> Error {
    Error::System(format!("{FORMING}: the store failed: {cause}"))
}
