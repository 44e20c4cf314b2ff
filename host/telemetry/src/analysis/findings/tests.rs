//! Findings on simulated jobs, whose faults are known.

use std::sync::Arc;

use bucketline_core::{
    BucketRecord, BucketTiming, DType, Gap, HostRecord, JobRecord, Layout, PlanRecord, RankTiming, Recipe, StepRecord,
};

use super::Finding;
use crate::analysis::{Run, Summary, Tick};

const FORWARD_US: u64 = 50_000;

#[derive(Clone)]
struct Job {
    ranks: usize,
    steps: u64,
    /// When each bucket fills. Backward ends with the latest.
    ready_us: Vec<u64>,
    transfer_us: u64,
    bucket_bytes: u64,
    /// By step and rank: how late backward starts, and by how much it is longer.
    delay_us: fn(u64, usize) -> u64,
    extra_us: fn(u64, usize) -> u64,
    gap: fn(u64, usize) -> (&'static str, u64),
    is_skipped: fn(u64) -> bool,
    /// Has the last word on each rank's part of a step.
    edit: fn(u64, &mut RankTiming),
    hosts: usize,
    uses_cuda: bool,
    bucketing: &'static str,
}

fn healthy() -> Job {
    Job {
        ranks: 3,
        steps: 100,
        ready_us: vec![10_000, 30_000, 50_000],
        transfer_us: 2000,
        bucket_bytes: 1 << 20,
        delay_us: |_, _| 0,
        extra_us: |_, _| 0,
        gap: |_, _| ("b0.weight", 10_000),
        is_skipped: |_| false,
        edit: |_, _| {},
        hosts: 1,
        uses_cuda: false,
        bucketing: "auto",
    }
}

impl Job {
    fn step(&self, step: u64) -> Arc<StepRecord> {
        let mut record = self.without_intervals(step);
        for (timing, before) in record.ranks.iter_mut().zip(self.without_intervals(step.saturating_sub(1)).ranks) {
            let between_us = FORWARD_US + (self.delay_us)(step, timing.rank);
            timing.interval_us = (step > 0).then_some(before.backward_us + before.exposed_us + between_us);
            (self.edit)(step, timing);
        }
        Arc::new(record)
    }

    fn without_intervals(&self, step: u64) -> StepRecord {
        let backward_us = |rank| self.ready_us.iter().max().unwrap() + (self.extra_us)(step, rank);
        let mut ranks = Vec::from_iter((0..self.ranks).map(|rank| {
            let (parameter, us) = (self.gap)(step, rank);
            let longest_gap = Some(Gap { parameter: parameter.into(), us });
            RankTiming { rank, backward_us: backward_us(rank), longest_gap, ..RankTiming::default() }
        }));
        let (began, mut free) = (|rank| (self.delay_us)(step, rank), 0);
        for ready_us in &self.ready_us {
            let ready = |rank| began(rank) + ready_us + (self.extra_us)(step, rank);
            let met = (0..self.ranks).map(ready).max().unwrap().max(free);
            for (rank, timing) in ranks.iter_mut().enumerate() {
                let [ready_us, start_us, met_us, end_us] =
                    [ready(rank), ready(rank).max(free), met, met + self.transfer_us].map(|time| time - began(rank));
                let last_parameter = Some(1);
                timing.buckets.push(BucketTiming {
                    ready_us,
                    start_us,
                    met_us,
                    end_us,
                    last_parameter,
                    bytes_sent: self.bucket_bytes,
                    norm: Some(1.0 + noise(step, rank, 100) as f32 / 50.0),
                    ..Default::default()
                });
            }
            free = met + self.transfer_us;
        }
        for timing in &mut ranks {
            timing.exposed_us = free - began(timing.rank) - timing.backward_us;
        }
        StepRecord { step, ranks, ..StepRecord::default() }
    }

