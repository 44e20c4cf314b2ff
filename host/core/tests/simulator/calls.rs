//! A rank's part in a collective.

use std::sync::Arc;

use bucketline_core::plan::{Arrival, Bucket};
use bucketline_core::{BucketHeader, Draft, Layout, Offer, Report};

#[derive(Clone)]
pub enum Message {
    Bucket {
        bucket: Arc<Bucket>,
        header: BucketHeader,
        values: Vec<u64>,
    },
    /// On the device.
    Ahead {
        label: String,
        values: Vec<u64>,
    },
    Hook {
        index: usize,
        values: Vec<u64>,
    },
    Forecast(Offer),
    Report(Report),
    /// Nothing until the rank has decided.
    Vote(Option<bool>),
    Survey(Vec<Option<(bool, Layout)>>),
    Arrivals(Vec<Option<Arrival>>),
    Draft(Option<Draft>),
    CodecFailed(bool),
    /// A collective of backward itself, on the device.
    Own,
    Nothing,
}

pub struct Call {
    /// All ranks must give the same.
    pub name: String,
    pub message: Message,
}

/// The field that `pattern` binds in each rank's message.
macro_rules! of_ranks {
    ($all:expr, $pattern:pat => $field:expr) => {
        $all.iter()
            .map(|message| if let $pattern = message { $field.clone() } else { panic!("the messages differ in kind") })
            .collect::<Vec<_>>()
    };
}
pub(crate) use of_ranks;

pub fn totals(values: &[Vec<u64>]) -> Vec<u64> {
    (0..values[0].len()).map(|at| values.iter().fold(0_u64, |total, of_rank| total.wrapping_add(of_rank[at]))).collect()
}
