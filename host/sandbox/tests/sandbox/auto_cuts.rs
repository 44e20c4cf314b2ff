//! The dynamic programme of `auto`, against brute force.

#[path = "../../../../guest-policies/auto/src/cuts.rs"]
mod cuts;

use std::ops::Range;

use self::cuts::{Gradient, earliest_end, fewest_buckets, pieces};
use crate::support::noise;

fn end_of(run: &[Gradient], fixed: u64, buckets: &[Range<usize>]) -> u64 {
    buckets.iter().fold(0, |free, bucket| {
        let work: u64 = run[bucket.clone()].iter().map(|gradient| gradient.work).sum();
        run[bucket.end - 1].arrival.max(free) + fixed + work
    })
}

fn every_way_to_cut(count: usize) -> impl Iterator<Item = Vec<Range<usize>>> {
    (0..1_u32 << (count - 1)).map(move |cuts| {
        let edges: Vec<_> = (0..=count).filter(|&at| at == 0 || at == count || cuts >> (at - 1) & 1 == 1).collect();
        edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
    })
}

#[test]
fn the_end_is_the_earliest_and_the_buckets_are_the_fewest() {
    for seed in 0..3000 {
        let mut numbers = noise(seed, 32).into_iter();
        let mut below = |limit: u64| (numbers.next().unwrap().abs() * limit as f32) as u64 % limit;
        // Small scales give many ties and zeros.
        let [gaps, works, fixed] = [(); 3].map(|()| [1, 3, 30, 1000][below(4) as usize]);
        let (count, fixed, slack, mut arrival) = (1 + below(11) as usize, below(fixed), below(3) * below(50), 0);
        let mut next = || {
            arrival += below(gaps);
            Gradient { arrival, work: below(works) }
        };
        let run: Vec<_> = (0..count).map(|_| next()).collect();

        let earliest = every_way_to_cut(count).map(|way| end_of(&run, fixed, &way)).min().unwrap();
        assert_eq!(earliest_end(&run, fixed), earliest, "seed {seed}");
        let in_time: Vec<_> =
            every_way_to_cut(count).filter(|way| end_of(&run, fixed, way) <= earliest + slack).collect();
        let found = fewest_buckets(&run, fixed, earliest + slack);
        assert!(in_time.contains(&found), "seed {seed}");
        assert_eq!(Some(found.len()), in_time.iter().map(Vec::len).min(), "seed {seed}");
    }
}

#[test]
fn pieces_are_shortest_at_the_end() {
    let run = [Gradient { arrival: 0, work: 1 }; 30];
    let lengths: Vec<_> = pieces(&run, &[0..4, 4..30], 2, 6).iter().map(Range::len).collect();
    assert_eq!(lengths, [4, 1, 6, 6, 4, 3, 2, 2, 2]);
}
