//! The buckets and the results of one step on one rank.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use bucketline_collectives::{self as collectives, Channel, ChannelQueue, Lease, Pending};
use bucketline_core::plan::{Launch, Plan};
use bucketline_core::{
    AheadResult, BucketTiming, DenseSum, HookBucket, Layout, OpenBucket, Parameter, Put, Status, TailBucket,
};

use crate::backend::{Backends, Purpose};
use crate::bucket::{FilledBucket, Outcome};
use crate::context::Context;
use crate::exchange::in_step;
use crate::gaps::Gaps;
use crate::timings::OwnTiming;
use crate::{Gradient, Reduced, Result, Trainer};

enum Stage {
    Here(FilledBucket),
    OnThread(Pending<Outcome>),
    Reduced(collectives::Result<Outcome>),
    Gone,
}

pub struct Step {
    pub context: Context,
    /// For each of the plan's buckets.
    stages: Vec<Stage>,
    /// The buckets that are to be launched on devices, in order. One stays here if its launch fails.
    pub due_ahead: VecDeque<(OpenBucket, DenseSum)>,
    pub timing: OwnTiming,
    gaps: Gaps,
    /// When the hook was given each of its buckets.
    hooks_started_us: HashMap<usize, u64>,
    pub hook_has_failed: bool,
    /// The buckets that the tail has reduced whole since it was last timed.
    tail_timing: OwnTiming,
    pub reduced: Vec<(usize, Reduced)>,
    /// Parameters whose own gradients, and whose results, are known to be infinite or NaN.
    pub own_not_finite: Vec<usize>,
    pub results_not_finite: Vec<usize>,
}

impl Step {
    /// `timing` has what is known as backward begins.
    pub fn new(context: Context, buckets: Vec<FilledBucket>, timing: OwnTiming) -> Self {
        Self {
            context,
            stages: buckets.into_iter().map(Stage::Here).collect(),
            due_ahead: VecDeque::new(),
            timing,
            gaps: Gaps::default(),
            hooks_started_us: HashMap::new(),
            hook_has_failed: false,
            tail_timing: OwnTiming::default(),
            reduced: Vec::new(),
            own_not_finite: Vec::new(),
            results_not_finite: Vec::new(),
        }
    }

    /// Returns the time.
    pub fn note_arrival(&mut self, parameter: usize) -> u64 {
        let now_us = self.context.now_us();
        self.gaps.note_arrival(parameter, now_us);
        now_us
    }

    pub fn put(
        &mut self,
        put: Put,
        parameters: &[Parameter],
        gradient: Option<Gradient<'_>>,
        now_us: u64,
    ) -> Result<()> {
        let bucket = here(&mut self.stages, put.bucket)?;
        let parameter = bucket.bucket.members[put.position].parameter;
        if !bucket.put(put.position, put.status, &parameters[parameter], gradient, now_us)? {
            self.own_not_finite.push(parameter);
        }
        Ok(())
    }

    /// The place of a member of a bucket that is still open.
    pub fn lease(&self, bucket: usize, position: usize) -> Option<Lease> {
        if let Stage::Here(bucket) = self.stages.get(bucket)? { bucket.lease(position) } else { None }
    }

    pub fn launch(&mut self, OpenBucket { index, statuses }: OpenBucket, queue: &ChannelQueue) -> Result<()> {
        let (bucket, context) = (self.take(index)?, self.context.clone());
        let reduce =
            move |channel: &mut Channel| in_step(channel, |channel| bucket.reduce(channel, statuses, &context));
        self.stages[index] = Stage::OnThread(queue.submit(reduce)?);
        Ok(())
    }

    /// Launches the buckets that are due on devices. Adds the parameters whose new gradients have been read to `packed`.
    pub fn launch_ahead(&mut self, packed: &mut Vec<usize>) -> collectives::Result<()> {
        while let Some((open, sum)) = self.due_ahead.front() {
            let bucket = here(&mut self.stages, open.index)?;
            bucket.launch_ahead(*sum, &self.context)?;
            let members = bucket.bucket.members.iter().zip(&open.statuses);
            packed.extend(members.filter(|(_, status)| **status == Status::Used).map(|(member, _)| member.parameter));
            self.due_ahead.pop_front();
        }
        Ok(())
    }

