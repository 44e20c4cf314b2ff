//! Reduces a dense bucket by its recipe.

use bucketline_collectives::{Call, Channel, Result, Segment, SharedPlan};
use bucketline_kernels::{Buffer, DType, Op, Reduction, all_finite, read_as_f32, scale_and_check, write_from_f32};

use super::context::Context;
use super::usage::{Note, Usage};
use crate::Total;
use crate::plan::Bucket;

/// Values are converted in runs of this many, which stay in the first-level cache.
const RUN: usize = 2048;

pub struct Dense<'a> {
    pub channel: &'a mut Channel,
    pub call: Call<'a>,
    pub bucket: &'a Bucket,
    pub segment: &'a mut Segment,
}

impl Dense<'_> {
    pub fn reduce(mut self, note: Note, context: &Context) -> Result<Usage> {
        let recipe = self.bucket.recipe;
        if recipe.custom.is_some() {
            let usage = Usage::agreed(&self.channel.gather_messages(self.call, &note)?);
            self.weigh(&usage, &note);
            let is_done =
                reduce_by_guest(self.channel, self.call, (self.bucket, self.segment.bytes_mut()), &usage, context)?;
            if is_done { Ok(usage) } else { self.natively(note.evened()) }
        } else if recipe.wire.is_some() || recipe.predivide != 1.0 {
            self.converted(&note)
        } else {
            self.natively(note)
        }
    }

    fn weigh(&mut self, usage: &Usage, note: &Note) {
        for range in usage.ranges(self.bucket) {
            scale(self.bucket.dtype, &mut self.segment.bytes_mut()[range], usage.shares.factor(note.weight));
        }
    }

    /// Goes round twice if the ranks' weights differ, which is known only after the first exchange.
    fn natively(&mut self, note: Note) -> Result<Usage> {
        let Bucket { dtype, recipe, .. } = *self.bucket;
        let mut agreed = None;
        let decide = |notes: &[Note]| {
            let usage = agreed.insert(Usage::agreed(notes));
            let reduction =
                Reduction::new(recipe.total.over(usage.shares.ranks), dtype)?.rounding_each(recipe.rounds_each());
            Ok(SharedPlan {
                reduction,
                ranges: if usage.shares.are_equal { usage.ranges(self.bucket) } else { Vec::new() },
            })
        };
        let notes = self.channel.all_reduce_shared(self.call, self.segment, note, decide)?;
        let usage = agreed.unwrap_or_else(|| Usage::agreed(&notes));
        if !usage.shares.are_equal {
            let own = &notes[self.channel.rank()];
            self.weigh(&usage, own);
            self.natively(own.evened())?;
        }
        Ok(usage)
    }

    /// Divides, converts to the wire type, reduces, and undoes both.
    fn converted(&mut self, note: &Note) -> Result<Usage> {
        let usage = Usage::agreed(&self.channel.gather_messages(self.call, note)?);
        let (recipe, dtype) = (self.bucket.recipe, self.bucket.dtype.real());
        // A pre-divided mean is summed first: dividing twice before rounding would throw small values away.
        let (op, factor) = match recipe.total {
            Total::Mean if recipe.predivide == 1.0 => (Op::mean_of(usage.shares.ranks), 1.0),
            Total::Mean => (Op::Sum, recipe.predivide / usage.shares.ranks as f64),
            Total::Sum => (Op::Sum, recipe.predivide),
        };
        let reduction = Reduction::new(op, recipe.wire.unwrap_or(dtype))?.rounding_each(recipe.rounds_each());
        for range in usage.ranges(self.bucket) {
            let values = &mut self.segment.bytes_mut()[range];
            scale(dtype, values, usage.shares.factor(note.weight) / recipe.predivide);
            if let Some(wire) = recipe.wire {
                let mut travelling = Buffer::scratch(values.len() / dtype.size() * wire.size());
                convert((dtype, values), (wire, &mut travelling));
                self.channel.all_reduce(self.call, reduction, &mut travelling)?;
                convert((wire, &travelling), (dtype, values));
            } else {
                self.channel.all_reduce(self.call, reduction, values)?;
            }
            scale(dtype, values, factor);
        }
        Ok(usage)
    }
}

/// Has the guest reduce `buffer`, and says whether it did. An overflow bypasses the guest, so that it reaches the
/// loss scaler whatever the guest would do.
pub fn reduce_by_guest(
    channel: &mut Channel,
    call: Call<'_>,
    (bucket, buffer): (&Bucket, &mut [u8]),
    usage: &Usage,
    context: &Context,
) -> Result<bool> {
    let Some(custom) = &context.custom else { return Ok(false) };
    let members: Vec<_> = usage.members(bucket).collect();
    let finite = members.iter().all(|member| is_finite_as_f32(bucket.dtype, &buffer[member.range.clone()]));
    if channel.gather_messages(call, &finite)?.contains(&false) {
        return Ok(false);
    }
    let loss_scale = context.loss_scale.or(usage.loss_scale);
    custom.reduce(channel, call, (bucket.dtype, buffer), &members, bucket.recipe.custom, loss_scale)?;
    Ok(true)
}

fn is_finite_as_f32(dtype: DType, values: &[u8]) -> bool {
    match dtype.real() {
        DType::F64 => values.as_chunks().0.iter().all(|&bytes| (f64::from_ne_bytes(bytes) as f32).is_finite()),
        _ => all_finite(dtype, values),
    }
}

fn scale(dtype: DType, values: &mut [u8], factor: f64) {
    if factor != 1.0 {
        scale_and_check(dtype, values, factor);
    }
}

fn convert((from, source): (DType, &[u8]), (to, target): (DType, &mut [u8])) {
    let mut run = [0.0; RUN];
    for (source, target) in source.chunks(RUN * from.size()).zip(target.chunks_mut(RUN * to.size())) {
        let run = &mut run[..source.len() / from.size()];
        read_as_f32(from, source, run);
        write_from_f32(to, run, target);
    }
}
