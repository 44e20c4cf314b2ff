//! Which buckets on a device are launched during backward.
//!
//! A device can hang if its ranks launch the collectives of two communicators in different orders. That is a danger
//! only if backward has collectives of its own, as `SyncBatchNorm` does. The ranks then compare, as backward begins,
//! which parameters it will not reach. A bucket that is the same on all of them becomes full at the same point among
//! those collectives, and is launched there. The others wait for the end of backward.

use std::hash::{DefaultHasher, Hash, Hasher};

use bucketline_collectives::{Call, ChannelQueue, Pending, Result};
use serde::{Deserialize, Serialize};

use super::in_step::in_step;
use crate::plan::Bucket;

/// What the trainer knows of a backward on devices as it begins.
#[derive(Clone, Copy, Debug, Default)]
pub struct Forecast<'a> {
    /// The parameters that it is not expected to reach, in order.
    pub unreached: &'a [usize],
    /// Whether it is likely to have collectives of its own.
    pub communicates: bool,
    /// Whether another model's buckets may be launched during it. This one's then wait for its end.
    pub gives_way: bool,
}

/// It is the same on all ranks.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// No backward has had collectives.
    Free,
    /// Nothing is launched in this backward, which shows whether the ranks reach their parameters in one order.
    Trial,
    /// They do.
    Compared,
    /// They have not always done so.
    Never,
}

/// What a model's steps have shown so far.
pub struct Overlap {
    mode: Mode,
    /// Whether this rank's forecast has missed a gradient, as it does under reentrant checkpointing.
    pub is_blind: bool,
}

/// What one rank says of its backward at the close.
#[derive(Default, Serialize, Deserialize)]
pub struct OrderReport {
    communicated: bool,
    /// A hash of where among backward's collectives the gradients that all ranks have came.
    order: Option<u64>,
}

/// Each rank's unreached parameters, or nothing if it cannot tell or launches no bucket.
type Offers = Vec<Option<Vec<usize>>>;

/// The same for one step.
pub struct StepOverlap {
    pending: Option<Pending<Offers>>,
    offers: Option<Offers>,
    /// Whether this rank launches nothing during backward.
    holds_all: bool,
    communicated: bool,
    /// For each parameter, how many of its collectives backward had made when the gradient came.
    collectives_before: Option<Vec<Option<u64>>>,
}

impl Overlap {
    /// `has_peers` if the model has a device and the job several ranks.
    pub fn new(has_peers: bool) -> Self {
        Self { mode: if has_peers { Mode::Trial } else { Mode::Free }, is_blind: false }
    }

    pub fn begin(
        &self,
        queue: &ChannelQueue,
        step: u64,
        parameters: usize,
        forecast: Forecast<'_>,
    ) -> Result<StepOverlap> {
        let compares = matches!(self.mode, Mode::Trial | Mode::Compared);
        let holds_all = queue.size() > 1
            && match self.mode {
                Mode::Free => forecast.communicates || forecast.gives_way,
                Mode::Compared => self.is_blind || forecast.gives_way,
                Mode::Trial | Mode::Never => true,
            };
        let compare = || {
            let is_known = !self.is_blind && !forecast.gives_way;
            let (name, own) =
                (format!("step {step}, start of backward"), is_known.then(|| forecast.unreached.to_vec()));
            queue.submit(move |channel| in_step(channel, |channel| channel.gather_messages(Call::named(&name), &own)))
        };
        Ok(StepOverlap {
            pending: compares.then(compare).transpose()?,
            offers: None,
            holds_all,
            communicated: forecast.communicates,
            collectives_before: compares.then(|| vec![None; parameters]),
        })
    }

    /// Takes in all ranks' reports of a step that none has abandoned.
    pub fn learn<'a>(&mut self, reports: impl Iterator<Item = &'a OrderReport> + Clone) {
        let communicated = reports.clone().any(|report| report.communicated);
        let mut orders = reports.map(|report| report.order);
        let first = orders.next().flatten();
        self.mode = match self.mode {
            Mode::Never => Mode::Never,
            Mode::Free | Mode::Trial if !communicated => Mode::Free,
            Mode::Free => Mode::Trial,
            Mode::Trial if first.is_none() => Mode::Trial,
            Mode::Trial | Mode::Compared if orders.all(|order| order == first) => Mode::Compared,
            Mode::Trial | Mode::Compared => Mode::Never,
        };
    }
}

impl StepOverlap {
    /// Whether [`Self::is_early`] must wait for the other ranks' backward to begin.
    pub fn is_undecided(&self) -> bool {
        self.pending.is_some() && !self.holds_all
    }

    /// Waits for the other ranks' forecasts, if they are compared.
    pub fn await_offers(&mut self) -> Result<()> {
        if let Some(pending) = self.pending.take() {
            self.offers = Some(pending.take()?);
        }
        Ok(())
    }

    /// Whether `bucket`, which is dense and on a device, is launched as soon as it is full.
    pub fn is_early(&self, bucket: &Bucket) -> bool {
        let Some(offers) = &self.offers else { return !self.holds_all && self.pending.is_none() };
        let reaches = |offer: &Option<Vec<usize>>| -> Option<Vec<bool>> {
            let unreached = offer.as_ref()?;
            Some(bucket.members.iter().map(|member| unreached.binary_search(&member.parameter).is_err()).collect())
        };
        let Some(first) = reaches(&offers[0]).filter(|reached| reached.contains(&true)) else { return false };
        !self.holds_all && offers.iter().all(|offer| reaches(offer).as_ref() == Some(&first))
    }

    pub fn counts_collectives(&self) -> bool {
        self.collectives_before.is_some()
    }

    /// Notes that backward has made `count` collectives so far, and that the gradient of `parameter` comes now.
    pub fn note_collectives(&mut self, parameter: Option<usize>, count: u64) {
        self.communicated |= count > 0;
        if let (Some(before), Some(parameter)) = (&mut self.collectives_before, parameter) {
            before[parameter] = Some(count);
        }
    }

    /// The offers must have been awaited.
    pub fn report(&self) -> OrderReport {
        let order = || {
            let mut common = self.collectives_before.clone()?;
            for offer in self.offers.as_ref()? {
                offer.as_ref()?.iter().for_each(|&at| common.get_mut(at).into_iter().for_each(|count| *count = None));
            }
            let mut hasher = DefaultHasher::new();
            common.hash(&mut hasher);
            Some(hasher.finish())
        };
        OrderReport { communicated: self.communicated, order: order() }
    }
}
