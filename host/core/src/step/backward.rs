//! One rank's buckets from the start of backward to the close: what is in them, and when each is launched.

use std::collections::VecDeque;
use std::sync::Arc;

use super::actions::{Action, AheadResult, Offer, OpenBucket, Put};
use super::hooks::EarlyHooks;
use super::options::{Job, StepOptions};
use super::overlap::StepOverlap;
use super::report::{Report, is_used_anywhere};
use crate::plan::{Arrival, InPlaceBucket, Launch, Plan};
use crate::{DenseSum, Layout, Shares, Status};

#[derive(Clone, Copy, Default, PartialEq)]
enum Fate {
    #[default]
    InItsBucket,
    LeftOut,
    ArrivedAgain,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    times: u32,
    arrival: Option<Arrival>,
    fate: Fate,
}

struct Filling {
    statuses: Vec<Option<Status>>,
    missing: usize,
    is_launched: bool,
    /// For a bucket that is launched ahead.
    sum: Option<DenseSum>,
}

/// The buckets that are still to be launched during backward, in order. A device's do not wait behind the CPU's, whose
/// gradients may come at other points among backward's own collectives on each rank.
struct Queues {
    in_background: VecDeque<usize>,
    ahead: VecDeque<usize>,
}

pub struct Backward {
    pub step: u64,
    pub options: StepOptions,
    pub overlap: StepOverlap,
    pub plan: Arc<Plan>,
    /// Unless some rank is known to refuse them.
    pub hooks: Option<EarlyHooks>,
    rank: usize,
    progress: Vec<Progress>,
    arrivals: u32,
    buckets: Vec<Filling>,
    /// None until it is known which buckets are launched during backward.
    queues: Option<Queues>,
    /// Whether the last bucket waits for the end of backward.
    holds_last: bool,
}

/// What a step is begun with.
pub struct Start<'a> {
    pub step: u64,
    pub options: StepOptions,
    pub overlap: StepOverlap,
    pub plan: Arc<Plan>,
    pub hooks: Option<EarlyHooks>,
    pub in_place: &'a [InPlaceBucket],
    pub unit_weight: f64,
    pub parameters: usize,
}

impl Backward {
    pub fn new(job: Job, start: Start<'_>) -> Self {
        let Start { step, options, overlap, plan, hooks, in_place, unit_weight, parameters } = start;
        let filling = |index: usize| {
            let (bucket, weight) = (&plan.buckets[index], options.weight() / unit_weight);
            let is_in_place = in_place.binary_search_by_key(&index, |bucket| bucket.index).is_ok();
            let sum = (bucket.launch == Launch::Ahead).then(|| DenseSum::ahead(bucket, job.ranks, weight, is_in_place));
            Filling {
                statuses: vec![None; bucket.members.len()],
                missing: bucket.members.len(),
                is_launched: false,
                sum,
            }
        };
        Self {
            step,
            options,
            overlap,
            hooks,
            rank: job.rank,
            progress: vec![Progress::default(); parameters],
            arrivals: 0,
            buckets: (0..plan.buckets.len()).map(filling).collect(),
            queues: None,
            // Among several hosts, overlap is worth more.
            holds_last: job.hosts == 1 && !job.in_place && plan.can_hold_last(),
            plan,
        }
    }

    /// Whether the close must wait for the other ranks' offers.
    pub fn awaits_offers(&self) -> bool {
        self.overlap.awaits_offers() || self.hooks.as_ref().is_some_and(|hooks| !hooks.is_agreed())
    }

    /// Whether a launch must wait for them. Once backward `has_raised`, all that is left is due.
    pub fn is_undecided(&self, has_raised: bool) -> bool {
        let waits = |hooks: &EarlyHooks| !hooks.is_agreed() && (has_raised || hooks.is_due());
        self.overlap.is_undecided() || self.hooks.as_ref().is_some_and(waits)
    }

