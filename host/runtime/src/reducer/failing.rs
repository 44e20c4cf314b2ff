//! A step whose backward raised on some rank. That rank may still skip its batch, and the step is then made again.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use bucketline_collectives::{self as collectives, Call, Channel, Pending};
use bucketline_core::name_ranks;

use super::Reducer;
use crate::stepping::{Report, in_step};
use crate::{Error, Result};

/// How long the other ranks wait for that. The rank may be waiting for them in a call that cannot be seen from here.
const TIME_TO_SKIP: Duration = Duration::from_secs(2);

/// A step that this rank has abandoned, and can still skip.
pub struct Failed {
    step: u64,
    /// Dropping it says that the rank does not.
    skip: Sender<()>,
    goes_on: Pending<bool>,
}

/// Whether all ranks will make the step again.
fn vote(channel: &mut Channel, step: u64, is_willing: bool) -> collectives::Result<bool> {
    let name = format!("step {step}, after a backward that raised");
    Ok(!in_step(channel, |channel| channel.gather_messages(Call::named(&name), &is_willing))?.contains(&false))
}

impl Reducer {
    /// Ends a step whose backward failed. The other ranks' step ends with [`Error::Abandoned`], unless
    /// [`Self::offer_to_skip`] follows. It does not wait for them, except for buckets that are being reduced in place.
    pub fn abandon(&mut self) -> Result<()> {
        let Some(mut step) = self.step.take() else { return Ok(()) };
        let waited = if self.pool.buffers.in_place { step.await_launched() } else { Ok(()) };
        let (report, backward_us) = (Report { abandoned: true, ..Report::default() }, step.context.now_us());
        let launched = step.withhold();
        self.forwards.take();
        let held_back = self.devices.hold_back(step.context.devices.iter().map(|device| device.stream));
        let (number, may_skip, (skip, skipped)) = (step.context.step, self.can_repeat_step(), channel());
        let goes_on = self.queue.submit(move |channel| {
            launched.map_err(|error| channel.fail(error))?;
            step.close(channel, report, backward_us)?;
            vote(channel, number, may_skip && skipped.recv_timeout(TIME_TO_SKIP).is_ok())
        })?;
        self.failed = Some(Failed { step: number, skip, goes_on });
        waited.and(held_back)
    }

    /// Says that this rank will take part in the next step with weight 0. After a step that it has abandoned, that
    /// fails unless the other ranks are making the step again.
    pub fn offer_to_skip(&mut self) -> Result<()> {
        let Some(Failed { step, skip, goes_on }) = self.failed.take() else { return Ok(()) };
        let _too_late = skip.send(());
        if goes_on.take()? { Ok(()) } else { Err(Error::Abandoned { step, ranks: name_ranks(&[self.queue.rank()]) }) }
    }

    /// Says that this rank goes on without skipping, so that the others need not wait.
    pub fn decline_to_skip(&mut self) {
        self.failed = None;
    }

    /// A collective call, on a rank whose own backward ended well.
    pub(super) fn is_repeated(&self, step: u64) -> bool {
        // If the rank has exited since, that it raised is still the cause.
        self.queue.run(|channel| vote(channel, step, self.can_repeat_step())).unwrap_or(false)
    }

    fn can_repeat_step(&self) -> bool {
        self.may_skip && !self.pool.buffers.in_place
    }
}
