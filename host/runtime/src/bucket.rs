//! One bucket in one step: it is filled, and then reduced by its recipe. This is the same on every backend.

use std::sync::Arc;
use std::time::SystemTime;

use bucketline_collectives::{self as collectives, Call, Channel, Lease};
use bucketline_core::plan::Bucket;
use bucketline_core::{Agreement, BucketHeader, BucketTiming, DenseSum, Layout, Parameter, Scaling, Status};

use crate::backend::{
    Backends, BucketTimes, DenseBuffer, Later, Purpose, Results, SparseBuffer, SparseResults, SparseSum,
};
use crate::context::Context;
use crate::sparse::Travel;
use crate::timings::Norm;
use crate::{Gradient, Reduced, Result};

/// As with the errors of programs.
const STEPS_BETWEEN_ERRORS: u64 = 8;

enum Contents {
    Dense(Box<dyn DenseBuffer>),
    Sparse(Box<dyn SparseBuffer>),
}

pub struct FilledBucket {
    pub bucket: Arc<Bucket>,
    contents: Contents,
    is_empty: bool,
    pub timing: BucketTiming,
    norm: Option<Norm>,
}

pub struct Outcome {
    pub timing: BucketTiming,
    /// Those of a device with its own clock.
    pub times: Option<Box<dyn Later<BucketTimes>>>,
    /// If a device is still working it out.
    pub norm: Option<Norm>,
    pub reduced: Vec<(usize, Reduced)>,
    /// Parameters whose results are known to be infinite or NaN.
    pub not_finite: Vec<usize>,
}

/// One bucket's collective.
struct Collective<'a> {
    channel: &'a mut Channel,
    name: &'a str,
    bucket: &'a Bucket,
    context: &'a Context,
    /// When this rank noticed that all had come.
    met_us: u64,
    error: Option<f32>,
}

impl FilledBucket {
    pub fn new(
        bucket: &Arc<Bucket>,
        purpose: Purpose<'_>,
        backends: &mut Backends,
        parameters: &[Parameter],
    ) -> Result<Self> {
        let backend = backends.of(bucket.device);
        let contents = match bucket.layout {
            Layout::Dense => Contents::Dense(backend.open_dense(bucket, purpose)?),
            Layout::Sparse => Contents::Sparse(backend.open_sparse(bucket, parameters)?),
        };
        Ok(Self { bucket: Arc::clone(bucket), contents, is_empty: true, timing: BucketTiming::default(), norm: None })
    }

    /// Takes a member's gradient, unless its `status` withholds it. Returns false if it is known not to be finite.
    pub fn put(
        &mut self,
        position: usize,
        status: Status,
        parameter: &Parameter,
        gradient: Option<Gradient<'_>>,
        now_us: u64,
    ) -> Result<bool> {
        if std::mem::take(&mut self.is_empty) {
            self.timing.first_us = now_us;
        }
        self.timing.ready_us = now_us;
        if status == Status::Used {
            self.timing.last_parameter = Some(position as u32);
        }
        match &mut self.contents {
            _ if status == Status::Withheld => Ok(true),
            Contents::Dense(buffer) => buffer.put(position, parameter, gradient),
            Contents::Sparse(buffer) => buffer.put(position, parameter, gradient),
        }
    }

    pub fn lease(&self, position: usize) -> Option<Lease> {
        if let Contents::Dense(buffer) = &self.contents { buffer.lease(position) } else { None }
    }

    pub fn spare_trainers_memory(&mut self) {
        if let Contents::Dense(buffer) = &mut self.contents {
            buffer.spare_trainers_memory();
        }
    }

    /// Takes the norm of this rank's gradients, once they are all in.
    fn measure(&mut self, context: &Context) {
        let squares = match &self.contents {
            _ if context.options.is_idle() || self.norm.is_some() => return,
            Contents::Dense(buffer) => buffer.squares(context.step),
            Contents::Sparse(buffer) => buffer.squares(context.step),
        };
        self.norm = squares.map(|squares| Norm { squares, loss_scale: context.options.loss_scale });
    }

    /// Starts the sum of all of it, without hearing from the other ranks.
    pub fn launch_ahead(&mut self, sum: DenseSum, context: &Context) -> collectives::Result<()> {
        self.measure(context);
        if let Contents::Dense(buffer) = &mut self.contents {
            buffer.encode(std::slice::from_ref(&(0..self.bucket.bytes)), sum.before, sum.wire)?;
            buffer.sum(None, &name_of(&self.bucket, context), sum.sum)?;
        }
        let now_us = context.now_us();
        (self.timing.start_us, self.timing.met_us, self.timing.end_us) = (now_us, now_us, now_us);
        Ok(())
    }

    /// The results of the members at `positions`, in a bucket that was launched ahead.
    pub fn settle(self, positions: &[usize], after: Scaling, context: &Context) -> collectives::Result<Outcome> {
        let Contents::Dense(buffer) = self.contents else {
            return Err(collectives::Error::Internal("a sparse bucket was launched ahead".into()));
        };
        let results = buffer.decode(positions, after, context.checks_results)?;
        Ok(Outcome::new(&self.bucket, positions, results, self.timing, self.norm))
    }

