//! Makes certain that no aborted collective passes for gradients.
//!
//! A rank's notice of an abort travels between the hosts, and may be lost or late, while a device has long been told
//! to use the results. So once a step the devices find out by themselves. They sum a token, which a rank adds only if
//! it has not aborted.

use bucketline_collectives::Result;
use bucketline_kernels::{DType, Op};

use crate::Gpu;
use crate::driver::{Memory, Span, Stream};
use crate::kernels::abort::{check_tokens, poison, write_token};
use crate::nccl::Arithmetic;

impl Gpu {
    /// A collective call, which covers all before it and does nothing if there was none. Once the device is past it,
    /// any rank's abort in those shows on this rank.
    pub fn confirm(&self, name: &str) -> Result<()> {
        if self.size == 1 || self.is_confirmed() {
            return Ok(());
        }
        let (stream, aborted) = (&self.stream, self.aborted());
        self.collective(name, stream, (), |scope| {
            let (sum, token) = (Memory::new(stream, size_of::<u64>())?, token_of(scope.communicator.groups()));
            write_token(stream, aborted, sum.span(), token)?;
            scope.group(|calls| calls.all_reduce(Arithmetic::new(Op::Sum, DType::U64)?, sum.span()))?;
            check_tokens(stream, aborted, sum.span(), token.wrapping_mul(self.size as u64))
        })?;
        self.mark_confirmed();
        Ok(())
    }

    /// Queues the filling of `results` with NaN, in case an abort is known once the collectives so far are done.
    pub(crate) fn poison_if_aborted(&self, stream: &Stream, results: &[Span<'_>]) -> Result<()> {
        self.follow_collectives(stream)?;
        if self.size == 1 { Ok(()) } else { poison(stream, self.aborted(), results) }
    }
}

/// Odd, so that no two numbers of ranks give one sum; and scrambled, so that stale sums do not add up to a new one.
fn token_of(number: u64) -> u64 {
    let spread = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ (spread >> 32)) | 1
}
