//! New plans from the policies that hold: for what a step has shown, or after a fault.

use bucketline_collectives::{Call, Channel};

use super::{Planner, from_rank_0};
use crate::planning::knowledge::Arrival;
use crate::planning::lead::Redrafted;
use crate::planning::running::Brief;
use crate::{FaultRecord, Result};

impl Planner {
    /// Plans again in `step`, for what has been learnt. `arrivals` are this rank's from the last backward.
    pub fn replan(
        &mut self,
        channel: &mut Channel,
        step: u64,
        arrivals: &[Option<Arrival>],
        keep_buckets: bool,
    ) -> Result<()> {
        self.lead.iter_mut().try_for_each(|lead| lead.review.call_off())?;
        self.known.observe(&channel.gather_messages(Call::named("observing"), &arrivals.to_vec())?);
        self.redraft(channel, step, keep_buckets, None)
    }

    /// Records the fault of a guest that stays. The history gets only the first under each plan, as they may not stop.
    pub fn record_raised(&mut self, fault: &FaultRecord) {
        self.journal.fault(fault, "its fallback is to raise");
        let version = self.version();
        if let Some(lead) = self.lead.as_mut().filter(|_| self.raised_under.replace(version) != Some(version)) {
            lead.record_applied(None, fault.step + 1, (version, &self.blueprint), Some(fault.clone()));
        }
    }

    /// Takes the reduction policy out for `fault`, and goes on with its recipes' fallbacks.
    pub fn take_out(&mut self, channel: &mut Channel, fault: FaultRecord) -> Result<()> {
        self.lead.iter_mut().for_each(|lead| lead.active.reduction = None);
        self.redraft(channel, fault.step, true, Some(fault))
    }

    fn redraft(
        &mut self,
        channel: &mut Channel,
        step: u64,
        keep_buckets: bool,
        cause: Option<FaultRecord>,
    ) -> Result<()> {
        let brief = Brief { known: &self.known, before: &self.blueprint, journal: &self.journal, step };
        let redrafted = from_rank_0(channel, self.lead.as_mut().map(|lead| lead.redraft(brief, keep_buckets)))?;
        self.switch_to(channel, step, redrafted, cause)
    }

    /// Makes a plan of the active policies hold after `step`. The history hears of it only if one was taken out.
    pub(super) fn switch_to(
        &mut self,
        channel: &mut Channel,
        step: u64,
        (blueprint, faults): Redrafted,
        cause: Option<FaultRecord>,
    ) -> Result<()> {
        let reduction = self.lead.as_ref().and_then(|lead| lead.active.selection().reduction);
        let codec = self.codec_for(channel, step, &blueprint, reduction)?;
        self.install(blueprint, codec.as_ref().ok().cloned().flatten());
        let version = self.version();
        for fault in cause.into_iter().chain(faults) {
            self.journal.fault(&fault, "it is taken out, and training goes on");
            self.lead
                .iter_mut()
                .for_each(|lead| lead.record_applied(None, step + 1, (version, &self.blueprint), Some(fault.clone())));
        }
        codec.map_or_else(|fault| self.take_out(channel, fault), |_| Ok(()))
    }
}
