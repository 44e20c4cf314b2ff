//! Ranks on other hosts that disagree, stall or leave.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use bucketline_collectives::{Call, Carrier, Channel, Network, RankState};
use bucketline_kernels::{DType, Op, Reduction};

use crate::support::{
    CALL, MemoryCarrier, MemoryStore, SLOT_BYTES, assert_fails, channels_on, eventually, in_parallel, join_over,
    network,
};

fn sum(channel: &mut Channel, data: &mut [u8]) -> bucketline_collectives::Result<()> {
    channel.all_reduce(CALL, Reduction::new(Op::Sum, DType::U8).unwrap(), data)
}

#[test]
fn a_disagreement_changes_nothing_and_leaves_the_channel_usable() {
    in_parallel(&mut channels_on(&[0, 1, 0, 1]), |rank, channel| {
        for odd in 0..4 {
            let mut data = vec![1; if rank == odd { 3 * SLOT_BYTES } else { 4 }];
            assert_fails(sum(channel, &mut data), &format!("rank {odd} asked for test #{}", 1 + 2 * odd));
            sum(channel, &mut data[..4]).unwrap();
            assert!(data[..4] == [4; 4] && data[4..].iter().all(|&byte| byte == 1));
        }
    });
}

#[test]
fn a_late_rank_is_named_on_every_host_whether_it_leads_or_not() {
    in_parallel([2, 3], |_, late| {
        let mut ranks = channels_on(&[0, 0, 1, 1]);
        let mut latecomer = ranks.remove(late);
        in_parallel(&mut ranks, |_, channel| {
            channel.set_timeout(Duration::from_secs(2));
            let text = channel.barrier(CALL).unwrap_err().to_string();
            assert!(text.contains(&format!(": rank {late} did not arrive")) && text.contains("last in"), "{text}");
        });
        assert_fails(latecomer.barrier(CALL), "gave up");
    });
}

#[test]
fn a_host_that_finishes_and_leaves_takes_no_result_from_the_others() {
    for _ in 0..10 {
        in_parallel(channels_on(&[0, 1, 2]), |rank, mut channel| {
            let mut data = vec![1; 30 * SLOT_BYTES];
            channel.broadcast(CALL, 0, &mut [&mut data]).unwrap();
            channel.reduce(CALL, Reduction::new(Op::Sum, DType::U8).unwrap(), 2, &mut data).unwrap();
            if rank == 2 {
                assert!(data.iter().all(|&byte| byte == 3));
                assert_fails(channel.barrier(CALL), "exited or left the group");
            }
        });
    }
}

/// Takes a message at once, and hands it over only once its sender has left.
struct SlowCarrier {
    carrier: MemoryCarrier,
    sender_has_left: Barrier,
}

impl Carrier for SlowCarrier {
    fn send(&self, rank: usize, tag: u32, bytes: &[u8]) -> Result<(), String> {
        self.carrier.send(rank, tag, bytes)
    }

    fn receive(&self, rank: usize, tag: u32, len: usize) -> Result<Vec<u8>, String> {
        self.sender_has_left.wait();
        self.carrier.receive(rank, tag, len)
    }
}

#[test]
fn a_slow_carrier_still_brings_the_last_bytes_of_a_host_that_has_left() {
    let store = MemoryStore::default();
    let carrier = Arc::new(SlowCarrier { carrier: MemoryCarrier::default(), sender_has_left: Barrier::new(2) });
    in_parallel(0..2, |rank, host| {
        let network = Network { carrier: Some(carrier.clone()), close_timeout: Duration::ZERO, ..network(host) };
        let mut data = vec![rank as u8 + 1; SLOT_BYTES];
        join_over(&network, &store, rank, 2).unwrap().broadcast(CALL, 0, &mut [&mut data]).unwrap();
        assert!(data.iter().all(|&byte| byte == 1));
        if rank == 0 {
            carrier.sender_has_left.wait();
        }
    });
}

#[test]
fn an_observer_sees_who_waits_for_whom_on_other_hosts() {
    let mut ranks = channels_on(&[0, 1, 2]);
    let observer = ranks[0].observer();
    let state_of = |rank: usize| observer.observations()[rank].state;
    let (mut last, mut early) = (ranks.remove(2), ranks.remove(1));
    thread::scope(|scope| {
        scope.spawn(|| early.barrier(Call::named("lunch")).unwrap());
        eventually(|| state_of(1) == RankState::Waiting);
        scope.spawn(|| last.barrier(Call::named("lunch")).unwrap());
        ranks[0].barrier(Call::named("lunch")).unwrap();
    });
    early.fail(bucketline_collectives::Error::Interrupted);
    eventually(|| state_of(1) == RankState::GaveUp);
    drop(last);
    eventually(|| state_of(2) == RankState::Left);
}
