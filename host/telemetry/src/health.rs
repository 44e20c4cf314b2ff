//! Where a live model's ranks are, and whether its job has failed.

use std::sync::OnceLock;

use crate::analysis::{RankStatus, failure_of};

type ObserveRanks = Box<dyn Fn() -> Vec<RankStatus> + Send + Sync>;

/// Where a model's ranks are, and whether its job has failed. It is small, so it can be kept when the model is gone.
#[derive(Default)]
pub struct JobHealth {
    observe_ranks: OnceLock<ObserveRanks>,
    /// The first cause stays: the other ranks soon follow the one that failed, and would then hide it.
    failure: OnceLock<String>,
}

impl JobHealth {
    /// `observe` says where each rank is now, in rank order, and must not wait for any. Only the first call counts.
    pub fn observe_ranks(&self, observe: impl Fn() -> Vec<RankStatus> + Send + Sync + 'static) {
        self.observe_ranks.get_or_init(|| Box::new(observe));
    }

    /// Notes that the job cannot go on. `cause` is in whole sentences. Only the first call counts.
    pub fn fail(&self, cause: String) {
        self.failure.get_or_init(|| cause);
    }

    /// Why the job cannot go on, if it was told so or the ranks show it.
    pub fn failure(&self) -> Option<String> {
        self.look().1
    }

    /// The ranks as they are now, and the failure.
    pub(crate) fn look(&self) -> (Vec<RankStatus>, Option<String>) {
        let ranks = self.observe_ranks.get().map(|observe| observe()).unwrap_or_default();
        if let Some(cause) = failure_of(&ranks) {
            self.fail(cause);
        }
        (ranks, self.failure.get().cloned())
    }
}
