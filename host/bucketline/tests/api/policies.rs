//! Built-in policies and those from files.

use std::fs;
use std::process::Command;

use bucketline::{Policy, Reducer, isolate_compiler};

use crate::support::{
    ONE_EACH, assert_all_passed, assert_fails, assert_step_works, buckets, join, launch, on_ranks, scratch,
    two_parameters,
};

#[test]
fn rank_0s_policies_hold_from_the_next_step() {
    on_ranks(|group| {
        let only_on_rank_0 = |policy| if group.rank() == 0 { policy } else { Policy::new("ignored") };
        let mut reducer = two_parameters(group).bucketing(only_on_rank_0(Policy::new("size-cap"))).build().unwrap();
        assert_step_works(&mut reducer, group);
        reducer.set_bucketing(only_on_rank_0(Policy::new(ONE_EACH).with("reverse", true))).unwrap();
        reducer.set_reduction(only_on_rank_0(Policy::new("half"))).unwrap();
        assert_eq!(buckets(&reducer), [["a"], ["b"]]);
        assert_eq!((&*reducer.plan().bucketing, &*reducer.plan().reduction), ("one-each", "half"));

        let mut gradient = [1.0_f32 + 1e-5; 2];
        let mut step = reducer.step().unwrap();
        step.dense("a", &mut gradient).unwrap();
        step.finish().unwrap();
        assert_eq!(gradient, [1.0; 2]);
    });
}

#[test]
fn a_bad_policy_is_an_error_on_all_ranks_and_changes_nothing() {
    on_ranks(|group| {
        assert_fails(two_parameters(group).reduction(Policy::new("maen")).build(), "Policy", "mean");
        let (mut reducer, garbage) = (two_parameters(group).build().unwrap(), scratch().join("garbage.wasm"));
        fs::write(&garbage, "not WebAssembly").unwrap();
        let before = reducer.plan();
        for (policy, words) in [
            (Policy::new(scratch().join("missing.wasm")), "cannot read"),
            (Policy::new(garbage), "garbage"),
            (Policy::new("mean"), "reduction"),
            (Policy::new("size-cap").with("cap_bm", 5), "cap_bm"),
            (Policy::new("size-cap").with("cap_mb", f64::NAN), "not finite"),
        ] {
            assert_fails(reducer.set_bucketing(policy), "Policy", words);
        }
        assert_eq!(reducer.plan(), before);
        assert_step_works(&mut reducer, group);
    });
}

#[test]
fn a_skipped_step_leaves_no_residual() {
    on_ranks(|group| {
        let top_half = Policy::new("top-k").with("fraction", 0.5);
        let mut reducer = Reducer::builder(group).dense::<f32>("a", &[2]).reduction(top_half).build().unwrap();
        for (is_skipped, expected) in [(true, [0.0; 2]), (false, [0.0, 1.0])] {
            let (mut first, mut second) = ([4.0_f32, 1.0], [0.0_f32; 2]);
            for gradient in [&mut first, &mut second] {
                let mut step = reducer.step().unwrap();
                step.dense("a", gradient).unwrap();
                step.finish().unwrap();
                if is_skipped {
                    reducer.note_skipped();
                }
            }
            assert_eq!((first, second), ([4.0, 0.0], expected));
        }
    });
}

#[test]
fn an_isolated_compiler_is_this_program_started_again() {
    let without_a_cache = |_, command: &mut Command| _ = command.env_remove("BUCKETLINE_CACHE");
    assert_all_passed(&launch(without_a_cache, |rank| {
        let starts = scratch().join(format!("starts-{rank}"));
        fs::write(&starts, fs::read_to_string(&starts).unwrap_or_default() + "x").unwrap();
        isolate_compiler().unwrap();
        let group = join();
        let mut reducer = two_parameters(&group).bucketing(Policy::new(ONE_EACH)).build().unwrap();
        assert_step_works(&mut reducer, &group);
        assert_eq!(buckets(&reducer), [["b"], ["a"]]);
        assert_eq!(fs::read_to_string(starts).unwrap(), if rank == 0 { "xx" } else { "x" });
        assert_fails(isolate_compiler(), "Invalid", "call it first in main");
    }));
}
