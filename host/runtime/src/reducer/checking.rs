//! What a reducer does for the checks.

use bucketline_collectives::Call;
use bucketline_cuda::StreamId;

use super::Reducer;
use crate::checks::{Moment, NonFinite, Weights};
use crate::planning::Arrival;
use crate::stepping::{Context, DeviceStep, in_step};
use crate::{Event, LogLevel, LogRecord, Result};

impl Reducer {
    /// The parameters whose weights [`Self::sample`] wants at this `moment`, in order and with repeats.
    pub fn wanted_weights(&mut self, moment: Moment) -> Vec<usize> {
        if self.queue.size() > 1 { self.replicas.wanted(moment) } else { Vec::new() }
    }

    /// Takes the `weights` that were wanted, for the ranks to compare. One that cannot be read is left out.
    pub fn sample(&mut self, moment: Moment, weights: &[Option<Weights<'_>>]) {
        self.replicas.sample(moment, weights, &self.planner.known.parameters, &self.devices.gpus);
    }

    /// Counts a forward whose backward is to be synchronised.
    pub fn note_forward(&mut self) {
        self.forwards.note();
    }

    /// When and how the ranks' counts of such forwards first differed, if they have.
    pub fn parting(&self) -> Option<&str> {
        self.forwards.parting()
    }

    /// The steps with gradients that are not finite which have come to light since the last call. All ranks get the same.
    pub fn take_nonfinite(&mut self) -> Vec<NonFinite> {
        std::mem::take(&mut self.nonfinite)
    }

    /// Shows a warning about `rank` to whoever watches the job.
    pub fn publish_warning(&self, step: u64, rank: usize, text: String) {
        let record = LogRecord { step, rank, policy: "bucketline".into(), level: LogLevel::Warn, text };
        self.monitor().publish(Event::Log(record.into()));
    }

    /// Has what this rank's gradients on the CPU have shown so far reported with the next close.
    pub(super) fn watch_cpu(&mut self, context: &Context, arrivals: &[Option<Arrival>]) {
        let own = std::mem::take(&mut context.findings.lock().own);
        self.nonfinite_watch.add(context.step, context.loss_scale.is_some(), arrivals, own, Vec::new());
    }

    /// The same for the devices, once they have got through the step. If the trainer acts on the outcome, it waits for
    /// that, and is a collective call.
    pub(super) fn watch_devices(
        &mut self,
        context: &Context,
        arrivals: &[Option<Arrival>],
        streams: &[StreamId],
    ) -> Result<()> {
        let mut on_devices = Vec::new();
        for (DeviceStep { gpu, overflows, .. }, &stream) in context.devices.iter().zip(streams) {
            let done = gpu.order_after_all(stream).and_then(|()| gpu.mark(stream))?;
            if self.acts_on_nonfinite {
                gpu.wait(&done)?;
            }
            on_devices.push((overflows.clone(), done));
        }
        self.nonfinite_watch.add(context.step, context.loss_scale.is_some(), arrivals, Vec::new(), on_devices);
        if self.acts_on_nonfinite { self.settle_nonfinite(context) } else { Ok(()) }
    }

    fn settle_nonfinite(&mut self, context: &Context) -> Result<()> {
        let (name, parameters) = (format!("step {}, verdict", context.step), &self.planner.known.parameters);
        let own = (self.nonfinite_watch.take()?, context.loss_scale.is_some());
        let all =
            self.queue.run(|channel| in_step(channel, |channel| channel.gather_messages(Call::named(&name), &own)))?;
        self.nonfinite.extend(NonFinite::of(all.iter().map(|(sightings, _)| &sightings[..]), parameters));
        // The results have the same bits on all ranks.
        if let (true, Some(&at)) = (self.nonfinite.is_empty(), context.findings.lock().results.iter().min()) {
            let is_scaled = all.iter().any(|(_, is_scaled)| *is_scaled);
            self.nonfinite.push(NonFinite::in_result(context.step, is_scaled, &parameters[at]));
        }
        Ok(())
    }
}
