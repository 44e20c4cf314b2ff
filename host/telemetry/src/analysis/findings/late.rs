//! Findings on ranks that the others wait for.

use super::evidence::Evidence;
use super::finding::Finding;
use crate::analysis::ranks::{Lateness, RankRow};
use crate::analysis::spread::median;
use crate::analysis::words::{duration, percent};

const OFTEN_LATE_SHARE: f64 = 0.2;
/// A rank that is seldom late is named if it was far behind this often, for this share of all time besides its longest
/// delay, and if it has this share of all ranks' time far behind or was so more often than chance explains.
const MIN_TIMES_FAR_BEHIND: usize = 3;
const FAR_BEHIND_SHARE_OF_TIME: f64 = 0.05;
const FAR_BEHIND_SHARE_OF_RANKS: f64 = 0.75;
/// One cause is named only if it explains this much of a rank's delay.
const CLEAR_CAUSE_SHARE: f64 = 0.75;
const SLOW_RANK_ADVICE: &str =
    "Check whether its batches are larger, or its device or cores are slower or shared. No policy helps.";
const STANDARD_DEVIATIONS: f64 = 3.0;
/// Ranks that are idle for this time and this share of a step may be waiting. A busy host seldom causes as much.
const IDLE_US: f64 = 10_000.0;
const IDLE_SHARE_OF_STEP: f64 = 0.25;

impl Evidence<'_> {
    pub(super) fn late_ranks(&self) -> Vec<Finding> {
        let stands_out = |lateness: fn(&RankRow) -> &Lateness| {
            // The lower quartile, so that up to half of the ranks can stand out together.
            let mut counts = Vec::from_iter(self.ranks.iter().map(|row| lateness(row).times));
            counts.sort_unstable();
            let usual = counts.get(counts.len() / 4).map_or(0.0, |&times| times as f64);
            // Two counts of the same cause differ by about the root of their sum.
            move |times: usize| times as f64 - usual >= STANDARD_DEVIATIONS * (times as f64 + usual).sqrt()
        };
        let (is_often_late, is_often_far) = (stands_out(|row| &row.late), stands_out(|row| &row.far_behind));
        let all_far_us = self.ranks.iter().map(|row| row.far_behind.total_us).sum::<f64>();
        let finding = |RankRow { rank, late, far_behind: far, .. }: &RankRow| {
            let is_frequent = late.share >= OFTEN_LATE_SHARE && is_often_late(late.times);
            let is_costly = far.times >= MIN_TIMES_FAR_BEHIND
                && far.total_us - far.longest_us
                    >= FAR_BEHIND_SHARE_OF_TIME * self.mean_step_us * self.steps.len() as f64
                && (far.total_us >= FAR_BEHIND_SHARE_OF_RANKS * all_far_us || is_often_far(far.times));
            if is_costly && (!is_frequent || far.total_us >= CLEAR_CAUSE_SHARE * late.total_us) {
                Some(late_rank(*rank, far))
            } else {
                is_frequent.then(|| late_rank(*rank, late))
            }
        };
        self.ranks.iter().filter_map(finding).collect()
    }

    /// A wait in another backend's collective shows only as time in which a rank is idle. A rank that the others wait
    /// for is idle too if it sleeps or waits for data, so it can be named only if it computes.
    pub(super) fn unseen_wait(&self) -> Option<Finding> {
        let idle = || self.ranks.iter().filter_map(|row| Some((row.rank, row.idle_us?)));
        let (busiest, least_us) = idle().min_by(|a, b| a.1.total_cmp(&b.1))?;
        let idle_us = median(idle().filter(|&(rank, _)| rank != busiest).map(|(_, us)| us))?;
        let is_named = least_us < idle_us * (1.0 - CLEAR_CAUSE_SHARE);
        let (time, share) = (duration(idle_us), percent(idle_us / self.mean_step_us));
        let cause = if is_named {
            format!(" Rank {busiest} works meanwhile, so they probably wait for it.")
        } else {
            String::new()
        };
        (idle_us >= IDLE_US.max(IDLE_SHARE_OF_STEP * self.mean_step_us)).then(|| Finding {
            kind: "unseen-wait",
            text: format!(
                "Ranks are idle for {time} outside backward, {share} of a step, where the script makes collectives \
                that bucketline cannot time.{cause}"
            ),
            advice:
                "They wait there for data or for a late rank. With init_process_group(\"bucketline\"), the wait is \
                measured and the rank is named."
                    .into(),
            rank: is_named.then_some(busiest),
            cost_us: idle_us,
            ..Finding::default()
        })
    }
}

fn late_rank(rank: usize, late: &Lateness) -> Finding {
    let between_steps =
        "Look at what it does between steps: loading data, forward, logging or saving. No policy helps.";
    let (cause, advice) = if late.slower_us >= late.median_us * CLEAR_CAUSE_SHARE {
        ("Its backward takes longer than the others'", SLOW_RANK_ADVICE)
    } else if late.slower_us > late.median_us * (1.0 - CLEAR_CAUSE_SHARE) {
        ("It is slower both before backward and in it", SLOW_RANK_ADVICE)
    } else if late.awaited_us >= late.median_us / 2.0 {
        ("The others wait for it before backward, in the broadcast of buffers or another collective", between_steps)
    } else {
        ("It starts backward after the others", between_steps)
    };
    let (place, often) = (if late.is_last { "last" } else { "late" }, percent(late.share));
    Finding {
        kind: "late-rank",
        text: format!("Rank {rank} is {place} in {often} of steps, by {}. {cause}.", duration(late.median_us)),
        advice: advice.into(),
        rank: Some(rank),
        cost_us: late.share * late.median_us,
        ..Finding::default()
    }
}
