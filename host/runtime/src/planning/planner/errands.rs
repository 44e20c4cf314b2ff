//! What the ranks agree at a close to do before the next step.

use bucketline_collectives::Channel;
use serde::{Deserialize, Serialize};

use super::Planner;
use crate::Result;

/// What rank 0 has for all ranks to do after a step. A new plan comes with the codec that it needs, if any.
#[derive(Serialize, Deserialize)]
pub enum Errand {
    Swap(Option<String>),
    /// The bucketing policy is to be asked again, and needs their tallies.
    Review,
    /// It has answered with other buckets.
    Revision(Option<String>),
}

/// What a rank says about swaps at a close.
#[derive(Default, Serialize, Deserialize)]
pub struct PlanNews {
    waiting: Option<Errand>,
    still_preparing: bool,
}

impl Planner {
    /// For the close of `step`. A swap goes before what the bucketing policy wants.
    pub fn plan_news(&mut self, step: u64) -> PlanNews {
        let swap = self.lead.as_ref().and_then(|lead| lead.control.peek()).map(Errand::Swap);
        PlanNews { waiting: swap.or_else(|| self.review_errand(step)), still_preparing: self.is_preparing() }
    }

    /// Whether [`Planner::act_on_news`] has anything to do, given every rank's news.
    pub fn has_news(news: &[PlanNews]) -> bool {
        news[0].waiting.is_some() && !news.iter().any(|of_rank| of_rank.still_preparing)
    }

    /// Starts a review, or has the ranks prepare the waiting plan, or if they are prepared, makes that hold from
    /// `step` on.
    pub fn act_on_news(&mut self, channel: &mut Channel, step: u64, news: &[PlanNews]) -> Result<()> {
        match &news[0].waiting {
            None => Ok(()),
            Some(Errand::Swap(codec)) => self.take_waiting_swap(channel, step, codec.as_deref()),
            Some(Errand::Review) => self.start_review(channel, step),
            Some(Errand::Revision(codec)) => self.take_revision(channel, step, codec.as_deref()),
        }
    }
}
