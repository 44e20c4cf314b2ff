//! Where to cut a run of gradients into buckets, which one link reduces in turn.
//!
//! A bucket starts once its last gradient has arrived and the bucket before it has ended. It takes `fixed` plus the
//! `work` of its gradients. Times are whole numbers, so that the results are exact.

use std::ops::Range;

/// A run of these must be in order of `arrival`.
#[derive(Clone, Copy)]
pub struct Gradient {
    pub arrival: u64,
    pub work: u64,
}

/// The earliest that the last bucket can end, by dynamic programming in linear time.
pub fn earliest_end(run: &[Gradient], fixed: u64) -> u64 {
    // For each count of leading gradients: the earliest end, and their work.
    let (mut end, mut work) = (vec![0], vec![0]);
    let mut idle = 0;
    for (last, gradient) in run.iter().enumerate() {
        work.push(work[last] + gradient.work);
        // Both `end` and `end - work` grow with the count. So of the cuts after which the link is idle in time the
        // last is best, and of the others the first.
        while idle < last && end[idle + 1] <= gradient.arrival {
            idle += 1;
        }
        let after = |cut: usize| gradient.arrival.max(end[cut]) + fixed + work[last + 1] - work[cut];
        let earliest = after(idle).min(after(last.min(idle + 1)));
        end.push(earliest);
    }
    end[run.len()]
}

/// The fewest buckets that end by `deadline`, which must not be before [`earliest_end`].
///
/// From the last bucket back, each takes all the gradients that it has time for. That leaves the least to those before.
pub fn fewest_buckets(run: &[Gradient], fixed: u64, deadline: u64) -> Vec<Range<usize>> {
    let (mut buckets, mut first, mut taken) = (Vec::new(), run.len(), 0);
    while first > 0 {
        let end = first;
        first -= 1;
        taken += fixed + run[first].work;
        while first > 0 && run[end - 1].arrival + taken + run[first - 1].work <= deadline {
            first -= 1;
            taken += run[first].work;
        }
        buckets.push(first..end);
    }
    buckets.reverse();
    buckets
}

/// Cuts `buckets` again, from the end, wherever a piece has half the work behind it, within `least` and `most`.
///
/// The fewest buckets are each just in time. If backward then takes longer, a long one near its end is exposed whole.
pub fn pieces(run: &[Gradient], buckets: &[Range<usize>], least: u64, most: u64) -> Vec<Range<usize>> {
    let (mut pieces, mut behind) = (Vec::new(), 0);
    for bucket in buckets.iter().rev() {
        let (mut end, mut work) = (bucket.end, 0);
        for at in bucket.clone().rev() {
            work += run[at].work;
            if at == bucket.start || work >= (behind / 2).max(least).min(most) {
                pieces.push(at..end);
                (end, behind, work) = (at, behind + work, 0);
            }
        }
    }
    pieces.reverse();
    pieces
}
