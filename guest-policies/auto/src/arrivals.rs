//! When gradients can be counted on to arrive.

use bucketline_policy::Parameter;

use crate::measured::Timing;

/// None if a rank may lack the gradient, which its bucket then waits for until backward ends.
pub fn sure_arrival_us(parameter: Parameter) -> Option<f64> {
    parameter.arrival_us().filter(|_| parameter.usage() == Some(1.0)).map(|us| us as f64)
}

/// The indices of `times_us`, earliest first, and equal ones as they stand.
pub fn order_by(times_us: impl Iterator<Item = f64>) -> Vec<u32> {
    let mut keyed: Vec<(u64, u32)> = times_us.map(|us| us as u64).zip(0..).collect();
    keyed.sort_unstable();
    keyed.into_iter().map(|(_, at)| at).collect()
}

/// Turns arrival times into the times of steps. An arrival time is a mean, which one slow step spoils, and on an
/// accelerator it only says when the work was queued. But a bucket is ready when its last gradient arrives.
pub struct Clock {
    /// Pairs of an arrival time and the step's time. The first rises strictly, and the second never falls.
    marks: Vec<(f64, f64)>,
}

impl Clock {
    pub fn new(held: &[Vec<Parameter>], timings: &[Timing], backward_us: f64) -> Self {
        let whole = held.iter().zip(timings).filter_map(|(bucket, timing)| {
            let last = bucket.iter().try_fold(0.0, |last, &parameter| Some(sure_arrival_us(parameter)?.max(last)))?;
            Some((last, timing.ready_us.min(backward_us)))
        });
        let mut pairs: Vec<_> = whole.collect();
        let last = held.iter().flatten().filter_map(|&parameter| sure_arrival_us(parameter)).fold(0.0, f64::max);
        pairs.push((last, backward_us));
        let mut marks = vec![(0.0, 0.0)];
        for at in order_by(pairs.iter().map(|pair| pair.0)) {
            let (before, (arrival, time)) = (marks[marks.len() - 1], pairs[at as usize]);
            if arrival > before.0 {
                marks.push((arrival, time.max(before.1)));
            }
        }
        Self { marks }
    }

    /// `arrival_us` must be some parameter's.
    pub fn read(&self, arrival_us: f64) -> f64 {
        let next = self.marks.partition_point(|mark| mark.0 < arrival_us);
        let Some(before) = next.checked_sub(1) else { return 0.0 };
        let (from, to) = (self.marks[before], self.marks[next]);
        from.1 + (to.1 - from.1) * (arrival_us - from.0) / (to.0 - from.0)
    }
}
