//! The collectives between hosts, in two levels: rounds of slots within a host, and frames between the leaders.
//!
//! A stage begins with an [`opening`], in which all ranks compare their signatures. Tensors then follow in *ticks*.
//! What a leader sends in one tick is taken some ticks later, so the links stay full while the ranks copy and sum.

mod moving;
mod opening;
mod reducing;
mod waiting;

use bucketline_kernels::Reduction;

use self::moving::Route;
use self::reducing::Tensors;
use crate::algorithms::{Algorithms, SharedPlan};
use crate::endpoint::Endpoint;
use crate::shm::Loan;
use crate::stream::{Sink, Source};
use crate::{Result, Segment};

pub struct SeveralHosts;

impl Algorithms for SeveralHosts {
    fn barrier(&self, end: &mut Endpoint) -> Result<()> {
        end.open_stage(&[]).map(drop)
    }

    fn gather_bodies(&self, end: &mut Endpoint, body: &[u8], for_all: usize) -> Result<Vec<Vec<u8>>> {
        end.open_stage_with_details(body, for_all)
    }

    fn broadcast(&self, end: &mut Endpoint, root: usize, len: usize, source: Source, sink: Sink) -> Result<()> {
        let mut sinks: Vec<_> = (0..end.size()).map(|_| Sink::default()).collect();
        sinks[root] = sink;
        end.spread(Route::FromRoot { root, len }, source, &mut sinks)
    }

    fn all_gather(&self, end: &mut Endpoint, lengths: &[usize], source: Source, mut sinks: Vec<Sink>) -> Result<()> {
        end.spread(Route::ToAll(lengths), source, &mut sinks)
    }

    fn all_to_all(
        &self,
        end: &mut Endpoint,
        length: &dyn Fn(usize, usize) -> usize,
        mut sources: Vec<Source>,
        mut sinks: Vec<Sink>,
    ) -> Result<()> {
        end.relay(Route::Pairs(length), &mut sources, &mut sinks)
    }

    fn all_reduce(&self, end: &mut Endpoint, reduction: Reduction, data: &mut [u8]) -> Result<()> {
        end.reduce_in_one_stage(reduction, None, data)
    }

    fn reduce(&self, end: &mut Endpoint, reduction: Reduction, root: usize, data: &mut [u8]) -> Result<()> {
        end.reduce_in_one_stage(reduction, Some(root), data)
    }

    fn reduce_scatter(
        &self,
        end: &mut Endpoint,
        reduction: Reduction,
        inputs: &[&[u8]],
        output: &mut [u8],
    ) -> Result<()> {
        end.open_stage(&[])?;
        end.reduce_pieces(reduction, Tensors::Scattered(inputs, output))
    }

    fn lend(&self, _: &mut Segment) -> Option<Loan> {
        None
    }

    fn all_reduce_shared(
        &mut self,
        end: &mut Endpoint,
        plan: SharedPlan,
        segment: &mut Segment,
        _: Vec<Option<Loan>>,
    ) -> Result<()> {
        end.reduce_pieces(plan.reduction, Tensors::InPlace(segment.bytes_mut(), &plan.ranges, None))
    }
}
