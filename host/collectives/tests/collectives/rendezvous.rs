//! Forming a group.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::thread;
use std::time::Duration;

use bucketline_collectives::{Channel, MAX_RANKS, Membership, Network, Store, interruptible};

use crate::support::{MemoryStore, assert_fails, eventually, in_parallel, join, join_over, network};

/// The name of the socket that rank 0 listens on, once its announcement is in `store`.
fn socket_name(store: &MemoryStore) -> String {
    loop {
        if let Some(entry) = store.get("bucketline/test").unwrap() {
            let (_release, id): (String, [u8; 16]) = postcard::from_bytes(&entry).unwrap();
            let start = format!("bucketline-{:032x}", u128::from_le_bytes(id));
            let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
            if let Some(name) = sockets.split(['@', '\n']).find(|name| name.starts_with(&start)) {
                return name.to_owned();
            }
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn stale_entries_are_passed_over_whatever_hosts_they_were_for() {
    let store = MemoryStore::default();
    let announcement = || store.get("bucketline/test").unwrap();
    for (hosts, count) in [([0, 0, 0], 1), ([0, 0, 0], 1), ([0, 1, 1], 2), ([0, 1, 1], 2), ([0, 1, 2], 3), ([0; 3], 1)]
    {
        let stale = store.0.lock().unwrap().clone();
        // A rank that finds no server behind an announcement registers for it.
        let others_have_registered = || {
            let entries = store.0.lock().unwrap();
            entries.iter().filter(|&(key, value)| stale.get(key) != Some(value)).count() == 2
        };
        let join_with_rank_0_last = |rank, host| {
            if rank == 0 && announcement().is_some() {
                eventually(others_have_registered);
            }
            join_over(&network(host), &store, rank, 3).unwrap()
        };
        assert!(in_parallel(hosts, join_with_rank_0_last).iter().all(|channel| channel.hosts() == count));
    }
}

#[test]
fn stray_connections_hold_nobody_up() {
    let store = MemoryStore::default();
    let outcomes = in_parallel(0..2, |rank, _| {
        let stray = |words: &&[u8]| {
            let address = SocketAddr::from_abstract_name(socket_name(&store)).unwrap();
            let mut stream = UnixStream::connect_addr(&address).unwrap();
            stream.write_all(words).unwrap();
            stream
        };
        let words = [&b""[..], b"hello", &[1; 32]];
        let _open: Vec<_> = words.iter().cycle().take(90 * rank).map(stray).collect();
        join(&store, rank, 2)
    });
    assert!(outcomes.iter().all(Result::is_ok));
}

#[test]
fn a_duplicate_rank_fails_on_all() {
    let store = MemoryStore::default();
    for outcome in in_parallel([0, 1, 1], |_, rank| join(&store, rank, 3)) {
        assert_fails(outcome, "two processes both say they are rank 1");
    }
}

#[test]
fn a_wrong_size_fails_on_both_sides() {
    for hosts in [1, 2] {
        let store = MemoryStore::default();
        for outcome in in_parallel([2, 3], |rank, size| join_over(&network(rank % hosts), &store, rank, size)) {
            assert_fails(outcome, "rank 0 expects 2 ranks, rank 1 expects 3");
        }
    }
}

#[test]
fn another_release_fails_on_both_sides() {
    let store = MemoryStore::default();
    let outcomes = in_parallel(0..2, |rank, _| {
        if rank == 1 {
            socket_name(&store);
            // The first byte is the length of the release's name.
            store.0.lock().unwrap().get_mut("bucketline/test").unwrap()[1] = b'x';
        }
        join_over(&network(rank), &store, rank, 2)
    });
    outcomes.into_iter().for_each(|outcome| assert_fails(outcome, "rank 0 and rank 1 run different releases"));
}

#[test]
fn a_missing_interface_fails_on_all_hosts() {
    let store = MemoryStore::default();
    let outcomes = in_parallel([(0, "lo"), (0, "lo"), (1, "lo"), (1, "nothing0")], |rank, (host, interface)| {
        // A rank that comes after the failure waits this long for another attempt.
        let member = Membership { rank, size: 4, timeout: Duration::from_secs(10) };
        Channel::connect_over(&Network { interface: Some(interface.into()), ..network(host) }, &store, "test", member)
    });
    outcomes.into_iter().for_each(|outcome| assert_fails(outcome, "no network interface \"nothing0\""));
}

#[test]
fn a_rank_that_comes_after_the_others_have_given_up_is_told_why() {
    let store = MemoryStore::default();
    in_parallel([(0, "lo"), (1, "nothing0")], |rank, (host, interface)| {
        join_over(&Network { interface: Some(interface.into()), ..network(host) }, &store, rank, 3).map(drop)
    });
    let member = Membership { rank: 2, size: 3, timeout: Duration::from_millis(10) };
    let late = Channel::connect_over(&network(0), &store, "test", member);
    assert_fails(late, "in its last attempt, rank 1 reports: ");
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let member = Membership { rank: 0, size: 3, timeout: Duration::from_millis(100) };
    assert_fails(Channel::connect(&MemoryStore::default(), "test", member), "rank 1 and rank 2 did not join");
}

#[test]
fn a_rank_that_comes_and_goes_is_named() {
    let store = MemoryStore::default();
    let outcomes = in_parallel(0..2, |rank, _| match rank {
        0 => join(&store, 0, 3),
        _ => {
            socket_name(&store);
            interruptible(|| true, || join(&store, 1, 3))
        }
    });
    for (outcome, words) in outcomes.into_iter().zip(["rank 1 died or gave up", "interrupted"]) {
        assert_fails(outcome, words);
    }
}

#[test]
fn impossible_places_are_refused() {
    for (rank, size) in [(0, 0), (2, 2), (0, MAX_RANKS + 1)] {
        assert_fails(join(&MemoryStore::default(), rank, size), "is not possible");
    }
}
