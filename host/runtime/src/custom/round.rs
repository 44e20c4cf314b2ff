//! A guest's work in one step.

use std::collections::BTreeSet;
use std::sync::Arc;

use bucketline_collectives::{self as collectives, Call, Channel};
use bucketline_core::plan::Bucket;
use bucketline_core::{Chunk, Encoding, Fallback, FaultRecord, LogLine, StepOptions};
use bucketline_kernels::{DType, all_finite, read_as_f32, write_from_f32};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::chunks;
use super::guest::{CustomGuest, is_within};
use crate::policy_log::PolicyLog;

/// Sums of squares of such values leave f32's range, which a loss scale that keeps growing must be able to find.
const NEAR_OVERFLOW: f32 = 1e16;
const F16_MAX: f32 = 65504.0;

/// What a rank tells the others of its guest.
#[derive(Default, Serialize, Deserialize)]
pub struct CustomReport {
    fault: Option<String>,
    /// Of all that `combine` has returned.
    digest: u64,
    /// A device knows only of its own rank's gradients.
    overflowed: bool,
    not_finite: Option<NotFinite>,
    log: Vec<LogLine>,
}

/// The first chunk for which `combine` returned something that is not finite in the gradient's type.
#[derive(Clone, Serialize, Deserialize)]
struct NotFinite {
    parameter: String,
    /// Whether this rank's values are so large that a sound guest may overflow.
    is_explained: bool,
}

#[derive(Default)]
struct Progress {
    fault: Option<String>,
    digest: u64,
    /// Some rank's guest has failed, and all ranks know.
    stopped: bool,
    overflowed: bool,
    not_finite: Option<NotFinite>,
    /// The parameters that have gone to the guest.
    taken: BTreeSet<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Part {
    Bytes(usize),
    /// The rank has run out of input, and does not count.
    Absent,
    /// It has run out of input and has nothing left to send, but counts towards a mean's divisor.
    Empty,
    Failed,
}

pub struct CustomStep {
    pub guest: Arc<CustomGuest>,
    step: u64,
    /// Whether this rank encodes anything.
    counts: bool,
    /// It has run out of input or skips its batch, so the zeros in its buckets are no gradient.
    is_idle: bool,
    progress: Mutex<Progress>,
}

impl CustomStep {
    pub fn new(guest: &Arc<CustomGuest>, step: u64, options: StepOptions) -> Arc<Self> {
        let (counts, is_idle) = (options.weight() > 0.0, options.is_idle());
        Arc::new(Self { guest: Arc::clone(guest), step, counts, is_idle, progress: Mutex::default() })
    }

    /// The step will be skipped by any loss scaler, so the guest's state must not move.
    pub fn note_overflow(&self) {
        self.progress.lock().overflowed = true;
    }

    /// The parameters whose results are the guest's.
    pub fn taken(&self) -> Vec<usize> {
        self.progress.lock().taken.iter().copied().collect()
    }

    /// Keeps what the guest wrote to its state in this step, unless the step overflowed.
    pub fn commit(&self) {
        let ((_, state), progress) = (&mut *self.guest.inner.lock(), self.progress.lock());
        if self.counts && !progress.overflowed {
            progress.taken.iter().for_each(|&parameter| state.commit(parameter));
        }
    }