    pub fn note_offers(&mut self, offers: Vec<Offer>) {
        let (unreached, weights): (_, Vec<_>) =
            offers.into_iter().map(|offer| (offer.unreached, offer.weight_for_hook)).unzip();
        self.overlap.note_offers(unreached);
        self.hooks = self.hooks.take().and_then(|hooks| hooks.agree(&weights, self.rank));
    }

    /// Counts an arrival of `parameter`'s gradient, and returns how many there have been.
    pub fn count(&mut self, parameter: usize, time_us: u64) -> u32 {
        let progress = &mut self.progress[parameter];
        progress.arrival = Some(Arrival { position: self.arrivals, time_us });
        progress.times += 1;
        self.arrivals += 1;
        progress.times
    }

    pub fn arrivals(&self) -> Vec<Option<Arrival>> {
        self.progress.iter().map(|progress| progress.arrival).collect()
    }

    /// The place of a gradient in that `layout`, where it replaces any before it. If it has none, it is left for the tail.
    pub fn put(&mut self, parameter: usize, layout: Option<Layout>, is_new: bool) -> Option<Put> {
        let (bucket, position) = self.plan.place_of(parameter)?;
        let (fate, filling) = (&mut self.progress[parameter].fate, &mut self.buckets[bucket]);
        if filling.is_launched {
            // One that was left out of its bucket is, like a copied one, not overwritten in place.
            let is_intact = *fate == Fate::LeftOut || self.plan.is_copied(parameter);
            *fate = if is_intact { Fate::LeftOut } else { Fate::ArrivedAgain };
            return None;
        }
        let status = match layout {
            Some(layout) if layout != self.plan.buckets[bucket].layout => Status::Withheld,
            Some(_) if is_new => Status::Used,
            _ => Status::Idle,
        };
        *fate = if status == Status::Withheld { Fate::LeftOut } else { Fate::InItsBucket };
        filling.missing -= usize::from(filling.statuses[position].replace(status).is_none());
        Some(Put { bucket, position, status })
    }

    /// Whether the bucket of `parameter` waits for the end of backward, so that its gradients can lie in it.
    pub fn holds(&self, parameter: usize) -> bool {
        self.holds_last && self.plan.place_of(parameter).is_some_and(|(bucket, _)| bucket + 1 == self.buckets.len())
    }

    /// The parameters that the open buckets still lack.
    pub fn missing(&self) -> Vec<usize> {
        let open = self.plan.buckets.iter().zip(&self.buckets).filter(|(_, filling)| filling.missing > 0);
        let members = open.flat_map(|(bucket, filling)| bucket.members.iter().zip(&filling.statuses));
        members.filter(|(_, status)| status.is_none()).map(|(member, _)| member.parameter).collect()
    }

    /// Launches the buckets that are full, as far as their order allows.
    pub fn launch_due(&mut self, actions: &mut VecDeque<Action>) {
        let mut queues = self.take_queues();
        for queue in [&mut queues.ahead, &mut queues.in_background] {
            while let Some(index) = queue.pop_front_if(|index| self.buckets[*index].missing == 0) {
                actions.push_back(self.launch(index));
            }
        }
        self.queues = Some(queues);
        while let Some(bucket) =
            self.hooks.as_mut().filter(|hooks| hooks.is_due()).and_then(|hooks| hooks.start_next(true))
        {
            actions.push_back(Action::StartHook(bucket));
        }
    }

    /// Gives the hook the buckets that other ranks may have given it. They are empty if backward `has_raised`.
    pub fn start_remaining_hooks(&mut self, has_raised: bool, actions: &mut VecDeque<Action>) {
        let has_gradients = !has_raised && !self.options.is_idle();
        while let Some(bucket) = self.hooks.as_mut().and_then(|hooks| hooks.start_next(has_gradients)) {
            actions.push_back(Action::StartHook(bucket));
        }
    }

    /// Withholds all that is in the open buckets, so that no rank's memory is written for them.
    pub fn withhold(&mut self) {
        self.buckets.iter_mut().for_each(|filling| filling.statuses.fill(None));
    }

