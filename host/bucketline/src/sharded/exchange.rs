//! What all ranks of a sharded model tell each other: their timings, and the policy of the leading replicas.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_collectives::{Call, ChannelQueue};
use bucketline_core::checks::NonFiniteGradient;
use bucketline_core::{BucketTiming, GroupTiming, RankTiming, StepRecord};
use bucketline_runtime::{Reducer, Result, Selected};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Leg, only_reduction, refused};
use crate::policy::select;

/// What a rank says at the end of a step.
#[derive(Default, Serialize, Deserialize)]
pub struct Message {
    pub timings: Vec<(u64, RankTiming)>,
    pub nonfinite: Vec<NonFiniteGradient>,
    /// From rank 0, if the policy of its replicas has changed.
    reduction: Option<Selected>,
}

/// What only rank 0 gets of a rank's timing.
type Details = (Vec<BucketTiming>, Vec<GroupTiming>);

pub struct Exchange {
    queue: Arc<ChannelQueue>,
    leads: bool,
    /// On rank 0, the key of the policy that the other replicas were last told to follow.
    followed: Option<String>,
    /// A device's times are known late, so a step waits here until every rank's part has come.
    incomplete: BTreeMap<u64, StepRecord>,
}

impl Exchange {
    pub fn new(queue: Arc<ChannelQueue>, leads: bool, leg: Option<&Reducer>) -> Self {
        let followed = leg.and_then(Reducer::reduction_policy).map(|policy| policy.key());
        Self { queue, leads, followed, incomplete: BTreeMap::new() }
    }

    /// What rank 0 gives as its `own`.
    pub fn rank_0_says<T: Serialize + DeserializeOwned + Default>(&self, own: T) -> Result<T> {
        let own = if self.queue.rank() == 0 { own } else { T::default() };
        Ok(self.queue.run(|channel| channel.gather_messages(Call::named("setting up"), &own))?.swap_remove(0))
    }

    pub fn set_policy(&mut self, leg: Leg<'_>, choose: impl FnOnce() -> Result<Selected, String>) -> Result<()> {
        let leg = leg.map_err(|cause| refused(cause.into()))?;
        let outcome = if self.leads { leg.set_policy(|| choose().map(only_reduction)) } else { Ok(()) };
        let own = (outcome.err().map(|error| error.to_string()), self.news(leg));
        let (failure, policy) = self.rank_0_says(own)?;
        failure.map_or(Ok(()), |cause| Err(refused(cause)))?;
        self.follow(leg, policy)
    }

    /// `own` has a timing for each of the `records`, which have no ranks yet. Returns the records that are complete, and
    /// each rank's findings.
    pub fn end_step(
        &mut self,
        leg: Option<&mut Reducer>,
        mut own: Message,
        records: Vec<StepRecord>,
    ) -> Result<(Vec<StepRecord>, Vec<Vec<NonFiniteGradient>>)> {
        own.reduction = leg.as_deref().and_then(|leg| self.news(leg));
        let detach = |(_, timing): &mut (u64, RankTiming)| {
            (std::mem::take(&mut timing.buckets), std::mem::take(&mut timing.groups))
        };
        let details: Vec<Details> = own.timings.iter_mut().map(detach).collect();
        let (mut all, mut all_details) =
            self.queue.run(|channel| channel.gather_with_details(Call::named("end of a step"), &own, &details))?;
        all_details.resize_with(all.len(), Vec::new);
        all_details[self.queue.rank()] = details;
        leg.map_or(Ok(()), |leg| self.follow(leg, all[0].reduction.take()))?;

        for record in records {
            let waiting = self.incomplete.entry(record.step).or_default();
            *waiting = StepRecord { ranks: std::mem::take(&mut waiting.ranks), ..record };
        }
        let mut findings = Vec::new();
        for (rank, (message, details)) in all.into_iter().zip(all_details).enumerate() {
            let details = details.into_iter().chain(std::iter::repeat_with(Details::default));
            for ((step, totals), (buckets, groups)) in message.timings.into_iter().zip(details) {
                self.incomplete.entry(step).or_default().ranks.push(RankTiming { rank, buckets, groups, ..totals });
            }
            findings.push(message.nonfinite);
        }
        let complete = self.incomplete.extract_if(.., |_, record| record.ranks.len() == findings.len());
        Ok((complete.map(|(_, record)| with_meetings(record)).collect(), findings))
    }

    /// On rank 0, the policy of its replicas if the others do not have it yet.
    fn news(&mut self, leg: &Reducer) -> Option<Selected> {
        let active = leg.reduction_policy().filter(|_| self.queue.rank() == 0);
        let key = active.as_ref().map(Selected::key);
        if self.queue.rank() != 0 || std::mem::replace(&mut self.followed, key.clone()) == key {
            return None;
        }
        // A policy that failed has been taken out.
        active.or_else(|| select("mean".as_ref(), "{}").ok())
    }

    fn follow(&self, leg: &mut Reducer, policy: Option<Selected>) -> Result<()> {
        let Some(policy) = policy.filter(|_| !self.leads) else { return Ok(()) };
        match leg.set_policy(|| Ok(only_reduction(policy))) {
            // Each set of replicas stays equal under any policy, so this need not end the job.
            Err(bucketline_runtime::Error::Verdict(cause)) => {
                log::warn!("the shards of rank {} keep their reduction policy: {cause}", self.queue.rank());
                Ok(())
            }
            outcome => outcome,
        }
    }
}

/// The framework's collectives do not say when the ranks met. The one that came last did not wait, so its time is the
/// transfer's.
fn with_meetings(mut record: StepRecord) -> StepRecord {
    record.ranks.sort_by_key(|timing| timing.rank);
    for at in 0..record.ranks.iter().map(|timing| timing.buckets.len()).max().unwrap_or(0) {
        let buckets = Vec::from_iter(record.ranks.iter_mut().filter_map(|timing| timing.buckets.get_mut(at)));
        let shortest = buckets.iter().map(|bucket| bucket.end_us - bucket.start_us).min().unwrap_or(0);
        buckets.into_iter().for_each(|bucket| bucket.met_us = bucket.end_us - shortest);
    }
    record
}
