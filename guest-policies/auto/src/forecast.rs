//! A model of the measured job, and the plans that look better in it.

use bucketline_policy::Model;

use crate::Buckets;
use crate::arrivals::{Clock, order_by, sure_arrival_us};
use crate::cost::{Cost, Point};
use crate::cuts::{self, Gradient};
use crate::measured::Timing;

/// A plan may end later than the earliest by one part in this many, if it then needs fewer buckets.
const SLACK_PARTS: u64 = 200;
/// The least and the most work, in times α, at which a bucket is cut again.
const PIECE_IN_FIXED_COSTS: (u64, u64) = (25, 200);
/// In a long step the most is more, so that it makes no more than so many pieces.
const PIECES_IN_A_STEP: u64 = 16;
/// Less memory than this is no reason to prefer a plan.
const NOTABLE_BYTES: f64 = (16 << 20) as f64;

struct Member {
    kind: usize,
    /// Parameters of one device and layout travel alike, and so have one cost.
    route: usize,
    is_sparse: bool,
    arrival_us: f64,
    /// What its cost grows with.
    bytes: f64,
}

/// A plan that may be better than the one that holds.
pub struct Proposal {
    pub buckets: Buckets,
    pub hoped_gain_us: f64,
    pub memory: Memory,
}

/// What a proposal takes, beside the plan that holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    Less,
    Alike,
    More,
}

pub struct Forecast {
    /// By position.
    members: Vec<Member>,
    /// By route.
    costs: Vec<Cost>,
    backward_us: f64,
    /// Whether reducing is all work for the cores that also run backward.
    shares_cores: bool,
}

impl Forecast {
    /// `timings` has one entry for each bucket that holds.
    pub fn new(model: &Model, timings: &[Timing], backward_us: f64) -> Self {
        let mut held = vec![Vec::new(); timings.len()];
        let (mut members, mut routes) = (Vec::new(), Vec::new());
        for parameter in model.parameters() {
            let is_sparse = parameter.is_sparse();
            let key = (parameter.device(), is_sparse);
            let route = routes.iter().position(|known| *known == key).unwrap_or_else(|| {
                routes.push(key);
                routes.len() - 1
            });
            let bytes = if parameter.usage() == Some(0.0) { 0.0 } else { parameter.bytes() as f64 };
            members.push(Member { kind: parameter.kind(), route, is_sparse, arrival_us: backward_us, bytes });
            held[parameter.bucket().unwrap_or(0) as usize].push(parameter);
        }

        let mut points = vec![Vec::new(); routes.len()];
        for (bucket, timing) in held.iter().zip(timings) {
            let mut bytes: f64 = bucket.iter().map(|parameter| members[parameter.position() as usize].bytes).sum();
            if bucket[0].is_sparse() {
                // Only the touched rows travel.
                let share = timing.bytes_sent / bytes.max(1.0);
                bucket.iter().for_each(|parameter| members[parameter.position() as usize].bytes *= share);
                bytes = timing.bytes_sent;
            }
            points[members[bucket[0].position() as usize].route].push(Point { bytes, us: timing.transfer_us });
        }

        let clock = Clock::new(&held, timings, backward_us);
        for (member, parameter) in members.iter_mut().zip(model.parameters()) {
            member.arrival_us = sure_arrival_us(parameter).map_or(backward_us, |us| clock.read(us));
        }
        let shares_cores = model.hosts() == 1 && routes.iter().all(|(device, _)| device == "cpu");
        Self { members, costs: points.iter().map(|points| Cost::fit(points)).collect(), backward_us, shares_cores }
    }

    /// The plans to try in place of `now`: those that save memory first, and then the likelier.
    pub fn proposals(&self, now: &Buckets) -> Vec<Proposal> {
        let propose = |hoped_gain_us, buckets| Proposal { hoped_gain_us, memory: self.memory(&buckets, now), buckets };
        let buckets = self.plan(&|run| self.overlapped(run));
        let mut proposals = vec![propose(self.end_us(now) - self.end_us(&buckets), buckets)];
        if self.shares_cores {
            // If no core is spare, whatever overlaps backward is taken from it, and only the count of buckets matters.
            let by_kind = self.plan(&|run| self.by_kind(run));
            let order = order_by(by_kind.iter().map(|bucket| self.saving_if_last_us(bucket)));
            let buckets: Buckets = order.into_iter().map(|at| by_kind[at as usize].clone()).collect();
            let busy_us = |plan: &Buckets| {
                let saving_us = plan.last().map_or(0.0, |last| self.saving_if_last_us(last));
                plan.iter().map(|bucket| self.cost_us(bucket)).sum::<f64>() - saving_us
            };
            proposals.push(propose(busy_us(now) - busy_us(&buckets), buckets));
        }
        proposals.sort_by(|one, other| {
            one.memory.cmp(&other.memory).then(other.hoped_gain_us.total_cmp(&one.hoped_gain_us))
        });
        proposals
    }

