//! The models that the dashboard serves.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bucketline_collectives::RankObservation;
use bucketline_core::Steering;
use bucketline_telemetry::Monitor;
use parking_lot::Mutex;
use serde::Serialize;

use crate::Record;
use crate::analysis::Status;
use crate::archive::Archive;
use crate::feed::Feed;
use crate::live::Live;

const MAX_ENDED_LISTED: usize = 16;

type Look = Arc<dyn Fn() -> Vec<RankObservation> + Send + Sync>;

/// The models by number. No live one is kept alive by being here.
#[derive(Default)]
pub(crate) struct Models(Mutex<BTreeMap<usize, Entry>>);

#[derive(Clone)]
enum Entry {
    Live { name: String, monitor: Weak<Monitor>, feed: Weak<Feed>, steering: Weak<dyn Steering>, look: Look },
    Recorded(Arc<Record>),
}

/// A model, for the length of one request.
pub(crate) struct Model {
    pub(crate) number: usize,
    pub(crate) name: String,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) archive: Arc<dyn Archive>,
    pub(crate) feed: Arc<Feed>,
    /// A record has neither of these.
    pub(crate) steering: Option<Weak<dyn Steering>>,
    look: Option<Look>,
}

impl Model {
    pub(crate) fn status(&self) -> Status {
        Status::of(&self.look.as_ref().map(|look| look()).unwrap_or_default())
    }
}

/// A model as the list shows it.
#[derive(Serialize)]
pub(crate) struct Listing {
    number: usize,
    name: String,
    record: bool,
    can_change: bool,
    ended: bool,
    first_step: Option<u64>,
    last_step: Option<u64>,
}

impl Entry {
    fn model(&self, number: usize) -> Option<Model> {
        Some(match self.clone() {
            Self::Live { name, monitor, feed, steering, look } => {
                let (monitor, feed) = (monitor.upgrade()?, feed.upgrade()?);
                let archive = Arc::new(Live { monitor: Arc::clone(&monitor), past: Arc::clone(&feed.past) });
                Model { number, name, monitor, archive, feed, steering: Some(steering), look: Some(look) }
            }
            Self::Recorded(record) => Model {
                number,
                name: record.model.clone(),
                monitor: Arc::clone(&record.monitor),
                archive: record,
                // Nothing else holds this one, so a stream of it ends at once.
                feed: Arc::default(),
                steering: None,
                look: None,
            },
        })
    }

    fn listing(&self, number: usize, token_may_change: bool) -> Listing {
        let model = self.model(number);
        let (name, record, ended) = match self {
            Self::Live { name, .. } => (name.clone(), false, model.is_none()),
            Self::Recorded(record) => (record.model.clone(), true, record.ended),
        };
        let (first_step, last_step) =
            model.and_then(|model| model.archive.kept_steps()).map(|s| s.into_inner()).unzip();
        Listing {
            number,
            name,
            record,
            can_change: token_may_change && !record && !ended,
            ended,
            first_step,
            last_step,
        }
    }
}

impl Models {
    pub(crate) fn of_record(record: Record) -> Self {
        Self(Mutex::new(BTreeMap::from([(0, Entry::Recorded(Arc::new(record)))])))
    }

    pub(crate) fn add(
        &self,
        number: usize,
        name: &str,
        monitor: &Arc<Monitor>,
        steering: &Arc<dyn Steering>,
        look: Look,
    ) {
        let entry = Entry::Live {
            name: name.to_owned(),
            monitor: Arc::downgrade(monitor),
            feed: Arc::downgrade(&Feed::attach(monitor)),
            steering: Arc::downgrade(steering),
            look,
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

    pub(crate) fn list(&self, token_may_change: bool) -> Vec<Listing> {
        self.0.lock().iter().map(|(&number, entry)| entry.listing(number, token_may_change)).collect()
    }
}
