//! Forming a group.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::thread;
use std::time::Duration;

use bucketline_collectives::{Channel, MAX_RANKS, Membership, Store, interruptible};

use crate::support::{MemoryStore, assert_fails, in_parallel, join};

/// The name of the socket that rank 0 listens on, once it is in `store`.
fn socket_name(store: &MemoryStore) -> String {
    loop {
        if let Some(entry) = store.get("bucketline/test").unwrap() {
            let (_release, _host, socket): (String, String, String) = postcard::from_bytes(&entry).unwrap();
            return socket;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_stale_entry_is_passed_over() {
    let store = MemoryStore::default();
    for _ in 0..3 {
        let join_with_rank_0_last = |rank, delay_ms| {
            thread::sleep(Duration::from_millis(delay_ms));
            join(&store, rank, 3)
        };
        assert!(in_parallel([100, 0, 0], join_with_rank_0_last).iter().all(Result::is_ok));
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
    let store = MemoryStore::default();
    for outcome in in_parallel([2, 3], |rank, size| join(&store, rank, size)) {
        assert_fails(outcome, "rank 0 expects 2 ranks, rank 1 expects 3");
    }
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
