//! Changes of policy, from the trainer or from outside.

use std::sync::Arc;

use bucketline_collectives::{Channel, Pending};

use super::{Planner, from_rank_0};
use crate::planning::candidate::{Candidate, Change};
use crate::planning::lead::Lead;
use crate::planning::running::{Brief, Selection};
use crate::{FaultRecord, Result};

impl Planner {
    /// Switches to the policies that `choose` gives on rank 0, from `step` on. The inner error is the same on every
    /// rank, and means that nothing has changed.
    pub fn set_policy(
        &mut self,
        channel: &mut Channel,
        step: u64,
        choose: impl FnOnce() -> Result<Selection, String>,
    ) -> Result<Result<(), String>> {
        let try_out = |lead: &Lead| -> Result<Result<Candidate, String>> {
            let (control, chosen) = (Arc::clone(&lead.control), choose());
            let work = move || Ok(control.try_out(Change::to(chosen?)).map_err(|refusal| refusal.to_string())?.0);
            Ok(Pending::spawn(work)?.take()?)
        };
        let candidate = self.lead.as_ref().map(try_out).transpose()?;
        let outcome = self.commit(channel, step, None, candidate)?;
        if outcome.is_ok() {
            self.preparing = None;
            self.lead.iter_mut().for_each(|lead| lead.supersede_pending(step));
        }
        Ok(outcome.map_err(|fault| fault.error))
    }

    /// Makes the first waiting swap hold from `step` on, unless its `codec` must be prepared first.
    pub(super) fn take_waiting_swap(&mut self, channel: &mut Channel, step: u64, codec: Option<&str>) -> Result<()> {
        if self.begin_preparing(channel, codec, |lead| lead.control.next_reduction())? {
            return Ok(());
        }
        let (id, candidate) = self.lead.as_ref().and_then(|lead| lead.control.pop()).unzip();
        if let Err(fault) = self.commit(channel, step, id, candidate.map(Ok))? {
            self.journal.fault(&fault, "the swap is called off");
        }
        self.preparing = None;
        Ok(())
    }

    /// The second phase of a swap. `candidate` is given on rank 0, with its `id` if it is in the history already.
    fn commit(
        &mut self,
        channel: &mut Channel,
        step: u64,
        id: Option<u64>,
        mut candidate: Option<Result<Candidate, String>>,
    ) -> Result<Result<(), FaultRecord>> {
        let brief = Brief { known: &self.known, before: &self.blueprint, journal: &self.journal, step };
        let mut reduction = None;
        let offer = self.lead.as_mut().zip(candidate.as_mut()).map(|(lead, candidate)| {
            let fault = |policy, error| FaultRecord { step, rank: 0, policy, error };
            let candidate = candidate.as_mut().map_err(|error| fault(String::new(), error.clone()))?;
            reduction = candidate.change.applied_to(&lead.active.selection()).reduction;
            lead.offer(candidate, brief, self.version).map_err(|error| fault(candidate.change.names(), error))
        });
        let outcome = match from_rank_0(channel, offer)? {
            Ok(blueprint) => {
                self.codec_for(channel, step, &blueprint, reduction)?.map(|codec| self.install(blueprint, codec))
            }
            Err(fault) => Err(fault),
        };
        let version = self.version();
        match (self.lead.as_mut(), candidate, &outcome, id) {
            (Some(lead), Some(Ok(candidate)), Ok(()), _) => {
                lead.activate(candidate);
                lead.record_applied(id, step, (version, &self.blueprint), None);
            }
            (Some(lead), Some(Ok(candidate)), Err(fault), Some(id)) => {
                lead.record_failed(id, &candidate, fault.clone())
            }
            _ => {}
        }
        Ok(outcome)
    }
}
