//! Which buckets on a device are launched during backward.
//!
//! A device can hang if its ranks launch the collectives of two communicators in different orders. That is a danger
//! only if backward has collectives of its own, as `SyncBatchNorm` does. The ranks then compare, as backward begins,
//! which parameters it will not reach. A bucket that is the same on all of them becomes full at the same point among
//! those collectives, and is launched there. The others wait for the end of backward.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::options::Forecast;
use crate::plan::Bucket;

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
    is_blind: bool,
}

/// What one rank says of its backward at the close.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OrderReport {
    communicated: bool,
    /// A hash of where among backward's collectives the gradients that all ranks have came.
    order: Option<u64>,
}

/// Each rank's unreached parameters, or nothing if it cannot tell or launches no bucket.
type Offers = Vec<Option<Vec<usize>>>;

/// The same for one step.
pub struct StepOverlap {
    forecast: Forecast,
    is_blind: bool,
    offers: Option<Offers>,
    /// Whether this rank launches nothing during backward.
    holds_all: bool,
    communicated: bool,
    /// If the ranks compare, for each parameter how many of its collectives backward had made when the gradient came.
    collectives_before: Option<Vec<Option<u64>>>,
}

impl Overlap {
    /// `has_peers` if the model has a device and the job several ranks.
    pub fn new(has_peers: bool) -> Self {
        Self { mode: if has_peers { Mode::Trial } else { Mode::Free }, is_blind: false }
    }

    pub fn begin(&self, ranks: usize, parameters: usize, forecast: Forecast) -> StepOverlap {
        let holds_all = match self.mode {
            Mode::Free => forecast.communicates || forecast.gives_way,
            Mode::Compared => self.is_blind || forecast.gives_way,
            Mode::Trial | Mode::Never => true,
        };
        StepOverlap {
            is_blind: self.is_blind,
            offers: None,
            holds_all: holds_all && ranks > 1,
            communicated: forecast.communicates,
            collectives_before: matches!(self.mode, Mode::Trial | Mode::Compared).then(|| vec![None; parameters]),
            forecast,
        }
    }

    /// The gradient of `parameter` has arrived that many `times` in `step`.
    pub fn note_arrival(&mut self, step: &StepOverlap, parameter: usize, times: u32) {
        self.is_blind |= times > 1 || step.forecast.unreached.binary_search(&parameter).is_ok();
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
    /// What this rank sends as backward begins, if the ranks compare.
    pub fn offer(&self) -> Option<Option<Vec<usize>>> {
        let is_known = !self.is_blind && !self.forecast.gives_way;
        self.counts_collectives().then(|| is_known.then(|| self.forecast.unreached.clone()))
    }

    /// The parameters that no bucket waits for. There are none if such a forecast has been wrong before.
    pub fn skipped(&self) -> &[usize] {
        if self.forecast.skips_unreached && !self.is_blind { &self.forecast.unreached } else { &[] }
    }

    pub fn awaits_offers(&self) -> bool {
        self.counts_collectives() && self.offers.is_none()
    }

    /// Whether [`Self::is_early`] must wait for the other ranks' backward to begin.
    pub fn is_undecided(&self) -> bool {
        self.awaits_offers() && !self.holds_all
    }

    pub fn note_offers(&mut self, offers: Offers) {
        self.offers = Some(offers);
    }

    /// Whether `bucket`, which is dense and on a device, is launched as soon as it is full.
    pub fn is_early(&self, bucket: &Bucket) -> bool {
        let Some(offers) = &self.offers else { return !self.holds_all };
        let reaches = |offer: &Option<Vec<usize>>| -> Option<Vec<bool>> {
            let unreached = offer.as_ref()?;
            Some(bucket.members.iter().map(|member| unreached.binary_search(&member.parameter).is_err()).collect())
        };
        let Some(first) = offers.first().and_then(reaches).filter(|reached| reached.contains(&true)) else {
            return false;
        };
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

    /// The offers must have come.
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
