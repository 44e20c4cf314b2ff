//! What a custom reduction policy implements besides its recipes.

use crate::Reduction;
use crate::bindings::base::bucketline::policy::chunks;

/// Reduces the buckets whose recipes are [custom](crate::Recipe::custom), a chunk at a time, on every rank.
///
/// `recipes`, `encode` and `combine` each have a value of their own, made from the same config.
pub trait CustomReduction: Reduction {
    /// Turns this rank's values into at most [`Chunk::max_encoded_bytes`].
    fn encode(&mut self, chunk: &Chunk, encoding: Encoding) -> Result<Vec<u8>, String>;

    /// Turns every rank's bytes, in rank order, into [`Chunk::value_count`] numbers.
    fn combine(&mut self, chunk: &Chunk, parts: &[Vec<u8>]) -> Result<Vec<f32>, String>;
}

/// The part of a bucket that is reduced at once. It is the same on every rank.
pub struct Chunk<'call>(pub(crate) &'call chunks::Chunk);

impl Chunk<'_> {
    /// The step, counted from 0.
    pub fn step(&self) -> u64 {
        self.0.step()
    }

    /// The number of values, at least 1. A complex number counts as two.
    pub fn value_count(&self) -> usize {
        self.0.value_count() as usize
    }

    /// The longest that the answer of `encode` may be.
    pub fn max_encoded_bytes(&self) -> usize {
        self.0.max_encoded_bytes() as usize
    }

    /// What its values are, in order.
    pub fn spans(&self) -> impl ExactSizeIterator<Item = Span> {
        (0..self.0.span_count()).map(|span| Span {
            parameter: self.0.span_parameter(span),
            offset: self.0.span_offset(span),
            len: self.0.span_length(span) as usize,
        })
    }
}

/// A run of one parameter's values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// The parameter's name.
    pub parameter: String,
    /// Where the run starts in the parameter.
    pub offset: u64,
    /// The number of values.
    pub len: usize,
}

/// What only `encode` is told.
pub struct Encoding<'call> {
    /// This rank's gradient, all finite.
    pub values: Vec<f32>,
    /// One number for each value, as last given to [`set_state`](Self::set_state); zeros at first.
    pub state: Vec<f32>,
    pub(crate) host: &'call chunks::Encoding,
}

impl Encoding<'_> {
    /// This rank.
    pub fn rank(&self) -> u32 {
        self.host.rank()
    }

    /// The factor that the gradient has been scaled by, where it is known.
    pub fn loss_scale(&self) -> Option<f32> {
        self.host.loss_scale()
    }

    /// Has the host keep one number for each value, if the step succeeds. It outlasts a change of buckets.
    pub fn set_state(&self, state: &[f32]) {
        self.host.set_state(state);
    }
}
