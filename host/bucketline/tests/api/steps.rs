//! Steps that succeed.

use bucketline::{LossScaler, Policy, Reducer};
use half::{bf16, f16};

use crate::support::{RANKS, assert_step_works, buckets, join, on_processes, on_ranks, two_parameters};

/// Values whose sums are not exact, so that the order of summing shows.
fn gradient(rank: usize, step: usize, length: usize) -> Vec<f32> {
    (0..length).map(|at| ((at * 31 + rank * 17 + step * 7) as f32).sin()).collect()
}

/// Sums the ranks' values in order, in f32, after `round` has brought each into its type.
fn mean(step: usize, length: usize, round: impl Fn(f32) -> f32) -> Vec<f32> {
    let ranks: Vec<_> = (0..RANKS).map(|rank| gradient(rank, step, length)).collect();
    (0..length).map(|at| round(ranks.iter().map(|values| round(values[at])).sum::<f32>() / RANKS as f32)).collect()
}

#[test]
fn every_type_gets_the_exact_mean_in_any_order_of_reports() {
    on_ranks(|group| {
        let mut reducer = Reducer::builder(group)
            .dense::<f32>("large", &[300, 1001])
            .dense::<f64>("scalar", &[])
            .dense::<f16>("half", &[37])
            .dense::<bf16>("brain", &[37])
            .dense::<f32>("empty", &[0, 4])
            .bucketing(Policy::new("size-cap").with("cap_mb", 0.5))
            .build()
            .unwrap();
        for number in 0..4 {
            let own = |length| gradient(group.rank(), number, length);
            let (mut large, mut scalar) = (own(300 * 1001), [group.rank() as f64 * 1e300]);
            let mut half: Vec<_> = own(37).into_iter().map(f16::from_f32).collect();
            let mut brain: Vec<_> = own(37).into_iter().map(bf16::from_f32).collect();
            let mut step = reducer.step().unwrap();
            if (number + group.rank()) % 2 == 0 {
                step.dense("large", &mut large).unwrap();
                step.dense("half", &mut half).unwrap();
            } else {
                step.dense("half", &mut half).unwrap();
                step.dense("large", &mut large).unwrap();
            }
            step.dense::<f32>("empty", &mut []).unwrap();
            step.dense("brain", &mut brain).unwrap();
            step.dense("scalar", &mut scalar).unwrap();
            step.finish().unwrap();
            assert!(large == mean(number, large.len(), |value| value));
            assert!(half.into_iter().map(f32::from).eq(mean(number, 37, |value| f16::from_f32(value).into())));
            assert!(brain.into_iter().map(f32::from).eq(mean(number, 37, |value| bf16::from_f32(value).into())));
            assert_eq!(scalar, [(1e300 + 2e300) / 3.0]);
        }
    });
}

#[test]
fn a_sparse_mean_has_the_rows_that_some_rank_touched() {
    on_ranks(|group| {
        let mut reducer =
            Reducer::builder(group).sparse::<f32>("words", &[1 << 40, 2]).sparse::<f16>("tags", &[5]).build().unwrap();
        for _ in 0..3 {
            let (mut rows, mut values) = match group.rank() {
                0 => (vec![1 << 39, 4, 1 << 39], vec![1.0_f32, 2.0, 3.0, 0.0, 5.0, 7.0]),
                1 => (vec![], vec![]),
                _ => (vec![7, 4], vec![0.0, 0.0, 6.0, -3.0]),
            };
            let (mut no_rows, mut no_values) = (vec![], Vec::<f16>::new());
            let mut step = reducer.step().unwrap();
            step.sparse("words", &mut rows, &mut values).unwrap();
            step.sparse("tags", &mut no_rows, &mut no_values).unwrap();
            step.finish().unwrap();
            assert_eq!((rows, values), (vec![4, 7, 1 << 39], vec![3.0, -1.0, 0.0, 0.0, 2.0, 3.0]));
            assert_eq!((no_rows, no_values), (vec![], vec![]));
        }
    });
}

#[test]
fn a_rank_without_a_gradient_gets_the_mean_if_there_is_one() {
    on_ranks(|group| {
        let mut reducer = two_parameters(group).build().unwrap();
        let mut mean = Some(vec![9.0_f32; 5]);
        // All ranks leave "b" out throughout.
        for user in [None, Some(2), Some(0), None, Some(1)] {
            let (mut own, is_user) = ([3.0_f32, 6.0], user == Some(group.rank()));
            let mut step = reducer.step().unwrap();
            if is_user { step.dense("a", &mut own) } else { step.unused("a", &mut mean) }.unwrap();
            step.finish().unwrap();
            assert_eq!(if is_user { Some(own.to_vec()) } else { mean.clone() }, user.map(|_| vec![1.0, 2.0]));
        }
        assert_step_works(&mut reducer, group);
        reducer.step().unwrap().finish().unwrap();
    });
}

#[test]
fn the_plan_follows_the_order_of_backward() {
    on_ranks(|group| {
        let builder = Reducer::builder(group).dense::<f32>("b", &[2]).dense::<f32>("a", &[2]);
        let mut reducer = builder.bucketing(Policy::new("size-cap")).build().unwrap();
        assert_eq!((reducer.plan().version, buckets(&reducer)), (0, vec![vec!["a".into(), "b".into()]]));
        assert_step_works(&mut reducer, group);
        let plan = reducer.plan();
        assert_eq!((plan.version, &*plan.bucketing, &*plan.reduction), (1, "size-cap", "mean"));
        assert_eq!(buckets(&reducer), [["b", "a"]]);
        assert_eq!(plan.buckets[0].bytes, 16);
    });
}

#[test]
fn two_reducers_step_at_once_and_outlive_their_group() {
    on_processes(|rank| {
        let group = join();
        let [mut first, mut second] = [(); 2].map(|()| two_parameters(&group).build().unwrap());
        drop(group);
        for _ in 0..3 {
            let (mut one, mut other) = ([rank as f32; 2], [10.0 * rank as f32; 2]);
            let (mut outer, mut inner) = (first.step().unwrap(), second.step().unwrap());
            outer.dense("a", &mut one).unwrap();
            inner.dense("a", &mut other).unwrap();
            inner.finish().unwrap();
            outer.finish().unwrap();
            assert_eq!((one, other), ([1.0; 2], [10.0; 2]));
        }
    });
}

#[test]
fn one_ranks_overflow_skips_the_step_on_all_and_a_small_gradient_survives() {
    on_ranks(|group| {
        let mut reducer = Reducer::builder(group).dense::<f16>("weight", &[1]).build().unwrap();
        let (mut scaler, tiny) = (LossScaler::dynamic(), 2_f32.powi(-30));
        for overflows in [false, true, false] {
            let unscaled = if overflows && group.rank() == 1 { 2.0 } else { tiny };
            let mut gradient = [f16::from_f32(unscaled * scaler.scale())];
            let mut step = reducer.scaled_step(&scaler).unwrap();
            step.dense("weight", &mut gradient).unwrap();
            step.finish().unwrap();
            let mut wide = gradient.map(f32::from);
            scaler.unscale(&mut wide);
            assert_eq!(scaler.update(group).unwrap(), !overflows);
            assert_eq!(wide, [if overflows { f32::INFINITY } else { tiny }]);
        }
        assert_eq!(scaler.scale(), 32768.0);
    });
}
