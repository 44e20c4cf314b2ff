//! Ranks that count as separate hosts, joined by loopback TCP.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use bucketline::{LossScaler, Reducer};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::{PASSED, assert_all_passed, assert_fails, assert_step_works, join, launch, two_parameters};

fn rank_1_apart(rank: usize, command: &mut Command) {
    command.env("BUCKETLINE_HOST", (rank % 2).to_string()).env("BUCKETLINE_SOCKET_IFNAME", "lo");
}

#[test]
fn a_trainer_works_across_hosts_and_sums_each_host_first() {
    assert_all_passed(&launch(rank_1_apart, |rank| {
        let (group, length) = (join(), 200_000);
        let mut weights = vec![rank as f32 + 1.0; length];
        group.broadcast(&mut weights).unwrap();
        assert!(weights.iter().all(|&weight| weight == 1.0));

        let builder = Reducer::builder(&group).dense::<f32>("weight", &[length]).sparse::<f32>("table", &[9]);
        let (mut reducer, mut scaler) = (builder.build().unwrap(), LossScaler::fixed(1.0).unwrap());
        for is_dropped in [false, true, false] {
            // In the order of the ranks, the 3 would be lost.
            let mut gradient = vec![[1e30_f32, 3.0, -1e30][rank]; length];
            let (mut rows, mut values) = (vec![8, rank as i64], vec![1.0_f32, 6.0]);
            let mut step = reducer.scaled_step(&scaler).unwrap();
            step.dense("weight", &mut gradient).unwrap();
            step.sparse("table", &mut rows, &mut values).unwrap();
            match (is_dropped, rank) {
                (true, 1) => drop(step),
                (true, _) => assert_fails(step.finish(), "Abandoned", "rank 1"),
                (false, _) => {
                    step.finish().unwrap();
                    assert!(gradient.iter().all(|&mean| mean == 1.0));
                    assert_eq!((rows, values), (vec![0, 1, 2, 8], vec![2.0, 2.0, 2.0, 1.0]));
                }
            }
        }
        scaler.unscale(&mut [if rank == 1 { f32::NAN } else { 1.0 }]);
        assert!(!scaler.update(&group).unwrap());
    }));
}

#[test]
fn a_killed_rank_is_named_on_the_other_host() {
    let endings = launch(rank_1_apart, |rank| {
        let group = join();
        let mut reducer = two_parameters(&group).build().unwrap();
        assert_step_works(&mut reducer, &group);
        if rank == 1 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        assert_fails(reducer.step().and_then(|step| step.finish()), "Group", "rank 1 died");
    });
    assert_eq!((endings[0].code(), endings[1].signal(), endings[2].code()), (Some(PASSED), Some(9), Some(PASSED)));
}
