//! Runs a closure as several ranks.

use std::collections::HashMap;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use bucketline::{Group, Store};

pub const RANKS: usize = 3;

#[derive(Default)]
pub struct MemoryStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.0.lock().unwrap().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

/// Returns the groups, which all stay open until then: closing one makes every rank of this process look dead.
pub fn on_ranks(body: impl Fn(&Group) + Sync) -> Vec<Group> {
    let store = MemoryStore::default();
    let run = &|rank| {
        let group = Group::with_store(&store, rank, RANKS, Duration::from_secs(60)).unwrap();
        body(&group);
        group
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..RANKS).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