    /// Agrees with the other ranks on which members were used, and reduces those.
    pub fn reduce(
        mut self,
        channel: &mut Channel,
        statuses: Vec<Status>,
        context: &Context,
    ) -> collectives::Result<Outcome> {
        self.measure(context);
        let Self { bucket, contents, mut timing, norm, .. } = self;
        let (sent_before, weight, name) = (channel.bytes_sent(), context.options.weight(), name_of(&bucket, context));
        timing.start_us = context.now_us();
        let came_us = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let header = BucketHeader { statuses, weight, loss_scale: context.options.loss_scale, came_us };
        let checks = context.checks_results || context.custom.is_some();

        let mut collective = Collective { channel, name: &name, bucket: &bucket, context, met_us: 0, error: None };
        let (agreement, results) = match contents {
            Contents::Dense(mut buffer) => {
                let (agreement, after) = collective.reduce_dense(&mut *buffer, header)?;
                let results = buffer.decode(&agreement.positions, after, checks)?;
                (agreement, results)
            }
            Contents::Sparse(buffer) => {
                let agreement = collective.agree(&header)?;
                let (positions, factor) = (&agreement.positions[..], agreement.shares.factor(weight));
                let op = bucket.recipe.total.over(agreement.shares.ranks);
                let travel = bucket.recipe.row_packing().map_or(bucket.recipe.sparse.into(), Travel::Packed);
                let sum = SparseSum { positions, factor, op, travel, checks };
                let SparseResults { results, rows, strategy } =
                    buffer.reduce(collective.channel, Call::named(&name), sum)?;
                (timing.rows, timing.strategy) = (Some(rows), strategy);
                (agreement, results)
            }
        };
        (timing.met_us, timing.error) = (collective.met_us, collective.error);
        // A rank that is short of cores notices late, which is no fault of the others'.
        if channel.hosts() == 1 {
            timing.met_us =
                timing.met_us.min(timing.start_us.saturating_add(agreement.last_came_us.saturating_sub(came_us)));
        }
        (timing.end_us, timing.bytes_sent) = (context.now_us(), channel.bytes_sent() - sent_before);
        context.custom.iter().filter(|_| !results.not_finite.is_empty()).for_each(|custom| custom.note_overflow());
        Ok(Outcome::new(&bucket, &agreement.positions, results, timing, norm))
    }
}

impl Collective<'_> {
    fn agree(&mut self, header: &BucketHeader) -> collectives::Result<Agreement> {
        let headers = self.channel.gather_messages(Call::named(self.name), header)?;
        self.met_us = self.context.now_us();
        Ok(Agreement::of(&headers))
    }

    /// Returns the scaling that the result still needs.
    fn reduce_dense(
        &mut self,
        buffer: &mut dyn DenseBuffer,
        header: BucketHeader,
    ) -> collectives::Result<(Agreement, Scaling)> {
        let (bucket, weight) = (self.bucket, header.weight);
        // Values that travel as they are can be summed in the rounds that carry the headers, unless the weights differ.
        let is_plain = bucket.recipe.is_plain();
        let agreement = if is_plain {
            let mut decide = |headers: &[BucketHeader]| {
                self.met_us = self.context.now_us();
                let Agreement { positions, shares, .. } = Agreement::of(headers);
                let ranges = if shares.are_equal { bucket.ranges(&positions) } else { Vec::new() };
                (DenseSum::agreed(bucket, shares, weight).0.sum, ranges)
            };
            Agreement::of(&buffer.sum_with_headers(self.channel, self.name, header, &mut decide)?)
        } else {
            self.agree(&header)?
        };
        let (sum, after) = DenseSum::agreed(bucket, agreement.shares, weight);
        if !(is_plain && agreement.shares.are_equal) {
            let ranges = bucket.ranges(&agreement.positions);
            let mut reduce = || {
                buffer.encode(&ranges, sum.before, sum.wire)?;
                if bucket.recipe.wire.is_some() && self.context.step.is_multiple_of(STEPS_BETWEEN_ERRORS) {
                    self.error = buffer.rounding_error();
                }
                if ranges.is_empty() || self.reduce_by_guest(buffer, &agreement)? {
                    return Ok(());
                }
                buffer.sum(Some(self.channel), self.name, sum.sum)
            };
            // A device can fail on one rank alone.
            reduce().map_err(|error| self.channel.fail(error))?;
        }
        Ok((agreement, after))
    }

    /// Says whether a guest has reduced the bucket.
    fn reduce_by_guest(&mut self, buffer: &mut dyn DenseBuffer, agreement: &Agreement) -> collectives::Result<bool> {
        let Some(custom) = self.context.custom.as_ref().filter(|_| self.bucket.recipe.custom.is_some()) else {
            return Ok(false);
        };
        let (call, loss_scale) = (Call::named(self.name), self.context.options.loss_scale.or(agreement.loss_scale));
        let backend = &mut *buffer.for_policy()?;
        let outcome = custom.reduce(self.channel, call, self.bucket, &agreement.positions, backend, loss_scale)?;
        Ok(outcome.map(|outcome| self.error = outcome.error).is_some())
    }
}

impl Outcome {
    fn new(
        bucket: &Bucket,
        positions: &[usize],
        results: Results,
        mut timing: BucketTiming,
        norm: Option<Norm>,
    ) -> Self {
        let norm = norm.filter(|norm| !norm.write(&mut timing).unwrap_or(true));
        let parameter = |at: usize| bucket.members[positions[at]].parameter;
        Self {
            timing: BucketTiming { bytes_sent: timing.bytes_sent + results.bytes_sent, ..timing },
            times: results.times,
            norm,
            reduced: (0..positions.len()).map(parameter).zip(results.values).collect(),
            not_finite: results.not_finite.into_iter().map(parameter).collect(),
        }
    }
}

fn name_of(bucket: &Bucket, context: &Context) -> String {
    format!("step {}, {}, reduction", context.step, bucket.label)
}
