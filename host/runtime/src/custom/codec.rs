//! Reduction by a guest: chunk by chunk, each rank encodes, all gather the bytes, and each combines them.

use std::collections::BTreeMap;

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::{Chunk, Codec, Encoding, Fallback, Parameter, PolicyError};
use bucketline_kernels::compress::{Floats, is_within};
use bucketline_kernels::{read_as_f32, write_from_f32};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::chunks;
use super::policy::guest_slot;
use super::progress::Work;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Part {
    Bytes(usize),
    /// The rank has run out of input, and does not count.
    Absent,
    /// It has run out of input and has nothing left to send, but counts towards a mean's divisor.
    Empty,
    Failed,
}

/// A rank that `is_idle` has run out of input or skips its batch, so the zeros in its bucket are no gradient.
pub fn reduce(codec: &mut dyn Codec, buffer: &mut [u8], work: &mut Work<'_>, step: u64, is_idle: bool) -> Result<()> {
    let limit = work.limit();
    let Work { call, dtype, fallback, loss_scale, before, .. } = *work;
    let Work { channel, members, are_huge, counts, progress, .. } = work;
    let (rank, size) = (channel.rank(), dtype.real().size());
    let (counts, report) = (counts[rank], &mut progress.report);
    let slot_of = |member: usize| guest_slot(members[member].range.len() / size);
    let stored = |member: usize| Some(before.get(&members[member].parameter)?.get(&slot_of(member))?.on_host());
    let stored: Vec<_> = (0..members.len()).map(|member| stored(member).transpose()).collect::<Result<_>>()?;
    let state_of = |member: usize| stored[member].as_ref().map(|bytes| bytemuck::cast_slice::<_, f32>(bytes));
    let (mut values, mut kept, mut changed) = (Vec::new(), Vec::new(), BTreeMap::new());
    let lengths = members.iter().map(|member| (&*member.name, member.range.len() / size));
    for cut in chunks::cut(lengths, channel.size()) {
        if progress.stopped {
            break;
        }
        let chunk = Chunk { step, spans: &cut.spans, len: cut.len };
        let start_of = |member: usize, first: usize| members[member].range.start + first * size;
        values.resize(cut.len, 0.0);
        kept.resize(cut.len, 0.0);

        let (mut own, mut is_empty) = (Vec::new(), false);
        if counts && report.fault.is_none() {
            for (member, range, place) in cut.pieces() {
                read_as_f32(dtype, &buffer[start_of(member, range.start)..], &mut values[place.clone()]);
                match state_of(member) {
                    Some(state) => kept[place].copy_from_slice(&state[range]),
                    None => kept[place].fill(0.0),
                }
            }
            // A guest such as a median would take the zeros for a gradient. Only the fallback tells the host how
            // to make up for a missing part, and the guest's state may hold something that is still to be sent.
            is_empty = is_idle && fallback != Some(Fallback::Raise) && is_within(&kept, 0.0);
            if !is_empty {
                match codec.encode(chunk, Encoding { rank, values: &values, loss_scale, state: &mut kept }) {
                    Ok(bytes) => own = bytes,
                    Err(error) => report.fault = Some(format!("in encode, {error}")),
                }
            }
            for (member, range, place) in cut.pieces() {
                // A state that has only ever been zeros takes no memory.
                let is_new = state_of(member).is_none();
                if !is_new || kept[place.clone()].iter().fold(0, |bits, value| bits | value.to_bits()) != 0 {
                    let room = || {
                        if is_new {
                            Floats::zeroed(slot_of(member).len)
                        } else {
                            Floats::filled(slot_of(member).len, |_| {})
                        }
                    };
                    changed.entry(member).or_insert_with(room)[range].copy_from_slice(&kept[place]);
                }
            }
        }
        let part = if report.fault.is_some() {
            Part::Failed
        } else if is_empty {
            Part::Empty
        } else if counts {
            Part::Bytes(own.len())
        } else {
            Part::Absent
        };
        let Some(Gathered { parts, empty }) = gather(channel, call, part, &own)? else {
            progress.stopped = true;
            break;
        };

        match codec.combine(chunk, &parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut values) {
            Ok(()) => report.digest = xxh3_64_with_seed(bytemuck::cast_slice(&values), report.digest),
            Err(error) => report.fault = Some(format!("in combine, {error}")),
        }
        if empty > 0 && fallback == Some(Fallback::Mean) {
            let share = parts.len() as f64 / (parts.len() + empty) as f64;
            values.iter_mut().for_each(|value| *value = (f64::from(*value) * share) as f32);
        }
        for (member, range, place) in cut.pieces() {
            let (result, own) = (&values[place.clone()], &mut buffer[start_of(member, range.start)..]);
            if !is_within(result, limit) {
                report.note_not_finite(members[member], are_huge[member]);
            }
            write_from_f32(dtype, result, own);
        }
    }
    for (member, values) in changed {
        let mut state = before.get(&members[member].parameter).cloned().unwrap_or_default();
        state.store(&slot_of(member), values.into());
        progress.changed.insert(members[member].parameter, state);
    }
    Ok(())
}

/// Puts a made-up gradient for the first chunk of `bucket` through `codec`, as if every rank had it.
pub fn try_once<'a>(
    codec: &mut dyn Codec,
    bucket: impl Iterator<Item = &'a Parameter>,
    ranks: usize,
) -> Result<(), PolicyError> {
    let lengths = bucket.map(|parameter| (&*parameter.name, parameter.values()));
    let Some(cut) = chunks::cut(lengths, ranks).next() else { return Ok(()) };
    let chunk = Chunk { step: 0, spans: &cut.spans, len: cut.len };
    let mut values: Vec<f32> = (0..cut.len).map(|at| (at % 251) as f32 / 125.0 - 1.0).collect();
    let bytes =
        codec.encode(chunk, Encoding { rank: 0, values: &values, loss_scale: None, state: &mut vec![0.0; cut.len] })?;
    codec.combine(chunk, &vec![&bytes[..]; ranks], &mut values)?;
    let not_finite = || PolicyError::Fault("it turned finite values into NaN or infinity".into());
    is_within(&values, f32::MAX).then_some(()).ok_or_else(not_finite)
}

struct Gathered {
    /// The bytes of each rank that has a part.
    parts: Vec<Vec<u8>>,
    /// How many more ranks count.
    empty: usize,
}

/// None if a rank has failed.
fn gather(channel: &mut Channel, call: Call<'_>, part: Part, own: &[u8]) -> Result<Option<Gathered>> {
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