    /// Keeps later launches away from the trainer's gradients. If those lie `in_place`, it also waits until no other
    /// thread or rank can write into a bucket that has been launched.
    pub fn withdraw(&mut self, in_place: bool) -> Result<()> {
        let mut last = None;
        for stage in &mut self.stages {
            match stage {
                Stage::Here(bucket) => bucket.spare_trainers_memory(),
                Stage::OnThread(pending) => last = Some(pending).filter(|_| in_place),
                _ => {}
            }
        }
        Ok(last.map_or(Ok(()), |pending| pending.wait(Duration::MAX).map(drop))?)
    }

    pub fn end_backward(&mut self, parameters: &[Parameter]) {
        let timing = &mut self.timing.timing;
        timing.backward_us = self.context.now_us();
        self.gaps.write(timing, parameters);
    }

    /// It must run on the queue, which puts it after the buckets that have been launched.
    pub fn reduce_open(&mut self, channel: &mut Channel, open: Vec<OpenBucket>) -> collectives::Result<()> {
        for stage in &mut self.stages {
            if let Stage::OnThread(pending) = stage {
                *stage = Stage::Reduced(pending.take());
            }
        }
        let mut has_failed = self.first_error().is_some();
        for OpenBucket { index, mut statuses } in open {
            let bucket = self.take(index)?;
            // A step that fails leaves the gradients local, also those that lie in a held bucket.
            if has_failed && bucket.bucket.launch == Launch::InBackground {
                statuses.fill(Status::Withheld);
            }
            let outcome = in_step(channel, |channel| bucket.reduce(channel, statuses, &self.context));
            has_failed |= outcome.is_err();
            self.stages[index] = Stage::Reduced(outcome);
        }
        let timing_of = |stage: &Stage| match stage {
            Stage::Reduced(Ok(outcome)) => outcome.timing,
            _ => BucketTiming::default(),
        };
        self.timing.timing.buckets = self.stages.iter().map(timing_of).collect();
        self.note_end();
        Ok(())
    }

    pub fn first_error(&self) -> Option<collectives::Error> {
        self.stages
            .iter()
            .find_map(|stage| if let Stage::Reduced(Err(error)) = stage { Some(error.clone()) } else { None })
    }

    /// Collects the buckets' results.
    pub fn settle(&mut self, ahead: Vec<AheadResult>) -> Result<()> {
        for AheadResult { index, positions, after } in ahead {
            self.stages[index] = Stage::Reduced(self.take(index)?.settle(&positions, after, &self.context));
        }
        self.timing.timing.buckets.clear();
        for stage in std::mem::take(&mut self.stages) {
            if let Stage::Reduced(outcome) = stage {
                let outcome = outcome?;
                self.timing.add(outcome.timing, outcome.times, outcome.norm);
                self.reduced.extend(outcome.reduced);
                self.results_not_finite.extend(outcome.not_finite);
            }
        }
        Ok(())
    }

    /// `parameters` are in order.
    pub fn drop_results(&mut self, parameters: &[usize]) {
        self.reduced.retain(|(parameter, _)| parameters.binary_search(parameter).is_err());
        self.results_not_finite.retain(|parameter| parameters.binary_search(parameter).is_err());
    }

    pub fn reduce_in_tail(
        &mut self,
        TailBucket { bucket, index, ahead }: TailBucket,
        queue: &ChannelQueue,
        backends: &mut Backends,
        parameters: &[Parameter],
        trainer: &mut dyn Trainer,
    ) -> Result<()> {
        let mut filled = FilledBucket::new(&bucket, Purpose::Tail(index), backends, parameters)?;
        let (context, mut statuses) = (&self.context, Vec::new());
        trainer.read(&bucket.parameters(), bucket.layout == Layout::Dense, &mut |parameter, gradient| {
            let status = if gradient.is_some() { Status::Used } else { Status::Idle };
            let is_finite = filled.put(statuses.len(), status, &parameters[parameter], gradient, context.now_us())?;
            self.own_not_finite.extend((!is_finite).then_some(parameter));
            statuses.push(status);
            Ok(())
        })?;
        let outcome = match ahead {
            Some((sum, after)) => {
                filled.launch_ahead(sum, context)?;
                filled.settle(&Vec::from_iter(0..statuses.len()), after, context)?
            }
            None => queue.run(|channel| filled.reduce(channel, statuses, context))?,
        };
        if index.is_some() {
            self.tail_timing.add(outcome.timing, outcome.times, outcome.norm);
        }
        self.reduced.extend(outcome.reduced);
        self.results_not_finite.extend(outcome.not_finite);
        Ok(())
    }