    fn summary(&self) -> Summary {
        let bucket = |number| BucketRecord {
            parameters: vec![format!("b{number}.bias"), format!("b{number}.weight")],
            bytes: self.bucket_bytes,
            dtype: DType::F32,
            layout: Layout::Dense,
            recipe: Recipe::default(),
            tail: false,
        };
        let plan = PlanRecord {
            buckets: (0..self.ready_us.len()).map(bucket).collect(),
            bucketing: self.bucketing.into(),
            ..PlanRecord::default()
        };
        let steps = Vec::from_iter((0..self.steps).map(|step| self.step(step)));
        let mut ticks = Vec::new();
        for step in &steps {
            ticks.push(Tick { skipped: (self.is_skipped)(step.step), ..Tick::of(step, ticks.last()) });
        }
        let hosts = vec![HostRecord { name: "node".into(), ranks: Vec::new() }; self.hosts];
        let job = Some(Arc::new(JobRecord { started_unix_us: 0, hosts, uses_cuda: self.uses_cuda }));
        Summary::of(Run { job, ..Run::default() }, &plan, &ticks, &steps)
    }

    fn findings(&self) -> Vec<Finding> {
        self.summary().findings
    }

    fn texts(&self) -> Vec<String> {
        self.findings().into_iter().map(|finding| finding.text).collect()
    }
}

/// From 0 to `below`, and the same for the same step and rank.
fn noise(step: u64, rank: usize, below: u64) -> u64 {
    let mix = |value: u64| (value ^ (value >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(step + 1) + rank as u64)) >> 32) % below
}

#[test]
fn a_healthy_job_has_no_findings() {
    for ranks in [1, 2, 3, 64] {
        assert_eq!(Job { ranks, ..healthy() }.texts(), [""; 0]);
    }
}

#[test]
fn noise_that_hits_all_ranks_alike_gives_none() {
    for (ranks, steps) in [2, 3, 5, 64].into_iter().flat_map(|ranks| [12, 20, 32, 200].map(|steps| (ranks, steps))) {
        let job = Job {
            ranks,
            steps,
            delay_us: |step, rank| noise(step, rank, 30_000),
            gap: |step, rank| {
                (
                    ["b0.weight", "b1.weight", "b2.weight"][noise(step, rank, 3) as usize],
                    15_000 + noise(step + 999, rank, 10_000),
                )
            },
            ..healthy()
        };
        assert_eq!(job.texts(), [""; 0], "{ranks} ranks, {steps} steps");
    }
}

#[test]
fn one_long_hiccup_or_too_few_steps_give_none() {
    let hiccup = Job { delay_us: |step, rank| if (step, rank) == (50, 1) { 9_000_000 } else { 0 }, ..healthy() };
    assert_eq!(hiccup.texts(), [""; 0]);
    let late = Job { delay_us: |_, rank| 31_000 * u64::from(rank == 1), ..healthy() };
    assert_eq!(Job { steps: 11, ..late.clone() }.texts(), [""; 0]);
    assert_eq!(Job { steps: 12, ..late }.findings()[0].rank, Some(1));
}

#[test]
fn a_late_rank_is_named_with_where_it_loses_the_time() {
    let lateness = |step, rank| 31_000 * u64::from(rank == 2 && step >= 6);
    assert_eq!(
        Job { delay_us: lateness, ..healthy() }.texts(),
        ["Rank 2 is last in 94% of steps, by 31 ms. It starts backward after the others."]
    );
    assert_eq!(
        Job { extra_us: lateness, ..healthy() }.texts(),
        ["Rank 2 is last in 94% of steps, by 31 ms. Its backward takes longer than the others'."]
    );
    assert_eq!(
        Job { delay_us: lateness, extra_us: lateness, ..healthy() }.texts(),
        ["Rank 2 is last in 94% of steps, by 62 ms. It is slower both before backward and in it."]
    );
}

