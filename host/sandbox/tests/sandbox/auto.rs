//! `auto`, in seeded simulated jobs.

use bucketline_core::DType::{BF16, F32};
use bucketline_core::Device;

use crate::simulated::{BUSY_CORES, GIGABIT, Job, Layer, Link, TEN_GIGABIT};
use crate::support::{MIB, dense, lengths, sparse};

const SETTLED_BY: u64 = 25;

/// Most of its bytes come early in backward.
fn convolutional() -> Vec<Layer> {
    let stages = [9 * MIB, 9 * MIB / 4, 9 * MIB / 16, 9 * MIB / 64].into_iter().flat_map(|bytes| [bytes; 4]);
    let block = |bytes| [Layer::new(dense(F32, 2048), 1000.0), Layer::new(dense(F32, bytes), 14_000.0)];
    [Layer::new(dense(F32, 2 * MIB), 1000.0)].into_iter().chain(stages.flat_map(block)).collect()
}

fn even(count: usize, bytes: usize, backward_us: f64) -> Vec<Layer> {
    vec![Layer::new(dense(F32, bytes), backward_us / count as f64); count]
}

fn transformer() -> Vec<Layer> {
    even(48, MIB / 2, 200_000.0)
}

fn settled(layers: Vec<Layer>, link: Link) -> Job {
    let mut job = Job::new(layers, link, 0.02, 1);
    job.run_until(SETTLED_BY);
    job
}

#[test]
fn it_starts_with_the_buckets_of_size_cap() {
    let mut layers = [convolutional(), even(9, 4 * MIB, 1000.0)].concat();
    layers.extend([sparse(F32, MIB), dense(BF16, MIB), sparse(F32, MIB)].map(|facts| Layer::new(facts, 1.0)));
    let job = Job::new(layers, GIGABIT, 0.0, 0);
    assert_eq!(job.plan, job.default_plan());
}

#[test]
fn it_settles_in_25_steps_within_3_percent_of_the_best_cap() {
    let models = [convolutional(), transformer(), even(400, 36 << 10, 12_000.0), even(30, 20 << 10, 5000.0)];
    for (number, layers) in models.iter().enumerate() {
        for (link, seed) in [GIGABIT, Link { slowdown: 0.3, ..GIGABIT }, TEN_GIGABIT, BUSY_CORES]
            .into_iter()
            .flat_map(|link| (0..4).map(move |seed| (link, seed)))
        {
            let mut job = Job::new(layers.clone(), link, 0.02, seed);
            let case = format!("model {number} on {link:?}, seed {seed}");
            assert!(job.run_until(300).changes.iter().all(|&step| step <= SETTLED_BY), "{case}: {:?}", job.changes);
            assert!(job.ratio_to_the_best_cap() < 1.03, "{case}: {}", job.ratio_to_the_best_cap());
        }
    }
}

#[test]
fn it_beats_the_default_caps_on_a_slow_link() {
    for (layers, ratio) in [(convolutional(), 0.97), (transformer(), 0.6)] {
        let job = settled(layers, GIGABIT);
        assert!(job.ratio_to(&job.default_plan()) < ratio, "{}", job.ratio_to(&job.default_plan()));
    }
}

#[test]
fn a_plan_that_hides_the_wait_but_slows_backward_more_is_dropped() {
    let job = settled(even(48, MIB / 2, 30_000.0), BUSY_CORES);
    assert!(job.changes.len() >= 2, "no plan was tried");
    assert!(job.ratio_to(&job.default_plan()) <= 1.0);
}

#[test]
fn only_a_trial_that_loses_within_the_noise_gets_a_second() {
    let runs_a_proposal_after = |trials_us: &[u64]| {
        let mut job = Job::new(transformer(), GIGABIT, 0.0, 0);
        let first = job.plan.clone();
        assert_ne!(*job.review(400_000), first);
        trials_us.iter().map(|&step_us| *job.review(step_us) != first).collect::<Vec<_>>()
    };
    assert_eq!(runs_a_proposal_after(&[440_000]), [false]);
    assert_eq!(runs_a_proposal_after(&[402_000, 402_000]), [true, false]);
    assert_eq!(runs_a_proposal_after(&[402_000, 300_000, 300_000]), [true; 3]);
}

#[test]
fn on_busy_cores_the_largest_dense_bucket_goes_last() {
    let mut layers = even(24, 4 * MIB, 30_000.0);
    layers.extend([dense(BF16, 4096), sparse(F32, MIB)].map(|facts| Layer::new(facts, 100.0)));
    assert_eq!(lengths(&settled(layers, BUSY_CORES).plan), [1, 1, 24]);
}

