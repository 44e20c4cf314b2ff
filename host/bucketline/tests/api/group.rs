//! Forming and leaving a group.

use std::time::Duration;

use bucketline::{Error, Group, LossScaler, Store};

use crate::support::{MemoryStore, RANKS, on_ranks};

const BRIEFLY: Duration = Duration::from_millis(100);

#[test]
fn each_rank_knows_its_place() {
    let groups = on_ranks(|group| assert_eq!(group.size(), RANKS));
    assert!(groups.iter().map(Group::rank).eq(0..RANKS));
}

#[test]
fn an_impossible_rank_is_invalid() {
    assert!(matches!(Group::with_store(&MemoryStore::default(), 3, 3, BRIEFLY), Err(Error::Invalid(_))));
}

#[test]
fn a_missing_rank_is_named() {
    let outcome = Group::with_store(&MemoryStore::default(), 0, 2, BRIEFLY);
    assert!(matches!(outcome, Err(Error::Group(text)) if text.contains("rank 1 did not join")));
}

#[test]
fn a_stores_error_is_passed_on() {
    struct Offline;

    impl Store for Offline {
        fn set(&self, _: &str, _: &[u8]) -> Result<(), String> {
            Err("offline".into())
        }

        fn get(&self, _: &str) -> Result<Option<Vec<u8>>, String> {
            Err("offline".into())
        }
    }

    for rank in 0..2 {
        let outcome = Group::with_store(&Offline, rank, 2, BRIEFLY);
        assert!(matches!(outcome, Err(Error::Group(text)) if text.contains("the store failed: offline")));
    }
}

#[test]
fn ranks_that_left_are_named() {
    let mut groups = on_ranks(|_| ());
    groups.truncate(1);
    let error = LossScaler::dynamic().update(&groups[0]).unwrap_err().to_string();
    assert!(error.contains("rank 1 and rank 2 exited or left the group"), "{error}");
}
