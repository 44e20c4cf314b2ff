//! Tells every device whether any rank has aborted a collective.
//!
//! An aborted NCCL kernel stops waiting and passes stale data on, with which another rank's ends as if all were well.
//! That rank's host may have queued its use of the result long before, so the devices must find out by themselves.
//! After each collective they sum a *tally*, to which a rank adds that collective's token only if it has not aborted.

use bucketline_collectives::Result;
use bucketline_kernels::{DType, Op};

use crate::driver::{Flag, Memory, Span, Stream};
use crate::gpu::Turn;
use crate::kernels::dense::{load_tally_kernels, spoil, vouch};
use crate::nccl::Arithmetic;

pub struct Tally {
    memory: Memory,
    aborted: Flag,
    ranks: u64,
    collectives: u64,
}

impl Tally {
    /// `aborted` must be set before this rank aborts. The device sets it when another has.
    pub fn new(stream: &Stream, aborted: Flag, ranks: usize) -> Result<Self> {
        load_tally_kernels(stream.context)?;
        Ok(Self { memory: Memory::new(stream, size_of::<u64>())?, aborted, ranks: ranks as u64, collectives: 0 })
    }

    /// Queues the tally of the calls so far, and the filling of their `results` with NaN if it falls short.
    pub fn take(&mut self, turn: &Turn<'_>, results: &[Span<'_>]) -> Result<()> {
        self.collectives += 1;
        let (stream, tally, token) = (self.memory.stream(), self.memory.span(), token_of(self.collectives));
        vouch(stream, &self.aborted, tally, token)?;
        turn.group(|calls| calls.all_reduce(Arithmetic::new(Op::Sum, DType::U64)?, tally))?;
        let only_the_flag = [tally.part(0..0)];
        let targets = if results.is_empty() { &only_the_flag } else { results };
        targets
            .iter()
            .try_for_each(|&target| spoil(stream, &self.aborted, tally, token.wrapping_mul(self.ranks), target))
    }
}

/// Odd, so that no two numbers of ranks give one sum; and scrambled, so that stale tallies do not add up to a new one.
fn token_of(collective: u64) -> u64 {
    let spread = collective.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ (spread >> 32)) | 1
}
