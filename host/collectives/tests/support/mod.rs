//! Runs a closure as several ranks. The tests of the runtime use this folder too.
#![allow(dead_code, unused_imports, reason = "no test binary uses all of it")]

mod memory_carrier;
mod memory_store;
pub mod numbers;

use std::thread;
use std::time::{Duration, Instant};

use bucketline_collectives::{Call, Channel, Membership, Network, Result};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub use bucketline_collectives::SLOT_BYTES;

pub use self::memory_carrier::MemoryCarrier;
pub use self::memory_store::MemoryStore;

/// Only turns a hang into a failure.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const CALL: Call<'_> = Call { name: "test", about: "" };

pub fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases: 64, rng_seed, max_shrink_iters: 32, failure_persistence: None, ..Default::default() }
}

/// A host of its own for each number, joined to the others by loopback TCP.
pub fn network(host: usize) -> Network {
    Network { host: host.to_string(), interface: Some("lo".into()), ..Network::default() }
}

pub fn join_over(network: &Network, store: &MemoryStore, rank: usize, size: usize) -> Result<Channel> {
    Channel::connect_over(network, store, "test", Membership { rank, size, timeout: TIMEOUT })
}

pub fn join(store: &MemoryStore, rank: usize, size: usize) -> Result<Channel> {
    join_over(&network(0), store, rank, size)
}

/// Calls `body` with each of `items` and its position, all at once.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(usize, I) -> T + Sync,
) -> Vec<T> {
    let body = &body;
    thread::scope(|scope| {
        let spawn = |(position, item)| scope.spawn(move || body(position, item));
        let threads: Vec<_> = items.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// One channel a rank. Closing one drops the whole process's record locks, so that every rank then looks dead.
pub fn channels_on(hosts: &[usize]) -> Vec<Channel> {
    let store = MemoryStore::default();
    in_parallel(hosts, |rank, &host| join_over(&network(host), &store, rank, hosts.len()).unwrap())
}

/// On one host, or dealt out over as many as `TEST_HOSTS` says.
pub fn channels(size: usize) -> Vec<Channel> {
    let hosts = std::env::var("TEST_HOSTS").map_or(1, |count| count.parse().unwrap());
    channels_on(&(0..size).map(|rank| rank % hosts).collect::<Vec<_>>())
}

pub fn on_ranks<T: Send>(size: usize, body: impl Fn(usize, &mut Channel) -> T + Sync) -> Vec<T> {
    in_parallel(&mut channels(size), body)
}

pub fn on_hosts<T: Send>(hosts: &[usize], body: impl Fn(usize, &mut Channel) -> T + Sync) -> Vec<T> {
    in_parallel(&mut channels_on(hosts), body)
}

/// Each rank's host. They are unequal, and in no order.
pub fn layouts() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..4_usize, 2..7).prop_filter("one host", |hosts| hosts.iter().any(|&host| host != hosts[0]))
}

/// A number of ranks, and for each ordered pair of them a length in bytes near one where an algorithm changes course.
pub fn ranks_and_lengths() -> impl Strategy<Value = (usize, Vec<usize>)> {
    (1..=6_usize).prop_flat_map(|size| {
        let piece = SLOT_BYTES / size / 64 * 64;
        let direct = (32 << 10) / (size - 1).max(1);
        let edges = vec![0, 64 * size, direct, piece, 2 * piece, piece * size, SLOT_BYTES, 2 * piece * size];
        let offset = prop_oneof![Just(0), -17..=17_isize, -200..=200_isize];
        let length = (prop::sample::select(edges), offset).prop_map(|(edge, by)| edge.saturating_add_signed(by));
        (Just(size), prop::collection::vec(length, size * size))
    })
}

/// Well-mixed bits that any rank can compute again.
pub fn noise(keys: [usize; 3]) -> u64 {
    keys.iter().fold(0, |state: u64, &key| {
        let mixed = (state ^ key as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ (mixed >> 29)
    })
}

pub fn noisy_bytes(from: usize, to: usize, len: usize) -> Vec<u8> {
    (0..len.div_ceil(8)).flat_map(|at| noise([from, to, at]).to_le_bytes()).take(len).collect()
}

pub fn slices(buffers: &[Vec<u8>]) -> Vec<&[u8]> {
    buffers.iter().map(Vec::as_slice).collect()
}

pub fn mut_slices(buffers: &mut [Vec<u8>]) -> Vec<&mut [u8]> {
    buffers.iter_mut().map(Vec::as_mut_slice).collect()
}

pub fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "it never held");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, words: &str) {
    let text = result.err().expect("an error").to_string();
    assert!(text.contains(words), "{text:?} lacks {words:?}");
}