#[test]
fn a_plan_that_saves_memory_is_kept_unless_it_is_clearly_slower() {
    let seeds_with_one_bucket = |backward_us, link, jitter| {
        let job = |seed| Job::new(even(24, 4 * MIB, backward_us), link, jitter, seed);
        (0..20).filter(|&seed| job(seed).run_until(SETTLED_BY).plan.len() == 1).count()
    };
    let drowned_in_noise = seeds_with_one_bucket(3e6, BUSY_CORES, 0.2);
    assert!(drowned_in_noise >= 14, "{drowned_in_noise}");
    assert_eq!(seeds_with_one_bucket(1e5, Link { slowdown: 0.0, ..BUSY_CORES }, 0.02), 0);
}

#[test]
fn one_bucket_that_beats_all_hopes_for_overlap_ends_the_search() {
    let job = settled(even(24, 4 * MIB, 1e5), BUSY_CORES);
    assert_eq!((job.plan.len(), job.changes.len()), (1, 1));
}

#[test]
fn noise_changes_no_settled_plan_and_calls_become_rare() {
    for seed in 0..20 {
        for link in [GIGABIT, BUSY_CORES] {
            let mut job = Job::new(transformer(), link, 0.2, seed);
            assert!(job.run_until(3000).changes.iter().all(|&step| step <= SETTLED_BY), "{seed}: {:?}", job.changes);
            assert!(job.changes.len() <= 3 && job.calls < 40, "seed {seed}: {} calls", job.calls);
        }
    }
}

#[test]
fn searches_that_do_not_pay_become_rare_on_a_machine_whose_speed_swings() {
    let mut job = settled(even(48, MIB / 2, 30_000.0), BUSY_CORES);
    for swing in 1..=100 {
        job.layers = even(48, MIB / 2, if swing % 2 == 0 { 30_000.0 } else { 60_000.0 });
        job.run_until(100 * swing);
    }
    assert!(job.changes.len() <= 20, "{:?}", job.changes);
}

#[test]
fn it_plans_again_when_the_link_changes() {
    let mut job = settled(transformer(), TEN_GIGABIT);
    job.run_until(500).link = GIGABIT;
    assert!(job.ratio_to_the_best_cap() > 1.2);
    assert!(job.run_until(800).ratio_to_the_best_cap() < 1.03);
}

#[test]
fn it_plans_again_when_an_early_parameter_is_frozen() {
    let mut job = settled(transformer(), GIGABIT);
    let before = job.run_until(500).plan.clone();
    job.layers[0].is_used = false;
    assert!(job.run_until(700).ratio_to(&before) < 0.6);
    assert!(job.plan.last().unwrap().contains(&0));
}

#[test]
fn it_plans_again_when_backward_changes() {
    let mut job = settled(even(48, MIB / 2, 20_000.0), GIGABIT);
    job.run_until(500).layers = transformer();
    assert!(job.ratio_to_the_best_cap() > 1.03);
    assert!(job.run_until(800).ratio_to_the_best_cap() < 1.03);
}

#[test]
fn on_a_device_it_goes_by_when_buckets_were_ready() {
    let mut layers = transformer();
    layers.iter_mut().for_each(|layer| layer.facts.parameter.device = Device::Cuda(0));
    assert!(settled(layers, GIGABIT).ratio_to_the_best_cap() < 1.03);
}

#[test]
fn it_packs_sparse_tables_by_what_they_send() {
    let tables = vec![Layer::new(sparse(F32, 20 * MIB), 20.0); 26];
    let job = settled([even(4, 4096, 2000.0), tables].concat(), TEN_GIGABIT);
    assert!(job.plan.len() <= 3, "{:?}", lengths(&job.plan));
}

#[test]
fn types_never_share_a_bucket() {
    let mut layers = transformer();
    layers.iter_mut().step_by(3).for_each(|layer| layer.facts = dense(BF16, 4096));
    let job = settled(layers, GIGABIT);
    assert!(job.ratio_to_the_best_cap() < 1.03);
    assert!(job.plan.iter().all(|bucket| bucket.iter().all(|at| (at % 3 == 0) == (bucket[0] % 3 == 0))));
    let mut placed = job.plan.concat();
    placed.sort_unstable();
    assert_eq!(placed, (0..48).collect::<Vec<_>>());
}

#[test]
fn a_tiny_model_or_a_single_rank_is_left_alone() {
    let free = Link { fixed_us: 0.0, bytes_a_us: f64::INFINITY, ..BUSY_CORES };
    for (layers, link) in [(even(20, 256, 500.0), BUSY_CORES), (even(3, 0, 0.0), free), (transformer(), free)] {
        assert_eq!(Job::new(layers, link, 0.2, 0).run_until(200).changes, [0_u64; 0]);
    }
}

#[test]
fn ten_thousand_parameters_and_ten_times_that_are_planned_within_the_fuel() {
    for count in [10_000, 100_000] {
        let job = settled(even(count, 24 * MIB / count, 200_000.0), GIGABIT);
        assert!(job.ratio_to(&job.default_plan()) < 0.6);
    }
    let mut tables = settled(vec![Layer::new(sparse(F32, MIB), 10.0); 10_000], GIGABIT);
    assert!(tables.run_until(100).plan.len() < 100);
}