    /// Gives the devices their buckets, first those that other ranks may have launched already. Returns the buckets that
    /// are left: first the CPU's, all of which other ranks may have launched.
    pub fn launch_rest(&mut self, actions: &mut VecDeque<Action>) -> Vec<OpenBucket> {
        for index in self.take_queues().ahead.into_iter().chain(0..self.buckets.len()) {
            if self.buckets[index].sum.is_some() && !self.buckets[index].is_launched {
                actions.push_back(self.launch(index));
            }
        }
        let mut open: Vec<usize> = (0..self.buckets.len()).filter(|&index| !self.buckets[index].is_launched).collect();
        open.sort_by_key(|&index| self.plan.buckets[index].launch != Launch::InBackground);
        open.into_iter().map(|index| self.seal(index)).collect()
    }

    /// `touched` marks the parameters with a new gradient.
    pub fn report(&self, touched: &[bool]) -> Report {
        let (all, weight) = (|| 0..self.progress.len(), self.options.weight());
        let is_unplanned = |at: usize| touched[at] && self.plan.place_of(at).is_none();
        let ahead = self.plan.buckets.iter().zip(&self.buckets).filter(|(_, filling)| filling.sum.is_some());
        let members = ahead.flat_map(|(bucket, filling)| bucket.members.iter().zip(&filling.statuses));
        let mut unused: Vec<usize> =
            members.filter(|(_, status)| **status != Some(Status::Used)).map(|(member, _)| member.parameter).collect();
        unused.sort_unstable();
        Report {
            left_out: all().filter(|&at| self.progress[at].fate == Fate::LeftOut || is_unplanned(at)).collect(),
            again: all().filter(|&at| self.progress[at].fate == Fate::ArrivedAgain).collect(),
            unused,
            stale_for_hook: self.hooks.as_ref().map(EarlyHooks::stale).unwrap_or_default(),
            weight,
            dropped: all().filter(|&at| weight == 0.0 && touched[at]).collect(),
            order: self.overlap.report(),
            ..Report::default()
        }
    }

    /// What the buckets that were launched ahead hold, now that the ranks have reported.
    pub fn ahead_results(&self, reports: &[Report], shares: Shares, unit_weight: f64) -> Vec<AheadResult> {
        let result = |(index, filling): (usize, &Filling)| {
            let bucket = &self.plan.buckets[index];
            let after = filling.sum?.after(bucket.recipe, shares, unit_weight);
            let is_used = |&position: &usize| is_used_anywhere(reports, bucket.members[position].parameter);
            Some(AheadResult { index, positions: (0..bucket.members.len()).filter(is_used).collect(), after })
        };
        self.buckets.iter().enumerate().filter_map(result).collect()
    }

    /// The overlap must not be undecided.
    fn take_queues(&mut self) -> Queues {
        self.queues.take().unwrap_or_else(|| {
            let buckets = &self.plan.buckets[..self.buckets.len() - usize::from(self.holds_last)];
            let those = |launch| (0..buckets.len()).filter(move |&index| buckets[index].launch == launch);
            Queues {
                in_background: those(Launch::InBackground).collect(),
                ahead: those(Launch::Ahead).filter(|&index| self.overlap.is_early(&buckets[index])).collect(),
            }
        })
    }

    fn launch(&mut self, index: usize) -> Action {
        let sealed = self.seal(index);
        match self.buckets[index].sum {
            Some(sum) => Action::LaunchAhead(sealed, sum),
            None => Action::Launch(sealed),
        }
    }

    /// No rank reduces a member that one rank has not put in.
    fn seal(&mut self, index: usize) -> OpenBucket {
        let filling = &mut self.buckets[index];
        filling.is_launched = true;
        OpenBucket {
            index,
            statuses: filling.statuses.iter().map(|status| status.unwrap_or(Status::Withheld)).collect(),
        }
    }
}
