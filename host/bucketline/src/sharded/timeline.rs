//! Lays a sharded model's step out as a wrapper's runs: backward's own work, and then the waits.
//!
//! FSDP waits for gathers all through backward, and on the CPU for its reductions too. A slow rank therefore holds the
//! others up long before their backward ends, and all would end together. With the waits moved to the end, they count as
//! exposed, and the rank that waited least is seen to be the last.

use bucketline_core::{BucketTiming, GroupTiming, RankTiming};

/// What the trainer has measured of a group in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupTimes {
    /// How much of backward's own work was done when it reached the group.
    pub first_us: u64,
    /// The same when the group's gradients were complete.
    pub ready_us: u64,
    /// If the framework's reduction ran beside backward: its start, from that of backward.
    pub overlapped_from_us: Option<u64>,
    /// How long that reduction took.
    pub reduction_us: u64,
    /// What it sent.
    pub bytes_sent: u64,
    /// How long the group's gathers took together.
    pub gather_us: u64,
    /// What they received.
    pub bytes_gathered: u64,
    /// That of this rank's gradients, less any known loss scale, if it is finite.
    pub norm: Option<f32>,
}

/// What the trainer has measured of a step on one rank.
#[derive(Clone, Debug, Default)]
pub struct StepTimes {
    /// Counts from 0.
    pub step: u64,
    /// The factor that the loss was scaled by, where it is known.
    pub loss_scale: Option<f32>,
    /// From the start of the last step's backward to that of this one's.
    pub interval_us: Option<u64>,
    /// The waits for communication between the last step and this backward.
    pub wait_before_us: u64,
    /// The length of backward, less the waits in it.
    pub backward_us: u64,
    /// The waits in backward and after it, the one for the leg between replicas included.
    pub waits_us: u64,
    /// The first parameter whose gradient was infinite or NaN on this rank.
    pub first_nonfinite: Option<usize>,
    /// One for each group.
    pub groups: Vec<GroupTimes>,
}

/// What a reducer of ours did for a group between the replicas.
#[derive(Clone, Copy, Default)]
pub struct LegTimes {
    pub us: u64,
    pub bytes_sent: u64,
    pub bytes_saved: i64,
    pub error: Option<f32>,
}

impl StepTimes {
    /// There is one of `legs` for each group.
    pub(super) fn lay_out(&self, legs: &[LegTimes]) -> RankTiming {
        let overlap = |group: &GroupTimes, leg: &LegTimes| group.overlapped_from_us.filter(|_| leg.us == 0);
        let pairs = || self.groups.iter().zip(legs);
        let awaited = pairs().filter(|(group, leg)| overlap(group, leg).is_none());
        let awaited_us: u64 = awaited.map(|(group, leg)| group.reduction_us + leg.us).sum();
        // The waits for gathers come first, so that the last bucket ends with the step.
        let mut next_us = (self.backward_us + self.waits_us).saturating_sub(awaited_us);
        let place = |(group, leg): (&GroupTimes, &LegTimes)| {
            let length_us = group.reduction_us + leg.us;
            let start_us = overlap(group, leg).unwrap_or_else(|| {
                next_us += length_us;
                next_us - length_us
            });
            let ready_us = group.ready_us.min(start_us);
            BucketTiming {
                first_us: group.first_us.min(ready_us),
                ready_us,
                start_us,
                met_us: start_us,
                end_us: start_us + length_us,
                bytes_sent: group.bytes_sent + leg.bytes_sent,
                error: leg.error,
                norm: group.norm,
                ..BucketTiming::default()
            }
        };
        let group = |(&GroupTimes { gather_us, bytes_gathered, .. }, leg): (_, &LegTimes)| GroupTiming {
            gather_us,
            bytes_gathered,
            bytes_saved: leg.bytes_saved,
        };
        RankTiming {
            interval_us: self.interval_us,
            wait_before_us: self.wait_before_us,
            backward_us: self.backward_us,
            exposed_us: self.waits_us,
            overflowed: self.first_nonfinite.is_some(),
            buckets: pairs().map(place).collect(),
            groups: pairs().map(group).collect(),
            ..RankTiming::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{GroupTimes, LegTimes, StepTimes};

    fn spans(overlapped_from_us: Option<u64>, leg_us: u64) -> Vec<(u64, u64)> {
        let group = GroupTimes { ready_us: 20, overlapped_from_us, reduction_us: 10, ..GroupTimes::default() };
        let times = StepTimes { backward_us: 100, waits_us: 50, groups: vec![group; 2], ..StepTimes::default() };
        let timing = times.lay_out(&[LegTimes { us: leg_us, ..LegTimes::default() }; 2]);
        timing.buckets.iter().map(|bucket| (bucket.start_us, bucket.end_us)).collect()
    }

    #[test]
    fn reductions_that_were_waited_for_end_with_the_step() {
        assert_eq!(spans(None, 0), [(130, 140), (140, 150)]);
        assert_eq!(spans(Some(30), 5), [(120, 135), (135, 150)]);
    }

    #[test]
    fn a_reduction_beside_backward_keeps_its_place() {
        assert_eq!(spans(Some(30), 0), [(30, 40), (30, 40)]);
    }
}
