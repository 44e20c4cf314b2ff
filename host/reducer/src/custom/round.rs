//! A guest's work in one step.

use std::collections::BTreeSet;
use std::sync::Arc;

use bucketline_collectives::{self as collectives, Call, Channel};
use bucketline_kernels::{DType, read_as_f32, write_from_f32};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{CustomGuest, chunks};
use crate::journal::Journal;
use crate::plan::Member;
use crate::{Chunk, Encoding, FaultRecord, LogLine};

/// What a rank tells the others of its guest.
#[derive(Default, Serialize, Deserialize)]
pub struct CustomReport {
    fault: Option<String>,
    /// Of all that `combine` has returned.
    digest: u64,
    /// A device knows only of its own rank's gradients.
    overflowed: bool,
    log: Vec<LogLine>,
}

#[derive(Default)]
struct Progress {
    fault: Option<String>,
    digest: u64,
    /// Some rank's guest has failed, and all ranks know.
    stopped: bool,
    overflowed: bool,
    /// The parameters that have gone to the guest.
    taken: BTreeSet<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Part {
    Bytes(usize),
    /// The rank has run out of input, and does not count.
    Absent,
    Failed,
}

pub struct CustomStep {
    pub guest: Arc<CustomGuest>,
    step: u64,
    /// Whether this rank encodes anything.
    counts: bool,
    progress: Mutex<Progress>,
}

impl CustomStep {
    pub fn new(guest: &Arc<CustomGuest>, step: u64, counts: bool) -> Arc<Self> {
        Arc::new(Self { guest: Arc::clone(guest), step, counts, progress: Mutex::default() })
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

    /// Replaces `members` of `buffer` by the guest's result. If any rank's guest fails, they hold nothing useful, and
    /// the reports will say so.
    pub fn reduce(
        &self,
        channel: &mut Channel,
        call: Call<'_>,
        (dtype, buffer): (DType, &mut [u8]),
        members: &[&Member],
        loss_scale: Option<f32>,
    ) -> collectives::Result<()> {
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

            let mut own = Vec::new();
            if self.counts && progress.fault.is_none() {
                for (member, range, place) in pieces() {
                    read_as_f32(dtype, &buffer[member.range.start + range.start * size..], &mut values[place.clone()]);
                    state.read(member.parameter, range, &mut kept[place]);
                }
                match codec.encode(chunk, Encoding { rank, values: &values, loss_scale, state: &mut kept }) {
                    Ok(bytes) => own = bytes,
                    Err(error) => progress.fault = Some(format!("in encode, {error}")),
                }
                for (member, range, place) in pieces() {
                    state.stage(member.parameter, member.range.len() / size, range, &kept[place]);
                }
            }
            let part = if progress.fault.is_some() {
                Part::Failed
            } else if self.counts {
                Part::Bytes(own.len())
            } else {
                Part::Absent
            };
            let Some(parts) = gather(channel, call, part, &own)? else {
                progress.stopped = true;
                break;
            };

            match codec.combine(chunk, &parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut values) {
                Ok(()) => progress.digest = xxh3_64_with_seed(bytemuck::cast_slice(&values), progress.digest),
                Err(error) => progress.fault = Some(format!("in combine, {error}")),
            }
            for (member, range, place) in pieces() {
                write_from_f32(dtype, &values[place], &mut buffer[member.range.start + range.start * size..]);
            }
        }
        Ok(())
    }

    pub fn report(&self) -> CustomReport {
        let log = self.guest.inner.lock().0.take_log();
        let progress = self.progress.lock();
        CustomReport { fault: progress.fault.clone(), digest: progress.digest, overflowed: progress.overflowed, log }
    }

    /// The fault that every rank's `reports` show, if any. Their logs go to `journal`, where one is given.
    pub fn verdict(&self, reports: Vec<CustomReport>, journal: Option<&Journal>) -> Option<FaultRecord> {
        self.progress.lock().overflowed |= reports.iter().any(|report| report.overflowed);
        let failed = reports.iter().enumerate().find_map(|(rank, report)| Some((rank, report.fault.clone()?)));
        let differs = reports.iter().position(|report| report.digest != reports[0].digest);
        for (rank, report) in reports.into_iter().enumerate() {
            journal.inspect(|journal| journal.write(self.step, rank, &self.guest.name, report.log));
        }
        let diverged = |rank| (rank, "its combine gave other results than on rank 0".to_owned());
        let (rank, error) = failed.or(differs.map(diverged))?;
        Some(FaultRecord { step: self.step, rank, policy: self.guest.name.clone(), error })
    }
}

/// The bytes of each rank that counts, unless one has failed.
fn gather(channel: &mut Channel, call: Call<'_>, part: Part, own: &[u8]) -> collectives::Result<Option<Vec<Vec<u8>>>> {
    let parts = channel.gather_messages(call, &part)?;
    if parts.iter().any(|part| matches!(part, Part::Failed)) {
        return Ok(None);
    }
    let length = |part: &Part| if let Part::Bytes(len) = part { Some(*len) } else { None };
    let mut all: Vec<Vec<u8>> = parts.iter().map(|part| vec![0; length(part).unwrap_or(0)]).collect();
    channel.all_gather(call, own, &mut all.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())?;
    Ok(Some(all.into_iter().zip(&parts).filter_map(|(bytes, part)| length(part).map(|_| bytes)).collect()))
}
