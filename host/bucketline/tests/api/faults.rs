//! Ranks that drop a step, leave, stall or die.

use std::mem;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use bucketline::{Group, LossScaler, Policy};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::{
    ONE_EACH, PASSED, assert_fails, assert_step_works, barrier, join, launch, on_processes, on_ranks, two_parameters,
};

#[test]
fn a_dropped_step_fails_on_the_others_and_the_next_one_works() {
    on_ranks(|group| {
        let mut reducer = two_parameters(group).bucketing(Policy::new(ONE_EACH)).build().unwrap();
        // The first is dropped before there is a plan, and the others after a bucket has been launched.
        for quitter in [1, 0, 2] {
            let own = [group.rank() as f32 + 100.0; 2];
            let (mut a, mut b) = (own, own);
            let mut step = reducer.step().unwrap();
            step.dense("b", &mut b).unwrap();
            if group.rank() == quitter {
                drop(step);
            } else {
                step.dense("a", &mut a).unwrap();
                assert_fails(step.finish(), "Abandoned", &format!("dropped unfinished on rank {quitter}"));
            }
            assert_eq!((a, b), (own, own));
            barrier(group);
            assert_step_works(&mut reducer, group);
        }
    });
}

#[test]
fn a_forgotten_step_is_dropped_by_the_next() {
    on_ranks(|group| {
        let mut reducer = two_parameters(group).build().unwrap();
        let step = reducer.step().unwrap();
        if group.rank() == 2 {
            mem::forget(step);
        } else {
            assert_fails(step.finish(), "Abandoned", "rank 2");
        }
        assert_step_works(&mut reducer, group);
    });
}

#[test]
fn a_killed_rank_is_named_by_every_later_call() {
    let endings = launch(
        |_, _| (),
        |rank| {
            let group = join();
            let mut reducer = two_parameters(&group).build().unwrap();
            assert_step_works(&mut reducer, &group);
            let mut gradient = [rank as f32; 2];
            let mut step = reducer.step().unwrap();
            step.dense("a", &mut gradient).unwrap();
            if rank == 1 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            assert_fails(step.finish(), "Group", "rank 1");
            assert_eq!(gradient, [rank as f32; 2]);
            assert_fails(reducer.step().and_then(|step| step.finish()), "Group", "rank 1");
            assert_fails(two_parameters(&group).build(), "Group", "rank 1");
        },
    );
    assert_eq!((endings[0].code(), endings[1].signal(), endings[2].code()), (Some(PASSED), Some(9), Some(PASSED)));
}

#[test]
fn ranks_that_left_are_named() {
    on_processes(|rank| {
        let group = join();
        if rank == 0 {
            let error = LossScaler::dynamic().update(&group).unwrap_err().to_string();
            assert!(error.contains("exited or left the group"), "{error}");
        }
    });
}

#[test]
fn a_stalled_rank_is_named_after_the_timeout() {
    on_processes(|rank| {
        // The patient group lines the ranks up first, so that the short timeout is not spent on starting.
        let patient = join();
        assert_step_works(&mut two_parameters(&patient).build().unwrap(), &patient);
        let group = Group::from_env(Duration::from_secs(4)).unwrap();
        let mut reducer = two_parameters(&group).build().unwrap();
        if rank != 2 {
            assert_fails(reducer.step().unwrap().finish(), "Group", "rank 2 did not arrive");
        }
        barrier(&patient);
    });
}
