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
/// A rank that is not the last matters little if its delay is less than this share of the costliest.
const MINOR_SHARE: f64 = 0.25;
const STANDARD_DEVIATIONS: f64 = 3.0;
/// Ranks that are idle for this time and this share of a step may be waiting. A busy host seldom causes as much.
const IDLE_US: f64 = 10_000.0;
const IDLE_SHARE_OF_STEP: f64 = 0.25;

impl Evidence<'_> {
    pub(super) fn late_ranks(&self) -> Vec<Finding> {
        let sizes = self.ranks.first().map_or(0, |row| row.late.len());
        let usual_late = Vec::from_iter((0..sizes).map(|size| self.usual_times(|row| &row.late[size])));
        let usual_far = self.usual_times(|row| &row.far_behind);
        let all_far_us = self.ranks.iter().map(|row| row.far_behind.total_us).sum::<f64>();
        let mut named = Vec::new();
        for RankRow { rank, late, far_behind: far, .. } in self.ranks {
            let frequent = late.iter().zip(&usual_late).find_map(|(late, &usual)| {
                (late.share >= OFTEN_LATE_SHARE && stands_out(late.times, usual)).then_some(late)
            });
            let is_costly = far.times >= MIN_TIMES_FAR_BEHIND
                && far.total_us - far.longest_us
                    >= FAR_BEHIND_SHARE_OF_TIME * self.mean_step_us * self.steps.len() as f64
                && (far.total_us >= FAR_BEHIND_SHARE_OF_RANKS * all_far_us || stands_out(far.times, usual_far));
            if is_costly && frequent.is_none_or(|late| far.total_us >= CLEAR_CAUSE_SHARE * late.total_us) {
                named.push((*rank, far));
            } else {
                named.extend(frequent.map(|late| (*rank, late)));
            }
        }
        let most_us = named.iter().map(|(_, late)| late.total_us).fold(0.0, f64::max);
        named.retain(|(_, late)| late.is_last || late.total_us >= MINOR_SHARE * most_us);
        named.into_iter().map(|(rank, late)| late_rank(rank, late)).collect()
    }

    /// The lower quartile, so that up to half of the ranks can stand out together.
    fn usual_times(&self, lateness: impl Fn(&RankRow) -> &Lateness) -> usize {
        let mut counts = Vec::from_iter(self.ranks.iter().map(|row| lateness(row).times));
        counts.sort_unstable();
        counts.get(counts.len() / 4).copied().unwrap_or(0)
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

/// Two counts of the same cause differ by about the root of their sum.
fn stands_out(times: usize, usual: usize) -> bool {
    times as f64 - usual as f64 >= STANDARD_DEVIATIONS * ((times + usual) as f64).sqrt()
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
