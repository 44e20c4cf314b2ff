//! What stands out in a summary, and what to try about it.

mod evidence;
mod finding;
mod health;
mod late;
mod layers;
mod suggestion;
#[cfg(test)]
mod tests;
mod transfers;

pub(super) use evidence::Evidence;
pub use finding::Finding;

use self::evidence::{MAX_FINDINGS_OF_A_KIND, MIN_STEPS};
use self::finding::costliest;

impl Evidence<'_> {
    /// Those on health, and then those on time, the costliest first.
    pub(super) fn findings(&self) -> Vec<Finding> {
        let mut on_time = Vec::new();
        if self.steps.len() >= MIN_STEPS {
            on_time.extend(costliest(self.late_ranks(), MAX_FINDINGS_OF_A_KIND));
            on_time.extend(self.unseen_wait());
            on_time.extend(costliest(self.slow_layers(), MAX_FINDINGS_OF_A_KIND));
            on_time.extend(self.on_transfers());
        }
        self.on_health().into_iter().chain(costliest(on_time, usize::MAX)).collect()
    }
}
