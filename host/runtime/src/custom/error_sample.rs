//! Estimates how far a policy's result is from the true mean, from a few of a bucket's values.

use bucketline_collectives::Result;
use bucketline_core::DType;
use bucketline_core::plan::Member;
use bucketline_kernels::compress::mix;
use bucketline_kernels::read_as_f32;

use crate::backend::PolicyBackend;
use crate::memory::Bytes;

/// Every rank sends its sample to every other, so one is taken only now and then.
const STEPS_APART: u64 = 8;
const VALUES: u64 = 256;

/// Places in a bucket, which are the same on all ranks.
pub struct ErrorSample {
    dtype: DType,
    places: Vec<Bytes>,
}

impl ErrorSample {
    /// It is empty in most steps.
    pub fn new(step: u64, dtype: DType, members: &[&Member]) -> Self {
        let (dtype, bytes) = (dtype.real(), members.iter().map(|member| member.range.len()).sum::<usize>());
        let place = |draw| {
            let mut offset = mix(step, draw).checked_rem((bytes / dtype.size()) as u64)? as usize * dtype.size();
            let is_reached =
                |member: &&&Member| offset.checked_sub(member.range.len()).map(|rest| offset = rest).is_none();
            let start = members.iter().find(is_reached)?.range.start + offset;
            Some(Bytes::in_bucket(start..start + dtype.size()))
        };
        let draws = if step.is_multiple_of(STEPS_APART) { VALUES } else { 0 };
        Self { dtype, places: (0..draws).filter_map(place).collect() }
    }

    pub fn read(&self, backend: &mut dyn PolicyBackend) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.places.len()];
        read_as_f32(self.dtype, &backend.read(&self.places)?, &mut values);
        Ok(values)
    }
}

/// The norm of the difference between `results` and the sum of `samples` over `divisor`, as a share of the latter's.
pub fn relative_error(results: &[f32], samples: &[&[f32]], divisor: usize) -> Option<f32> {
    let (mut difference, mut norm) = (0.0, 0.0);
    for (at, &result) in results.iter().enumerate() {
        let sum: f64 = samples.iter().filter_map(|sample| sample.get(at)).map(|&value| f64::from(value)).sum();
        let exact = sum / divisor as f64;
        difference += (f64::from(result) - exact).powi(2);
        norm += exact * exact;
    }
    Some((difference / norm).sqrt() as f32).filter(|error| error.is_finite())
}