    /// After a failure it does nothing, since the hook's later collectives would be paired with the wrong ones.
    pub fn start_hook(&mut self, bucket: &HookBucket, trainer: &mut dyn Trainer) -> Result<()> {
        if self.hook_has_failed {
            return Ok(());
        }
        self.hooks_started_us.insert(bucket.index, self.context.now_us());
        trainer.start_hook(bucket).inspect_err(|_| self.hook_has_failed = true)
    }

    pub fn run_hook(
        &mut self,
        buckets: &[HookBucket],
        plan: &Plan,
        backends: &mut Backends,
        trainer: &mut dyn Trainer,
    ) -> Result<()> {
        for part in buckets {
            let bucket = &plan.buckets[part.planned];
            let used: Vec<usize> = part.members.iter().filter_map(|&(at, is_used)| is_used.then_some(at)).collect();
            let backend = backends.of(bucket.device);
            backend.forget_buffers();
            self.own_not_finite.extend(backend.inspect(&used, bucket.dtype, trainer)?);
        }
        for part in buckets.iter().filter(|part| !part.is_started) {
            self.start_hook(part, trainer)?;
        }
        for parts in buckets.chunk_by(|a, b| a.planned == b.planned) {
            let started_us = |part: &HookBucket| self.hooks_started_us.get(&part.index).copied().unwrap_or_default();
            let (start_us, mut end_us) = (started_us(&parts[0]), 0);
            for part in parts {
                end_us = end_us.max(started_us(part) + trainer.finish_hook(part)?.as_micros() as u64);
            }
            let (first_us, ready_us, met_us) = (start_us, start_us, start_us);
            let timing = BucketTiming { first_us, ready_us, start_us, met_us, end_us, ..Default::default() };
            self.tail_timing.add(timing, None, None);
        }
        Ok(())
    }

    pub fn end_tail(&mut self, is_whole_step: bool) {
        let OwnTiming { timing, bucket_times, norms, .. } = std::mem::take(&mut self.tail_timing);
        if is_whole_step {
            (self.timing.timing.buckets, self.timing.bucket_times) = (timing.buckets, bucket_times);
            self.timing.norms = norms;
        }
        self.note_end();
    }

    /// The time since the exposed time ended. Beside a device the host's is no loss, as it runs ahead.
    pub fn closing_time(&self) -> Duration {
        let OwnTiming { timing, step_times, .. } = &self.timing;
        let us = self.context.now_us().saturating_sub(timing.backward_us + timing.exposed_us);
        Duration::from_micros(if step_times.is_empty() { us } else { 0 })
    }

    fn note_end(&mut self) {
        let timing = &mut self.timing.timing;
        timing.exposed_us = self.context.now_us() - timing.backward_us;
        timing.overflowed |= !self.own_not_finite.is_empty();
    }

    fn take(&mut self, index: usize) -> collectives::Result<FilledBucket> {
        let Stage::Here(bucket) = std::mem::replace(&mut self.stages[index], Stage::Gone) else {
            return Err(not_here());
        };
        Ok(bucket)
    }
}

fn here(stages: &mut [Stage], index: usize) -> collectives::Result<&mut FilledBucket> {
    if let Some(Stage::Here(bucket)) = stages.get_mut(index) { Ok(bucket) } else { Err(not_here()) }
}

fn not_here() -> collectives::Error {
    collectives::Error::Internal("a bucket was used after its launch".into())
}
