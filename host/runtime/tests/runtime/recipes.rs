use bucketline_core::{DType, Recipe, Total};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::job::on_ranks;

fn gradient(rank: usize, parameter: usize, length: usize) -> Vec<f32> {
    (0..length).map(|at| ((rank * 7919 + parameter * 104_729 + at * 31) % 2001) as f32 / 1000.0 - 1.0).collect()
}

fn any_recipe() -> impl Strategy<Value = Recipe> {
    let wire = prop::sample::select(vec![None, Some(DType::F16), Some(DType::BF16), Some(DType::F64)]);
    (any::<bool>(), wire, any::<Option<bool>>(), prop::sample::select(vec![1.0, 3.0, 0.25])).prop_map(
        |(sum, wire, accumulate_f32, predivide)| {
            let total = if sum { Total::Sum } else { Total::Mean };
            Recipe { total, wire, accumulate_f32, predivide, ..Recipe::default() }
        },
    )
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_plan_and_recipe_give_the_f64_result_within_the_wires_precision(
        size in 1..6_usize,
        parameters in vec((0..3000_usize, 0..4_usize), 1..8),
        recipe in any_recipe(),
    ) {
        let (lengths, buckets): (Vec<usize>, Vec<usize>) = parameters.into_iter().unzip();
        let of_rank = |rank| lengths.iter().enumerate().map(|(at, &length)| gradient(rank, at, length)).collect::<Vec<_>>();
        let all: Vec<_> = (0..size).map(of_rank).collect();
        let divisor = if recipe.total == Total::Mean { size as f64 } else { 1.0 };
        let epsilon = match recipe.wire {
            Some(DType::BF16) => 2_f64.powi(-8),
            Some(DType::F16) => 2_f64.powi(-11),
            _ => 2_f64.powi(-22),
        };
        on_ranks(size, &lengths, &buckets, ("given", recipe), |me| {
            for _ in 0..2 {
                for (parameter, result) in me.step(&all[me.rank]).unwrap().iter().enumerate() {
                    assert_eq!(result.len(), lengths[parameter]);
                    for (at, &got) in result.iter().enumerate() {
                        let expected = all.iter().map(|rank| f64::from(rank[parameter][at])).sum::<f64>() / divisor;
                        assert!((f64::from(got) - expected).abs() <= epsilon * (size * size) as f64 / divisor, "{got} for {expected}");
                    }
                }
            }
        });
    }
}

#[test]
fn pre_dividing_keeps_a_large_gradient_within_float16() {
    for (predivide, expected) in [(1.0, f32::INFINITY), (4.0, 65_536.0)] {
        let recipe = Recipe { wire: Some(DType::F16), predivide, ..Recipe::default() };
        on_ranks(3, &[1], &[0], ("given", recipe), |me| {
            let own = if me.rank == 0 { 196_608.0 } else { 0.0 };
            assert_eq!(me.step(&[vec![own]]).unwrap(), [[expected]]);
        });
    }
}
