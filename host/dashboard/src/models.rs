//! The models that the dashboard serves.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bucketline_core::Steering;
use bucketline_telemetry::{Archive, JobHealth, Monitor, Record};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;

use crate::feed::Feed;

const MAX_ENDED_LISTED: usize = 16;

/// The models by number. No live one is kept alive by being here.
#[derive(Default)]
pub(crate) struct Models(Mutex<BTreeMap<usize, Entry>>);

#[derive(Clone)]
enum Entry {
    Live {
        name: String,
        monitor: Weak<Monitor>,
        feed: Weak<Feed>,
        steering: Weak<dyn Steering>,
        health: Arc<JobHealth>,
    },
    Recorded(Arc<Record>),
}

/// A model, for the length of one request.
pub(crate) struct Model {
    pub(crate) number: usize,
    pub(crate) name: String,
    pub(crate) archive: Arc<dyn Archive>,
    pub(crate) feed: Arc<Feed>,
    /// A record has none.
    pub(crate) steering: Option<Weak<dyn Steering>>,
}

/// A wrapped model, live or from a record.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Model")]
pub(crate) struct Listing {
    /// It differs for each job, and for each start of a viewer.
    run: String,
    number: usize,
    name: String,
    record: bool,
    can_change: bool,
    ended: bool,
    /// Why its job cannot go on, or could not.
    failure: Option<String>,
    first_step: Option<u64>,
    last_step: Option<u64>,
}

impl Entry {
    fn model(&self, number: usize) -> Option<Model> {
        Some(match self.clone() {
            Self::Live { name, monitor, feed, steering, .. } => {
                let (archive, feed) = (monitor.upgrade()?.archive(), feed.upgrade()?);
                Model { number, name, archive, feed, steering: Some(steering) }
            }
            Self::Recorded(record) => Model {
                number,
                name: record.model().into(),
                archive: record,
                // Nothing else holds this one, so a stream of it ends at once.
                feed: Arc::default(),
                steering: None,
            },
        })
    }

    fn listing(&self, run: &str, number: usize, token_may_change: bool) -> Listing {
        let model = self.model(number);
        let (name, record, ended, failure) = match self {
            Self::Live { name, health, .. } => (name.clone(), false, model.is_none(), health.failure()),
            Self::Recorded(record) => {
                (record.model().into(), true, record.is_closed(), record.failure().map(String::from))
            }
        };
        let (first_step, last_step) =
            model.and_then(|model| model.archive.kept_steps()).map(|s| s.into_inner()).unzip();
        Listing {
            run: run.into(),
            number,
            name,
            record,
            can_change: token_may_change && !record && !ended,
            ended,
            failure,
            first_step,
            last_step,
        }
    }
}

impl Models {
    pub(crate) fn of_record(record: Record) -> Self {
        Self(Mutex::new(BTreeMap::from([(0, Entry::Recorded(Arc::new(record)))])))
    }

    pub(crate) fn add(&self, number: usize, name: &str, monitor: &Arc<Monitor>, steering: &Arc<dyn Steering>) {
        let entry = Entry::Live {
            name: name.to_owned(),
            monitor: Arc::downgrade(monitor),
            feed: Arc::downgrade(&Feed::attach(monitor)),
            steering: Arc::downgrade(steering),
            health: Arc::clone(monitor.health()),
        };
        let mut entries = self.0.lock();
        let ended = entries.iter().rev().filter(|(number, entry)| entry.model(**number).is_none());
        for number in Vec::from_iter(ended.skip(MAX_ENDED_LISTED).map(|(&number, _)| number)) {
            entries.remove(&number);
        }
        entries.insert(number, entry);
    }

    pub(crate) fn get(&self, number: usize) -> Option<Model> {
        self.0.lock().get(&number)?.model(number)
    }

    /// Without the live ones that have ended.
    pub(crate) fn all(&self) -> Vec<Model> {
        self.0.lock().iter().filter_map(|(&number, entry)| entry.model(number)).collect()
    }

    pub(crate) fn list(&self, run: &str, token_may_change: bool) -> Vec<Listing> {
        self.0.lock().iter().map(|(&number, entry)| entry.listing(run, number, token_may_change)).collect()
    }
}
