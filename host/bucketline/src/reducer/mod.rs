//! One model's reducer, as a Rust trainer drives it.

mod builder;
mod declared;
mod gradients;
mod lease;
mod plan;
mod policy;
mod step;

use std::fmt;
use std::path::Path;

pub use self::builder::ReducerBuilder;
use self::declared::Declared;
pub use self::plan::{Bucket, Plan};
pub use self::policy::Policy;
pub use self::step::Step;
use crate::Error;
use crate::adapter::{Model, Monitor, Selection, Steps};

/// Averages one model's gradients over the ranks. It has a connection of its own, so it neither collides with other
/// reducers nor needs the [`Group`](crate::Group) to stay.
pub struct Reducer {
    inner: Steps,
    model: Model,
    declared: Declared,
}

impl Reducer {
    /// Says that the optimizer did not take the last finished step, as when [`update`](crate::LossScaler::update)
    /// returned false. Call it on every rank. A policy with state, such as `top-k`, then forgets that step, and the
    /// dashboard marks it.
    pub fn note_skipped(&mut self) {
        self.inner.note_skipped();
    }

    /// A collective call. Rank 0's `policy` holds from the next step. If it fails, nothing changes.
    pub fn set_bucketing(&mut self, policy: Policy) -> Result<(), Error> {
        let choose = || Ok(Selection { bucketing: Some(policy.select()?), reduction: None });
        self.inner.set_policy(choose).map_err(Error::from_reducer)
    }

    /// A collective call. Rank 0's `policy` holds from the next step. If it fails, nothing changes.
    pub fn set_reduction(&mut self, policy: Policy) -> Result<(), Error> {
        let choose = || Ok(Selection { bucketing: None, reduction: Some(policy.select()?) });
        self.inner.set_policy(choose).map_err(Error::from_reducer)
    }

    /// The plan that holds now.
    pub fn plan(&self) -> Plan {
        Plan::of(&self.inner.monitor().plan())
    }

    /// On rank 0, the address of the dashboard's page, if there is one. It holds the token, which lets its bearer swap
    /// policies.
    pub fn dashboard_url(&self) -> Option<&str> {
        self.model.dashboard_url()
    }

    /// On rank 0, where the run record is, if there is one. A file is never overwritten: if the given path was taken,
    /// this is a numbered one beside it.
    pub fn record_path(&self) -> Option<&Path> {
        self.model.record_path()
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        self.model.monitor()
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        self.model.shut_down();
    }
}

/// It leaves out the dashboard's token.
impl fmt::Debug for Reducer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Reducer").field("plan", &self.plan()).finish_non_exhaustive()
    }
}
