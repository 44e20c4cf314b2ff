//! A guest that runs on this rank.

use bucketline_core::{Chunk, Codec, Encoding, Parameter, PolicyError};
use parking_lot::Mutex;

use super::chunks;
use super::state::State;

/// One rank's running guest, which lasts from plan to plan.
pub struct CustomGuest {
    pub(super) name: String,
    pub(super) inner: Mutex<(Box<dyn Codec>, State)>,
}

impl CustomGuest {
    pub fn new(name: String, codec: Box<dyn Codec>) -> Self {
        Self { name, inner: Mutex::new((codec, State::default())) }
    }
}

/// Puts a made-up gradient for the first chunk of `bucket` through `codec`, as if every rank had it.
pub fn try_once<'a>(
    codec: &mut dyn Codec,
    bucket: impl Iterator<Item = &'a Parameter>,
    ranks: usize,
) -> Result<(), PolicyError> {
    let lengths = bucket.map(|parameter| (&*parameter.name, parameter.bytes() / parameter.dtype.real().size()));
    let Some(cut) = chunks::cut(lengths, ranks).next() else { return Ok(()) };
    let chunk = Chunk { step: 0, spans: &cut.spans, len: cut.len };
    let mut values: Vec<f32> = (0..cut.len).map(|at| (at % 251) as f32 / 125.0 - 1.0).collect();
    let bytes =
        codec.encode(chunk, Encoding { rank: 0, values: &values, loss_scale: None, state: &mut vec![0.0; cut.len] })?;
    codec.combine(chunk, &vec![&bytes[..]; ranks], &mut values)?;
    let not_finite = || PolicyError::Fault("it turned finite values into NaN or infinity".into());
    is_within(&values, f32::MAX).then_some(()).ok_or_else(not_finite)
}

/// Whether no magnitude exceeds `limit`, and none is NaN. It does not stop early, so that it is vectorised.
pub fn is_within(values: &[f32], limit: f32) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= limit))
}
