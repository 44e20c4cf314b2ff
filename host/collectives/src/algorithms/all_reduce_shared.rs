//! All-reduce of segments, in place: each rank reads its share from all ranks and writes the result to all.

use std::ops::Range;

use bucketline_kernels::Reduction;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::share;
use crate::hosts::Tensors;
use crate::shm::Loan;
use crate::{Call, Channel, Result, Segment};

/// What to do with the ranks' segments.
pub struct SharedPlan {
    /// How to combine them.
    pub reduction: Reduction,
    /// The bytes to combine. The rest is left alone.
    pub ranges: Vec<Range<usize>>,
}

impl Channel {
    /// Reduces equally long segments; on one host in two rounds, with no copy. Each rank first sends a `note`; `decide`
    /// must make the same plan on every rank from all of them, with ranges that do not overlap. Returns the notes.
    pub fn all_reduce_shared<N: Serialize + DeserializeOwned>(
        &mut self,
        call: Call<'_>,
        segment: &mut Segment,
        note: N,
        decide: impl FnOnce(&[N]) -> Result<SharedPlan>,
    ) -> Result<Vec<N>> {
        self.begin(call, format_args!("{} bytes", segment.bytes().len()))?;
        if self.spans_hosts() {
            let notes = self.exchange_messages(&note)?;
            let SharedPlan { reduction, ranges } = decide(&notes)?;
            self.reduce_pieces(reduction, Tensors::InPlace(segment.bytes_mut(), &ranges, None))?;
            return Ok(notes);
        }
        let (loans, notes): (Vec<Loan>, Vec<N>) =
            self.exchange_messages(&(Loan::of(segment), note))?.into_iter().unzip();
        let SharedPlan { reduction, ranges } = decide(&notes)?;
        let (rank, size) = (self.rank(), self.size());
        let shares: Vec<_> = ranges.iter().map(|range| share(range, rank, size)).collect();
        // The others read their shares from this rank, and it writes its own to each of them.
        let total = |ranges: &[Range<usize>]| ranges.iter().map(|range| range.len() as u64).sum::<u64>();
        self.bytes_sent += total(&ranges) - total(&shares) + total(&shares) * (size as u64 - 1);

        let threads = self.threads();
        let outcome =
            self.peer_segments.work_on(segment, &loans, &shares, |parts| reduction.apply_on(threads, parts.collect()));
        outcome.map_err(|error| self.fail(error))?;
        self.exchange()?;
        Ok(notes)
    }
}