#[test]
fn a_late_rank_alone_is_named_on_a_busy_host_where_the_others_are_often_a_little_late() {
    let delays: [fn(u64, usize) -> u64; 2] = [
        |step, rank| if rank == 2 { 35_000 } else { 5000 * u64::from((step + rank as u64).is_multiple_of(2)) },
        |_, rank| [0, 5000, 35_000][rank],
    ];
    for (delay_us, steps) in delays.into_iter().flat_map(|delay_us| [12, 24, 200].map(|steps| (delay_us, steps))) {
        assert_eq!(
            Job { steps, delay_us, ..healthy() }.texts(),
            ["Rank 2 is last in 100% of steps, by 35 ms. It starts backward after the others."]
        );
    }
}

#[test]
fn a_rank_that_is_late_now_and_then_is_named() {
    let job = Job { ranks: 2, delay_us: |step, rank| 80_000 * u64::from(rank == 0 && step % 4 == 0), ..healthy() };
    assert_eq!(job.texts(), ["Rank 0 is last in 25% of steps, by 80 ms. It starts backward after the others."]);
}

#[test]
fn the_exposed_share_is_of_total_time_and_a_step_time_is_one_that_the_ranks_had() {
    let job = Job { ranks: 2, delay_us: |step, rank| 400_000 * u64::from(rank == 1 && step % 3 == 0), ..healthy() };
    let summary = serde_json::to_value(job.summary()).unwrap();
    // Three steps take 706 ms, of which rank 0 waits 406 and rank 1 waits 6.
    assert!((summary["exposed_share"].as_f64().unwrap() - 206.0 / 706.0).abs() < 1e-3);
    assert_eq!([&summary["step_us"]["p50"], &summary["step_us"]["p90"]], [102_000.0, 502_000.0]);
}

#[test]
fn a_rank_that_is_seldom_but_far_behind_is_named_among_noise() {
    for (ranks, steps) in [(2, 32), (2, 200), (3, 32), (64, 200)] {
        let delay_us = |step, rank| noise(step, rank, 9000) + 1_000_000 * u64::from(rank == 1 && step % 8 == 7);
        let [text] = &Job { ranks, steps, delay_us, ..healthy() }.texts()[..] else { panic!("{ranks}, {steps}") };
        assert!(text.starts_with("Rank 1 is last in 12% of steps, by "), "{text}");
    }
}

#[test]
fn long_delays_that_hit_the_ranks_in_turn_name_none() {
    let delay_us = |step, rank| 1_000_000 * u64::from(step % 8 == 0 && step / 8 % 3 == rank as u64);
    assert_eq!(Job { delay_us, ..healthy() }.texts(), [""; 0]);
}

#[test]
fn slow_layers_among_twelve_are_named_and_equal_layers_are_not() {
    let slow = |backward_us: u64, gap| {
        let ready_us = (1..=12).map(|layer| layer * backward_us / 12).collect();
        let findings = Job { ready_us, gap, ..healthy() }.findings();
        Vec::from_iter(findings.into_iter().filter_map(|finding| finding.parameter))
    };
    assert_eq!(slow(170_000, |_, _| ("b4.weight", 60_000)), ["b4.weight"]);
    let in_turn = |step, rank| (["b4.weight", "b9.weight"][noise(step, rank, 2) as usize], 60_000);
    assert_eq!(slow(220_000, in_turn), ["b4.weight", "b9.weight"]);
    assert_eq!(slow(120_000, |_, _| ("b4.weight", 11_000)), [""; 0]);
}

#[test]
fn several_late_ranks_are_named_worst_first() {
    let findings = Job { ranks: 4, delay_us: |_, rank| [0, 20_000, 0, 40_000][rank], ..healthy() }.findings();
    assert_eq!(Vec::from_iter(findings.iter().map(|finding| finding.rank)), [Some(3), Some(1)]);
    assert!(findings[1].text.starts_with("Rank 1 is late in 100% of steps, by 20 ms."));
}