    fn memory(&self, plan: &Buckets, now: &Buckets) -> Memory {
        let spared_bytes = |plan: &Buckets| match plan.last() {
            Some(last) if self.shares_cores && !self.member(last[0]).is_sparse => self.bytes(last),
            _ => 0.0,
        };
        match spared_bytes(plan) - spared_bytes(now) {
            bytes if bytes >= NOTABLE_BYTES => Memory::Less,
            bytes if bytes <= -NOTABLE_BYTES => Memory::More,
            _ => Memory::Alike,
        }
    }

    /// On one host, dense gradients in the last bucket need no memory besides it. Fresh pages for them would cost at
    /// least as much as their transfer.
    fn saving_if_last_us(&self, bucket: &[u32]) -> f64 {
        if self.member(bucket[0]).is_sparse { 0.0 } else { self.cost_us(bucket) }
    }

    /// Has `cut` make buckets of each route's parameters in arrival order, and launches them as they become ready.
    fn plan(&self, cut: &dyn Fn(&[u32]) -> Buckets) -> Buckets {
        let order = order_by(self.members.iter().map(|member| member.arrival_us));
        let mut buckets = Buckets::new();
        for route in 0..self.costs.len() {
            buckets.extend(cut(&order
                .iter()
                .copied()
                .filter(|&at| self.member(at).route == route)
                .collect::<Vec<_>>()));
        }
        // Within a bucket the order makes no difference, and so must not make a plan look new.
        buckets.iter_mut().for_each(|bucket| bucket.sort_unstable());
        let launches = order_by(buckets.iter().map(|bucket| self.ready_us(bucket)));
        launches.into_iter().map(|at| std::mem::take(&mut buckets[at as usize])).collect()
    }

    /// The buckets of one route that end earliest if they overlap backward for free.
    fn overlapped(&self, positions: &[u32]) -> Buckets {
        let (cost, ns) = (self.costs[self.member(positions[0]).route], |us: f64| (us * 1e3) as u64);
        let gradient = |&at: &u32| {
            let Member { arrival_us, bytes, .. } = *self.member(at);
            Gradient { arrival: ns(arrival_us), work: ns(cost.us_a_byte * bytes) }
        };
        let run: Vec<_> = positions.iter().map(gradient).collect();
        // Each cut may close a bucket of every type.
        let fixed = ns(cost.fixed_us) * self.by_kind(positions).len() as u64;
        let end = cuts::earliest_end(&run, fixed).max(ns(self.backward_us));
        let fewest = cuts::fewest_buckets(&run, fixed, end + end / SLACK_PARTS);
        let (least, most) = PIECE_IN_FIXED_COSTS;
        let pieces = cuts::pieces(&run, &fewest, fixed * least, (fixed * most).max(end / PIECES_IN_A_STEP));
        pieces.into_iter().flat_map(|piece| self.by_kind(&positions[piece])).collect()
    }

    fn by_kind(&self, positions: &[u32]) -> Buckets {
        let mut buckets = Buckets::new();
        for &at in positions {
            match buckets.iter_mut().find(|bucket| self.member(bucket[0]).kind == self.member(at).kind) {
                Some(bucket) => bucket.push(at),
                None => buckets.push(vec![at]),
            }
        }
        buckets
    }

    fn end_us(&self, plan: &Buckets) -> f64 {
        let end_us = plan.iter().fold(0.0, |free_us, bucket| self.ready_us(bucket).max(free_us) + self.cost_us(bucket));
        end_us.max(self.backward_us)
    }

    fn ready_us(&self, bucket: &[u32]) -> f64 {
        bucket.iter().map(|&at| self.member(at).arrival_us).fold(0.0, f64::max)
    }

    fn cost_us(&self, bucket: &[u32]) -> f64 {
        let Cost { fixed_us, us_a_byte } = self.costs[self.member(bucket[0]).route];
        fixed_us + us_a_byte * self.bytes(bucket)
    }

    fn bytes(&self, bucket: &[u32]) -> f64 {
        bucket.iter().map(|&at| self.member(at).bytes).sum()
    }

    fn member(&self, position: u32) -> &Member {
        &self.members[position as usize]
    }
}
