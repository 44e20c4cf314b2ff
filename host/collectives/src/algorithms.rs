//! What differs between a channel on one host and a channel on several. A channel chooses when it forms.

use std::ops::Range;

use bucketline_kernels::Reduction;

use crate::endpoint::Endpoint;
use crate::shm::Loan;
use crate::stream::{Sink, Source};
use crate::{Result, Segment};

/// What to do with the ranks' segments.
pub struct SharedPlan {
    /// How to combine them.
    pub reduction: Reduction,
    /// The bytes to combine. The rest is left alone.
    pub ranges: Vec<Range<usize>>,
}

/// Each method does the work of a collective whose arguments have been checked, and which has begun on `end`. Lists
/// have one entry for each rank, and a rank's own source and sink are ignored.
pub trait Algorithms: Send + Sync {
    fn barrier(&self, end: &mut Endpoint) -> Result<()>;

    /// Every rank's `body`. Only rank 0 is sure to get more than its first `for_all` bytes.
    fn gather_bodies(&self, end: &mut Endpoint, body: &[u8], for_all: usize) -> Result<Vec<Vec<u8>>>;

    /// Streams the `len` bytes of `source` on `root` into `sink` on the others.
    fn broadcast(&self, end: &mut Endpoint, root: usize, len: usize, source: Source, sink: Sink) -> Result<()>;

    fn all_gather(&self, end: &mut Endpoint, lengths: &[usize], source: Source, sinks: Vec<Sink>) -> Result<()>;

    /// Continues a gather in which the ranks have agreed on the `length` from each to each.
    fn all_to_all(
        &self,
        end: &mut Endpoint,
        length: &dyn Fn(usize, usize) -> usize,
        sources: Vec<Source>,
        sinks: Vec<Sink>,
    ) -> Result<()>;

    fn all_reduce(&self, end: &mut Endpoint, reduction: Reduction, data: &mut [u8]) -> Result<()>;

    fn reduce(&self, end: &mut Endpoint, reduction: Reduction, root: usize, data: &mut [u8]) -> Result<()>;

    fn reduce_scatter(
        &self,
        end: &mut Endpoint,
        reduction: Reduction,
        inputs: &[&[u8]],
        output: &mut [u8],
    ) -> Result<()>;

    /// What the other ranks need to work on `segment` directly, if they will.
    fn lend(&self, segment: &mut Segment) -> Option<Loan>;

    /// Continues a gather of the ranks' `loans`.
    fn all_reduce_shared(
        &mut self,
        end: &mut Endpoint,
        plan: SharedPlan,
        segment: &mut Segment,
        loans: Vec<Option<Loan>>,
    ) -> Result<()>;
}