    /// Replaces the members at `positions` in `buffer` by the guest's result. If any rank's guest fails, they hold
    /// nothing useful, and the reports will say so.
    ///
    /// Returns false, and leaves them alone, if any rank's are not finite. An overflow thus reaches the loss scaler
    /// whatever the guest would do.
    pub fn reduce(
        &self,
        channel: &mut Channel,
        call: Call<'_>,
        bucket: &Bucket,
        positions: &[usize],
        buffer: &mut [u8],
        loss_scale: Option<f32>,
    ) -> collectives::Result<bool> {
        let (dtype, fallback) = (bucket.dtype, bucket.recipe.custom);
        let members: Vec<_> = positions.iter().map(|&position| &bucket.members[position]).collect();
        let is_finite = members.iter().all(|member| is_finite_as_f32(dtype, &buffer[member.range.clone()]));
        if channel.gather_messages(call, &is_finite)?.contains(&false) {
            return Ok(false);
        }
        let ((codec, state), progress) = (&mut *self.guest.inner.lock(), &mut *self.progress.lock());
        let (rank, size) = (channel.rank(), dtype.real().size());
        progress.taken.extend(members.iter().map(|member| member.parameter));
        let (mut values, mut kept) = (Vec::new(), Vec::new());
        let lengths = members.iter().map(|member| (&*member.name, member.range.len() / size));
        for cut in chunks::cut(lengths, channel.size()) {
            if progress.stopped {
                break;
            }
            let chunk = Chunk { step: self.step, spans: &cut.spans, len: cut.len };
            let pieces = || cut.pieces().map(|(member, range, place)| (members[member], range, place));
            values.resize(cut.len, 0.0);
            kept.resize(cut.len, 0.0);

            let (mut own, mut is_empty) = (Vec::new(), false);
            if self.counts && progress.fault.is_none() {
                for (member, range, place) in pieces() {
                    read_as_f32(dtype, &buffer[member.range.start + range.start * size..], &mut values[place.clone()]);
                    state.read(member.parameter, range, &mut kept[place]);
                }
                // A guest such as a median would take the zeros for a gradient. Only the fallback tells the host how
                // to make up for a missing part, and the guest's state may hold something that is still to be sent.
                is_empty = self.is_idle && fallback != Some(Fallback::Raise) && is_within(&kept, 0.0);
                if !is_empty {
                    match codec.encode(chunk, Encoding { rank, values: &values, loss_scale, state: &mut kept }) {
                        Ok(bytes) => own = bytes,
                        Err(error) => progress.fault = Some(format!("in encode, {error}")),
                    }
                }
                for (member, range, place) in pieces() {
                    state.stage(member.parameter, member.range.len() / size, range, &kept[place]);
                }
            }
            let part = if progress.fault.is_some() {
                Part::Failed
            } else if is_empty {
                Part::Empty
            } else if self.counts {
                Part::Bytes(own.len())
            } else {
                Part::Absent
            };
            let Some(Gathered { parts, empty }) = gather(channel, call, part, &own)? else {
                progress.stopped = true;
                break;
            };

            match codec.combine(chunk, &parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut values) {
                Ok(()) => progress.digest = xxh3_64_with_seed(bytemuck::cast_slice(&values), progress.digest),
                Err(error) => progress.fault = Some(format!("in combine, {error}")),
            }
            if empty > 0 && fallback == Some(Fallback::Mean) {
                let share = parts.len() as f64 / (parts.len() + empty) as f64;
                values.iter_mut().for_each(|value| *value = (f64::from(*value) * share) as f32);
            }
            // Beyond f16's range a loss scaler skips the step, but without one the weights would be ruined.
            let limit = if dtype.real() == DType::F16 && loss_scale.is_none() { F16_MAX } else { f32::MAX };
            for (member, range, place) in pieces() {
                let (result, own) = (&values[place.clone()], &mut buffer[member.range.start + range.start * size..]);
                if progress.not_finite.is_none() && !is_within(result, limit) {
                    read_as_f32(dtype, own, &mut kept[place.clone()]);
                    let is_explained = !is_within(&kept[place], NEAR_OVERFLOW);
                    progress.not_finite = Some(NotFinite { parameter: member.name.to_string(), is_explained });
                }
                write_from_f32(dtype, result, own);
            }
        }
        Ok(true)
    }

    pub fn report(&self) -> CustomReport {
        let log = self.guest.inner.lock().0.take_log();
        let progress = self.progress.lock();
        let (fault, not_finite) = (progress.fault.clone(), progress.not_finite.clone());
        CustomReport { fault, digest: progress.digest, overflowed: progress.overflowed, not_finite, log }
    }

    /// The fault that every rank's `reports` show, if any. Their logs go to `log`, where one is given.
    pub fn verdict(&self, reports: Vec<CustomReport>, log: Option<&PolicyLog>) -> Option<FaultRecord> {
        self.progress.lock().overflowed |= reports.iter().any(|report| report.overflowed);
        let failed = reports.iter().enumerate().find_map(|(rank, report)| Some((rank, report.fault.clone()?)));
        let differs = reports.iter().position(|report| report.digest != reports[0].digest);
        let not_finite = blame_for_not_finite(&reports);
        for (rank, report) in reports.into_iter().enumerate() {
            log.inspect(|log| log.write(self.step, rank, &self.guest.name, report.log));
        }
        let diverged = |rank| (rank, "its combine gave other results than on rank 0".to_owned());
        let (rank, error) = failed.or(differs.map(diverged)).or(not_finite)?;
        Some(FaultRecord { step: self.step, rank, policy: self.guest.name.clone(), error })
    }
}

fn is_finite_as_f32(dtype: DType, values: &[u8]) -> bool {
    match dtype.real() {
        DType::F64 => values.as_chunks().0.iter().all(|&bytes| (f64::from_ne_bytes(bytes) as f32).is_finite()),
        _ => all_finite(dtype, values),
    }
}

/// A guest only gets finite values, so any other result is its fault, unless some rank's are about to overflow.
fn blame_for_not_finite(reports: &[CustomReport]) -> Option<(usize, String)> {
    let mut all = reports.iter().enumerate().filter_map(|(rank, report)| Some((rank, report.not_finite.as_ref()?)));
    let (rank, first) = all.clone().next()?;
    let error = format!("it turned finite gradients of {} into NaN or infinity", first.parameter);
    all.all(|(_, each)| !each.is_explained).then_some((rank, error))
}

struct Gathered {
    /// The bytes of each rank that has a part.
    parts: Vec<Vec<u8>>,
    /// How many more ranks count.
    empty: usize,
}

/// None if a rank has failed.
fn gather(channel: &mut Channel, call: Call<'_>, part: Part, own: &[u8]) -> collectives::Result<Option<Gathered>> {
    let parts = channel.gather_messages(call, &part)?;
    if parts.iter().any(|part| matches!(part, Part::Failed)) {
        return Ok(None);
    }
    let length = |part: &Part| if let Part::Bytes(len) = part { Some(*len) } else { None };
    let mut all: Vec<Vec<u8>> = parts.iter().map(|part| vec![0; length(part).unwrap_or(0)]).collect();
    channel.all_gather(call, own, &mut all.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())?;
    let empty = parts.iter().filter(|part| matches!(part, Part::Empty)).count();
    let parts = all.into_iter().zip(&parts).filter_map(|(bytes, part)| length(part).map(|_| bytes)).collect();
    Ok(Some(Gathered { parts, empty }))
}