#[test]
fn a_slow_layer_is_named_with_the_ranks_on_which_it_is_slow() {
    let [finding] = &Job { gap: |_, _| ("b1.weight", 30_000), ..healthy() }.findings()[..] else { panic!() };
    assert_eq!(finding.text, "Backward spends 30 ms, 60% of its time, just before the gradient of b1.weight.");
    assert_eq!((finding.rank, finding.bucket, finding.parameter.as_deref()), (None, Some(1), Some("b1.weight")));

    let job = Job { gap: |_, rank| ("b1.weight", if rank == 1 { 30_000 } else { 900 }), ..healthy() };
    assert_eq!(job.findings()[0].rank, Some(1));
    assert!(job.texts()[0].starts_with("Backward on rank 1 spends 30 ms"));
}

#[test]
fn exposed_transfers_name_their_bucket_and_advice_that_fits() {
    let one = Job { ready_us: vec![50_000], transfer_us: 25_000, bucketing: "size-cap", ..healthy() };
    let text =
        "Transfers after backward take 25 ms, 20% of a step. The longest is bucket 0 (b0.bias and 1 more), at 25 ms.";
    assert_eq!(one.texts(), [text]);
    assert!(one.findings()[0].advice.ends_with("loses nothing. It could gain up to 12 ms, 10% of a step."));
}

#[test]
fn the_suggested_policy_is_the_most_exact_that_gains_about_as_much_as_any() {
    let suggested = |job: &Job| job.findings()[0].suggestion.map(|each| (each.policy, (each.gain_us / 1e3).round()));
    let on_link =
        |transfer_us| Job { ready_us: (1..=10).map(|n| n * 10_000).collect(), transfer_us, hosts: 3, ..healthy() };
    // 60 ms are exposed, of which the last bucket's 8 stay.
    assert_eq!(suggested(&on_link(15_000)), Some(("half", 52.0)));
    assert_eq!(suggested(&on_link(60_000)), Some(("quantize", 438.0)));
    assert_eq!(suggested(&Job { uses_cuda: true, ..on_link(60_000) }), Some(("half", 300.0)));
    // Compressing takes longer than shared memory does, or a fast link.
    assert_eq!(suggested(&Job { hosts: 1, ..on_link(60_000) }), None);
    assert_eq!(suggested(&Job { bucket_bytes: 1 << 30, ..on_link(60_000) }), None);
    let hooked =
        Job { edit: |_, rank| rank.buckets.iter_mut().for_each(|each| each.bytes_sent = 0), ..on_link(60_000) };
    assert_eq!(suggested(&hooked), None);
    let many_small =
        Job { ready_us: (1..=50).map(|n| n * 1000).collect(), bucket_bytes: 4096, bucketing: "size-cap", ..healthy() };
    assert_eq!(suggested(&many_small), Some(("auto", 49.0)));
}

#[test]
fn a_rank_that_the_others_wait_for_before_backward_is_named_and_the_wait_counts_as_lost() {
    // Having waited, rank 0 also starts a little later, which must not be held against it.
    let job = Job {
        delay_us: |_, rank| 500_000 + 4000 * u64::from(rank == 0),
        edit: |_, timing| timing.wait_before_us = [504_000, 0, 500_000][timing.rank],
        ..healthy()
    };
    let [text] = &job.texts()[..] else { panic!("{:?}", job.texts()) };
    assert!(text.starts_with("Rank 1 is last in 100% of steps, by 500 ms. The others wait for it before backward"));
    let lost_share = serde_json::to_value(job.summary()).unwrap()["lost_share"].as_f64().unwrap();
    assert!((lost_share - 0.56).abs() < 0.01, "{lost_share}");
}

#[test]
fn idle_time_beside_unseen_collectives_names_a_rank_only_if_that_works() {
    let job = |edit| Job { edit, ..healthy() }.findings();
    let [all_idle] = &job(|_, timing| timing.idle_us = Some(40_000))[..] else { panic!() };
    assert_eq!((all_idle.kind, all_idle.rank), ("unseen-wait", None));
    assert_eq!(job(|_, timing| timing.idle_us = Some([40_000, 40_000, 900][timing.rank]))[0].rank, Some(2));
    assert!(job(|step, timing| timing.idle_us = Some(if step == 7 { 60_000_000 } else { 900 })).is_empty());
}

