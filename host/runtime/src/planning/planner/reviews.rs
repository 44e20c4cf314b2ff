//! The ranks' part in a review: they give their tallies, and take up the plan that it comes to.

use std::sync::atomic::Ordering::Relaxed;

use bucketline_collectives::{Call, Channel};

use super::errands::Errand;
use super::{Planner, from_rank_0};
use crate::Result;
use crate::planning::lead::Lead;
use crate::planning::running::Brief;

impl Planner {
    /// What the bucketing policy wants once `step` has ended. Only rank 0 knows.
    pub(super) fn review_errand(&mut self, step: u64) -> Option<Errand> {
        let version = self.version();
        let Lead { control, active, review, .. } = self.lead.as_mut()?;
        if control.frozen.load(Relaxed) || self.known.is_provisional() {
            return None;
        }
        review.poll((step, version));
        let is_due = review.is_due(step, active.bucketing.as_ref()?, &self.journal.monitor);
        if is_due { Some(Errand::Review) } else { review.waiting_codec().map(Errand::Revision) }
    }

    pub(super) fn start_review(&mut self, channel: &mut Channel, step: u64) -> Result<()> {
        let tallies = channel.gather_messages(Call::named("reviewing"), &std::mem::take(&mut self.tally))?;
        let Some(Lead { control, active, review, .. }) = &mut self.lead else { return Ok(()) };
        review.start(step, control.snapshot(), active, &self.journal, tallies)
    }

    /// Makes the review's plan hold from `step` on, unless its `codec` must be prepared first.
    pub(super) fn take_revision(&mut self, channel: &mut Channel, step: u64, codec: Option<&str>) -> Result<()> {
        if self.begin_preparing(channel, codec, |lead| lead.active.selection().reduction)? {
            return Ok(());
        }
        let (step, version) = (step - 1, self.version());
        let brief = Brief { known: &self.known, before: &self.blueprint, journal: &self.journal, step };
        let revised = from_rank_0(channel, self.lead.as_mut().map(|lead| lead.revise(brief, version)))?;
        revised.map_or(Ok(()), |revised| self.switch_to(channel, step, revised, None))
    }
}
