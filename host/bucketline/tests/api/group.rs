//! Forming a group, and its own collectives.

use std::process::Command;
use std::thread;
use std::time::Duration;

use bucketline::Group;
use half::{bf16, f16};

use crate::support::{
    BRIEFLY, PATIENCE, Port, RANKS, address, assert_all_passed, assert_fails, barrier, join, launch, on_processes,
    on_ranks,
};

#[test]
fn each_rank_knows_its_place() {
    on_processes(|rank| {
        let group = join();
        assert_eq!((group.rank(), group.size()), (rank, RANKS));
    });
}

#[test]
fn the_timeout_may_be_endless() {
    on_processes(|rank| barrier(&Group::connect(&address(), rank, RANKS, Duration::MAX).unwrap()));
}

#[test]
fn groups_can_follow_each_other_on_one_port_with_no_pause() {
    on_processes(|_| (0..10).map(|_| join()).collect::<Vec<_>>().iter().for_each(barrier));
}

#[test]
fn a_late_rank_0_is_waited_for() {
    on_processes(|rank| {
        thread::sleep(if rank == 0 { Duration::from_secs(1) } else { Duration::ZERO });
        barrier(&join());
    });
}

#[test]
fn senseless_arguments_are_invalid() {
    for (address, rank, size, timeout, words) in [
        ("127.0.0.1:0", 3, 3, PATIENCE, "rank 3 of 3"),
        ("127.0.0.1:0", 0, 0, PATIENCE, "rank 0 of 0"),
        ("127.0.0.1:0", 0, usize::MAX, PATIENCE, "the most is"),
        ("127.0.0.1:0", 1, 2, PATIENCE, "a port other than 0"),
        ("127.0.0.1:0", 0, 1, Duration::ZERO, "more than zero"),
        ("127.0.0.1", 0, 1, PATIENCE, "such as 127.0.0.1:29500"),
    ] {
        assert_fails(Group::connect(address, rank, size, timeout), "Invalid", words);
    }
}

#[test]
fn a_missing_or_senseless_variable_is_named() {
    let spoil = |rank, command: &mut Command| match rank {
        0 => _ = command.env_remove("MASTER_ADDR"),
        1 => _ = command.env("RANK", "-1"),
        _ => _ = command.env("MASTER_PORT", "70000"),
    };
    assert_all_passed(&launch(spoil, |rank| {
        let words = ["MASTER_ADDR is not set", "RANK must be a whole number, not \"-1\"", "MASTER_PORT must be a port"];
        assert_fails(Group::from_env(PATIENCE), "Invalid", words[rank]);
    }));
}

#[test]
fn a_missing_rank_is_named() {
    let port = Port::reserve();
    let alone = |rank| Group::connect(&port.address.to_string(), rank, 2, BRIEFLY);
    assert_fails(alone(0), "Group", "rank 1 did not join");
    assert_fails(alone(1), "Group", &format!("rank 0 did not answer at {}", port.address));
}

#[test]
fn rank_0s_weights_are_copied_to_all() {
    on_ranks(|group| {
        let weights = |rank| (0..300_000).map(|at| (at + rank) as f32).collect::<Vec<_>>();
        let (mut long, mut short) = (weights(group.rank()), [bf16::from_f32(group.rank() as f32 + 1.0)]);
        group.broadcast(&mut long).unwrap();
        group.broadcast(&mut short).unwrap();
        assert!(long == weights(0) && short == [bf16::ONE]);
    });
}

#[test]
fn weights_of_another_length_or_type_are_not_copied() {
    on_ranks(|group| {
        let own = vec![group.rank() as f64; 1 + group.rank() / 2];
        let mut values = own.clone();
        assert_fails(group.broadcast(&mut values), "Group", "the ranks disagree");
        assert_eq!(values, own);
        let outcome =
            if group.rank() == 1 { group.broadcast(&mut [f16::ONE]) } else { group.broadcast(&mut [bf16::ONE]) };
        assert_fails(outcome, "Group", "bfloat16");
        barrier(group);
    });
}