#[test]
fn a_layer_that_is_always_the_second_slowest_is_named_but_not_one_that_is_now_and_then() {
    let slow = |edit| {
        let ready_us = (1..=12).map(|layer| layer * 20_000).collect();
        let findings = Job { ready_us, gap: |_, _| ("b4.weight", 80_000), edit, ..healthy() }.findings();
        Vec::from_iter(findings.into_iter().filter_map(|finding| finding.parameter))
    };
    fn second(timing: &mut RankTiming, us: u64) {
        timing.next_gaps = vec![Gap { parameter: "b9.weight".into(), us }];
    }
    assert_eq!(slow(|_, timing| second(timing, 60_000)), ["b4.weight", "b9.weight"]);
    assert_eq!(slow(|step, timing| second(timing, if step % 5 == 0 { 60_000 } else { 15_000 })), ["b4.weight"]);
}

#[test]
fn only_the_rank_whose_norm_is_far_from_the_others_is_named() {
    fn scale(timing: &mut RankTiming, factors: [f32; 3]) {
        let factor = factors[timing.rank % 3];
        timing.buckets.iter_mut().for_each(|bucket| bucket.norm = Some(factor));
    }
    let texts = |ranks, edit| Job { ranks, edit, ..healthy() }.texts();
    let starts =
        |texts: Vec<String>, start: &str| assert!(texts.len() == 1 && texts[0].starts_with(start), "{texts:?}");
    for ranks in [2, 3, 4] {
        starts(
            texts(ranks, |_, timing| scale(timing, [1.0, 40.0, 1.0])),
            "The norm of rank 1's gradient is 40 times as large",
        );
    }
    starts(
        texts(3, |_, timing| scale(timing, [1.0, 1.0, 0.125])),
        "The norm of rank 2's gradient is 8.0 times as small",
    );
    starts(texts(4, |_, timing| scale(timing, [1.0, 0.0, 1.0])), "The norm of rank 1's gradient is zero");
    assert_eq!(texts(3, |_, timing| scale(timing, [0.0; 3])), [""; 0]);
    assert_eq!(texts(3, |step, timing| scale(timing, [1.0, if step < 60 { 40.0 } else { 2.0 }, 1.0])), [""; 0]);
}

#[test]
fn a_late_rank_does_not_make_hidden_transfers_look_exposed() {
    let job = Job { transfer_us: 9000, delay_us: |_, rank| 60_000 * u64::from(rank == 0), ..healthy() };
    assert_eq!(Vec::from_iter(job.findings().iter().map(|finding| finding.kind)), ["late-rank"]);
}

#[test]
fn a_bucket_that_holds_up_full_ones_is_named() {
    let findings = Job { ready_us: vec![5000, 50_000, 10_000, 20_000], transfer_us: 9000, ..healthy() }.findings();
    let finding = findings.iter().find(|finding| finding.kind == "blocking-bucket").unwrap();
    assert_eq!(
        finding.text,
        "Bucket 1 (b1.bias and 1 more) fills late and holds up 2 full buckets, which exposes 18 ms."
    );
    assert_eq!(finding.parameter.as_deref(), Some("b1.weight"));
    // With quick transfers the order costs nothing.
    assert_eq!(Job { ready_us: vec![5000, 50_000, 10_000, 20_000], ..healthy() }.texts(), [""; 0]);
}

#[test]
fn overflows_count_only_while_they_last() {
    assert_eq!(Job { is_skipped: |step| step < 30, ..healthy() }.texts(), [""; 0]);
    assert_eq!(
        Job { is_skipped: |step| step % 2 == 0, ..healthy() }.texts(),
        ["Gradients overflow in 50% of steps, which are then wasted."]
    );
}
