//! The models that the dashboard serves.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bucketline_reducer::Monitor;
use parking_lot::Mutex;
use serde::Serialize;

use crate::feed::{self, Feed, WeakFeed};

/// The models by number. None is kept alive by being here.
#[derive(Default)]
pub(crate) struct Models(Mutex<BTreeMap<usize, Entry>>);

struct Entry {
    name: String,
    monitor: Weak<Monitor>,
    feed: WeakFeed,
}

/// A model, for the length of one request.
pub(crate) struct Model {
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) feed: Feed,
}

/// A model as the list shows it.
#[derive(Serialize)]
pub(crate) struct Listing {
    number: usize,
    name: String,
}

impl Entry {
    fn is_alive(&self) -> bool {
        self.monitor.strong_count() > 0
    }
}

impl Models {
    pub(crate) fn add(&self, number: usize, name: &str, monitor: &Arc<Monitor>) {
        let entry = Entry { name: name.to_owned(), monitor: Arc::downgrade(monitor), feed: feed::attach(monitor) };
        let mut entries = self.0.lock();
        entries.retain(|_, entry| entry.is_alive());
        entries.insert(number, entry);
    }

    pub(crate) fn get(&self, number: usize) -> Option<Model> {
        let entries = self.0.lock();
        let entry = entries.get(&number)?;
        Some(Model { monitor: entry.monitor.upgrade()?, feed: entry.feed.upgrade()? })
    }

    pub(crate) fn list(&self) -> Vec<Listing> {
        let entries = self.0.lock();
        let alive = entries.iter().filter(|(_, entry)| entry.is_alive());
        alive.map(|(&number, entry)| Listing { number, name: entry.name.clone() }).collect()
    }
}
