//! Launches the kernels of kernels/abort.cu.

use bucketline_collectives::Result;

use super::{launch, load};
use crate::driver::{Context, Flag, Span, Stream};

const TARGETS: usize = 255;

/// Readies these kernels, which follow a collective and must not make the host wait for that.
pub fn load_all(context: &Context) -> Result<()> {
    ["write_token", "check_tokens", "poison"].into_iter().try_for_each(|name| load(context, name).map(drop))
}

/// Writes `token` into the 8 bytes of `sum`, or 0 if `aborted` is set by the time that the stream gets there.
pub fn write_token(stream: &Stream, aborted: &Flag, sum: Span<'_>, token: u64) -> Result<()> {
    launch_on_sum(stream, "write_token", aborted, sum, token)
}

/// Sets `aborted` unless the 8 bytes of `sum` hold `expected`.
pub fn check_tokens(stream: &Stream, aborted: &Flag, sum: Span<'_>, expected: u64) -> Result<()> {
    launch_on_sum(stream, "check_tokens", aborted, sum, expected)
}

fn launch_on_sum(stream: &Stream, name: &str, aborted: &Flag, sum: Span<'_>, value: u64) -> Result<()> {
    assert_eq!(sum.len(), size_of::<u64>());
    // SAFETY: the words are those of `TokenArgs`, and the length was checked.
    unsafe { launch(stream, name, 1, &[aborted.address(), sum.address(), value]) }
}

/// Fills `targets` with NaN, if `aborted` is set by the time that the stream gets there.
pub fn poison(stream: &Stream, aborted: &Flag, targets: &[Span<'_>]) -> Result<()> {
    targets.chunks(TARGETS).try_for_each(|batch| {
        let mut arguments = [[0; 2]; 1 + TARGETS];
        arguments[0] = [aborted.address(), batch.len() as u64];
        arguments[1..].iter_mut().zip(batch).for_each(|(pair, span)| *pair = [span.address(), span.len() as u64]);
        // SAFETY: the words are those of `PoisonArgs`, and its lengths come from the spans.
        unsafe { launch(stream, "poison", 1, &arguments) }
    })
}
