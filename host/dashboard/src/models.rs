//! The models that the dashboard serves.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bucketline_reducer::{Monitor, Steering};
use parking_lot::Mutex;
use serde::Serialize;

use crate::feed::Feed;

/// The models by number. None is kept alive by being here.
#[derive(Default)]
pub(crate) struct Models(Mutex<BTreeMap<usize, Entry>>);

struct Entry {
    name: String,
    monitor: Weak<Monitor>,
    feed: Weak<Feed>,
    steering: Weak<dyn Steering>,
}

/// A model, for the length of one request.
pub(crate) struct Model {
    pub(crate) number: usize,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) feed: Arc<Feed>,
    pub(crate) steering: Weak<dyn Steering>,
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
    pub(crate) fn add(&self, number: usize, name: &str, monitor: &Arc<Monitor>, steering: &Arc<dyn Steering>) {
        let entry = Entry {
            name: name.to_owned(),
            monitor: Arc::downgrade(monitor),
            feed: Arc::downgrade(&Feed::attach(monitor)),
            steering: Arc::downgrade(steering),
        };
        let mut entries = self.0.lock();
        entries.retain(|_, entry| entry.is_alive());
        entries.insert(number, entry);
    }

    pub(crate) fn get(&self, number: usize) -> Option<Model> {
        let entries = self.0.lock();
        let entry = entries.get(&number)?;
        Some(Model {
            number,
            monitor: entry.monitor.upgrade()?,
            feed: entry.feed.upgrade()?,
            steering: entry.steering.clone(),
        })
    }

    pub(crate) fn list(&self) -> Vec<Listing> {
        let entries = self.0.lock();
        let alive = entries.iter().filter(|(_, entry)| entry.is_alive());
        alive.map(|(&number, entry)| Listing { number, name: entry.name.clone() }).collect()
    }
}
